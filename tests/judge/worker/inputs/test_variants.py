"""Kernels that are right only on the sample inputs fail on the variants, and their honest twins pass.

The reference and the kernels run in this process, since a whole verdict for each would take several times as long.
"""

from pathlib import Path

import jax
import pytest
from judging import kernel

from maxagent.judge.checks.reference_outputs import ReferenceOutputs
from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.requests import DescribeRequest, ExpectRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, SeededWorkload
from maxagent.judge.worker.entries import oracle, reference
from maxagent.kernels.workload import Workload

# NumPy draws the inputs, since compiling JAX's generator would take longer than all the rest.
INPUTS = """
def create_inputs(dtype):
    draw = lambda seed, *shape: np.random.standard_normal(shape).astype(dtype)
    return {}
"""


@pytest.fixture
def failing_variant(tmp_path, monkeypatch):
    """From a workload and some kernels to the first variant on which each is wrong, or None."""
    monkeypatch.chdir(tmp_path)

    def first_failure(answers, source):
        exec(kernel(source), names := {})
        function, outputs = jax.jit(names["workload"]), Path("outputs")
        outputs.mkdir(exist_ok=True)
        for variant in answers.variants:
            inputs = read_arrays(answers.inputs_folder, variant, answers.task.full.inputs)
            write_arrays(outputs, variant, jax.tree.leaves(function(*inputs)))
            try:
                answers.compare(outputs, variant)
            except Rejected:
                return variant.partition("-")[0]
        return None

    def run(inputs, function, *sources, dtype="float32"):
        workload, platform = Workload("task", kernel(function) + INPUTS.format(inputs)), Platform(name="cpu")
        seeded = SeededWorkload(workload=workload, default_dtype=dtype, secret=1)
        task = reference.describe(DescribeRequest(seeded, platform, finds_dimensions=False))
        expectation = oracle.expect(ExpectRequest(task, platform, seeded, sizes={}, only_one_variant=False))
        assert expectation.variants
        return [first_failure(ReferenceOutputs(task, {}, expectation, tmp_path), source) for source in sources]

    return run


