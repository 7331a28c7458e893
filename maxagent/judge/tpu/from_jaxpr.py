"""A program's time on a TPU, from its jaxpr alone."""

from maxagent.judge.task import Task
from maxagent.judge.tpu.pace import Pace
from maxagent.judge.tpu.time_model import Estimate, OutsideTime, StepCycles, estimate_program
from maxagent.judge.tracing.summary import Program
from maxagent.kernels.hardware import TpuChip


def estimate_lowered(program: Program, chip: TpuChip, task: Task) -> Estimate:
    pace = Pace.of(chip, task.dtype)
    per_cycle = pace.peak_flops_per_second / chip.cores / chip.clock_ghz / 1e9
    steps = [
        StepCycles(call.walk.matrix_flops / per_cycle + (call.walk.flops - call.walk.matrix_flops) / 8192)
        for call in program.kernels
    ]
    outside = OutsideTime(program.outside_flops / pace.peak_flops_per_second, 0, 0, "compute")
    return estimate_program(program, steps, outside, chip, task)
