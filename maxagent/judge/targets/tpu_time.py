"""The TPU time model. `docs/kernels.md` gives the method and its error against published timings."""

from collections.abc import Sequence

from maxagent.judge.program import KernelCall, Program
from maxagent.judge.targets.tpu_schedule import Schedule
from maxagent.judge.task import Task
from maxagent.kernels.hardware import Ceilings, TpuChip

# The model's one fitted constant, from the 8192³ matmul in blocks of 128 on a v5e, which waits for nothing else.
DMA_LATENCY_SECONDS = 270e-9


def program_seconds(
    program: Program, schedules: Sequence[Schedule], xla_seconds: float, chip: TpuChip, task: Task
) -> float:
    """The kernels one after another, plus XLA's own figure for the operations around them."""
    ceilings = chip.ceilings(task.dtype)
    kernels = sum(
        call.repeats * kernel_seconds(call, schedule, chip, ceilings)
        for call, schedule in zip(program.kernels, schedules, strict=True)
    )
    around = max(xla_seconds, ceilings.seconds(program.outside_matrix_flops, 0))
    written = sum(spec.nbytes for spec in task.outputs)
    return max(kernels + around, ceilings.seconds(0, written))


def kernel_seconds(call: KernelCall, schedule: Schedule, chip: TpuChip, ceilings: Ceilings) -> float:
    """Each grid step takes the longer of its computation and its copies, which the pipeline overlaps."""
    steps = sum(group.count for group in call.step_groups)
    cores = min(chip.cores, steps) if call.has_parallel_axis else 1
    cycle = 1e-9 / chip.clock_ghz
    # A grid of one step has no loop of its own, so the body is the whole schedule.
    once = schedule.straight_bundles if steps > 1 else 0
    body = schedule.straight_bundles + schedule.looped_bundles - once
    written_per_step = call.written_bytes / steps

    seconds = once * cycle + DMA_LATENCY_SECONDS + ceilings.seconds(0, call.unhidden_bytes)
    for group in call.step_groups:
        computing = body * group.body_runs * cycle / cores
        waiting = DMA_LATENCY_SECONDS / cores if group.fetched_bytes else 0.0
        copying = waiting + ceilings.seconds(0, group.fetched_bytes + written_per_step)
        seconds += group.count * max(computing, copying)
    return max(seconds, ceilings.seconds(call.matrix_flops * chip.cores / cores, 0))
