"""Drafts for Mosaic GPU: each is lowered for CUDA, and interpreted against its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.jaxpr import jax_internals, rewrites
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import CannotDraft, MosaicGpu, TracedReference, draft


def drawn(shapes, dtype):
    generator = np.random.default_rng(0)
    return [(generator.normal(size=shape) / 2).astype(dtype) for shape in shapes]


def drafted(function, inputs):
    """The first draft's summary, and its trace with the smallest blocks, so that every loop has several turns."""
    first = draft(TracedReference([jax.make_jaxpr(function)(*inputs)], list("abcdefg"[: len(inputs)])), MosaicGpu())[0]
    smallest = {knob.name: min(knob.choices) for knob in read_knobs(first.source) if knob.is_numeric}
    exec(write_knobs(first.source, smallest), names := {})
    return first.summary, jax.jit(names["workload"]).trace(*inputs)


def interpreted(traced, inputs):
    mode = jax_internals.gpu_interpreter(detect_races=False)
    plain = rewrites.expanded(traced.jaxpr, lambda call: [rewrites.without_derivative_rules(call)])
    program = rewrites.with_kernels(plain, lambda kernel: rewrites.with_params(kernel, interpret=mode))
    return jax.jit(program)(*inputs)


def attend(q, k, v, bias=0, visible=None):
    scores = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5 + bias
    if visible:
        scores = jnp.where(visible(jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2])), scores, -1e30)
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def causal(q, k, v, bias):
    return attend(q, k.repeat(2, 0), v.repeat(2, 0), bias, lambda row, column: column <= row)


def row_statistics(x, weight, scale):
    scaled = x * scale[:, None]
    centred = scaled - scaled.mean(-1, keepdims=True)
    return centred / jnp.sqrt(jnp.square(centred).sum(-1, keepdims=True)) * weight, scaled.min(-1)


# No block divides these sizes. In float32 the products are TF32's, so the bound on their error is wider.
CASES = {
    "every kind of operand": ("matmul", lambda x, w, b, r, s: jax.nn.relu(x @ w + b) * s[:, None] + r, [(2, 70, 200), (200, 100), (100,), (70, 100), (70,)], jnp.bfloat16, 2e-2),
    "a gate, after a prologue": ("matmul", lambda x, g, u: jnp.triu(jax.nn.silu(2 * x @ g) * (2 * x @ u)), [(70, 100), (100, 80), (100, 80)], np.float32, 4e-3),
    "chunks that overlap": ("rowwise", row_statistics, [(2, 1000), (1000,), (2,)], np.float32, 1e-5),
    "rows shorter than a warpgroup": ("rowwise", lambda x: jax.nn.softmax(x - 9), [(2, 2, 50)], np.float32, 1e-5),
    "a chain": ("rowwise", lambda x, y: jnp.where(jnp.arange(701) > 5, jnp.tanh(x) * y, 1), [(2, 701), (701,)], jnp.bfloat16, 2e-2),
    "causal, grouped and biased": ("attention", causal, [(2, 130, 40), (1, 130, 40), (1, 130, 24), (130, 130)], jnp.bfloat16, 2e-2),
    "unmasked": ("attention", attend, [(20, 32), (140, 32), (140, 48)], np.float32, 4e-3),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_draft_lowers_and_computes_its_reference(name):
    wanted_summary, function, shapes, dtype, bound = CASES[name]
    inputs = drawn(shapes, dtype)
    summary, traced = drafted(function, inputs)
    assert summary == wanted_summary
    traced.lower(lowering_platforms=("cuda",))
    for got, wanted in zip(interpreted(traced, inputs), jax.tree.leaves(jax.jit(function)(*inputs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.float32(got), np.float32(wanted)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound * np.abs(wanted).max())


def test_the_judge_counts_the_products_of_the_blocks_that_a_mask_leaves():
    _, traced = drafted(causal, drawn([(2, 256, 64), (1, 256, 64), (1, 256, 64), (256, 256)], jnp.bfloat16))
    program = summarise(traced.jaxpr)
    heads, blocks, products = 2, 1 + 2 + 3 + 4, 2
    assert (program.matrix_flops, program.blind_spots) == (heads * blocks * products * 2 * 64**3, set())


def every_operation(x):
    unary = "neg abs sign floor ceil square sqrt exp exp2 log log1p tanh sin cos rsqrt erf erfc logistic".split()
    terms = [getattr(lax, name)(x) for name in unary] + [jax.nn.relu(x), jax.nn.silu(x), jax.nn.softplus(x)]
    terms += [x**3, x**-1, x**-2, x**x, lax.rem(x, 2 * x), lax.clamp(x - 1, x / 3, x), jnp.minimum(x, 1)]
    whole = x.astype(jnp.int32)
    condition = ~(x < 1) & (x > 0) | (x <= 2) ^ (x >= 3) | (x == 4) | (x != 5) & jnp.isfinite(x)
    return sum(terms) + jnp.where(condition, x, 0) + (x > 0) + (whole // 3 + whole % 3)


@pytest.mark.parametrize("function", [lambda x, w: every_operation(x), lambda x, w: every_operation(x @ w)])
def test_every_operation_is_lowered_or_left_to_xla(function):
    _, traced = drafted(function, drawn([(2, 128), (128, 64)], np.float32))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_heads_that_overflow_shared_memory_get_two_matmuls():
    summary, traced = drafted(attend, drawn([(64, 1024), (64, 1024), (64, 64)], np.float32))
    assert summary == "2 × matmul"
    traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("shape", [(2**28,), (2**20, 128)])
def test_only_the_last_axis_of_a_grid_is_longer_than_cuda_allows(shape):
    _, traced = drafted(jnp.tanh, [jax.ShapeDtypeStruct(shape, np.float32)])
    (call,) = summarise(traced.jaxpr).kernels
    *outer, last = call.walk.grid.sizes
    assert max(outer) <= 65535 < last


def test_an_exact_product_is_not_given_to_the_tensor_cores():
    with pytest.raises(CannotDraft, match="highest precision"):
        drafted(lambda x, w: jnp.dot(x, w, precision="highest"), drawn([(64, 64), (64, 64)], np.float32))
