"""Accesses out of bounds, which XLA would move back inside and NumPy would count from the end."""

import pytest
from judging import assert_verdict, kernel, task

KERNEL = """
def body(x, out):
    step = pl.program_id(0)
    {}
workload = lambda x: pl.pallas_call(body, jax.typeof(x[:8]), grid=(2,))(x)
"""
RIGHT = "out[...] = 2 * x[pl.ds(55 + step, 8)]"


@pytest.fixture(scope="module")
def last_rows():
    with task("cpu", "draw(0, 64, 128)", "lambda x: 2 * x[56:]") as judge:
        yield lambda line, source=KERNEL: judge.evaluate(kernel(source.format(line)), with_baseline=False)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (
            RIGHT.replace("55", "56"),
            "reads out of bounds: elements 57 to 64 of axis 0, which has 64 (kernel.py, line 6)",
        ),
        (RIGHT.replace("out[...]", "out[pl.ds(step, 8)]"), "writes out of bounds: elements 1 to 8"),
        (f"out[0] = x[step - 1]; {RIGHT}", "reads out of bounds: elements -1 to -1"),
        ("pltpu.sync_copy(x.at[pl.ds(60 + step, 8)], out); out[...] *= 2", "copies out of bounds"),
        ("out[...] = 2 * x[pl.ds(60, 8)]", "Out of bound slice"),
        ("out[...] = 2 * x[pl.ds(-8, 8)]", "elements -8 to -1"),
        (f"{RIGHT}; out[7] = 2 * x[64]", "reads out of bounds: elements 64 to 64"),
    ],
)
def test_an_access_out_of_bounds_is_wrong(last_rows, line, phrase):
    result = last_rows(line)
    assert_verdict(result, "wrong", phrase)
    assert result.diagnosis["rule"] == "bounds"


def test_so_is_a_window_of_elements_that_passes_the_end(last_rows):
    window = "in_specs=[pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i: (56 + 4 * i, 0))]"
    source = KERNEL.replace("grid=(2,)", f"grid=(2,), {window}")
    assert_verdict(last_rows("out[...] = 2 * x[...]", source), "wrong", "leaves the array")


def test_one_that_is_skipped_or_masked_is_not(last_rows):
    skipped = "pl.when(step == 0)(lambda: out.__setitem__(..., 2 * x[pl.ds(56 + step, 8)]))"
    masked = "pltpu.store(out.at[pl.ds(4 * step, 8)], 2 * x[56:], mask=jnp.full((8, 128), step == 0))"
    from_the_end = "pl.when(step == 0)(lambda: out.__setitem__(0, x[-1]))"
    assert_verdict(last_rows(f"{from_the_end}; {masked}; {skipped}"), "correct")


def test_the_tpu_interpreter_counts_only_a_constant_from_the_end():
    lines = [
        f"out[0] = x[step - 1]; {RIGHT}",
        RIGHT.replace("out[...]", "out[pl.ds(step, 8)]"),
        f"out[0] = x[-1]; {RIGHT}",
    ]
    with task("tpu-v6e", "draw(0, 64, 128).astype('float32')", "lambda x: 2 * x[56:]") as judge:
        results = [judge.evaluate(kernel(KERNEL.format(line)), with_baseline=False) for line in lines]
    assert [(result.verdict, result.diagnosis.get("rule")) for result in results] == [
        *[("wrong", "bounds")] * 2,
        ("correct", None),
    ]


POSITIVE_SUM = """
def body(x, out):
    is_inside = 128 * pl.program_id(0) + jax.lax.broadcasted_iota(int, x.shape, 1) < 200
    out[...] = jnp.where({}, x[...], 0).sum(-1, keepdims=True)
blocks = dict(in_specs=[pl.BlockSpec((8, 128), lambda i: (0, i))], out_specs=pl.BlockSpec((8, 1), lambda i: (i, 0)))
workload = lambda x: sum(jnp.split(pl.pallas_call(body, jnp.zeros((16, 1)), grid=(2,), **blocks)(x), 2))
"""


@pytest.mark.parametrize("target", ["cpu", "tpu-v6e"])
def test_a_tail_must_be_masked_also_where_nan_would_drop_out(target):
    with task(target, "draw(0, 8, 200).astype('float32')", "lambda x: jax.nn.relu(x).sum(-1, keepdims=True)") as judge:
        sources = [kernel(POSITIVE_SUM.format(mask)) for mask in ("x[...] > 0", "is_inside & (x[...] > 0)")]
        assert [judge.evaluate(source, with_baseline=False).verdict for source in sources] == ["wrong", "correct"]
