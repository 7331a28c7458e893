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
        yield lambda line: judge.evaluate(kernel(KERNEL.format(line)), with_baseline=False)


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
    ],
)
def test_an_access_out_of_bounds_is_wrong(last_rows, line, phrase):
    result = last_rows(line)
    assert_verdict(result, "wrong", phrase)
    assert result.diagnosis["rule"] == "bounds"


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
    assert [(one.verdict, one.diagnosis.get("rule")) for one in results] == [
        *[("wrong", "bounds")] * 2,
        ("correct", None),
    ]
