"""Drafts, run through XLA against their references. Those that the judge sees are lowered for a TPU too."""

import interpreted_drafts
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from judging import assert_verdict, task

from maxagent.judge.worker.jaxpr import rewrites
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import CannotDraft, Cpu, Tpu, TracedReference, draft, helpers
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained, formula


def drawn(shapes):
    generator = np.random.default_rng(0)
    return [jnp.asarray(generator.normal(size=shape) / 2, jnp.float32) for shape in shapes]


def drafted(function, *shape_lists, backend=None):
    traces = [jax.make_jaxpr(function)(*drawn(shapes)) for shapes in shape_lists]
    return draft(TracedReference(traces, list("abcdefg"[: len(shape_lists[0])])), backend or Tpu(64))


def run(source, inputs):
    """With its smallest blocks, so that every grid axis has several steps."""
    source = write_knobs(source, {knob.name: min(knob.choices) for knob in read_knobs(source) if knob.is_numeric})
    exec(source, names := {})
    traced = jax.make_jaxpr(names["workload"])(*inputs)
    return jax.jit(rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True)))(*inputs)


def assert_same(source, function, shapes):
    inputs = drawn(shapes)
    for got, wanted in zip(run(source, inputs), jax.tree.leaves(jax.jit(function)(*inputs)), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-4 * float(np.abs(wanted).max()))


def attend(q, k, v, bias=0, visible=lambda row, column: column <= row):
    rows, columns = jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2])
    scores = jnp.einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5 + bias
    return jax.nn.softmax(jnp.where(visible(rows, columns), scores, -1e30)) @ v


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


HEADS = [(2, 300, 32)] * 3
CASES = {
    "a chain": ("rowwise", lambda x, y: jnp.tanh(x) * y + 1, [(40, 700), (700,)]),
    "a vector": ("rowwise", lambda x: jax.nn.gelu(x, approximate=False), [(3000,)]),
    "a norm": ("rowwise", lambda x, w: layer_norm(x) * w, [(3, 50, 200), (200,)]),
    "two results": ("rowwise", lambda x: (jax.nn.softmax(x), jax.nn.softmax(x).max(-1)), [(50, 200)]),
    "ragged": ("matmul", lambda x, w, b: jax.nn.relu(x @ w + b), [(200, 300), (300, 400), (400,)]),
    "a prologue": ("matmul", lambda x, s, w: (layer_norm(x) * s) @ jnp.exp(w).T, [(200, 300), (300,), (400, 300)]),
    "one vector on both sides": ("matmul over whole rows", lambda x, s: jax.nn.softmax((x * s) @ (x * s).T * s), [(300, 300), (300,)]),
    "softmax after": ("matmul over whole rows", lambda x, w: jax.nn.softmax(x @ w.T), [(200, 300), (400, 300)]),
    "norm after": ("matmul over whole rows", lambda x, w, r: layer_norm(x @ w + r), [(200, 300), (300, 400), (200, 400)]),
    "sum of columns": ("matmul", lambda x, w: jnp.tanh(x @ w).sum(0), [(200, 300), (300, 400)]),
    "gated": ("2 × matmul", lambda x, g, u, d: (jax.nn.silu(x @ g) * (x @ u)) @ d, [(2, 130, 64), (64, 300), (64, 300), (300, 1100)]),
    "two depths": ("matmul", lambda x, w: jnp.einsum("shd,hde->se", x, w), [(130, 3, 100), (3, 100, 300)]),
    "one row": ("matmul", lambda x, w: x @ w, [(300,), (300, 400)]),
    "transposed": ("matmul", lambda x, w: jnp.einsum("gkm,gnk->gnm", x, w), [(2, 300, 270), (2, 130, 300)]),
    "causal": ("attention", attend, HEADS),
    "a window": ("attention", lambda *x: attend(*x, visible=lambda r, c: abs(r - c) < 70), HEADS),
    "rows that see nothing": ("attention", lambda *x: attend(*x, visible=lambda r, c: c < r - 140), HEADS),
    "a bias": ("attention", attend, [*HEADS, (300, 300)]),
    "a mask from data": ("attention", lambda q, k, v, m: attend(q, k, v, visible=lambda *_: m[:, None] > 0), [*HEADS, (2, 300)]),
    "grouped heads": ("attention", lambda q, *x: attend(q, *(jnp.repeat(array, 3, 0) for array in x)), [(6, 130, 32), *HEADS[1:]]),
    "no softmax": ("matmul over whole rows", lambda q, k, v: jnp.tanh(q @ k.mT) @ v, HEADS),
    "around it": ("matmul", lambda x, w: jnp.cumsum(lax.top_k(jnp.sort(x)[::2] @ w, 5)[0], 1)[jnp.array([2, 0])], [(260, 64), (64, 300)]),
    "a loop around it": ("matmul", lambda x, w: lax.scan(lambda c, row: (c + row, c), jnp.zeros(300), x @ w), [(20, 64), (64, 300)]),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_draft_computes_its_reference(name):
    summary, function, shapes = CASES[name]
    drafts = drafted(function, shapes)
    assert drafts[0].summary == summary
    for kernel_draft in drafts:
        assert_same(kernel_draft.source, function, shapes)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[0] == "attention"])
