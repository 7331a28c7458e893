"""A program's time on a TPU, from its jaxpr alone."""

from maxagent.judge.cost_model.tpu.fitted import FITTED, FittedConstants
from maxagent.judge.cost_model.tpu.program import TpuEstimate, estimate_program
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.tpu.kernel_time.summary import summarise_from_jaxpr
from maxagent.judge.worker.tpu.xla_time.timeline import timeline_of
from maxagent.kernels.hardware import TpuChip


def estimate_from_jaxpr(
    program: ProgramSummary, chip: TpuChip, task: Task, fitted: FittedConstants = FITTED
) -> TpuEstimate:
    """Estimate the program's time at the task's full shape, with no compiler."""
    rates = TpuRates.of(chip, task.dtype)
    kernels = [summarise_from_jaxpr(call, chip, rates, fitted) for call in program.kernels]
    xla = timeline_of(program.as_timed.jaxpr, chip, fitted).total()
    output_bytes = sum(spec.nbytes for spec in task.full.outputs)
    return estimate_program(kernels, xla, output_bytes, program.blind_spots, chip, rates)
