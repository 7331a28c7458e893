"""A grid step's cycles from the kernel's jaxpr: the work of each branch and loop body, times how often it runs."""

from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.worker.analysis.summary import KernelCall
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs
from maxagent.judge.worker.tpu.kernel_time.basic_block import StraightCode
from maxagent.judge.worker.tpu.time_model import StepCycles
from maxagent.judge.worker.tpu.units import Work
from maxagent.kernels.hardware import TpuChip

_BRANCH_CYCLES = 5  # A branch and its delay slots.


def step_cycles(call: KernelCall, chip: TpuChip, fitted: FittedConstants) -> StepCycles:
    walk = call.walk
    bodies = _bodies(inner_jaxprs(call.equation)[0], "", chip, fitted, walk.unrolled)
    # At each step the pipeline looks at every operand, whether or not its block changes.
    pipelined = sum(use.is_pipelined for use in (*call.inputs, *call.outputs))
    bodies[""].waiting += pipelined * fitted.copy_start_cycles

    cycles, total = np.zeros(walk.grid.steps), Work()
    for place, work in bodies.items():
        runs = walk.runs.get(place) if place else np.ones(walk.grid.steps)
        if runs is not None:
            cycles += runs * work.cycles(chip.units, fitted)
            total += work * float(runs.sum())
    return StepCycles(cycles, _unit_usage(total, float(cycles.sum()), chip, fitted))


def _bodies(
    jaxpr: Jaxpr, place: str, chip: TpuChip, fitted: FittedConstants, unrolled: dict[str, int]
) -> dict[str, Work]:
    """One run's work for this jaxpr, and for each branch and loop body in it, by their places in the grid walk."""
    code = StraightCode(jaxpr, place, chip, fitted)
    # The turns of an unrolled loop are scheduled together, so they wait together.
    code.work.waiting += (code.latency + _BRANCH_CYCLES) / unrolled.get(place, 1)
    bodies = {place: code.work}
    for inner_place, inner in code.bodies.items():
        bodies |= _bodies(inner, inner_place, chip, fitted, unrolled)
    return bodies


def _unit_usage(total: Work, cycles: float, chip: TpuChip, fitted: FittedConstants) -> dict[str, Any]:
    usage = {unit: round(busy / cycles, 3) for unit, busy in total.busy_cycles(chip.units, fitted).items()}
    spilling = max(total.spills / chip.units.stores, total.fills / chip.units.loads)
    return {
        "busiest_unit": max(usage, key=lambda unit: usage[unit]),
        "unit_usage": usage,
        "spill_share": round(spilling / cycles, 3),
    }
