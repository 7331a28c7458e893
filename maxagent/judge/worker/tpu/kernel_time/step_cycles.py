"""A grid step's cycles from the kernel's jaxpr: the work of each branch and loop body, times how often it runs."""

import numpy as np
from jax.extend.core import Jaxpr

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.pipeline import StepCycles
from maxagent.judge.cost_model.tpu.units import UnitUsage, Work
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs
from maxagent.judge.worker.tpu.kernel_time.basic_block import read_basic_block
from maxagent.kernels.hardware import TpuChip

_BRANCH_CYCLES = 5  # A branch and its delay slots take this long.
_KERNEL_BODY = ""  # The place of the kernel's own jaxpr.


def step_cycles(call: KernelCall, chip: TpuChip, fitted: FittedConstants) -> StepCycles:
    """The cycles for which a core computes at each step of the kernel's grid."""
    walk = call.walk
    work_by_place = _work_by_place(inner_jaxprs(call.equation)[0], _KERNEL_BODY, walk.unrolled, chip, fitted)
    # At each step the pipeline looks at every operand, whether or not its block changes.
    pipelined_operands = sum(use.is_pipelined for use in (*call.inputs, *call.outputs))
    work_by_place[_KERNEL_BODY].waiting += pipelined_operands * fitted.copy_start_cycles

    cycles, total_work = np.zeros(walk.grid.steps), Work()
    for place, work in work_by_place.items():
        runs = np.ones(walk.grid.steps) if place == _KERNEL_BODY else walk.runs.get(place)
        if runs is not None:
            cycles += runs * work.cycles(chip.units, fitted)
            total_work += work * float(runs.sum())
    return StepCycles(cycles, UnitUsage.of(total_work, float(cycles.sum()), chip.units, fitted))


def _work_by_place(
    jaxpr: Jaxpr, place: str, unroll_factors: dict[str, int], chip: TpuChip, fitted: FittedConstants
) -> dict[str, Work]:
    """The work of one run of this jaxpr, and of each branch and loop body in it, by their places in the grid walk."""
    block = read_basic_block(jaxpr, place, chip, fitted)
    # The iterations of an unrolled loop are scheduled together, so they wait together.
    waiting = (block.latency + _BRANCH_CYCLES) / unroll_factors.get(place, 1)
    work_by_place = {place: block.work + Work(waiting=waiting)}
    for inner_place, body in block.bodies.items():
        work_by_place |= _work_by_place(body, inner_place, unroll_factors, chip, fitted)
    return work_by_place