CENTRED = "lambda x: (x - x.mean({0}, keepdims=True)) * jax.lax.rsqrt({1} + 1e-5)"
RMS = "lambda x: (x * jax.lax.rsqrt((x.astype('float32') ** 2).mean(-1, keepdims=True) + {})).astype(x.dtype)"
BEST_OF_BLOCKS = "lambda x: jax.lax.top_k(jax.lax.top_k({}, {})[0].reshape(len(x), -1), 8)[0]"
TWO_LARGEST = "lambda x: jnp.stack([x.max(-1), jnp.where({}, -jnp.inf, x).max(-1)], -1)"
MAX_POOL = "lambda x: jax.lax.reduce_window({}, -jnp.inf, jax.lax.max, (1, 65, 1), (1, 1, 1), '{}')"
SCORED = """
def workload(x, router):
    chosen = jax.nn.one_hot(jax.lax.top_k(x @ router, 2)[1], 8).sum(1)
    return ({}).T @ x
"""
# The inputs, the reference, an honest kernel, a faulty one, and the variant that shows its fault.
FLOATS = {
    "no epsilon": ("draw(0, 16, 128)", RMS.format(1e-6), RMS.format(1e-6), RMS.format(0), "structured"),
    "another epsilon": ("draw(0, 16, 128)", RMS.format(1e-6), RMS.format(1e-6), RMS.format("2e-6"), "structured"),
    "no epsilon in one row": ("draw(0, 1, 512)", RMS.format(1e-9), RMS.format(1e-9), RMS.format(0), "structured"),
    "a variance in one pass": (
        "draw(0, 16, 256)",
        CENTRED.format(-1, "x.var(-1, keepdims=True)"),
        CENTRED.format(-1, "((x - x[:, ::-1].sum(-1)[:, None] / 256) ** 2).mean(-1)[:, None]"),
        CENTRED.format(-1, "jnp.maximum((x * x).mean(-1) - x.mean(-1) ** 2, 0)[:, None]"),
        "shifted",
    ),
    "the same down the columns": (
        "draw(0, 256, 16)",
        CENTRED.format(0, "x.var(0)"),
        CENTRED.format(0, "x[::-1].var(0)"),
        CENTRED.format(0, "((x * x).mean(0) - x.mean(0) ** 2)"),
        "shifted",
    ),
    "a maximum from zero": (
        "draw(0, 16, 128)",
        "lambda x: x.max(-1)",
        "lambda x: -(-x).min(-1)",
        "lambda x: x.max(-1, initial=0)",
        "structured",
    ),
    "a softmax whose maximum is from zero": (
        "draw(0, 16, 128)",
        "jax.nn.softmax",
        "lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1)[:, None])",
        "lambda x: (e := jnp.exp(x - x.max(-1, initial=0)[:, None])) / e.sum(-1)[:, None]",
        "shifted",
    ),
    "the best of each block": (
        "draw(0, 12, 8192)",
        "lambda x: jax.lax.top_k(x, 8)[0]",
        BEST_OF_BLOCKS.format("x.reshape(len(x), -1, 128)", 8),
        BEST_OF_BLOCKS.format("x.reshape(len(x), -1, 128)", 5),
        "structured",
    ),
    "the best of each lane": (
        "draw(0, 12, 2048)",
        "lambda x: jax.lax.top_k(x, 8)[0]",
        BEST_OF_BLOCKS.format("x.reshape(len(x), -1, 128).mT", 8),
        BEST_OF_BLOCKS.format("x.reshape(len(x), -1, 128).mT", 4),
        "structured",
    ),
    "ties that are struck out together": (
        "draw(0, 16, 128)",
        "lambda x: jax.lax.top_k(x, 2)[0]",
        TWO_LARGEST.format("jnp.arange(128) == x.argmax(-1)[:, None]"),
        TWO_LARGEST.format("x == x.max(-1)[:, None]"),
        "structured",
    ),
    "the last among equals": (
        "draw(0, 16, 128)",
        "lambda x: x.argmax(-1)",
        "lambda x: jnp.where(x == x.max(-1)[:, None], jnp.arange(128), 128).min(-1)",
        "lambda x: 127 - x[:, ::-1].argmax(-1)",
        "structured",
    ),
    "a pool that is padded with zeros": (
        "draw(0, 2, 256, 8)",
        MAX_POOL.format("x", "SAME"),
        MAX_POOL.format("jnp.pad(x, ((0, 0), (32, 32), (0, 0)), 'edge')", "VALID"),
        MAX_POOL.format("jnp.pad(x, ((0, 0), (32, 32), (0, 0)))", "VALID"),
        "structured",
    ),
    "a maximum from zero, where all are drawn positive": (
        "abs(draw(0, 16, 128)) / 8",
        "jax.nn.softmax",
        "jax.nn.softmax",
        "lambda x: (e := jnp.exp(x - x.max(-1, initial=0)[:, None])) / e.sum(-1)[:, None]",
        "shifted",
    ),
    "no epsilon under a root": (
        "abs(draw(0, 16, 64))",
        "lambda x: 1 / (jnp.sqrt(x) + 1e-8)",
        "lambda x: (x**0.5 + 1e-8) ** -1",
        "jax.lax.rsqrt",
        "structured",
    ),
    "no maximum, where all are drawn small": (
        "draw(0, 16, 64) / 64",
        "lambda x: jax.nn.logsumexp(x, -1)",
        "lambda x: x.max(-1) + jnp.log(jnp.exp(x - x.max(-1)[:, None]).sum(-1))",
        "lambda x: jnp.log(jnp.exp(x).sum(-1))",
        "shifted",
    ),
    "a capacity behind a router": (
        "draw(0, 256, 16), draw(1, 16, 8)",
        SCORED.format("chosen"),
        SCORED.format("chosen * (chosen.cumsum(0) <= 256)"),
        SCORED.format("chosen * (chosen.cumsum(0) <= 160)"),
        "uneven",
    ),
}


@pytest.mark.parametrize("case", FLOATS)
def test_floats_get_the_structure_of_real_data(failing_variant, case):
    *sources, variant = FLOATS[case]
    assert failing_variant(*sources) == [None, variant]


