"""Drafts for `--grad`, whose outputs and gradients are compared with JAX's of the reference."""

import interpreted_drafts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import drawn
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from maxagent.judge.worker.entries.drafting import primitives_of, traced_with_gradients
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import Cpu, Tpu, TracedReference, draft
from maxagent.migration.emitted.support.nn.attention import scaled_dot_product_attention

BACKENDS = {"cpu": Cpu(64), "tpu": Tpu(64)}


def drafts(function, inputs, backend):
    forward = jax.make_jaxpr(function)(*inputs)
    backward = traced_with_gradients(lambda *arrays: [function(*arrays)], inputs, forward.out_avals)
    primitives = primitives_of(forward)
    reference = TracedReference([forward], list("abcdefg"[: len(inputs)]), backward=[backward], primitives=primitives)
    return draft(reference, BACKENDS[backend])


def loaded(source, block=128):
    """With small blocks, so that every loop has several steps."""
    blocks = {knob.name: max(block, min(knob.choices)) for knob in read_knobs(source) if "BLOCK" in knob.name}
    exec(write_knobs(source, blocks), names := {})
    return names["workload"]


def with_gradients(function, inputs, wanted=None):
    wanted = wanted or [number for number, array in enumerate(inputs) if jnp.issubdtype(array.dtype, jnp.floating)]

    def loss(*arrays):
        out = function(*arrays)
        return (out * np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape)).sum(), out

    with pltpu.force_tpu_interpret_mode(True):
        return jax.tree.leaves(jax.jit(jax.grad(loss, wanted, has_aux=True))(*inputs))


def assert_same(kernel, function, inputs, wanted=None, tolerance=1e-4):
    for got, expected in zip(*(with_gradients(f, inputs, wanted) for f in (kernel, function)), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        got, expected = np.float32(got), np.float32(expected)
        np.testing.assert_allclose(got, expected, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def attend(q, k, v, adjust=lambda scores, rows, columns: scores):
    rows, columns = jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2])
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    return jax.nn.softmax(adjust(scores, rows, columns)).astype(v.dtype) @ v


def causal(q, k, v):
    return attend(q, k, v, lambda s, r, c: jnp.where(c <= r, s, -jnp.inf))


def capped_window(q, k, v, slopes, cap):
    return attend(q, k, v, lambda s, r, c: jnp.where(abs(r - c) < 9, cap * jnp.tanh(s / cap) + slopes * (c - r), -1e9))


def layer(x, w, angles):
    q, k, v = (x @ w).reshape(len(x), 3, 2, -1).transpose(1, 2, 0, 3)
    q, k = (array * jnp.cos(angles) + jnp.roll(array, 4, -1) * jnp.sin(angles) for array in (q, k))
    attended = jax.nn.dot_product_attention(*(array.swapaxes(0, 1) for array in (q, k, v)), local_window_size=(5, 0))
    return jnp.tanh(attended.reshape(len(x), -1)) * lax.stop_gradient(x)


def hidden_by_adding(q, k, v):
    return attend(q, k, v, lambda s, r, c: s + jnp.where(c < r - 20, 0, -1e30))


def with_bias(q, k, v, bias):
    return attend(q, k.mT, v, lambda s, *_: s + bias)


def as_in_pytorch(*inputs):
    return scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)


HEADS = drawn(*[(2, 150, 8)] * 3)
BIASED = drawn((2, 140, 8), (2, 8, 130), (130, 4), (140, 130))
PADDED = [*drawn((2, 4, 150, 8), *[(2, 2, 150, 8)] * 2), np.arange(150) >= np.array([0, 20])[:, None, None, None]]
CASES = {
    "a capped window with slopes": ("cpu", capped_window, [*HEADS, drawn((2, 1, 1))[0] / 9, np.float32(0.7)]),
    "grouped heads, and rows that padding leaves empty": ("cpu", as_in_pytorch, PADDED),
    "a layer": ("cpu", layer, drawn((20, 16), (16, 48), (20, 8))),
    "no mask, and a shared bias": ("tpu", with_bias, BIASED),
    "rows that an added mask leaves nothing": ("tpu", hidden_by_adding, HEADS),
}


@pytest.mark.parametrize("name", CASES)
def test_attention_has_its_own_backward_pass(name):
    backend, function, inputs = CASES[name]
    first = drafts(function, inputs, backend)[0]
    assert first.summary == "attention with its backward pass"
    assert ("SKIP_MASKED" in first.source) == ("no mask" not in name)
    assert_same(loaded(first.source), function, inputs)


