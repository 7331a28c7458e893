"""A TPU kernel's time from its jaxpr."""

import csv
import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from command import ROOT
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxpr_estimates import CHIPS, array, estimate, traced_for

from maxagent.judge.cost_model.tpu.fitted import FITTED
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis import grid_walk
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.tpu.kernel_time.step_cycles import step_cycles

TPUS = ["tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x"]
ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)
BLOCK = array(512, 1024, dtype=jnp.float32)


def one_step(compute, *inputs, chip="tpu-v6e"):
    """The cycles of a kernel without a grid, which stores what `compute` gives for its loaded operands."""

    def body(*refs):
        refs[-1][...] = compute(*(ref[...] for ref in refs[:-1]))

    call = pl.pallas_call(body, jax.eval_shape(compute, *inputs))
    return step_cycles(summarise(traced_for(chip, call, *inputs)).kernels[0], CHIPS[chip], FITTED)


def matrix_cycles(rows, depth, columns, chip="tpu-v6e", dtype=jnp.bfloat16, precision=None):
    result = jnp.int32 if dtype == jnp.int8 else jnp.float32
    product = functools.partial(jnp.dot, preferred_element_type=result, precision=precision)
    step = one_step(product, array(rows, depth, dtype=dtype), array(depth, columns, dtype=dtype), chip=chip)
    return step.cycles[0] * step.usage.shares["MXU"]


def test_the_matmul_tutorials_published_times_are_met_in_their_order():
    module = runpy.run_path(str(ROOT / "evals/kernels/workloads/blocked_matmul.py"))
    lines = csv.DictReader((ROOT / "evals/kernels/tpu_timings.csv").read_text().splitlines())
    times = {}
    for line in (line for line in lines if line["settings"].startswith("4096")):
        size, *blocks = map(int, line["settings"].split())
        module["SETTINGS"].update(blocks=blocks, transposed="transposed" in line["program"])
        seconds = estimate(module["workload"], array(size, size), array(size, size), chip=line["chip"]).seconds
        times[line["program"], *blocks[:1]] = seconds
        assert 1e3 * seconds + 0.1 == pytest.approx(float(line["ms"]), rel=0.15)  # The host's clock adds 0.1 ms.
    assert times["matmul/xla",] < times["matmul/pallas", 512] < times["matmul/pallas", 128]


def test_a_product_is_padded_to_the_chips_matrix_units():
    assert matrix_cycles(1024, 128, 128) == pytest.approx(matrix_cycles(1024, 256, 256), rel=0.01)
    assert matrix_cycles(1024, 257, 256) == pytest.approx(2 * matrix_cycles(1024, 256, 256), rel=0.01)
    narrow, wide = (matrix_cycles(1024, side, side, "tpu-v5e") for side in (128, 256))
    assert wide == pytest.approx(4 * narrow, rel=0.01)
    # With few rows, loading the tiles sets the pace.
    assert matrix_cycles(8, 1024, 1024) == pytest.approx(matrix_cycles(64, 1024, 1024), rel=0.01)


def test_a_product_takes_the_passes_of_its_types_and_precision():
    cycles = functools.partial(matrix_cycles, 512, 512, 512)
    assert cycles(dtype=jnp.float32) == pytest.approx(cycles(), rel=0.01)
    assert cycles(dtype=jnp.float32, precision="highest") == pytest.approx(6 * cycles(), rel=0.01)
    assert cycles(dtype=jnp.int8) == pytest.approx(cycles() / 2, rel=0.01)
    assert cycles("tpu-7x", jnp.int8) == pytest.approx(cycles("tpu-7x"), rel=0.01)  # It has no faster int8.


@given(st.sampled_from(TPUS), *[st.integers(1, 3000)] * 3)
def test_no_product_is_faster_than_the_peak(chip, rows, depth, columns):
    row = CHIPS[chip]
    per_cycle = row.ceilings("bfloat16").flops_per_second / row.cores / row.clock_ghz / 1e9
    step = one_step(
        functools.partial(jnp.dot, preferred_element_type=jnp.float32),
        array(rows, depth),
        array(depth, columns),
        chip=chip,
    )
    assert step.cycles[0] >= 2 * rows * depth * columns / per_cycle


@pytest.mark.parametrize(
    ("compute", "unit"),
    [
        (lambda x: x @ x.T, "MXU"),
        (lambda x: (((x + 1) * x + 2) * x + 3) * x, "VALU"),
        (lambda x: jnp.tanh(jnp.tanh(x)), "EUP"),
        (lambda x: x.T, "XLU"),
        (lambda x: x[:, 1:513] + x[:, 2:514], "XLU"),
        (lambda x: x[:, :512] + x[:, 512:], "VLOAD"),
        (lambda x: x, "VSTORE"),
    ],
)
def test_the_diagnosis_names_the_busiest_unit(compute, unit):
    assert one_step(compute, BLOCK).usage.busiest_unit == unit