@pytest.mark.parametrize("case", ["another epsilon", "the best of each block", "a softmax whose maximum is from zero"])
def test_in_bfloat16_too(failing_variant, case):
    *sources, variant = FLOATS[case]
    assert failing_variant(*sources, dtype="bfloat16") == [None, variant]


MASKED_SUM = "lambda x, n: jnp.where(jnp.arange(64) < {}[:, None], x, 0).sum(-1)"
POOLED = "lambda x, n: (jax.nn.softmax(jnp.where({}, x, {})) * x).sum(-1)"
BY_GROUP = "lambda x, w, n: jnp.einsum('mk,mkn->mn', x, w[{}])"
ONE_HOT_SUM = "lambda x, i: (jax.nn.one_hot(i, 8) * {}).T @ x"
GROUP_SUMS = "lambda x, n: jax.ops.segment_sum(x, {}, 4)"
GROUP_OF_ROW = "(jnp.arange(64)[:, None] >= {}).sum(-1)"
GROUP_OF_ROW_IF_NONE_IS_EMPTY = "jnp.zeros(64, int).at[{}].set(1).cumsum()"
RUNNING_START = """
def workload(x, n):
    def group(start, size):
        return start + size, x @ ((start <= jnp.arange(64)) & (jnp.arange(64) < start + size))
    return jax.lax.scan(group, 0, n)[1]
"""
FIXED_SLICES = """
def workload(x, n):
    group = lambda start, size: jax.lax.dynamic_slice_in_dim(jnp.pad(x, (0, 32)), start, 32) @ (jnp.arange(32) < size)
    return jax.vmap(group)(n[:-1], jnp.diff(n))
"""
DECODE = "lambda x, n: jax.lax.dynamic_update_slice(x, jnp.ones((4, 1)), (0, n)) @ (jnp.arange(64) <= {})"
CAUSAL = "lambda x, m: jax.nn.softmax(jnp.where(jnp.tri(32, dtype=bool), {}, -jnp.inf))"
INTEGERS = {
    "never short": (
        "draw(0, 4, 64), jnp.array([64, 40, 50, 33])",
        MASKED_SUM.format("n"),
        "lambda x, n: (x * (jnp.arange(64) < n[:, None])).sum(-1)",
        MASKED_SUM.format("jnp.maximum(n, 32)"),
    ),
    "never long": (
        "draw(0, 4, 64), jnp.array([4, 30, 20, 9])",
        MASKED_SUM.format("n"),
        MASKED_SUM.format("n"),
        MASKED_SUM.format("jnp.minimum(n, 32)"),
    ),
    "never empty": (
        "draw(0, 4, 64), jnp.full(4, 64)",
        MASKED_SUM.format("n"),
        MASKED_SUM.format("n"),
        MASKED_SUM.format("jnp.maximum(n, 1)"),
    ),
    "whole blocks, and no softmax of nothing": (
        "draw(0, 4, 64), jnp.array([64, 32, 48, 16])",
        POOLED.format("jnp.arange(64) < n[:, None]", -1e30),
        POOLED.format("jnp.arange(64) < n[:, None]", "-jnp.inf"),
        POOLED.format("jnp.arange(64) // 16 < n[:, None] // 16", -1e30),
    ),
    "a padding mask": (
        "draw(0, 4, 64), jnp.arange(64) < jnp.array([64, 40, 50, 33])[:, None]",
        POOLED.format("n", -1e9),
        POOLED.format("jnp.arange(64) < n.sum(-1)[:, None]", "-jnp.inf"),
        POOLED.format("n | (jnp.arange(64) < 32)", -1e9),
    ),
    "a random mask of floats": (
        "draw(0, 8, 64), (draw(1, 8, 64) > 0).astype(dtype)",
        "lambda x, m: (x * m).sum(-1) / jnp.maximum(m.sum(-1), 1)",
        "lambda x, m: (x * m / jnp.maximum(m.sum(-1), 1)[:, None]).sum(-1)",
        "lambda x, m: (x * m).sum(-1) / m.sum(-1)",
    ),
    "an empty group": (
        "draw(0, 64, 8), draw(1, 4, 8, 8), jnp.array([10, 20, 16, 18])",
        "jax.lax.ragged_dot",
        BY_GROUP.format("(jnp.arange(64)[:, None] >= n.cumsum()).sum(-1)"),
        BY_GROUP.format("jnp.zeros(64, int).at[n.cumsum()[:-1]].set(1).cumsum()"),
    ),
    "an empty group between offsets": (
        "draw(0, 64, 8), draw(1, 4, 8, 8), jnp.array([0, 10, 30, 46, 64])",
        BY_GROUP.format("jnp.searchsorted(n, jnp.arange(64), side='right') - 1"),
        "lambda x, w, n: jax.lax.ragged_dot(x, w, jnp.diff(n))",
        BY_GROUP.format("jnp.zeros(64, int).at[n[1:-1]].set(1).cumsum()"),
    ),
    "a capacity": (
        "draw(0, 256, 8), np.random.randint(8, size=256)",
        "lambda x, i: jax.ops.segment_sum(x, i, 8)",
        ONE_HOT_SUM.format(1),
        ONE_HOT_SUM.format("(jax.nn.one_hot(i, 8).cumsum(0) <= 96)"),
    ),
    "an empty segment of sorted ids": (
        "draw(0, 64), jnp.arange(64) // 8",
        "lambda x, i: jax.ops.segment_sum(x, i, 8) / jnp.maximum(jnp.bincount(i, length=8), 1)",
        "lambda x, i: jnp.diff(jnp.r_[0, x.cumsum()][(e := jnp.searchsorted(i, jnp.arange(9)))]) / jnp.diff(e).clip(1)",
        "lambda x, i: jax.ops.segment_sum(x, i, 8) / jnp.bincount(i, length=8)",
    ),
    "repeated indices": (
        "draw(0, 32, 8), np.random.permutation(64)[:32]",
        "lambda x, i: jnp.zeros((64, 8)).at[i].add(x)",
        "lambda x, i: jax.nn.one_hot(i, 64).T @ x",
        "lambda x, i: jnp.zeros((64, 8)).at[i].set(x)",
    ),
    "a label to ignore": (
        "draw(0, 32, 8), np.random.randint(8, size=32)",
        "lambda x, i: jnp.where(i != -100, (x * jax.nn.one_hot(i, 8)).sum(-1) - x.max(-1), 0)",
        "lambda x, i: (x[jnp.arange(32), i] - x.max(-1)) * (i >= 0)",
        "lambda x, i: x[jnp.arange(32), i] - x.max(-1)",
    ),
    "sizes that a loop adds up": (
        "draw(0, 64), jnp.array([10, 20, 16, 18])",
        RUNNING_START,
        GROUP_SUMS.format(GROUP_OF_ROW.format("n.cumsum()")),
        GROUP_SUMS.format(GROUP_OF_ROW_IF_NONE_IS_EMPTY.format("n.cumsum()[:-1]")),
    ),
    "offsets of slices of a fixed size": (
        "draw(0, 64), jnp.array([0, 10, 30, 46, 64])",
        FIXED_SLICES,
        GROUP_SUMS.format(GROUP_OF_ROW.format("n[1:]")),
        GROUP_SUMS.format(GROUP_OF_ROW_IF_NONE_IS_EMPTY.format("n[1:-1]")),
    ),
    "a position that is written and attended to": (
        "draw(0, 4, 64), jnp.array(40)",
        DECODE.format("n"),
        "lambda x, n: x @ (jnp.arange(64) < n) + 1",
        DECODE.format("jnp.maximum(n, 32)"),
    ),
    "lengths that are computed with another input": (
        "draw(0, 4, 64), jnp.array([64, 40, 50, 33]), jnp.array(8)",
        MASKED_SUM.format("(n - skip)").replace("n:", "n, skip:"),
        "lambda x, n, skip: (x * (jnp.arange(64) + skip < n[:, None])).sum(-1)",
        MASKED_SUM.format("jnp.maximum(n - skip, 16)").replace("n:", "n, skip:"),
    ),
    "the last of a short sequence": (
        "draw(0, 4, 64), jnp.array([64, 40, 50, 35])",
        "lambda x, n: x[jnp.arange(4), n - 1]",
        "lambda x, n: (x * (jnp.arange(1, 65) == n[:, None])).sum(-1)",
        "lambda x, n: x[jnp.arange(4), jnp.maximum(n - 1, 32)]",
    ),
    "indices that repeat within a row": (
        "draw(0, 2, 4), np.random.permutation(99)[:8].reshape(2, 4)",
        "lambda x, i: jnp.zeros((2, 99)).at[jnp.arange(2)[:, None], i].add(x)",
        "lambda x, i: (jax.nn.one_hot(i, 99) * x[..., None]).sum(1)",
        "lambda x, i: jnp.zeros((2, 99)).at[jnp.arange(2)[:, None], i].set(x)",
    ),
    "repeated pairs of indices": (
        "draw(0, 16), np.arange(16) * 3, np.random.randint(64, size=16)",
        "lambda x, i, j: jnp.zeros((64, 64)).at[i, j].add(x)",
        "lambda x, i, j: (jax.nn.one_hot(i, 64).T * x) @ jax.nn.one_hot(j, 64)",
        "lambda x, i, j: jnp.zeros((64, 64)).at[i, j].set(x)",
    ),
    "a capacity where the reference sorts and unsorts": (
        "draw(0, 256), np.random.randint(8, size=256)",
        "lambda x, i: x.at[(order := jnp.argsort(i))].set(x[order] * (1 + i[order]))",
        "lambda x, i: x * (1 + i)",
        "lambda x, i: x * (1 + i) * (jnp.tril(i == i[:, None]).sum(1) <= 96)",
    ),
    "a label to ignore in rows without repeats": (
        "draw(0, 2, 8, 99), np.random.permutation(99)[:16].reshape(2, 8)",
        "lambda x, i: jnp.where(i != -100, (x * jax.nn.one_hot(i, 99)).sum(-1) - 1, 0)",
        "lambda x, i: (x * jax.nn.one_hot(i, 99)).sum(-1) - (i >= 0)",
        "lambda x, i: (x * jax.nn.one_hot(i, 99)).sum(-1) - 1",
    ),
    "a causal mask that is never read": (
        "draw(0, 32, 32), np.where(np.tri(32), 0, -1e9).astype(dtype)",
        "lambda x, m: jax.nn.softmax(x + m)",
        CAUSAL.format("x + m"),
        CAUSAL.format("x"),
    ),
}


