"""A time from what libtpu dumps. Only the tests that compile need it installed."""

import itertools

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jaxpr_estimates import CHIPS, array, task_of, traced_for
from judging import needs_libtpu, verdict_on

from maxagent.judge.protocol.files import DUMP_FOLDER
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.libtpu.compiling import CompiledProgram
from maxagent.judge.worker.libtpu.schedule import kernel_name, parse_schedule

# A bundle, or a loop or branch with a list of these inside.
blocks = st.recursive(st.just("bundle"), lambda inner: st.tuples(st.booleans(), st.lists(inner, max_size=3)))


@given(st.lists(blocks, min_size=1, max_size=3))
def test_a_schedules_loops_and_branches_are_found_as_nested(program):
    bundles, expected, regions = [], [], itertools.count()

    def write(block, parent):
        if block == "bundle":
            bundles.append("%1 = vld /* a comment\n  0: that spans lines */")
            return
        (is_loop, body), region, place = block, next(regions), len(expected)
        branch = f'%2 = sbr.rel (%p) /* loc("@/{region}@kernel.py":1:1) */ target = $region{region}'
        mark = f"%3 = vnop /* Start region {region} */"
        expected.append(None)
        bundles.append(mark if is_loop else branch)
        start = len(bundles) - is_loop
        for inner in ("bundle", *body):
            write(inner, place + 1)
        bundles.append(branch if is_loop else mark)
        expected[place] = (start, len(bundles) - (not is_loop), is_loop, f"/{region}", parent)

    for block in program:
        write(block, 0)
    schedule = parse_schedule("\n".join(f"{number:#6x}   : > {{ {text} }}" for number, text in enumerate(bundles)))
    assert [(span.start, span.end, span.is_loop, span.place, span.parent) for span in schedule.spans[1:]] == expected
    assert schedule.own_bundles().sum() == len(bundles)


def test_a_kernels_time_is_that_of_its_bundles_and_its_copies(tmp_path, monkeypatch):
    def body(x, out):
        pl.when(pl.program_id(0) < 3)(lambda: out.__setitem__(..., jnp.sin(x[...])))

    rows, x = pl.BlockSpec((128, 128), lambda row: (row, 0)), array(1024, 128)
    traced = traced_for("tpu-v6e", pl.pallas_call(body, x, grid=(8,), in_specs=[rows], out_specs=rows), x)
    program = summarise(traced)
    (branch,) = {place.rpartition(".")[0] for place in program.kernels[0].walk.runs}
    bundles = [
        "%1 = vnop /* Start region 1 */",
        f'%2 = sbr.rel (%p) /* loc("@{branch}@kernel.py":1:1) */ target = $region2',
        *[f'%3 = vadd /* loc("@{branch}.1@kernel.py":1:1) */'] * 3000,
        "%4 = vnop /* Start region 2 */",
        "%5 = sbr.rel (%q) target = $region1",
    ]
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / DUMP_FOLDER).mkdir()
    text = "\n".join(f"{number:#6x}   : > {{ {bundle} }}" for number, bundle in enumerate(bundles))
    (folder / f"1-{kernel_name(0)}.1-70-final_bundles.txt").write_text(text)
    module = f"""ENTRY %main (a: bf16[1024,128]) -> bf16[1024,128] {{
  %a = bf16[1024,128]{{1,0}} parameter(0)
  %negated = bf16[1024,128]{{1,0}} negate(%a)
  ROOT %{kernel_name(0)}.1 = bf16[1024,128]{{1,0}} custom-call(%negated), custom_call_target="tpu_custom_call"
}}"""
    parts = CompiledProgram(module, [kernel_name(0)]).estimate(program, CHIPS["tpu-v6e"], task_of(traced)).parts

    block = 128 * 128 * 2 / (0.87 * 1638e9)
    assert parts["compute"] == pytest.approx(3 * 3004 / 0.88 / 1.75e9)
    # Five idle steps wait for memory, and nothing hides the first fetch and the last write.
    assert parts["memory"] == pytest.approx((4 * 2 + 1 + 2) * block)
    assert parts["latency"] == pytest.approx((5 + 2) * 260e-9)
    assert parts["xla"] == pytest.approx(16 * block + 260e-9)


@needs_libtpu
@pytest.mark.parametrize("target", ["tpu-v6e", "tpu-7x"])
def test_a_chips_clock_agrees_with_its_peak_and_its_schedule(target):
    """A product that fills the schedule gets the peak, less the stalls. Too fast a clock would give it all.

    On a v5 the floor of products at peak sets this kernel's time, so it says nothing about the clock there.
    """
    source = """
        def workload(x, w):
            body = lambda x, w, out: out.__setitem__(..., jnp.dot(x[...], w[...], preferred_element_type="float32").astype(x.dtype))
            rows, whole = pl.BlockSpec((512, 2048), lambda i: (i, 0)), pl.BlockSpec(w.shape, lambda i: (0, 0))
            options = pltpu.CompilerParams(("parallel",), vmem_limit_bytes=2**25)
            return pl.pallas_call(body, x, grid=(len(x) // 512,), in_specs=[rows, whole], out_specs=rows, compiler_params=options)(x, w)
    """
    result = verdict_on(
        target,
        "draw(0, 65536, 2048), draw(1, 2048, 2048)",
        "lambda x, w: x @ w",
        source,
        skip_correctness=True,
        with_baseline=False,
    )
    assert 0.7 < result.roofline_fraction < 0.9


@needs_libtpu
def test_a_loop_is_charged_its_turns_whatever_it_counts_by():
    counting = (
        "lambda x: jax.lax.while_loop(lambda s: s[0] < 9000, lambda s: (s[0] + 1000, jnp.tanh(s[1]) + x), (1000, x))[1]"
    )
    scanning = "lambda x: jax.lax.fori_loop(0, 8, lambda _, y: jnp.tanh(y) + x, x)"
    result = verdict_on("tpu-v6e", "draw(0, 2048, 2048)", counting, scanning, skip_correctness=True)
    assert result.speedup == pytest.approx(1, rel=0.1) and not result.time_is_lower_bound
