"""Mixtures of experts that are drafted for the chosen experts alone, and grouped products with epilogues."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import assert_same, drafts, drawn, graph_of, with_sizes
from jax import lax

from maxagent.kernels.worker.drafter import Tpu, TracedReference, draft
from maxagent.kernels.worker.drafter.routing import route

TOKENS, EXPERTS, HIDDEN, WIDTH = 150, 6, 12, 20
SHAPES = [(TOKENS, HIDDEN), (HIDDEN, EXPERTS), (EXPERTS, HIDDEN, WIDTH), (EXPERTS, WIDTH, HIDDEN), (EXPERTS, WIDTH)]


def top(x, router, k=2):
    scores, chosen = lax.top_k(x @ router, k)
    return jax.nn.softmax(scores), chosen


def hidden(x, up, bias):
    return jax.nn.relu(jnp.einsum("...d,edm->...em", x, up) + bias)


def every_expert(x, up, down, bias):
    return jnp.einsum("...em,emd->...ed", hidden(x, up, bias), down)


def one_hot_sums(x, router, up, down, bias):
    x = x.reshape(2, -1, x.shape[-1])
    scores, chosen = top(x, router)
    weights = (jax.nn.one_hot(chosen, len(up)) * scores[..., None]).sum(2)
    gated = hidden(x, up, bias) * jnp.einsum("bsd,emd->bsem", x, down)
    return jnp.einsum("bsed,bse->bsd", jnp.einsum("bsem,emd->bsed", gated, down), weights)


def scattered_before_the_last_product(x, router, up, down, bias):
    scores, chosen = top(x, router, 3)
    repeated = chosen // 2 * 7 - 2  # Some repeat, some count from the end and some are out of range.
    weights = jnp.zeros((len(x), len(up))).at[jnp.arange(len(x))[:, None], repeated].add(scores)
    return jnp.einsum("tem,emd->td", hidden(x, up, bias) * weights[..., None], down)


def picked(x, router, up, down, bias):
    def expert(up, down):
        gate, value = jnp.split(x @ up, 2, axis=-1)
        gated = jnp.tanh(gate) * value
        return (gated - gated.mean(-1, keepdims=True))[:, 1:] @ down[: WIDTH // 2 - 1]

    scores, chosen = top(x, router)
    results = jax.vmap(expert, out_axes=1)(up, down)
    return (jnp.take_along_axis(results, chosen[..., None] + 1, 1, fill_value=3.0) * scores[..., None]).sum(1)


def masked_top_1(x, router, up, down, bias):
    is_chosen = (x @ router).argmax(-1)[:, None] == jnp.arange(len(up))
    return jnp.where(is_chosen[..., None], every_expert(x, up, down, bias), 0).sum(1)


@pytest.mark.parametrize("function", [one_hot_sums, scattered_before_the_last_product, picked, masked_top_1])
def test_a_routed_draft_equals_its_reference_on_ties_and_any_skew(function):
    x, router, *experts = inputs = drawn(*SHAPES)
    routed = drafts(function, inputs)[-1]
    assert routed.summary == "2 × grouped_matmul, routed"  # The router's product is in no kernel.
    all_tied, some_tied = np.zeros_like(router), router[:, [0, 1, 1, 1, 4, 0]]
    assert_same(routed.source, function, inputs, [x, all_tied, *experts], [x, some_tied, *experts])


def mixed_by(weights_of):
    return lambda x, router, *experts: (every_expert(x, *experts) * weights_of(x @ router)[..., None]).sum(1)


def is_top(scores, k=2):
    return jax.nn.one_hot(lax.top_k(scores, k)[1], EXPERTS).sum(1) > 0


def set_at(rows, scores, fill=0.0):
    values, chosen = lax.top_k(scores, 2)
    return jnp.full_like(scores, fill).at[rows, chosen].set(values)


def rows():
    return jnp.arange(TOKENS)[:, None]


# Each has the number of experts that are multiplied for a token, or None if no bound holds.
WEIGHTS = {
    "a masked softmax": (2, lambda s: jax.nn.softmax(jnp.where(is_top(s), s, -jnp.inf))),
    "renormalised": (2, lambda s: (kept := jnp.exp(s) * is_top(s)) / kept.sum(1, keepdims=True)),
    "ranks": (3, lambda s: jnp.where(jnp.argsort(jnp.argsort(-s)) < 3, s, 0)),
    "an einsum": (2, lambda s: jnp.einsum("tk,tke->te", s[:, :2], jax.nn.one_hot(lax.top_k(s, 2)[1], EXPERTS))),
    "put_along_axis": (2, lambda s: jnp.put_along_axis(jnp.zeros_like(s), *lax.top_k(s, 2)[::-1], 1, inplace=False)),
    "scattered scores": (2, lambda s: jax.nn.softmax(set_at(rows(), s, -jnp.inf))),
    "two routings": (3, lambda s: s * is_top(s) + is_top(-s, 1)),
    "a threshold, which ties pass": (None, lambda s: jnp.where(s >= lax.top_k(s, 2)[0][:, -1:], s, 0)),
    "a softmax of zeros": (None, lambda s: jax.nn.softmax(set_at(rows(), s))),
    "rows that are shared": (None, lambda s: set_at(rows() // 2, s)),
    "the others": (None, lambda s: jnp.where(is_top(s), 0, s)),
    "a floor": (None, lambda s: s * is_top(s) + 0.01),
    "experts that choose tokens": (None, lambda s: s * (jnp.argsort(jnp.argsort(-s, 0), 0) < 2)),
}  # fmt: skip


@pytest.mark.parametrize("name", WEIGHTS)
def test_only_weights_that_are_surely_sparse_are_routed(name):
    count, weights_of = WEIGHTS[name]
    graph = graph_of(mixed_by(weights_of), SHAPES)
    route(graph)
    pairs = [node.shape[0].full for node in graph.nodes() if "groups" in node.params]
    assert pairs == ([count * TOKENS] * 2 if count else [])


def test_experts_whose_every_result_is_needed_are_not_routed():
    def function(x, router, *experts):
        results = every_expert(x, *experts)
        return (results * is_top(x @ router)[..., None]).sum(1), results.std()

    assert not route(graph_of(function, SHAPES))


def test_a_routed_draft_follows_the_tokens_and_fixes_the_experts():
    def function(x, router, up):
        return jnp.einsum("td,edm->etm", x, up)[top(x, router)[1], jnp.arange(len(x))[:, None]]

    def inputs(tokens, experts):
        return drawn((tokens, HIDDEN), (HIDDEN, experts), (experts, HIDDEN, WIDTH))

    traces = [jax.make_jaxpr(function)(*inputs(*sizes)) for sizes in [(64, 8), (32, 8), (48, 8), (64, 4)]]
    source = draft(TracedReference(traces, ["x", "router", "up"]), Tpu(64))[-1].source
    assert_same(source, function, inputs(7, 8))
    with pytest.raises(ValueError, match="drafted for other shapes"):
        assert_same(source, function, inputs(64, 4))


def test_ragged_products_that_gate_each_other_share_a_kernel():
    def function(x, gate, up, bias, sizes):
        gated = jax.nn.sigmoid(lax.ragged_dot(2 * x, gate, sizes) + bias) * (lax.ragged_dot(x, up.mT, sizes) + 1)
        return gated, (gated * lax.ragged_dot(x, gate, sizes[::-1])).T

    shapes = (300, 270), (3, 270, 20), (3, 20, 270), (20,)
    cases = with_sizes(drawn(*shapes), [100, 30, 170], [128, 0, 5], [0, 0, 0])
    (kernel_draft,) = drafts(function, cases[0])
    assert kernel_draft.summary == "2 × grouped_matmul"  # The third product has other groups.
    assert_same(kernel_draft.source, function, *cases)
