"""Drafts for `--grad`, whose outputs and gradients are compared with JAX's of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import drawn
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.worker.entries.drafting import traced_with_gradients
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import Cpu, Tpu, TracedReference, draft
from maxagent.migration.emitted.support.nn.attention import scaled_dot_product_attention

BACKENDS = {"cpu": Cpu(64), "tpu": Tpu(64)}


def drafts(function, inputs, backend):
    forward = jax.make_jaxpr(function)(*inputs)
    backward = traced_with_gradients(lambda *arrays: [function(*arrays)], inputs, forward.out_avals)
    return draft(TracedReference([forward], list("abcdefg"[: len(inputs)]), backward=[backward]), BACKENDS[backend])


def loaded(source, block=128):
    """With small blocks, so that every loop has several steps."""
    blocks = {knob.name: max(block, min(knob.choices)) for knob in read_knobs(source) if "BLOCK" in knob.name}
    exec(write_knobs(source, blocks), names := {})
    return names["workload"]


def with_gradients(function, inputs, wanted=None):
    wanted = wanted or [number for number, array in enumerate(inputs) if jnp.issubdtype(array.dtype, jnp.floating)]

    def loss(*arrays):
        out = function(*arrays)
        return (out * drawn(out.shape)[0]).sum(), out

    with pltpu.force_tpu_interpret_mode(True):
        return jax.tree.leaves(jax.jit(jax.grad(loss, wanted, has_aux=True), compiler_options=QUICK_COMPILE)(*inputs))


def assert_same(kernel, function, inputs, wanted=None, tolerance=1e-4):
    for got, expected in zip(*(with_gradients(f, inputs, wanted) for f in (kernel, function)), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        got, expected = np.float32(got), np.float32(expected)
        np.testing.assert_allclose(got, expected, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def attend(q, k, v, adjust=lambda scores, rows, columns: scores):
    rows, columns = jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2])
    return jax.nn.softmax(adjust(q @ k.mT * q.shape[-1] ** -0.5, rows, columns)) @ v


def causal(q, k, v):
    return attend(q, k, v, lambda s, r, c: jnp.where(c <= r, s, -jnp.inf))


def capped_window(q, k, v, slopes, cap):
    return attend(q, k, v, lambda s, r, c: jnp.where(abs(r - c) < 9, cap * jnp.tanh(s / cap) + slopes * (c - r), -1e9))


def layer(x, w, angles):
    q, k, v = (x @ w).reshape(len(x), 3, 2, -1).transpose(1, 2, 0, 3)
    q, k = (array * jnp.cos(angles) + jnp.roll(array, 4, -1) * jnp.sin(angles) for array in (q, k))
    return jnp.tanh(causal(q, k, v).swapaxes(0, 1).reshape(len(x), -1)) * lax.stop_gradient(x)


HEADS = drawn(*[(2, 150, 8)] * 3)
PADDING = np.arange(150) >= np.array([0, 20])[:, None, None, None]
CASES = {
    "whole blocks in bfloat16": (causal, drawn(*[(256, 8)] * 3, dtype=jnp.bfloat16)),
    "a capped window with slopes": (capped_window, [*HEADS, drawn((2, 1, 1))[0] / 9, np.float32(0.7)]),
    "no mask, and a shared bias": (lambda q, k, v, b: attend(q, k.mT, v, lambda s, *_: s + b), drawn((2, 140, 8), (2, 8, 130), (130, 4), (140, 130))),
    "rows that see nothing": (lambda *x: attend(*x, lambda s, r, c: jnp.where(c < r - 20, s, -1e30)), HEADS),
    "the same, by an added mask": (lambda *x: attend(*x, lambda s, r, c: s + jnp.where(c < r - 20, 0, -1e30)), HEADS),
    "PyTorch's, grouped and padded": (lambda *x: scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True), [*drawn((2, 4, 150, 8), *[(2, 2, 150, 8)] * 2), PADDING]),
    "a layer": (layer, drawn((150, 16), (16, 48), (150, 8))),
}  # fmt: skip


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_attention_has_its_own_backward_pass(name, backend):
    function, inputs = CASES[name]
    first = drafts(function, inputs, backend)[0]
    assert first.summary == "attention with its backward pass"
    assert ("SKIP_MASKED" in first.source) == ("no mask" not in name)
    assert_same(loaded(first.source), function, inputs, tolerance=0.03 if "bfloat16" in name else 1e-4)


def test_attention_gives_only_the_gradients_that_are_asked_for_under_any_transformation():
    def stacked(function):
        def step(q, pair):
            return jax.vmap(jax.checkpoint(function))(q, *pair), None

        return lambda q, k, v: lax.scan(step, q, (jnp.stack([k, v]), jnp.stack([v, v])))[0]

    inputs = drawn(*[(2, 40, 8)] * 3)
    kernel = loaded(drafts(causal, [array[0] for array in inputs], "cpu")[0].source)
    assert_same(stacked(kernel), stacked(causal), inputs, wanted=[1])
    with_bias = loaded(drafts(*CASES["no mask, and a shared bias"], "cpu")[0].source)
    traced = jax.make_jaxpr(jax.grad(lambda *x: with_bias(*x).sum()))(*CASES["no mask, and a shared bias"][1])
    assert "f32[2,140,130]" not in str(traced)