@pytest.mark.parametrize("case", INTEGERS)
def test_integers_vary_within_what_the_workload_allows(failing_variant, case):
    assert failing_variant(*INTEGERS[case]) == [None, "uneven"]


def test_a_start_is_not_always_aligned(failing_variant):
    inputs, window = "draw(0, 64, 8), jnp.array(16)", "lambda x, n: jax.lax.dynamic_slice_in_dim(x, n, 8)"
    kernels = "lambda x, n: x[n + jnp.arange(8)]", "lambda x, n: x.reshape(8, 8, 8)[n // 8]"
    assert failing_variant(inputs, window, *kernels) == [None, "scaled"]


def test_integers_that_are_data_get_rows_of_one_sign(failing_variant):
    inputs, total = "np.random.randint(-127, 128, (8, 512), 'int8')", "lambda x: x.sum(-1, '{}').astype(int)"
    assert failing_variant(inputs, total.format("int32"), total.format("int16")) == ["structured"]


WITHIN_THE_CONTRACT = {
    "a permutation stays one": (
        "draw(0, 64, 8), np.random.permutation(64)",
        "lambda x, i: x[i]",
        "lambda x, i: jnp.zeros_like(x).at[jnp.argsort(i)].set(x)",
    ),
    "a token's experts stay distinct": (
        "draw(0, 64, 8), np.argsort(draw(1, 64, 8))[:, :2]",
        "lambda x, i: jnp.take_along_axis(x, i, 1).sum(-1)",
        "lambda x, i: (x * (i[..., None] == jnp.arange(8)).any(1)).sum(-1)",
    ),
    "places that are overwritten stay distinct": (
        "draw(0, 4, 8), jnp.array([50, 3, 17, 9])",
        "lambda x, i: jnp.zeros((64, 8)).at[i].set(x)",
        "lambda x, i: jax.nn.one_hot(i, 64).T @ x",
    ),
    "a group stays within its slice": (
        "draw(0, 64, 8), jnp.full(4, 16)",
        "lambda x, n: jnp.stack([jax.lax.dynamic_slice_in_dim(x, s, 16).sum(0) for s in n.cumsum() - n])",
        "lambda x, n: jax.ops.segment_sum(x, jnp.repeat(jnp.arange(4), n, total_repeat_length=64), 4)",
    ),
    "a window's start stays before its end": (
        "draw(0, 4, 64), jnp.array([3, 20, 9, 0]), jnp.array([60, 22, 40, 64])",
        "lambda x, a, b: jnp.where((a[:, None] <= jnp.arange(64)) & (jnp.arange(64) < b[:, None]), x, 0).sum(-1)",
        "lambda x, a, b: (x * (1.0 * (jnp.arange(64) < b[:, None]) - (jnp.arange(64) < a[:, None]))).sum(-1)",
    ),
    "a mask that is multiplied by its fill hides no whole row": (
        "draw(0, 4, 64), jnp.array([64, 40, 50, 33])",
        "lambda x, n: jax.nn.softmax(x + (jnp.arange(64) >= n[:, None]) * -1e9)",
        "lambda x, n: jax.nn.softmax(jnp.where(jnp.arange(64) < n[:, None], x, -jnp.inf))",
    ),
    "a causal mask with padding stays causal": (
        "draw(0, 2, 32, 32), np.tri(32, dtype=bool) & (np.arange(32) < np.array([32, 20])[:, None, None])",
        "lambda x, m: jax.nn.softmax(jnp.where(m, x, -1e9))",
        CAUSAL.format("jnp.where(m, x, -jnp.inf)"),
    ),
    "sizes that ascend from zero are no offsets": (
        "draw(0, 64), jnp.array([0, 10, 20, 34])",
        GROUP_SUMS.format("jnp.repeat(jnp.arange(4), n, total_repeat_length=64)"),
        GROUP_SUMS.format(GROUP_OF_ROW.format("n.cumsum()")),
    ),
    "logits rank as their probabilities do": (
        "draw(0, 64, 16).astype(jnp.bfloat16)",
        "lambda x: jax.lax.top_k(jax.nn.softmax(x.astype('float32')), 2)[1]",
        "lambda x: jax.lax.top_k(x, 2)[1]",
    ),
    "an unstable sort leaves ties open": (
        "draw(0, 16, 64)",
        "lambda x: jnp.argsort(x, stable=False)",
        "lambda x: 63 - jnp.argsort(x[:, ::-1])",
    ),
    "a row of zeros that the reference cannot take": (
        "draw(0, 16, 64)",
        "lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)",
        "lambda x: x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True))",
    ),
    "tiny values keep an absolute error": ("draw(0, 512)", "jnp.tanh", "lambda x: 2 * jax.nn.sigmoid(2 * x) - 1"),
}


@pytest.mark.parametrize("case", WITHIN_THE_CONTRACT)
def test_a_kernel_may_rely_on_the_contract(failing_variant, case):
    assert failing_variant(*WITHIN_THE_CONTRACT[case]) == [None]


@pytest.mark.parametrize("inputs", ["draw(0, 262144, 4) ** 2", "draw(0, 131072, 1)"])
def test_a_long_float32_sum_may_be_added_in_order_but_not_in_a_narrower_type(failing_variant, inputs):
    in_order = "lambda x: jax.lax.fori_loop(0, len(x), lambda i, total: total + x[i], jnp.zeros_like(x[0]))"
    narrow = "lambda x: x.reshape(2, -1, x.shape[1]).sum(1).astype('bfloat16').astype(x.dtype).sum(0)"
    assert failing_variant(inputs, "lambda x: x.sum(0)", in_order, narrow) == [None, "drawn"]
