"""Jobs that are left alone: several workloads, kills, a full disk, and a cluster that loses a node."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
from command import COMMAND, ROOT, assert_refused, installed, maxagent, maxagent_json

from maxagent import sandbox
from maxagent.runs import Store

INPUTS = "import jax\ndef create_inputs():\n    return jax.random.normal(jax.random.key(0), (64, 256))\n"
DOUBLING = f"{INPUTS}N = 0\nKNOBS = {{'N': {list(range(99))}}}\ndef workload(x):\n    return 2 * x\n"
# After the kill, no run has more than one evaluation left, so Ray starts only once.
JOB = """
evaluations = 1
workload = [{name = "norm.py", evaluations = 2, grad = true}, {name = "sort.py"}, {name = "chain.py"}]
"""


def sources(folder):
    with Store(folder) as store:
        return [
            [candidate.source for candidate in store.candidates(run)]
            for run in store.runs_of_job(store.search_run(None))
        ]


def test_a_killed_job_of_drafted_workloads_goes_on_where_it_was(tmp_path):
    bodies = {"norm": "jax.nn.softmax(x)", "sort": "jax.numpy.sort(x)", "chain": "jax.nn.relu(x) * x"}
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(f"{INPUTS}def workload(x):\n    return {body}\n")
    (tmp_path / "job.toml").write_text(JOB)
    command = [COMMAND, "evolve", "job.toml"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if line.startswith("[1/2]"))
        descendants = psutil.Process(job.pid).children(recursive=True)
        job.kill()
    assert [process for process in psutil.wait_procs(descendants, 30)[1] if process.status() != "zombie"] == []
    before = sources(tmp_path / "runs")[0]

    resumed = maxagent_json("evolve", "--resume", cwd=tmp_path, status=1)
    after = sources(tmp_path / "runs")
    assert before and after[0][: len(before)] == before and [len(set(each)) for each in after] == [2, 0, 1]
    assert [(run["best"]["verdict"], run["best"]["confirmed"]) for run in resumed["runs"]] == [("correct", True)] * 2
    assert "custom_vjp" in after[0][0]
    (reason,) = resumed["failures"].values()
    assert "No kernel can be drafted" in reason and "--from" in reason


def test_only_abandoned_scratch_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (abandoned := tmp_path / "maxagent-abcd1234.tmp").mkdir()
    with sandbox.scratch_folder() as in_use:
        for folder in (abandoned, in_use):
            os.utime(folder, (0, 0))
        sandbox.remove_abandoned_scratch()
        assert list(tmp_path.iterdir()) == [in_use]


def can_mount():
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace for a small disk")
def test_a_full_disk_stops_the_job_and_loses_nothing(tmp_path):
    (tmp_path / "double.py").write_text(DOUBLING)
    (tmp_path / "runs").mkdir()
    script = """
        mount -t tmpfs -o size=1m none runs
        "$0" evolve double.py --from double.py --target tpu-v6e --confirm-time 0 --evaluations 1 && cat /dev/zero > runs/filler
        "$0" evolve --resume --evaluations 2 2> stopped; echo $? > status
        rm runs/filler && "$0" evolve --resume --evaluations 2
    """
    finished = installed(cwd=tmp_path, prefix=("unshare", "-rm", "sh", "-c", script))
    assert (tmp_path / "status").read_text() == "2\n" and "free some space" in (tmp_path / "stopped").read_text()
    assert finished.returncode == 0 and "Stopped after 2 evaluations" in finished.stdout


def test_a_job_survives_the_loss_of_a_clusters_node(tmp_path):
    finished = subprocess.run(
        [sys.executable, ROOT / "evals/kernels/overnight.py", "cluster", "4"],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert "4 evaluations, 4 of them different and 4 correct" in finished.stdout, finished.stdout + finished.stderr


def test_an_address_that_is_no_address_is_refused(tmp_path):
    (tmp_path / "double.py").write_text(DOUBLING)
    assert_refused(
        maxagent("evolve", "double.py", "--from", "double.py", "--ray-address", "nonsense", cwd=tmp_path), "HOST:PORT"
    )
