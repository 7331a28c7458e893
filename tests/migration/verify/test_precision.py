"""Verification in bfloat16, and the estimate of a TPU's drift."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import HEADER, Snippet, support

import maxagent
from maxagent.migration.output.report_text import precision_summary
from maxagent.migration.protocol.precision_results import PrecisionResults
from maxagent.migration.verify.precision import Precision, compare_bfloat16, worst_of
from maxagent.migration.worker.jax.tpu_rounding import rounded_operands
from maxagent.migration.worker.torch.state import StateCopy
from maxagent.migration.worker.torch.tensors import to_numpy
from maxagent.migration.worker.torch.weights import perturb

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
    found = {one["name"]: one["precision"] for one in result.to_json()["modules"]}
    assert found.pop("Part") is None
    assert [one["bfloat16"] for one in found.values()] == [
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
    modules = {one.name: one for one in maxagent.verify(out).modules}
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


def rounded(array):
    return array.astype(jnp.bfloat16).astype(np.float64)


def test_the_drift_simulation_equals_numpy_on_rounded_operands():
    left, right = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
    inner = jax.jit(jnp.matmul)
    products = [
        jnp.matmul,
        inner,
        lambda a, b: jax.lax.scan(lambda _, row: (None, row @ b), None, a)[1],
        lambda a, b: jax.lax.conv(a[..., None], b.T[..., None], (1,), "VALID")[..., 0],
        lambda a, b: jax.lax.ragged_dot(a, jnp.stack([b, b]), jnp.array([5, 11])),
    ]
    exact = left.astype(np.float64) @ right
    np.testing.assert_allclose(inner(left, right), exact, atol=1e-5)
    with rounded_operands():
        for product in (*products, *map(jax.jit, products)):
            np.testing.assert_allclose(product(left, right), rounded(left) @ rounded(right), atol=1e-5)
        np.testing.assert_allclose(jnp.matmul(left, right, precision="highest"), exact, atol=1e-5)
    np.testing.assert_allclose(inner(left, right), exact, atol=1e-5)


@pytest.mark.parametrize(
    ("theirs", "ours", "verdict", "reason"),
    [
        (1.01, 1.03, "agrees", ""),
        (1.01, 1.04, "differs", "off by 4.0e-02, and in PyTorch by 1.0e-02"),
        (1.0, 1.003, "agrees", ""),
        (1.01, np.nan, "differs", "not finite"),
        (np.inf, 1.0, "unverified", "not finite"),
        (1.5, 0.0, "unverified", "too far off"),
    ],
)
def test_jax_is_held_to_pytorchs_own_error(theirs, ours, verdict, reason):
    exact, torch_arrays, jax_arrays = ({"output": np.array([-np.inf] + [value] * 20)} for value in (1.0, theirs, ours))
    found = compare_bfloat16(exact, PrecisionResults(), torch_arrays, PrecisionResults(), jax_arrays)
    assert found.bfloat16 == verdict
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


def test_a_run_on_a_cast_copy_starts_from_the_earlier_state_and_leaves_no_trace():
    model = torch.nn.BatchNorm1d(2, momentum=1)
    earlier = StateCopy(model, torch.Tensor.bfloat16, lambda one: one.bfloat16() if one.ndim else one)
    model(torch.ones(3, 2))
    with earlier.in_use():
        assert (model.running_mean.tolist(), model.weight.dtype) == ([0, 0], torch.bfloat16)
        model(torch.full((3, 2), 5.0).bfloat16())
    assert (model.running_mean.tolist(), model.weight.dtype) == ([1, 1], torch.float32)


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        ("AvgPool2d(16)", "layer(x + 2)"),
        ("LPPool2d(2, 16)", "layer(x + 2)"),
        ("Upsample(scale_factor=1.7, mode='bilinear')", "layer(x)"),
        ("BatchNorm2d(4)", "layer(x + 20)"),
        ("LSTM(32, 32)", "layer(x[0])[0]"),
        ("Identity()", "F.layer_norm(x, (32,), torch.ones(32), torch.ones(32))"),
        ("Identity()", "F.scaled_dot_product_attention(x * 4, x.flip(2) * 4, x, torch.zeros(32, 32))"),
        ("Identity()", "F.gumbel_softmax(torch.eye(32, dtype=x.dtype) * 64, hard=True)"),
    ],
)
def test_support_layers_lose_no_more_in_bfloat16_than_pytorchs(layer, call):
    snippet = Snippet(f"def build():\n    return nn.{layer}\ndef call(layer, x):\n    return {call}\n")
    torch.manual_seed(0)
    original, x = snippet.torch["build"]().eval(), torch.randn(2, 4, 32, 32)
    perturb(original, constants=True)
    weights = {key: to_numpy(value) for key, value in original.state_dict().items()}
    exact = to_numpy(snippet.torch["call"](original, x))
    theirs = to_numpy(snippet.torch["call"](original.bfloat16(), x.bfloat16()))

    migrated = snippet.migrated()
    model = support.cast_module(migrated["build"]().eval(), jnp.bfloat16)
    support.load_state_dict(model, weights)
    graph, state = nnx.split(model)

    def run(state, x, key):
        draws = {"rngs": nnx.Rngs(key)} if "gumbel" in call else {}
        return migrated["call"](nnx.merge(graph, state), x, **draws)

    strictly = jax.jit(run, compiler_options={"xla_allow_excess_precision": False})
    ours = strictly(state, x.numpy().astype(jnp.bfloat16), jax.random.key(0))
    assert ours.dtype == jnp.bfloat16
    assert np.linalg.norm(np.asarray(ours, np.float32) - exact) <= 1.3 * np.linalg.norm(theirs - exact)