def test_gradients_in_bfloat16_stay_precise_beside_large_means():
    query, key, value = drawn(*[(128, 8)] * 3)
    inputs = [np.asarray(array, jnp.bfloat16) for array in (8 * query, key + 8, value + 32)]
    (only,) = drafts(causal, inputs, "tpu")
    assert_same(loaded(only.source), lambda *x: jnp.bfloat16(causal(*map(jnp.float32, x))), inputs, tolerance=0.1)


def test_attention_runs_under_vmap_scan_and_remat():
    def stacked(function):
        def step(q, pair):
            return jax.vmap(jax.checkpoint(function))(q, *pair), None

        return lambda q, k, v: lax.scan(step, q, (jnp.stack([k, v]), jnp.stack([v, v])))[0]

    inputs = drawn(*[(2, 40, 8)] * 3)
    kernel = loaded(drafts(causal, [array[0] for array in inputs], "cpu")[0].source)
    assert_same(stacked(kernel), stacked(causal), inputs, wanted=[1])


def test_a_bias_gets_no_gradient_unless_it_is_asked_for():
    kernel = loaded(drafts(with_bias, BIASED, "cpu")[0].source)
    traces = (jax.make_jaxpr(jax.grad(lambda *x: kernel(*x).sum(), number))(*BIASED) for number in (0, 3))
    assert ["f32[2,140,130]" in str(trace) for trace in traces] == [False, True]


def test_pytorchs_attention_is_recognised_without_gradients_too():
    source = draft(TracedReference([jax.make_jaxpr(as_in_pytorch)(*PADDED)], list("abcd")), Tpu(64))[0].source
    assert "Flash attention" in source
    interpreted_drafts.assert_same(source, as_in_pytorch, PADDED, SKIP_MASKED=True)


def test_a_reference_with_its_own_backward_pass_keeps_it():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-9, 9),))
    found = drafts(lambda *x: clipped(causal(*x)), drawn(*[(20, 8)] * 3), "cpu")
    assert all("jnp.minimum(9.0" in kernel_draft.source for kernel_draft in found)


def norm(x, scale, shift):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift


def picked(x, w, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(x @ w), labels[:, None], 1)[:-1]


PARTS = {
    "2 × rowwise": (norm, drawn((2, 150, 40), (40,), (40,))),
    "2 × matmul": (lambda x, w: jax.nn.gelu(x @ w), drawn((2, 20, 16), (16, 24))),
    "2 × matmul, with gathers as sums": (picked, [*drawn((4, 16), (16, 24)), np.int32([0, 23, -2, 24])]),
    "2 × grouped_matmul": (lax.ragged_dot, [*drawn((20, 16), (3, 16, 24)), np.int32([7, 0, 11])]),
}


@pytest.mark.parametrize("summary", PARTS)
def test_a_backward_pass_takes_one_kernel_and_repeats_none_of_the_forward_one(summary):
    function, inputs = PARTS[summary]
    sources = {found.summary: found.source for found in drafts(function, inputs, "tpu")}
    assert_same(loaded(sources[summary]), function, inputs)


LENGTH = 260
ARRAYS = drawn(*[(2, 1, LENGTH, 8)] * 3)
IS_REAL = (
    np.arange(LENGTH) >= np.array([0, 5])[:, None, None, None]
)  # Padding on the left leaves rows that see nothing.
CAUSAL_MASK = np.tri(LENGTH, dtype=bool) & IS_REAL
LOOKS_AHEAD = CAUSAL_MASK.copy()
LOOKS_AHEAD[1, 0, 6, -1] = True


def test_both_passes_are_right_whether_or_not_the_mask_is_causal():
    _, tested = drafts(scaled_dot_product_attention, [*ARRAYS, CAUSAL_MASK], "cpu")[:2]
    assert tested.summary.endswith("with a path for a causal mask")
    for mask in (CAUSAL_MASK, LOOKS_AHEAD):
        assert_same(loaded(tested.source), scaled_dot_product_attention, [*ARRAYS, mask])


def test_a_tpu_gets_that_path_only_if_hidden_scores_have_no_weight():
    def filled_with(fill):
        return lambda q, k, v, mask: jax.nn.softmax(jnp.where(mask, q @ k.mT, fill)) @ v

    def tested(fill):
        found = interpreted_drafts.drafts(filled_with(fill), [*ARRAYS, CAUSAL_MASK])
        return [draft.source for draft in found if "causal" in draft.summary]

    assert not tested(-1e9)  # A row that sees nothing takes the mean of all the values.
    (source,) = tested(-jnp.inf)
    inputs = [[*ARRAYS, mask | np.eye(LENGTH, dtype=bool)] for mask in (CAUSAL_MASK, LOOKS_AHEAD)]
    interpreted_drafts.assert_same(source, filled_with(-jnp.inf), *inputs)
