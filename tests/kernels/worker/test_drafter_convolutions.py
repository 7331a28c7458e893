"""Drafts of convolutions, run through XLA against their references, and lowered for a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from maxagent.judge import find_target
from maxagent.judge.protocol.task import ShrinkableDimension, Signature, Task
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.entries.drafting import _probe_shapes
from maxagent.judge.worker.jaxpr import jaxprs, rewrites
from maxagent.judge.worker.shrinking.equivalence import is_same_kernel
from maxagent.judge.worker.tpu import rules
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import Tpu, TracedReference, draft

CHANNELS_LAST = "NHWC", "HWIO", "NHWC"


def abstract(shapes, dtype="float32"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def drafted(function, *shape_lists, dtype="float32", vmem_mib=64):
    traces = [jax.make_jaxpr(function)(*abstract(shapes, dtype)) for shapes in shape_lists]
    return draft(TracedReference(traces, list("abc"[: len(shape_lists[0])])), Tpu(vmem_mib))


def workload_of(source, **switches):
    """Set each knob whose name ends with one of the `switches`."""
    knobs = [knob.name for knob in read_knobs(source)]
    values = {knob: value for knob in knobs for name, value in switches.items() if knob.endswith(name)}
    exec(write_knobs(source, values), names := {})
    return names["workload"]


def run(function, inputs):
    return jax.tree.leaves(jax.jit(function)(*inputs))


def convolve(x, w, padding="VALID", strides=None, **options):
    return lax.conv_general_dilated(x, w, strides or (1,) * (x.ndim - 2), padding, **options)


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def residual_block(x, w, b):
    return jax.nn.relu(convolve(x, w, "SAME", dimension_numbers=CHANNELS_LAST) + b) + x


def transposed_by_hand(x, w):
    spread = jnp.zeros((*x.shape[:2], 6, 5, 7), x.dtype).at[:, :, 1::2, ::2, ::2].set(x)
    return normalised(convolve(spread, w, [(1, 1)] * 3), -1)


def group_norm(x, w, scale):
    y = convolve(x, w)
    return jax.nn.logsumexp(y + normalised(y.reshape(len(y), 2, -1), 2).reshape(y.shape) * scale[:, None, None], 1)


def pooled(x, w):
    y = convolve(x, w, [(0, 1), (1, 0), (0, 0)], rhs_dilation=(1, 2, 1))
    return (y - 9).max((2, 3, 4)), jnp.tanh(normalised(y, (1, 2, 3, 4))).mean((2, 3, 4))


CASES = {
    "channels last, with a residual": ("convolution", residual_block, [(3, 5, 6, 8), (3, 2, 8, 8), (8,)]),
    "strides, dilations and cropping": ("convolution", lambda x, w: convolve(x, w, [(-1, 2), (3, -2)], (2, 3), rhs_dilation=(2, 2)), [(2, 3, 39, 14), (4, 3, 2, 3)]),
    "one axis": ("convolution", lambda x, w: jax.nn.softmax(convolve(jnp.pad(x, [(0, 0), (0, 0), (4, 0)]), w, [(-1, 0)]), 1), [(1, 2, 140), (5, 2, 4)]),
    "transposed, with rows that no tap reaches": ("convolution", lambda x, w: convolve(x, w, [(2, 1), (1, 1)], lhs_dilation=(3, 2)), [(2, 2, 18, 4), (3, 2, 2, 3)]),
    "transposed by hand": ("convolution", transposed_by_hand, [(2, 2, 3, 3, 4), (3, 2, 2, 2, 2)]),
    "a group norm": ("convolution", group_norm, [(3, 2, 35, 7), (6, 2, 2, 2), (6,)]),
    "a batch norm": ("convolution, 2 × sweep", lambda x, w: normalised(jnp.tanh(convolve(x, w)), (0, 2, 3)), [(3, 2, 5, 7), (4, 2, 2, 2)]),
    "flat planes": ("convolution", pooled, [(2, 2, 4, 6, 5), (3, 2, 2, 2, 2)]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_draft_computes_its_convolution(name):
    summary, function, shapes = CASES[name]
    kernel_draft = drafted(function, shapes)[0]
    assert kernel_draft.summary == summary
    assert "conv_general_dilated" not in kernel_draft.source and "scatter" not in kernel_draft.source
    assert ("FlatConvolution" in kernel_draft.source) == (name == "flat planes")

    generator = np.random.default_rng(0)
    inputs = [generator.normal(size=shape).astype(np.float32) / 2 for shape in shapes]
    traced = jax.make_jaxpr(workload_of(kernel_draft.source, UNROLL_BANDS=False))(*inputs)
    interpreted = rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True))
    for got, wanted in zip(run(interpreted, inputs), run(function, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, strict=True)


def test_a_draft_is_admitted_for_a_tpu_and_is_the_same_kernel_at_a_smaller_shape():
    def shapes(samples, side):
        return [(samples, 16, side, side), (32, 16, 3, 3), (32,)]

    probes = shapes(8, 128), shapes(4, 128), shapes(3, 128), shapes(8, 96), shapes(8, 64)
    source = drafted(group_norm, *probes, dtype="bfloat16")[0].source
    workload, platform = workload_of(source, BFLOAT16_EPILOGUE=True), find_target("tpu-v6e").platform
    with jaxprs.as_chip(platform):
        full = jax.jit(workload).trace(*abstract(shapes(8, 128), "bfloat16"))
        full.lower(lowering_platforms=("tpu",))
        program = summarise(full.jaxpr)
        rules.enforce(program, platform.chip)
        reduced = summarise(jax.make_jaxpr(workload)(*abstract(shapes(4, 48), "bfloat16")))
    assert is_same_kernel(program, reduced)
    assert program.kernel_shares(program.flops)["memory"] > 0.9


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"feature_group_count": 2}, [(2, 4, 9, 9), (6, 2, 3, 3)]),
        ({}, [(1, 1, 70, 70), (2, 1, 17, 17)]),
        ({}, [(2, 64, 512, 512), (8, 64, 3, 3)]),
    ],
    ids=["grouped", "many taps", "a sample larger than VMEM"],
)
def test_other_convolutions_are_left_to_xla(options, shapes):
    drafts = drafted(lambda x, w: jnp.tanh(convolve(x, w, **options)), shapes)
    assert [kernel_draft.summary for kernel_draft in drafts] == ["rowwise"]


def test_beside_products_a_second_draft_leaves_convolutions_to_xla():
    drafts = drafted(lambda x, w, v: convolve(x, w).mean((2, 3)) @ v, [(4, 8, 20, 20), (8, 8, 3, 3), (8, 300)])
    assert [kernel_draft.summary for kernel_draft in drafts][:2] == ["convolution, matmul", "matmul"]


def test_a_size_that_cannot_shrink_alone_is_traced_with_the_one_that_it_exceeds():
    def dimension(full, sizes, exceeds=()):
        extents = {size: [] for size in sizes}
        return ShrinkableDimension(full=full, extents=extents, costs={}, is_batch=True, exceeds=list(exceeds))

    dimensions = {"side": dimension(128, [96, 64], ["channels"]), "channels": dimension(64, [48, 32])}
    task = Task.model_construct(full=Signature(inputs=[], static_inputs={}, outputs=[]), dimensions=dimensions)
    assert _probe_shapes(task) == [{}, {"side": 96, "channels": 48}, {"side": 64, "channels": 32}, {"channels": 32}]


def test_a_draft_refuses_a_size_at_which_the_same_padding_would_be_another():
    def shapes(side):
        return [(1, 2, side, side), (4, 2, 3, 3)]

    traces = [
        jax.make_jaxpr(lambda x, w: convolve(x, w, "SAME", (2, 2)))(*abstract(shapes(side))) for side in (16, 12, 8)
    ]
    workload = workload_of(draft(TracedReference(traces, ["x", "w"]), Tpu(64))[0].source)
    assert jax.tree.leaves(jax.eval_shape(workload, *abstract(shapes(10))))[0].shape == (1, 4, 5, 5)
    with pytest.raises(ValueError, match="other shapes"):
        jax.eval_shape(workload, *abstract(shapes(9)))
