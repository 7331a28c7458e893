"""`maxagent evolve` from end to end, with the real judge."""

import subprocess
from types import SimpleNamespace

import psutil
import pytest
from command import COMMAND, maxagent, maxagent_json
from judging import TPU_BASIS
from stores import add, timed

from maxagent import InputError, JobResult, resume
from maxagent.cli.views.search import show_job_summary
from maxagent.evolve.job import add_runs
from maxagent.evolve.plan import Plan
from maxagent.kernels.knobs import read_knobs
from maxagent.runs import Store

WORKLOAD = """
import jax
def create_inputs():
    return jax.random.normal(jax.random.key(0), (64, 128)), 3.0
def workload(x, scale):
    return x * scale
"""
MOODY_KERNEL = """
import ctypes
import jax
from jax.experimental import pallas as pl
MOOD = "wrong"
KNOBS = {"MOOD": ["wrong", "loops", "hungry", "crashes", "right"]}
def workload(x, scale):
    if MOOD == "hungry":
        bytearray(2**42)
    if MOOD == "crashes":
        ctypes.string_at(0)
    def kernel(x_ref, out_ref):
        block = x_ref[...]
        if MOOD == "loops":
            block = jax.lax.while_loop(lambda b: abs(b[0, 0]) >= 0, lambda b: -b, block)
        out_ref[...] = block * (scale + (MOOD == "wrong"))
    return pl.pallas_call(kernel, out_shape=x)(x)
"""
CHECK_FIELDS = set(
    "verdict reason target evidence basis time_ms baseline_ms roofline_ms speedup roofline_fraction kernel_share "
    "checked_shapes full_shape_checked".split()
)


def test_every_failure_gets_its_verdict_and_the_run_goes_on(tmp_path):
    (tmp_path / "my workload.py").write_text(WORKLOAD)
    (tmp_path / "kernel.py").write_bytes(MOODY_KERNEL.replace("\n", "\r\n").encode("utf-8-sig"))
    result = maxagent_json("evolve", "my workload.py", "--from", "kernel.py", "--timeout", 10, cwd=tmp_path)
    assert (result["evaluations"], result["seed"]["verdict"], result["best"]["verdict"]) == (5, "wrong", "correct")
    assert result["best"].keys() >= CHECK_FIELDS | {"id", "path"}

    board = maxagent_json("leaderboard", cwd=tmp_path)
    with Store(tmp_path / "runs") as store:
        moods = {read_knobs(store.candidate(row["id"]).source)[0].value: row for row in board["candidates"]}
    assert board["candidates"][0]["id"] == result["best"]["id"]
    assert [moods[mood]["verdict"] for mood in ("loops", "hungry", "crashes")] == ["timeout", "crashed", "crashed"]
    assert "out of memory" in moods["hungry"]["reason"]
    assert "Segmentation fault" in moods["crashes"]["reason"]
    assert "+MOOD = 'right'" in maxagent("diff", result["best"]["id"], cwd=tmp_path).stdout
    assert "ms measured" in maxagent("leaderboard", cwd=tmp_path).stdout
    assert (
        maxagent_json("check", "my workload.py", result["seed"]["path"], cwd=tmp_path, status=1)["verdict"] == "wrong"
    )


def test_a_tpu_search_improves_and_resumes(tmp_path):
    # One evaluation needs no Ray, whose start would be most of this test.
    first = maxagent_json(
        "evolve", "matmul", "--target", "tpu-v5e", "--shape", "256x512x256", "--evaluations", 1, cwd=tmp_path
    )
    resumed = maxagent_json("evolve", "--resume", "--evaluations", 3, cwd=tmp_path)
    assert (resumed["run"], resumed["evaluations"], resumed["seed"]) == (first["run"], 3, first["seed"])
    assert (resumed["best"]["evidence"], resumed["best"]["basis"]) == ("estimated", TPU_BASIS)
    assert resumed["best"]["confirmed"] and resumed["best"]["full_shape_checked"]
    assert resumed["best"]["time_ms"] < resumed["seed"]["time_ms"]


def test_a_jobs_geometric_means_keep_the_bases_apart(capsys):
    def searched(time_ms, basis):
        best = SimpleNamespace(result=timed(time_ms, basis=basis))
        return SimpleNamespace(workload="made up", best=best)

    runs = [searched(1.0, "lowered"), searched(0.25, "lowered"), searched(4.0, "compiled")]
    show_job_summary(JobResult(runs, {}))
    shown = capsys.readouterr().out
    assert "2 speed-ups: 4.00× estimated, lowered only" in shown and "0.50× estimated, compiled" in shown


def test_termination_stops_a_search_quietly(tmp_path):
    (tmp_path / "scale.py").write_text(f"{WORKLOAD}N = 0\nKNOBS = {{'N': {list(range(99))}}}\n")
    command = [COMMAND, "evolve", "scale.py", "--from", "scale.py", "--target", "tpu-v6e", "--time", "1h"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as search:
        next(line for line in search.stderr if line.startswith("[1]"))
        descendants = psutil.Process(search.pid).children(recursive=True)
        search.terminate()
        assert (search.wait(60), search.stderr.read()) == (130, "")
    assert [process for process in psutil.wait_procs(descendants, 20)[1] if process.status() != "zombie"] == []
    assert len(maxagent_json("leaderboard", cwd=tmp_path)["candidates"]) >= 1


def test_without_times_a_draft_is_checked_and_nothing_is_bred(tmp_path):
    (tmp_path / "task.py").write_text(WORKLOAD.replace("64", "2"))
    result = maxagent_json("evolve", "task.py", "--target", "h100", "--confirm-time", "0", cwd=tmp_path)
    best = result["best"]
    assert (result["evaluations"], best["operator"], best["verdict"]) == (1, "draft", "correct")
    assert (best["time_ms"], best["kernel_share"], result["beats_baseline"]) == (None, 1, None)
    assert "maxagent measure" in result["stopped_because"]


def test_a_run_with_times_is_not_resumed_where_there_are_none(tmp_path):
    with Store(tmp_path) as store:
        (run,) = add_runs(store, [Plan(name="matmul", target="h100")], None, False, None)
        add(store, run, MOODY_KERNEL, timed(1.0, "measured"))
    with pytest.raises(InputError, match="h100 gives none here"):
        resume(runs=tmp_path)
