"""Exports, run by a Python that cannot import maxagent."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from command import assert_refused, maxagent, maxagent_json
from judging import kernel, needs_flydsl
from repositories import LAYERS, write_files
from stores import WORKLOAD, add, start_run, timed

import maxagent as api
from maxagent.judge import find_target, read_kernel
from maxagent.kernels.imports.record import imported_files
from maxagent.kernels.workload import Workload, load_workload
from maxagent.runs import Store
from maxagent.tested_versions import TESTED_VERSIONS

TPU = find_target("tpu-v6e")
FLOORED = kernel("workload = lambda x, factor: by_rows(lambda rows: jnp.tanh(rows) * factor, x, 32)")


def without_maxagent(folder, *arguments):
    """`-S` skips the path file through which the checkout is installed."""
    environment = {
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "HOME": str(folder),
        "XLA_FLAGS": os.environ["XLA_FLAGS"],
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    return subprocess.run(
        [sys.executable, "-S", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def assert_its_test_says(folder, summary):
    finished = without_maxagent(folder, "-m", "pytest", "-q")
    assert summary in finished.stdout.splitlines()[-1], finished.stdout[-3000:] + finished.stderr


def test_a_checked_kernel_ships_with_a_gradient_a_guard_and_a_benchmark(tmp_path):
    (tmp_path / "task.py").write_text(WORKLOAD.replace("4096", "64"))
    (tmp_path / "mine.py").write_text(FLOORED)
    checked = maxagent_json("check", tmp_path / "task.py", tmp_path / "mine.py", "--target", "cpu", cwd=tmp_path)
    board, out = maxagent_json("leaderboard", cwd=tmp_path), tmp_path / "my export"
    assert maxagent_json("export", board["run"], "-o", out, cwd=tmp_path)["candidate"]["id"] == board["winner"]
    assert "No module named 'maxagent'" in without_maxagent(out, "-c", "import maxagent").stderr
    assert_its_test_says(out, "3 passed")
    benchmarked = without_maxagent(out, "benchmark.py", "--seconds", "0.1").stdout
    assert "speed-up" in benchmarked and f"the record of {checked['speedup']:.2f}x" in benchmarked
    provenance = json.loads((out / "provenance.json").read_text())
    assert provenance["result"]["verdict"] == "correct" and "check reference.py evolved.py" in provenance["reproduce"]
    assert [file.name for file in out.glob("*.*") if file.is_file() and tmp_path.name in file.read_text()] == []

    use = "import jax, kernel; draw = lambda rows: jax.random.normal(jax.random.key(0), (rows, 128)); "
    use += "kernel.allow(draw(96), 3.0); print(jax.vmap(lambda x: kernel.workload(x, 3.0))(draw(96)[None])['scaled'].shape); "
    finished = without_maxagent(out, "-c", use + "kernel.allow(draw(40), 3.0)")
    assert (
        finished.stdout == "(1, 96, 128)\n"
        and "cannot take (float32[40, 128], 3.0): output 0 differs" in finished.stderr
    )

    (out / "evolved.py").write_text(FLOORED.replace("tanh", "sin"))
    assert_its_test_says(out, "2 errors")
    assert_refused(maxagent("export", board["run"], "-o", out, cwd=tmp_path), "--force")
    assert "sin" in (out / "evolved.py").read_text()


@pytest.mark.parametrize(
    ("name", "target", "shape", "grad", "sizes", "summary"),
    [
        ("grouped-matmul", "tpu-v6e", "2048x3x256x256", False, {"CONFIG[rows]": 512}, "3 passed"),
        ("token-logprobs", "tpu-v6e", "256x128x512", True, {}, "3 passed"),
        ("attention", "h100", "1x128x64", False, {}, "3 passed"),
        pytest.param("matmul", "mi300x", "64x64x64", False, {}, "1 passed, 2 skipped", marks=needs_flydsl),
    ],
)
def test_a_seed_for_an_absent_chip_passes_its_own_test(tmp_path, name, target, shape, grad, sizes, summary):
    workload = load_workload(name, {"h": "gpu", "m": "amd", "t": "tpu"}[target[0]], shape, grad=grad)
    with Store(tmp_path) as store:
        candidate = add(
            store, start_run(store, target, workload), workload.seed_source, timed(1.0, checked_sizes=[sizes])
        )
    assert "estimate" in api.export(candidate.id, tmp_path / "out", runs=tmp_path).notes[0]
    assert_its_test_says(tmp_path / "out", summary)
    if grad:  # The refusal is the same for all, and this benchmark has the most code.
        assert "Run this on the device" in without_maxagent(tmp_path / "out", "benchmark.py").stderr


def test_an_export_says_that_it_was_only_lowered_until_a_device_has_run_it(tmp_path):
    def exported():
        out = api.export(candidate.id, tmp_path / "out", force=True, runs=tmp_path).out
        return {file.name: file.read_text("latin-1") for file in out.iterdir()}

    source = f"# coding: latin-1\n# Café\n{FLOORED}"
    with Store(tmp_path) as store:
        candidate = add(store, start_run(store, "tpu-v6e"), source, timed(4.9, basis="lowered"))
        before = exported()
        (tmp_path / "mine.md").write_text("mine")
        (tmp_path / "out/README.md").unlink()
        (tmp_path / "out/README.md").symlink_to(tmp_path / "mine.md")
        store.standings.add_measurement(candidate.id, timed(1.5, "measured"))
    after = exported()
    assert after["evolved.py"] == candidate.path.read_text("latin-1") == source
    assert (tmp_path / "mine.md").read_text() == "mine"
    for name in ("README.md", "kernel.py"):
        assert "4.9 ms estimated, lowered only" in before[name] and "1.5 ms measured" in after[name]
    assert "4.9, 'estimated, lowered only'" in before["benchmark.py"] and "1.5, 'measured'" in after["benchmark.py"]
    assert "may refuse it" in before["README.md"] and "lowered" not in after["README.md"]
    assert f"jax=={TESTED_VERSIONS['jax']}" in before["requirements-jax.txt"].split()


def test_an_export_keeps_its_imports_apart_from_the_programs_and_takes_pytrees(tmp_path):
    root, out = write_files(tmp_path / "repository", LAYERS), tmp_path / "out"
    workload, source = load_workload(root / "layers/task.py", "tpu"), read_kernel(root / "layers/fast.py", TPU)
    with Store(tmp_path) as store:
        candidate = add(store, start_run(store, workload=workload, target=TPU.name), source, timed(1.0))
    api.export(candidate.id, out, runs=tmp_path)
    assert imported_files(read_kernel(out / "evolved.py", TPU)).items() >= imported_files(source).items()

    write_files(out, {"layers/__init__.py": "", "layers/kernel.py": "FACTOR = 'the program has changed it'"})
    script = """
