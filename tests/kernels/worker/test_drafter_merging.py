"""Products that are chained in one kernel, batches that are folded into rows, and contractions that are split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import assert_same, drafts, drawn, graph_of

from maxagent.kernels.knobs import read_knobs
from maxagent.kernels.worker.drafter import MosaicGpu, Tpu, TracedReference, draft
from maxagent.kernels.worker.drafter.mosaic_gpu.splitting import split_contractions
from maxagent.kernels.worker.drafter.plain import PlainWriter
from maxagent.kernels.worker.drafter.writing import Names


def traced(function, *shapes):
    trace = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    return TracedReference([trace], list("abcd"[: len(shapes)]))


def test_a_chain_adds_up_blocks_of_a_wide_intermediate():
    def function(x, gate, up, down):
        result = (jax.nn.sigmoid(x @ gate) * (x @ up + 1)) @ down / 64
        return result, jax.nn.logsumexp(result, -1)

    inputs = drawn((3, 50, 260), (260, 2060), (260, 2060), (2060, 1030))
    chained = drafts(function, inputs)[0]
    assert chained.summary == "chained matmuls"
    assert_same(chained.source, function, inputs)


@pytest.mark.parametrize(
    "function",
    [lambda x, up, down: (h := x @ up) / h.max(1, keepdims=True) @ down, lambda x, up, down: ((h := x @ up) @ down, h)],
    ids=["it needs whole rows", "it is an output"],
)
def test_an_intermediate_is_not_chained_if(function):
    assert "chained" not in draft(traced(function, (8, 8), (8, 4096), (4096, 8)), Tpu(64))[0].summary


FOLDS = {
    "short sequences": (True, lambda x, w, r: (jnp.tanh(x @ w) * r[..., None]).transpose(1, 0, 2)),
    "a scale for each sequence": (False, lambda x, w, r: x @ w * r[:, :1, None]),
    "positions": (False, lambda x, w, r: x @ w + jnp.arange(50)[:, None, None]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_batches_are_folded_into_rows_unless_they_are_told_apart(name):
    is_folded, function = FOLDS[name]
    inputs = drawn((50, 3, 8), (8, 12), (50, 3))
    source = drafts(function, inputs)[0].source
    assert ("b_count" not in source) == is_folded
    assert_same(source, function, inputs)


@pytest.mark.parametrize(("vmem_mib", "rows"), [(108, 1024), (54, 512)])
def test_whole_rows_start_in_blocks_that_suit_the_vmem(vmem_mib, rows):
    reference = traced(lambda x, w: jax.nn.softmax(x @ w), (4096, 8192), (8192, 8192))
    assert read_knobs(draft(reference, Tpu(vmem_mib))[0].source)[0].value == rows


def test_a_long_contraction_with_few_blocks_is_split_on_a_gpu():
    def function(x, y):
        return jnp.einsum("kbm,bnk->nbm", x, y)

    shapes = (5150, 2, 3), (2, 4, 5150)
    assert draft(traced(function, *shapes), MosaicGpu())[-1].summary == "matmul, with split contractions"
    assert not split_contractions(graph_of(jnp.matmul, [(1024, 8192), (8192, 1024)]))

    graph, inputs = graph_of(function, shapes), drawn(*shapes)
    assert split_contractions(graph)
    body, names = PlainWriter(graph, ["x", "y"], {}, Names("xy")), {"jnp": jnp, "lax": jax.lax}
    exec("\n    ".join(["def split(x, y):", *body.lines, f"return {body.results[0]}"]), names)
    np.testing.assert_allclose(jax.jit(names["split"])(*inputs), np.einsum("kbm,bnk->nbm", *inputs), atol=1e-3)
