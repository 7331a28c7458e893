"""A program's time on a TPU, from its jaxpr alone."""

import dataclasses

from maxagent.judge.cost_model.tpu.fitted import FITTED, FittedConstants
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.tpu.kernel_time.copies import with_copy_overheads
from maxagent.judge.worker.tpu.kernel_time.step_cycles import step_cycles
from maxagent.judge.worker.tpu.time_model import Estimate, estimate_program
from maxagent.judge.worker.tpu.xla_time.timeline import timeline_of
from maxagent.kernels.hardware import TpuChip


def estimate_from_jaxpr(
    program: ProgramSummary, chip: TpuChip, task: Task, fitted: FittedConstants = FITTED
) -> Estimate:
    steps = [step_cycles(call, chip, fitted) for call in program.kernels]
    outside = timeline_of(program.as_timed.jaxpr, chip, fitted).as_outside_time()
    kernels = [with_copy_overheads(call, TpuRates.of(chip, task.dtype)) for call in program.kernels]
    return estimate_program(dataclasses.replace(program, kernels=kernels), steps, outside, chip, task)