import dataclasses, kernel, layers.kernel
data, weights = kernel.reference.create_inputs()
assert kernel.kernel_for(data, weights) == "evolved" and "changed" in layers.kernel.FACTOR
assert kernel.kernel_for(data, dataclasses.replace(weights, power=2)) is None
assert abs(kernel.workload(data, weights)["out"] - 6 * data["pair"].total() * weights.scale).max() < 1e-4

import importlib, pathlib
copy = pathlib.Path("imported/layers/kernel.py")  # As when another export replaces this one.
copy.write_text(copy.read_text().replace("FACTOR = 2", "FACTOR = 20"))
importlib.reload(kernel)
data, weights = kernel.reference.create_inputs()
assert abs(kernel.workload(data, weights)["out"] - 60 * data["pair"].total() * weights.scale).max() < 1e-3
"""
    finished = without_maxagent(out, "-c", script)
    assert finished.returncode == 0, finished.stderr


def test_users_text_does_not_become_code(tmp_path):
    text = '"""\nraise SystemExit(3) # {{ 7 * 7 }}'
    source = f"import jax\ncreate_inputs = lambda: (jax.random.normal(jax.random.key(0), (8,)), {text!r})\nworkload = lambda x, _: 2 * x"
    with Store(tmp_path) as store:
        candidate = add(
            store,
            start_run(store, workload=Workload(text, source)),
            "workload = lambda x: x + x",
            timed(1.0),
            note=text,
        )
    api.export(candidate.id, tmp_path / "out", runs=tmp_path)
    assert_its_test_says(tmp_path / "out", "3 passed")
