"""Verification in bfloat16, and the estimate of a TPU's drift."""

import numpy as np
import pytest
from parity import HEADER

import maxagent
from maxagent.migration.output.report_text import precision_summary
from maxagent.migration.protocol.precision_results import PrecisionResults
from maxagent.migration.verify.precision import Precision, compare_bfloat16, worst_of

SOURCE = """
class Part(nn.Linear):
    pass
class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = Part(32, 8)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
    def forward(self, x):
        self.calls += 1
        return self.part(x) * self.calls
class Upcast(nn.Module):
    def forward(self, x):
        return ((x.float() + 100) - 100).to(x.dtype)
class Promoted(nn.Module):
    def forward(self, x):
        return x * torch.ones(32, dtype=x.dtype)
class Refused(nn.Module):
    def forward(self, x):
        return x @ torch.ones(32, 2)
class Crashing(nn.Module):
    def forward(self, x):
        return x * 7
class Training(nn.Module):
    def forward(self, x):
        return x + torch.zeros(32, dtype=x.dtype) if self.training else x
"""
EXAMPLES = """
from net import *
def examples():
    for model in Crashing(), Sound(), Upcast(), Promoted(), Refused(), Training():
        yield model, (torch.randn(32, 32),), {}
"""
FAULTS = {
    "x.astype(jnp.float32) + 100": "x + 100",
    "jnp.ones(32, dtype=x.dtype)": "jnp.ones(32)",
    "jnp.zeros(32, dtype=x.dtype)": "jnp.zeros(32)",
    "x * 7": "x * 7 if x.dtype == jnp.float32 else __import__('os')._exit(1)",
}


def test_faults_that_only_bfloat16_shows_are_mismatches(tmp_path):
    (tmp_path / "net.py").write_text(HEADER + SOURCE)
    (tmp_path / "examples.py").write_text(EXAMPLES)
    out, runs = tmp_path / "out", tmp_path / "runs"
    result = maxagent.migrate(tmp_path / "net.py", out, examples=tmp_path / "examples.py", runs=runs)
    found = {module["name"]: module["precision"] for module in result.to_json()["modules"]}
    assert found.pop("Part") is None
    assert [precision["bfloat16"] for precision in found.values()] == [
        "agrees",
        "agrees",
        "agrees",
        "unverified",
        "agrees",
        "agrees",
    ]
    assert "PyTorch refuses it" in found["Refused"]["reason"]
    assert all(1e-3 < found["Sound"][key] < 1e-2 for key in ("jax_error", "torch_error", "estimated_tpu_drift"))
    assert found["Refused"]["estimated_tpu_drift"] > 1e-4 > found["Promoted"]["estimated_tpu_drift"]
    assert "| net.py | Sound | agrees | " in (out / "MIGRATION.md").read_text()
    assert "5 agree, 1 unverified. Estimated drift" in precision_summary(result)

    code = (out / "net.py").read_text()
    for old, new in FAULTS.items():
        assert old in code
        code = code.replace(old, new)
    (out / "net.py").write_text(code)
    modules = {module.name: module for module in maxagent.verify(out, mesh=None).modules}
    assert [name for name, module in modules.items() if module.status != "verified"] == [
        "Upcast",
        "Promoted",
        "Training",
    ]
    assert "in bfloat16, in train mode, output is float32" in modules["Training"].reason
    assert (modules["Upcast"].status, modules["Upcast"].precision.bfloat16) == ("mismatch", "differs")
    assert modules["Sound"].precision.bfloat16 == "agrees"
    assert "in bfloat16, output is off by" in modules["Upcast"].reason
    assert "in bfloat16, output is float32, and in PyTorch bfloat16" in modules["Promoted"].reason
    assert modules["Crashing"].precision == Precision("unverified", "the run did not finish")
    assert "not compared in bfloat16, where JAX exited with status 1" in modules["Crashing"].reason


@pytest.mark.parametrize(
    ("theirs", "ours", "agreement", "reason"),
    [
        (1.01, 1.03, "agrees", ""),
        (1.01, 1.04, "differs", "off by 4.0e-02, and in PyTorch by 1.0e-02"),
        (1.0, 1.003, "agrees", ""),
        (1.01, np.nan, "differs", "not finite"),
        (np.inf, 1.0, "unverified", "not finite"),
        (1.5, 0.0, "unverified", "too far off"),
    ],
)
def test_jax_is_held_to_pytorchs_own_error(theirs, ours, agreement, reason):
    exact, torch_arrays, jax_arrays = ({"output": np.array([-np.inf] + [value] * 20)} for value in (1.0, theirs, ours))
    found = compare_bfloat16(exact, PrecisionResults(), torch_arrays, PrecisionResults(), jax_arrays)
    assert found.bfloat16 == agreement
    assert reason in found.reason


def test_a_mask_does_not_hide_the_other_values_in_bfloat16():
    exact, torch_arrays, jax_arrays = (
        {"output": np.array([mask] * 20 + [value] * 20)}
        for mask, value in ((-1e9, 1.0), (-0.998e9, 1.002), (-0.998e9, 1.1))
    )
    assert (
        compare_bfloat16(exact, PrecisionResults(), torch_arrays, PrecisionResults(), jax_arrays).bfloat16 == "differs"
    )
    assert (
        compare_bfloat16(exact, PrecisionResults(), torch_arrays, PrecisionResults(), torch_arrays).bfloat16 == "agrees"
    )


def test_a_class_takes_the_worst_of_its_examples():
    found = [Precision("unverified", "", None, None, 0.5), Precision("differs", "why", 0.1, 0.01, 0.2)]
    assert worst_of([Precision("agrees", "", 0.3, 0.3), *found]) == Precision("differs", "why", 0.1, 0.01, 0.5)
