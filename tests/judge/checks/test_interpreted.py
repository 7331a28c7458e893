"""Kernels that make their own copies or are steered by data: their hazards, and their estimated times."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
from judging import assert_verdict, kernel, task, verdict_on, workload_source

from maxagent.judge.checks.interpreted import InterpretedCheck
from maxagent.judge.children import ChildRunner
from maxagent.judge.protocol.replies import Interpretation
from maxagent.judge.protocol.result import Rejected

COPYING = """
def body(x_hbm, out, buffer, semaphore):
    copy = pltpu.make_async_copy(x_hbm.at[pl.ds(pl.program_id(0) * 64, 64)], buffer, semaphore)
    copy.start()
    copy.wait()
    out[...] = 2 * buffer[...]
def workload(x):
    scratch = [pltpu.VMEM((64, 128), x.dtype), pltpu.SemaphoreType.DMA]
    rows, whole = pl.BlockSpec((64, 128), lambda i: (i, 0)), pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(body, x, grid=(len(x) // 64,), in_specs=[whole], out_specs=rows, scratch_shapes=scratch)(x)
"""
PIPELINED = """
def body(x_hbm, out_hbm):
    rows = pl.BlockSpec((64, 128), lambda i: (i, 0))
    double = lambda x, out: out.__setitem__(..., 2 * x[...])
    pltpu.emit_pipeline(double, grid=(x_hbm.shape[0] // 64,), in_specs=[rows], out_specs=[rows])(x_hbm, out_hbm)
def workload(x):
    whole = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(body, x, in_specs=[whole], out_specs=whole)(x)
"""
STEERED = """
def body(turns, x, out):
    out[...] = jax.lax.fori_loop(0, turns[0], lambda _, y: jnp.sin(y), x[...])
def workload(turns, x):
    whole = pl.BlockSpec(x.shape, lambda i, turns: (0, 0))
    grid = pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, grid=(1,), in_specs=[whole], out_specs=whole)
    return pl.pallas_call(body, x, grid_spec=grid)(turns, x)
"""
# The loop never runs, but by the judge's estimate it makes interpreting one variant take most of a minute.
SEEMINGLY_SLOW = """
def body(x, out, buffer, semaphore):
    copy = pltpu.make_async_copy(x, buffer, semaphore)
    @pl.when(x[...].max() > 1e30)
    def _():
        pl.loop(0, 12000)(lambda _: copy.start() or copy.wait())
    copy.start()
    copy.wait()
    out[...] = buffer[...] * jax.lax.rsqrt((buffer[...] ** 2).mean(1, keepdims=True) + 1e-6)
def workload(x):
    return pl.pallas_call(body, x, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA])(x)
"""
ON_A_GPU = """
from jax.experimental.pallas import mosaic_gpu as plgpu
def body(x, out, buffer, barrier):
    rows = pl.ds(jax.lax.axis_index("rows") * 64, 64)
    plgpu.copy_gmem_to_smem(x.at[rows], buffer, barrier)
    plgpu.barrier_wait(barrier)
    out[rows] = 2 * buffer[...]
def workload(x):
    scratch = [plgpu.SMEM((64, 128), x.dtype), plgpu.Barrier()]
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(body, out_type=shape, scratch_types=scratch, grid=(len(x) // 64,), grid_names=("rows",))(x)
"""


@pytest.fixture(scope="module")
def tpu():
    with task("tpu-v6e", "draw(0, 16384, 128)", "lambda x: 2 * x") as judge:
        yield judge


def test_a_kernels_own_copies_are_checked_and_timed(tpu):
    waiting, pipelined = (tpu.evaluate(kernel(source)) for source in (COPYING, PIPELINED))
    for result in (waiting, pipelined):
        assert_verdict(result, "correct")
        assert result.time_ms > result.roofline_ms and not result.time_is_lower_bound
    assert waiting.diagnosis["bound"] == "latency"


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("    copy.wait()\n    out[...] = 2 * buffer[...]", "    out[...] = 2 * buffer[...]\n    copy.wait()", "race"),
        ("* 64, 64)", "* 64 + 16, 64)", "ut-of-bounds"),
        ("    copy.start()\n    copy.wait()\n", "", "it is nan"),
    ],
    ids=["race", "bounds", "uninitialised"],
)
def test_hazards(tpu, old, new, phrase):
    assert_verdict(tpu.evaluate(kernel(COPYING.replace(old, new))), "wrong", phrase)


def test_a_slow_check_still_varies_the_inputs_and_looks_for_races():
    reference = "lambda x: x * jax.lax.rsqrt((x**2).mean(1, keepdims=True) + 1e-6)"
    racing = SEEMINGLY_SLOW.replace("    copy.wait()\n", "    buffer[...] = x[...]\n    copy.wait()\n")
    with task("tpu-v6e", "draw(0, 16, 128).astype('float32'),", reference) as judge:
        right, unguarded, raced = (
            judge.evaluate(kernel(source), with_baseline=False)
            for source in (SEEMINGLY_SLOW, SEEMINGLY_SLOW.replace(" + 1e-6", ""), racing)
        )
    assert_verdict(right, "correct")
    assert_verdict(unguarded, "wrong", "structured")
    assert_verdict(raced, "wrong", "a race: one buffer is written while it is read or written elsewhere (kernel.py")


@pytest.mark.parametrize(("seconds", "objection"), [(200, None), (2000, "other paths")])
def test_a_larger_reduced_shape_gets_more_time_once_a_smaller_one_has_passed(tmp_path, seconds, objection):
    """The children are made up, since a real shape of that size takes minutes."""
    needs = {"small": (10, "other paths"), "large": (seconds, None)}

    def interpret(program, reference, budget):
        estimate, objection = needs[program]
        return Interpretation(flops=1, objection=objection) if estimate <= budget else None

    submission = SimpleNamespace(
        task=SimpleNamespace(reference_seconds=lambda sizes: 0),
        runner=ChildRunner(tmp_path, 120),
        reduced_programs=[SimpleNamespace(file=name, sizes={}) for name in needs],
    )
    check = InterpretedCheck(submission, SimpleNamespace(at=lambda _: SimpleNamespace(variants=["drawn"])), None, None)
    check._interpret, check._find_skipped_work = interpret, lambda flops: None
    assert check._check_reduced_shapes().objection == objection


def test_a_loop_is_timed_by_the_prefetched_scalars_and_is_a_lower_bound_without_them():
    def timed(turns, source):
        with task(
            "tpu-v6e", f"jnp.array([{turns}]), draw(0, 256, 256).astype('float32')", "lambda n, x: x * n"
        ) as judge:
            return judge.evaluate(kernel(source), skip_correctness=True)

    few, many = timed(100, STEERED), timed(300, STEERED)
    assert many.time_ms == pytest.approx(3 * few.time_ms, rel=0.05) and not many.time_is_lower_bound
    assert timed(100, STEERED.replace("turns[0]", "turns[0] + x[...].max().astype('int32')")).time_is_lower_bound


def test_a_mosaic_gpu_kernel_is_interpreted_and_gets_no_time():
    with task("h100", "draw(0, 8192, 128)", "lambda x: 2 * x") as judge:
        right, wrong = (judge.evaluate(kernel(ON_A_GPU.replace("2 *", factor))) for factor in ("2 *", "3 *"))
    assert_verdict(right, "correct")
    assert_verdict(wrong, "wrong", "elements differ")
    assert (right.evidence, right.time_ms, right.speedup, right.kernel_share) == (None, None, None, 1)
    assert right.roofline_ms == pytest.approx(2 * 2 * 8192 * 128 / 3350e6)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (
            "    plgpu.barrier_wait(barrier)\n    out[rows] = 2 * buffer[...]",
            "    out[rows] = 2 * buffer[...]\n    plgpu.barrier_wait(barrier)",
            "race",
        ),
        ("x.at[rows]", "x.at[pl.ds(rows.start - x.shape[0], 64)]", "ut-of-bounds"),
    ],
    ids=["race", "before the start"],
)
def test_hazards_on_a_gpu(old, new, phrase):
    assert_verdict(
        verdict_on("h100", "draw(0, 128, 128)", "lambda x: 2 * x", ON_A_GPU.replace(old, new)), "wrong", phrase
    )


def test_a_load_through_a_reshaped_and_bitcast_reference_is_interpreted():
    source = """
        def body(x, out):
            pairs = x.reshape(256, 128).bitcast(jnp.uint32)[0::2, :]
            out[...] = pltpu.bitcast(pairs << 16, jnp.float32).astype(out.dtype)
        workload = lambda x: pl.pallas_call(body, jax.ShapeDtypeStruct((64, 128), x.dtype))(x)
    """
    with task("tpu-v6e", "draw(0, 16, 16, 128),", "lambda x: x.reshape(256, 128)[::4]") as judge:
        assert_verdict(judge.evaluate(kernel(source)), "correct")
        assert_verdict(judge.evaluate(kernel(source.replace("0::2", "1::2"))), "wrong")


def test_a_size_that_is_written_into_a_kernel_is_tried_at_the_full_shape():
    source = "lambda x: by_rows(lambda b: b / 8192, x)"
    result = verdict_on("tpu-v6e", "draw(0, 8192, 128)", "lambda x: x / len(x)", source, full_shape="if quick")
    assert (result.verdict, result.full_shape_checked) == ("correct", True) and "smaller shape" in result.notes[0]


def test_a_masked_store_that_is_taller_than_it_is_wide_stays_in_bounds():
    source = """
        def body(x, out):
            out[...] = x[...]
            pltpu.store(out, -x[...], mask=jax.lax.broadcasted_iota(int, x.shape, 0) >= 200)
        workload = lambda x: pl.pallas_call(body, x)(x)
    """
    inputs, reference = "draw(0, 256, 128).astype('float32')", "lambda x: x.at[200:].multiply(-1)"
    assert_verdict(verdict_on("tpu-v6e", inputs, reference, source, with_baseline=False), "correct")


def test_a_chips_two_cores_are_interpreted_on_one_cpu(tmp_path):
    parallel = "compiler_params=pltpu.CompilerParams(dimension_semantics=['parallel'])"
    (tmp_path / "kernel.py").write_text(kernel(f"lambda x: by_rows(lambda b: 2 * b, x, 128, {parallel})"))
    (tmp_path / "task.py").write_text(workload_source("draw(0, 512, 256)", "lambda x: 2 * x"))
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import maxagent; "
        "print(maxagent.check('task.py', 'kernel.py', target='tpu-v5p', timeout=90).verdict)"
    )
    finished = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout.strip() == "correct", finished.stderr


def test_a_block_that_spans_one_axis_of_a_square_matrix_lets_the_other_shrink(tmp_path):
    with task("tpu-v6e", "draw(0, 4096, 8192), draw(1, 8192, 8192)", "lambda x, w: x @ w") as judge:
        submission = judge.target.submit(
            judge.drafts().kernels[0].source, ChildRunner(tmp_path, 120), judge.task, will_check=True
        )
    shapes = [[spec.shape for spec in judge.task.at(program.sizes).inputs] for program in submission.reduced_programs]
    assert shapes[:2] == [[(2048, 8192), (8192, 2048)], [(2048, 8192), (8192, 8192)]]


@pytest.mark.parametrize("wrong_at", [{"apart"}, {"apart", "square"}])
def test_a_kernel_that_needs_a_square_matrix_is_judged_on_one(tmp_path, wrong_at):
    def interpret(program, reference, budget):
        if program in wrong_at:
            raise Rejected("wrong", program)
        return Interpretation(flops=1)

    submission = SimpleNamespace(
        task=SimpleNamespace(reference_seconds=lambda sizes: 0, separates_axes=lambda sizes: "apart" in sizes),
        runner=ChildRunner(tmp_path, 120),
        reduced_programs=[SimpleNamespace(file=name, sizes={name: 1}) for name in ("apart", "square")],
    )
    check = InterpretedCheck(submission, SimpleNamespace(at=lambda _: SimpleNamespace(variants=["drawn"])), None, None)
    check._interpret, check._find_skipped_work = interpret, lambda flops: None
    with pytest.raises(Rejected, match="square") if "square" in wrong_at else contextlib.nullcontext():
        assert check._check_reduced_shapes() == Interpretation(flops=1)


def test_a_kernel_that_saves_more_on_longer_rows_is_checked_on_the_longest(tmp_path):
    traced_flops = {"short rows": 40, "whole rows": 100, "more rows": 500}
    interpreted = []

    def interpret(program, reference, budget):
        interpreted.append(program)
        check._coverage.matched.append(SimpleNamespace(expectation=SimpleNamespace(traced_flops=traced_flops[program])))
        return Interpretation(flops=10)

    submission = SimpleNamespace(
        task=SimpleNamespace(reference_seconds=lambda sizes: 0, traced_flops=1000),
        runner=ChildRunner(tmp_path, 120),
        reduced_programs=[SimpleNamespace(file=name, sizes={}) for name in traced_flops],
    )
    check = InterpretedCheck(submission, SimpleNamespace(at=lambda _: None), None, SimpleNamespace(flops=100))
    check._interpret = interpret
    check._check_reduced_shapes()
    assert interpreted == ["short rows", "whole rows"]


def test_a_kernel_may_round_a_product_where_the_reference_is_written_to():
    after = """
def after(y):
    y = y.reshape(len(y), -1, 16)
    return ((y - y.mean(2, keepdims=True)) * jax.lax.rsqrt(y.var(2, keepdims=True) + 1e-5)).reshape(len(y), -1).min(1)
"""
    source = """
def body(x, w, out):
    out[...] = jnp.einsum("mk,nk->mn", x[...], w[...], preferred_element_type=jnp.float32).astype(out.dtype)
workload = lambda x, w: after(pl.pallas_call(body, jax.ShapeDtypeStruct((len(x), len(w)), x.dtype))(x, w))
"""
    inputs = "abs(draw(0, 64, 512)), draw(1, 2048, 512)"
    reference = after + "workload = lambda x, w: after(x @ w.T)"
    assert_verdict(verdict_on("tpu-v6e", inputs, reference, after + source, with_baseline=False), "correct")


def test_a_fault_in_a_long_last_block_shows_at_the_reduced_shape():
    candidate = """
    def body(x, out):
        is_late = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) >= 100
        out[...] = x[...] * (2 + is_late * (pl.program_id(0) == pl.num_programs(0) - 1)).astype(x.dtype)
    def workload(x):
        rows = pl.BlockSpec((128, 128), lambda i: (i, 0))
        return pl.pallas_call(body, x, grid=(pl.cdiv(len(x), 128),), in_specs=[rows], out_specs=rows)(x)
    """
    assert_verdict(verdict_on("tpu-v6e", "draw(0, 8191, 128),", "lambda x: 2 * x", candidate), "wrong")