def test_attention_has_a_form_for_cpus(name):
    _, function, shapes = CASES[name]
    source = drafted(function, shapes, backend=Cpu(64))[0].source
    assert "BlockSpec" not in source
    assert_same(source, function, shapes)


def test_a_band_of_rows_leaves_out_the_columns_that_it_never_sees():
    def visible(row, column):
        return (column <= row) & (column > row - 200)

    spans = helpers.spans_to_visit(1100, 1100, 512, 512, visible)
    before, diagonal = (helpers.edge_tiles(1100, 1100, 512, 512, visible, spans[span : span + 2]) for span in (0, 2))
    assert (before, diagonal) == ([(0, 256, 256, 512), (256, 512, 0, 0)], [(0, 256, 0, 256), (256, 512, 0, 512)])

    def function(*inputs):
        return attend(*inputs, visible=visible)

    shapes = [(1100, 8)] * 3 + [(1100, 1100)]
    source = drafted(function, shapes)[0].source
    interpreted_drafts.assert_same(source, function, drawn(shapes), BLOCK_M=512, BLOCK_N=512, SKIP_MASKED=True)


STEPS = [jnp.tanh, jnp.negative, layer_norm, jax.nn.softmax, jnp.transpose, lambda x: x - x.max(0), lambda x: x * x.sum(1)[:, None], lambda x: x + x[:1], lambda x: jnp.where(x > 0, x, 0.1 * x), jnp.triu, lambda x: x @ x.T / 9]  # fmt: skip


@settings(max_examples=8)
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.tuples(*[st.sampled_from([2, 24, 130, 260])] * 3))
def test_any_program_after_a_product(steps, sizes):
    def function(x, w):
        x = x @ w
        for step in steps:
            x = step(x)
        return x

    shapes = [sizes[:2], sizes[1:]]
    assert_same(drafted(function, shapes)[0].source, function, shapes)


def test_a_draft_follows_the_sizes_that_it_saw_change_and_refuses_others():
    def function(x, w):
        return (x[:, 2:] @ w).mean(1).reshape(2, -1) * w.shape[0] ** -0.5

    def shapes(m, k, n):
        return [(m, k + 2), (k, n)]

    probes = (64, 96, 80), (32, 96, 80), (48, 96, 80), (64, 48, 80), (64, 24, 80)
    source = drafted(function, *(shapes(*probe) for probe in probes))[0].source
    assert_same(source, function, shapes(200, 300, 80))
    with pytest.raises(ValueError, match="drafted for other shapes"):
        run(source, drawn(shapes(64, 96, 40)))