def test_the_matrix_units_transpose_their_right_operand_themselves():
    assert one_step(lambda x: x @ x.T, BLOCK).usage.shares["XLU"] == 0
    assert one_step(lambda x: x.T @ x, BLOCK).usage.shares["XLU"] > 0


def test_what_outlasts_a_reduction_is_spilled_unless_it_fits_the_registers():
    def normalised(x):
        return (grown := jnp.exp(x)) / grown.sum(axis=1, keepdims=True)

    assert one_step(normalised, BLOCK).usage.spill_share > 0.1
    assert one_step(normalised, array(8, 1024, dtype=jnp.float32)).usage.spill_share == 0
    assert one_step(lambda x: jnp.exp(x) / x, BLOCK).usage.spill_share == 0


def test_narrow_arrays_fill_whole_registers_and_repeated_work_is_done_once():
    def cycles(compute, *shape):
        return one_step(compute, array(*shape, dtype=jnp.float32)).cycles[0]

    assert cycles(jnp.sin, 512, 1) == cycles(jnp.sin, 512, 128) > 5 * cycles(jnp.sin, 8, 512)
    assert cycles(lambda x: jnp.sin(x) + jnp.sin(x), 512, 128) < 1.1 * cycles(jnp.sin, 512, 128)
    assert cycles(lambda x: jnp.sin(x + 1) + jnp.sin(x + 2), 512, 128) > 1.9 * cycles(jnp.sin, 512, 128)


def test_each_step_pays_for_the_branches_and_turns_that_it_takes():
    def body(x, out):
        @pl.when(pl.program_id(0) % 2 == 1)
        def _():
            @pl.loop(0, pl.program_id(0))
            def _(_):
                out[...] = jnp.sin(x[...])

    call = summarise(traced_for("tpu-v6e", pl.pallas_call(body, BLOCK, grid=(4,)), BLOCK)).kernels[0]
    idle, once, _, thrice = step_cycles(call, CHIPS["tpu-v6e"], FITTED).cycles
    assert idle < 100 and thrice == pytest.approx(3 * once, rel=0.01)


def test_many_small_copies_take_longer_than_a_few_of_the_same_bytes():
    def copying(rows):
        def body(x, out, done):
            copies = [
                pltpu.make_async_copy(x.at[at : at + rows], out.at[at : at + rows], done) for at in range(0, 512, rows)
            ]
            for action in ("start", "wait"):
                for copy in copies:
                    getattr(copy, action)()

        x = array(512, 128, dtype=jnp.float32)
        return estimate(pl.pallas_call(body, x, in_specs=[ANYWHERE], scratch_shapes=[pltpu.SemaphoreType.DMA]), x)

    assert copying(1).seconds > 3 * copying(256).seconds


