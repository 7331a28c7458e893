"""Which sizes and batches a hot spot's kernel may stand in for, and the inputs that its workload draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxagent.optimization.protocol.profiles import SourceSite
from maxagent.optimization.worker.coverage import OtherGradient, cover
from maxagent.optimization.worker.draws import draw_like
from maxagent.optimization.worker.resizing import RegionAt
from maxagent.optimization.worker.workloads import RegionInput

SITE = SourceSite(file="net.py", span=(1, 0, 1, 9), is_method=False, owner="Net")


def coverage_of(code, batch, rows_per_sample=1, **options):
    def region_at(batch, length):
        traces = []
        x = np.ones((batch * rows_per_sample, length, 4), "f")
        jax.eval_shape(lambda x: traces.append(jax.make_jaxpr(lambda: code(x))()), x)
        return RegionAt(batch, length, traces[0])

    points = [(batch, 32), (batch, 8), (batch, 19), (1, 32), (1, 8), (1, 19), (3, 8), (2, 19), (5, 25)]
    traces = [region_at(*point) for point in dict.fromkeys(points)]
    return cover(SITE, [RegionInput(None, False)], traces, **options)[1]


def within_capacity(x):
    """Drops the tokens of a kind after the first three quarters of the batch, which random tokens never reach."""
    kinds = jax.nn.one_hot(x.argmax(-1), 4).reshape(-1, 4)
    ranks = (kinds.cumsum(0) * kinds).sum(-1).reshape(x.shape[:2])
    return x * (4 * ranks <= 3 * ranks.size)[..., None]


@pytest.mark.parametrize(
    ("code", "batch", "sizes"),
    [
        (lambda x: x @ x.mT @ x / x.shape[1], 1, "any batch, length 8..32"),
        (lambda x: x - x.mean((0, 1)), 4, "batch 1..4, length 8..32"),
        (within_capacity, 4, "batch 1..4, length 8..32"),
        (lambda x: jnp.sin(x) if len(x) > 1 else jnp.cos(x), 1, "batch 1..1, length 8..32"),
        (lambda x: jnp.sin(x) if x.shape[1] > 10 else jnp.cos(x), 2, "any batch, length 19..32"),
        (lambda x: x * (x.shape[1] + 0.01) ** -1, 4, "any batch"),
    ],
    ids=[
        "independent",
        "batch statistic",
        "shared capacity",
        "other code for a batch",
        "other code if short",
        "no formula",
    ],
)
def test_only_what_gives_the_workloads_results_is_covered(code, batch, sizes):
    assert coverage_of(code, batch).describe() == sizes


def test_a_piece_holds_all_the_heads_of_a_sample():
    coverage = coverage_of(lambda x: x * (jnp.arange(len(x)) % 3)[:, None, None], 4, rows_per_sample=3)
    assert coverage.describe() == "batch 3..12 in steps of 3 or a multiple, length 8..32"


def test_code_whose_gradient_a_workload_cannot_hold_is_not_trained_by_a_kernel():
    assert coverage_of(jax.nn.softmax, 1, train=True)  # It stops a gradient that is zero anyway.
    with pytest.raises(OtherGradient):
        coverage_of(lambda x: x * jax.lax.stop_gradient(x), 1, train=True)


def test_a_large_step_on_the_way_is_left_to_the_plain_code():
    def attention(x):
        weights = jax.nn.softmax(x @ x.mT)
        return weights, weights @ x

    assert coverage_of(attention, 1).outputs == [1]


def drawn_like(array, **sizes):
    code = draw_like(array.dtype, ["rows", "columns"][: array.ndim], array, {12: "tokens", 8: "experts"})
    return np.asarray(eval(code, {"jax": jax, "jnp": jnp, "keys": iter([jax.random.key(0)]), **sizes}))


def test_masks_and_integers_are_drawn_in_the_models_pattern_at_other_sizes():
    def window(size, width):
        return np.tri(size, dtype=bool) & ~np.tri(size, k=-width, dtype=bool)

    padded = window(16, 16) & (np.arange(16) < 12)
    assert (drawn_like(padded, rows=9, columns=9) == window(9, 9)).all()
    assert (drawn_like(window(16, 3), rows=9, columns=9) == window(9, 3)).all()
    assert drawn_like(np.arange(16)[None] < 4, rows=1, columns=8).tolist() == [[True] * 2 + [False] * 6]
    assert drawn_like(np.zeros(0, "int32"), rows=0).shape == (0,)
    assert "(rows,), jnp.float32, 2, 1" in draw_like(np.dtype("f"), ["rows"], np.float32([1, -np.inf, 3]), {})
    assert drawn_like(np.int32([5, 0, 7]), rows=3, tokens=40).sum() == 40
    assert set(drawn_like(np.int32([[6, 1], [0, 2]]), rows=50, columns=2, experts=4).flat) == {0, 1, 2, 3}