def test_a_formula_is_not_guessed():
    names = {Size((64, 32, 48)): "n"}
    assert [formula(Size(values), names) for values in [(16, 8, 12), (31, 15, 23)]] == ["n // 4", "n // 2 - 1"]
    with pytest.raises(Unexplained):
        formula(Size((6, 5, 7)), names)


def test_it_says_why_it_can_draft_nothing():
    with pytest.raises(CannotDraft, match=r"no float matmul.*sort"):
        drafted(jnp.sort, [(8, 128)])


@pytest.mark.parametrize(
    ("inputs", "reference"),
    [
        ("draw(0, 300, 2100), draw(1, 1100, 2100), draw(2, 1)", "lambda x, w, s: jax.nn.softmax(s * x @ w.T / 32 + s)"),
        ("draw(0, 4, 600, 64), draw(1, 2, 600, 64), draw(2, 600, 600)", "lambda q, k, b: jax.nn.softmax(jnp.where(jnp.tri(len(b), dtype=bool), q @ k.repeat(2, 0).mT / 8 + b, -jnp.inf)) @ k.repeat(2, 0)"),
    ],
    ids=["matmul", "attention"],
)  # fmt: skip
def test_a_ragged_draft_passes_the_judge(inputs, reference):
    with task("tpu-v6e", inputs, reference) as judge:
        result = judge.evaluate(judge.drafts().kernels[0].source, with_baseline=False)
    assert_verdict(result, "correct")
    assert result.kernel_share > 0.3 and not result.time_is_lower_bound


def test_every_operation_of_the_table_is_admitted():
    unary = "neg abs sign floor ceil square sqrt exp exp2 log log1p tanh sin cos rsqrt erf erfc logistic".split()
    terms = [*(f"jax.lax.{name}(x)" for name in unary), *(f"jax.nn.{name}(x)" for name in ("relu", "silu", "softplus"))]
    terms += [
        "x**3",
        "x**x",
        "jax.lax.rem(x, 2 * x)",
        "jax.lax.clamp(x - 1, x / 3, x)",
        "jnp.minimum(x, 1)",
        "jnp.maximum(x, 1)",
    ]
    terms += ["jnp.where(~(x < 1) & (x > 0) | (x <= 2) ^ (x >= 3) | (x == 4) | (x != 5) & jnp.isfinite(x), x, 0)"]
    with task("tpu-v5e", "draw(0, 64, 256),", f"lambda x: {' + '.join(terms)}") as judge:
        (source,) = (draft.source for draft in judge.drafts().kernels)
        result = judge.evaluate(source, skip_correctness=True, with_baseline=False)
    assert result.kernel_share == 1, result.reason
    assert all(ELEMENTWISE[name].partition("{")[0] in source for name in unary)


@pytest.mark.parametrize("config_keys", [["HEADS"], []])
def test_a_size_that_no_shape_gives_away_is_a_constant_that_the_judge_can_set(config_keys):
    def by_heads(heads):
        return lambda x, w: jnp.cumsum((x @ w).reshape(len(x), heads, -1), axis=-1)

    def shapes(heads, width):
        return [(16, 32), (32, heads * width)]

    sizes = (8, 16), (4, 16), (2, 16), (8, 8), (8, 4)
    traces = [jax.make_jaxpr(by_heads(heads))(*drawn(shapes(heads, width))) for heads, width in sizes]
    reference = TracedReference(
        traces, ["x", "w"], sizes={"HEADS": [heads for heads, _ in sizes]}, config_keys=config_keys
    )
    source = draft(reference, Tpu(64))[0].source
    assert_same(source, by_heads(8), shapes(8, 12))
    setting = 'CONFIG["HEADS"] = 3' if config_keys else "HEADS = 3"
    assert_same(f"{source}\n{setting}", by_heads(3), shapes(3, 12))