def test_blocks_move_as_whole_tiles_and_gathered_pieces_cost_more():
    def moving(shape, block, dtype=jnp.bfloat16):
        spec, x = pl.BlockSpec(block, lambda row, column: (row, column)), array(*shape, dtype=dtype)
        grid = tuple(size // part for size, part in zip(shape, block, strict=True))
        call = pl.pallas_call(
            lambda x, out: out.__setitem__(..., x[...]), x, grid=grid, in_specs=[spec], out_specs=spec
        )
        return estimate(call, x).parts["memory"]

    assert moving((2**20, 1), (8192, 1)) == pytest.approx(moving((2**20, 128), (8192, 128)))
    assert moving((8192, 8192), (512, 8192), jnp.int4) == pytest.approx(moving((8192, 8192), (512, 8192)) / 4)
    assert moving((8192, 8192), (8192, 128)) > 1.1 * moving((8192, 8192), (128, 8192))


@pytest.mark.parametrize(
    ("shape", "block"), [((4096, 4096), (128, 128)), ((2**20, 8), (4096, 8)), ((4096, 4096), (512, 4096))]
)
def test_a_pipeline_of_the_kernels_own_costs_about_what_the_grids_does(shape, block):
    def double(x, out):
        out[...] = 2 * x[...]

    spec, x = pl.BlockSpec(block, lambda row, column: (row, column)), array(*shape, dtype=jnp.float32)
    grid = tuple(size // part for size, part in zip(shape, block, strict=True))
    pipeline = {"grid": grid, "in_specs": [spec], "out_specs": [spec]}
    own = pl.pallas_call(
        lambda *refs: pltpu.emit_pipeline(double, **pipeline)(*refs), x, in_specs=[ANYWHERE], out_specs=ANYWHERE
    )
    assert estimate(own, x).seconds == pytest.approx(
        estimate(pl.pallas_call(double, [x], **pipeline), x).seconds, rel=0.3
    )


def test_a_mask_moves_as_words_after_xla_has_widened_it():
    def seconds(dtype):
        rows, x = pl.BlockSpec((512, 4096), lambda row: (row, 0)), array(4096, 4096)
        call = pl.pallas_call(
            lambda mask, out: out.__setitem__(..., mask[...].astype(x.dtype)),
            x,
            grid=(8,),
            in_specs=[rows],
            out_specs=rows,
        )
        return estimate(call, array(*x.shape, dtype=dtype)).seconds

    assert seconds(jnp.bool_) > seconds(jnp.int32) > seconds(jnp.int8)


def test_a_store_costs_the_same_however_it_is_written():
    def seconds(store):
        def body(x, out):
            pl.loop(0, 1000)(lambda turn: store(out.at[pl.ds(turn % 2 * 256, 256), :], x[:256]))

        return estimate(pl.pallas_call(body, BLOCK), BLOCK).seconds

    assert seconds(pltpu.store) == pytest.approx(seconds(lambda ref, value: ref.__setitem__(..., value)), rel=0.05)


def test_a_kernel_may_return_a_semaphore_but_not_have_an_empty_block():
    def start(x, out, done):
        pltpu.make_async_copy(x, out, done).start()

    specs = {"in_specs": [ANYWHERE], "out_specs": (ANYWHERE, pl.BlockSpec(memory_space=pltpu.SEMAPHORE))}
    starting = pl.pallas_call(start, (BLOCK, pltpu.SemaphoreType.DMA(())), **specs)
    assert estimate(lambda x: starting(x)[0], BLOCK).seconds > 4 * BLOCK.size / 1638e9
    empty = pl.BlockSpec((0, 1024), lambda row: (row, 0))
    with pytest.raises(Rejected, match="is empty"):
        estimate(pl.pallas_call(lambda x, out: None, BLOCK, grid=(1,), in_specs=[empty]), BLOCK)


def test_two_cores_share_only_a_parallel_grid():
    def seconds(semantics):
        rows, x = pl.BlockSpec((512, 1024), lambda row: (row, 0)), array(8192, 1024, dtype=jnp.float32)
        options = {
            "grid": (16,),
            "in_specs": [rows],
            "out_specs": rows,
            "compiler_params": pltpu.CompilerParams([semantics]),
        }
        return estimate(
            pl.pallas_call(lambda x, out: out.__setitem__(..., jnp.sin(x[...])), x, **options), x, chip="tpu-v5p"
        ).seconds

    assert seconds("arbitrary") == pytest.approx(2 * seconds("parallel"), rel=0.05)


def test_two_cores_cannot_share_a_parallel_axis_of_one_step():
    def seconds(*semantics):
        rows, x = pl.BlockSpec((512, 1024), lambda _, row: (row, 0)), array(8192, 1024, dtype=jnp.float32)
        options = {"in_specs": [rows], "out_specs": rows, "compiler_params": pltpu.CompilerParams(semantics)}
        call = pl.pallas_call(lambda x, out: out.__setitem__(..., jnp.sin(x[...])), x, grid=(1, 16), **options)
        return estimate(call, x, chip="tpu-v5p").seconds

    assert seconds("parallel", "arbitrary") == seconds("arbitrary", "arbitrary")


@given(st.integers(33, 60), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_loops_turns_count_the_same_all_at_once_as_one_by_one(turns, period, grows, starts_from_data):
    def body(x, out, buffer, done):
        def turn(number, count):
            copy = pltpu.make_async_copy(x.at[pl.ds(0, 8)], buffer, done)
            pl.when(number % period == 0)(copy.start)
            out[...] += 1
            pl.when(number % period == period - 1)(copy.wait)
            pl.when(count > 7)(lambda: out.__setitem__(..., jnp.exp(out[...])))
            count = jax.lax.cond(number == 5, lambda: 0, lambda: count)
            return jax.lax.cond(number % 3 == pl.program_id(0), lambda: count + 2, lambda: count)

        first = out[0, 0].astype(jnp.int32) if starts_from_data else 0
        count = jax.lax.fori_loop(0, turns + pl.program_id(0) if grows else turns, turn, first)
        pl.when(count % 4 == 0)(lambda: out.__setitem__(..., -out[...]))

    small = array(8, 128, dtype=jnp.float32)
    scratch = [pltpu.VMEM(small.shape, small.dtype), pltpu.SemaphoreType.DMA]
    traced = traced_for(
        "tpu-v6e", pl.pallas_call(body, small, grid=(3,), in_specs=[ANYWHERE], scratch_shapes=scratch), small
    )
    at_once = summarise(traced).kernels[0].walk
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid_walk, "_MAX_SERIAL_ITERATIONS", 1000)
        in_turn = summarise(traced).kernels[0].walk
    assert at_once.skipped == in_turn.skipped and at_once.copies.min() >= turns / period
    np.testing.assert_equal(dict(at_once.runs), dict(in_turn.runs))
    for counter in ("flops", "copies", "copied_bytes", "stalls", "latencies", "unoverlapped_flops", "in_flight"):
        np.testing.assert_allclose(getattr(at_once, counter), getattr(in_turn, counter))
