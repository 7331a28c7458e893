"""Choosing a shape that is small enough to interpret, and at which the kernel is still the same kernel."""

from maxagent.judge.result import Rejected
from maxagent.judge.task import Task
from maxagent.judge.tracing.candidate import Candidate, Trace

# The interpreter's rough pace on two cores.
_SECONDS_PER_STEP, _FLOPS_PER_SECOND, _BYTES_PER_SECOND = 0.01, 5e10, 2e8
# Each pass gives the steps to keep on every grid axis, the cost to stop at, and whether only batch axes may shrink.
# Three steps are a first, a middle and a last. Large blocks make do with two.
_PASSES = ((3, 0.5, True), (3, 1.5, False), (2, 2.0, True), (2, 2.0, False))
_MOST_SECONDS = 30.0


def reduce_for_check(candidate: Candidate, full: Trace) -> Trace:
    task, chosen = candidate.task, full
    for least_steps, goal, only_batches in _PASSES:
        shrinking = set(task.smaller_sizes).difference(task.mixed_sizes if only_batches else ())
        while shrinking and _seconds(chosen, task) > goal:
            size = max(shrinking, key=lambda size: (chosen.sizes.get(size, size), size))
            if smaller := _shrink_once(candidate, full, chosen, size, least_steps):
                chosen = smaller
            else:
                shrinking.remove(size)
    if _seconds(chosen, task) > _MOST_SECONDS:
        cause = (
            "the kernel runs other code at a smaller shape"
            if any(task.smaller_sizes.values())
            else "the workload cannot be made smaller"
        )
        raise Rejected(
            "unverified",
            f"too large to interpret ({chosen.program.grid_steps} grid steps), and {cause}; use larger blocks or "
            "smaller inputs, or pass --skip-correctness for the speed figures alone",
        )
    return chosen


def _shrink_once(candidate: Candidate, full: Trace, current: Trace, size: int, least_steps: int) -> Trace | None:
    for smaller in candidate.task.smaller_sizes[size]:
        if 2 * smaller > current.sizes.get(size, size):
            continue
        try:
            trial = candidate.trace({**current.sizes, size: smaller})
        except Rejected:
            continue
        if _is_same_kernel(full, trial, least_steps):
            return trial
    return None


def _is_same_kernel(full: Trace, reduced: Trace, least_steps: int) -> bool:
    if full.program.operations != reduced.program.operations:
        return False
    return all(
        large.tiling == small.tiling
        and len(large.grid) == len(small.grid)
        and all(few >= min(many, least_steps) for many, few in zip(large.grid, small.grid, strict=True))
        for large, small in zip(full.program.kernels, reduced.program.kernels, strict=True)
    )


def _seconds(trace: Trace, task: Task) -> float:
    moved = sum(spec.resized(trace.sizes).nbytes for spec in (*task.inputs, *task.outputs))
    program = trace.program
    return program.grid_steps * _SECONDS_PER_STEP + program.flops / _FLOPS_PER_SECOND + moved / _BYTES_PER_SECOND
