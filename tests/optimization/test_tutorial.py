"""The commands of the tutorial. Whether a kernel is faster is left to `evals/`."""

import re
import shlex
import shutil

import pytest
from command import ROOT, maxagent, maxagent_json

TUTORIAL = re.findall(r"(?m)^maxagent (.*)", (ROOT / "docs/optimize.md").read_text())
TOKENS = 1024  # As in the tutorial. With fewer, a busy machine can hide that attention is a hot spot.


def test_the_tutorial(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    migrate, profile, optimize, verify = map(shlex.split, TUTORIAL)
    maxagent_json(*migrate, "--no-verify", cwd=tmp_path)  # The last command verifies it.
    found = maxagent_json(*profile, "--stablehlo", "model.mlir", cwd=tmp_path)
    attention = next(spot for spot in found["hot_spots"] if spot["kind"] == "attention")
    assert (attention["file"], attention["calls"], attention["modules"]) == (
        "model.py",
        2,
        ["blocks.0.1", "blocks.2.1"],
    )
    assert attention["flops"] > 2 * 4 * TOKENS**2 * 128 and found["peak_memory_bytes"] > 4 * 4 * TOKENS**2
    assert sum(fusion["share"] for fusion in found["fusions"]) == pytest.approx(1)
    assert "stablehlo.dot_general" in (tmp_path / "model.mlir").read_text()

    finished = maxagent(*optimize, cwd=tmp_path)
    assert re.search("as fast|no kernel beats XLA", finished.stdout), finished.stdout + finished.stderr
    is_patched = "fast_kernels" in (tmp_path / "tiny_lm_jax/model.py").read_text()
    assert is_patched == (finished.returncode == 0) == (tmp_path / "tiny_lm_jax.patch").exists()
    assert {module["status"] for module in maxagent_json(*verify, cwd=tmp_path)["modules"]} == {"verified"}
