"""Drafts that compute otherwise than their references: rewritten graphs, running reductions and grouped products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import assert_same, compiled, drafts, drawn, graph_of, with_sizes
from jax import lax

from maxagent.kernels.worker.drafter import CannotDraft
from maxagent.kernels.worker.drafter.algebra import reassociate
from maxagent.kernels.worker.drafter.graph import depth_of
from maxagent.kernels.worker.drafter.scales import move_scales


def pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 7), (1, 5), ((0, 0), (2, 3)))


XW = [(40, 20), (20, 60)]
# Each has the multiplications of its largest product afterwards.
REASSOCIATED = {
    "a mean": (20 * 60, lambda x, w, b, s, r: (r - (x @ w + b) * s / 2 + 1).mean(1), [*XW, (60,), (60,), (40, 1)]),
    "all axes": (20 * 60, lambda x, w: (x @ w).sum(), XW),
    "groups": (20 * 60 * 6, lambda x, w, b: (x @ w + b).reshape(40, 6, 10).mean(2), [*XW, (60,)]),
    "strided groups": (20 * 60 * 10, lambda x, w: (x @ w).reshape(40, 6, 10).sum(1), XW),
    "windows": (20 * 60 * 12, lambda x, w, b: pool(x @ w + b), [*XW, (60,)]),
    "regrouped rows": (60 * 20 * 3, lambda x, w, v: (x @ w).reshape(5, 8, 60) @ v, [*XW, (60, 3)]),
    "linear attention": (2 * 50 * 8 * 8, lambda q, k, v: (q @ k.mT / 3) @ v, [(2, 50, 8)] * 3),
}  # fmt: skip


@pytest.mark.parametrize("name", REASSOCIATED)
def test_a_linear_map_moves_across_a_product(name):
    largest, function, shapes = REASSOCIATED[name]
    graph = graph_of(function, shapes)
    assert reassociate(graph)
    assert largest == max(node.elements * depth_of(node).full for node in graph.nodes() if node.op == "dot_general")
    inputs = drawn(*shapes)
    assert_same(next(d.source for d in drafts(function, inputs) if "reassociated" in d.summary), function, inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jnp.tanh(x @ w).sum(1),
        lambda x, w: (1 / (x @ w)).sum(1),
        lambda x, w: ((x @ w) * (x @ w)).sum(1),
        lambda x, w: (x @ w).astype(jnp.float8_e4m3fn).astype(jnp.float32).sum(1),
        lambda x, w: x @ w - (x @ w).mean(1, keepdims=True),
    ],
    ids=["not linear", "a divisor", "a square", "quantised", "needed anyway"],
)
def test_a_sum_stays_where_moving_it_would_be_wrong_or_save_nothing(function):
    assert not reassociate(graph_of(function, XW))


def test_a_moved_mean_does_not_overflow_float16():
    def function(x, w):
        return (x @ w).mean(1)

    inputs = [np.full((40, 20), 0.01, np.float16), np.full((20, 60), 2000, np.float16)]
    assert_same(drafts(function, inputs)[-1].source, function, inputs, tolerance=2e-3)


def test_a_scale_that_moves_to_a_matrix_does_not_overflow_float16():
    def function(x, w, scale, v):
        return (x @ w / scale) @ v

    shapes = (40, 20), (20, 60), (60,), (60, 2)
    inputs = [np.full(shape, value, np.float16) for shape, value in zip(shapes, (0.01, 0.01, 1e-4, 10), strict=True)]
    assert_same(drafts(function, inputs)[-1].source, function, inputs, tolerance=2e-3)


@pytest.mark.parametrize(
    ("scaled_elements", "function", "shapes"),
    [
        (4 * 60, lambda x, w, s: x @ (w * s), [(4, 20), (20, 60), (60,)]),
        (4 * 20, lambda x, w, s: x @ (w / s).T, [(4, 20), (60, 20), (20,)]),
        (40 * 4, lambda x, w, s: s * (x @ w), [(40, 4), (4, 60), (40, 1)]),
    ],
    ids=["to the result", "to the other factor", "from the result"],
)
def test_a_scale_moves_to_the_fewest_elements(scaled_elements, function, shapes):
    graph = graph_of(function, shapes)
    assert move_scales(graph)
    assert [node.elements for node in graph.nodes() if node.op in ("mul", "div")] == [scaled_elements]
    inputs = drawn(*shapes)
    assert_same(drafts(function, inputs)[-1].source, function, inputs)


def test_attention_keeps_its_scale_and_its_softmax():
    assert not move_scales(graph_of(lambda q, k, v: jax.nn.softmax(q @ k.T / 3) @ v, [(64, 8)] * 3))


def soft_loss(logits, labels):
    return -(jax.nn.one_hot(labels, logits.shape[1]) * jax.nn.log_softmax(logits)).sum(1), logits.min(1)


def picked(logits, labels):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)


def masked(logits, labels):
    return jax.nn.logsumexp(jnp.where(jnp.arange(logits.shape[1]) > labels[:, None], logits, -jnp.inf), 1)


@pytest.mark.parametrize("reduce", [soft_loss, picked, masked])
def test_long_rows_are_reduced_block_by_block(reduce):
    def function(x, w, labels):
        return reduce(x @ w, labels)

    x, w = drawn((8, 16), (16, 2100))
    labels = np.array([0, 255, 256, 2099, -1, -100, 2100, 1000], np.int32)
    (source,) = (d.source for d in drafts(function, [x, w, labels]) if "running reductions" in d.summary)
    assert_same(source, function, [x, w, labels], [0 * x, w, labels], [300 * x, np.sort(w), labels])


@pytest.mark.parametrize(
    "reduce",
    [lambda y: y.var(1), lambda y: jax.nn.logsumexp(y, 1, where=y < 1), lambda y: jax.nn.softmax(y).max(1)],
    ids=["a variance", "a maximum of other terms", "a maximum of a softmax"],
)
def test_what_has_no_running_form_keeps_whole_rows(reduce):
    assert drafts(lambda x, w: reduce(x @ w), drawn((8, 16), (16, 2100)))[0].summary == "matmul over whole rows"


def test_the_whole_depth_is_resident_only_if_it_fits():
    inputs = [jax.ShapeDtypeStruct((4096, 8192), jnp.bfloat16), jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)]
    assert "\nBLOCK_K = 8192" in drafts(jnp.matmul, inputs, vmem_mib=108)[0].source
    assert "\nBLOCK_K = 2048" in drafts(jnp.matmul, inputs, vmem_mib=54)[0].source


def test_ragged_dot_takes_empty_groups_and_rows_in_no_group():
    cases = with_sizes(drawn((300, 270), (3, 270, 260)), [100, 30, 170], [0, 300, 0], [128, 0, 5], [0, 0, 0])
    (kernel_draft,) = drafts(lax.ragged_dot, cases[0])
    assert_same(kernel_draft.source, lax.ragged_dot, *cases)


def added_windows(x, w, sizes, counts=jnp.less):
    def turn(out, group):
        start = (jnp.cumsum(sizes) - sizes)[group]
        product = lax.dynamic_slice_in_dim(x, start, 64) @ w[group]
        product = jnp.where(counts(jnp.arange(64)[:, None], sizes[group]), product, 0)
        return lax.dynamic_update_slice_in_dim(out, lax.dynamic_slice_in_dim(out, start, 64) + product, start, 0), None

    return lax.scan(turn, jnp.zeros((len(x) + 64, w.shape[2])), jnp.arange(len(w)))[0][: len(x)]


def overwritten_windows(x, w, sizes):
    def turn(state, group):
        (start, out), (matrix, size) = state, group
        product = lax.dynamic_slice_in_dim(x, start, 64) @ matrix
        merged = jnp.where(jnp.arange(64)[:, None] < size, product, lax.dynamic_slice_in_dim(out, start, 64))
        return (start + size, lax.dynamic_update_slice_in_dim(out, merged, start, 0)), None

    return lax.scan(turn, (0, jnp.zeros((len(x), w.shape[2]))), (w, sizes))[0][1]


@pytest.mark.parametrize("function", [added_windows, overwritten_windows])
def test_a_loop_over_groups_keeps_its_meaning_where_groups_overflow_their_windows(function):
    cases = with_sizes(drawn((200, 16), (4, 16, 24)), [64, 0, 30, 64], [100, 20, 0, 10], [64, 64, 60, 12])
    (kernel_draft,) = drafts(function, cases[0])
    assert kernel_draft.summary == "grouped_matmul"
    assert_same(kernel_draft.source, function, *cases)

    # The regular case is the kernel's work, and not the loop's.
    broken = kernel_draft.source.replace("out_ref, rows, product)", "out_ref, rows, 0 * product)")
    assert not np.any(compiled(broken, cases[0])(*cases[0])[0])


def test_a_loop_that_counts_other_rows_is_no_grouped_product():
    with pytest.raises(CannotDraft):
        drafts(
            lambda *inputs: added_windows(*inputs, counts=jnp.less_equal),
            with_sizes(drawn((200, 16), (4, 16, 24)), [9] * 4)[0],
        )
