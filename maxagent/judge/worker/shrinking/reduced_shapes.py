"""Choosing shapes that are small enough to interpret, and at which the kernel is still the same kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Signature, Sizes, Task
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.inputs.rounding import has_narrow_accumulator
from maxagent.judge.worker.shrinking.equivalence import has_enough_steps, is_same_kernel

# The interpreter's rough pace on two cores.
_SECONDS_PER_STEP, _SECONDS_PER_COPY, _BYTES_PER_SECOND = 0.01, 0.004, 2e8


class _Pass(NamedTuple):
    least_steps: int  # On every grid axis. Three are a first, a middle and a last. Large blocks make do with two.
    goal_seconds: float
    only_batches: bool


_PASSES = _Pass(3, 0.2, True), _Pass(3, 0.3, False), _Pass(2, 0.8, True), _Pass(2, 0.8, False)
_LAST_RESORT = _Pass(2, 3.0, False)
# A sum in a narrow type goes wrong only when it is long, so such a kernel keeps the length of its sums.
_BATCH_PASSES = tuple(shrink for shrink in _PASSES if shrink.only_batches)
_MOST_SECONDS_FOR_WHOLE_SUMS = 6.0
_TRIES_PER_TURN = 8
_SHAPES_KEPT, _GROWTH = 4, 2.5


@dataclass(frozen=True)
class ShapeTrace:
    sizes: dict[str, int]
    signature: Signature
    program: ProgramSummary
    reference_seconds: float

    @property
    def seconds(self) -> float:
        return max(interpretation_seconds(self.program, self.signature), self.reference_seconds)


def interpretation_seconds(program: ProgramSummary, signature: Signature) -> float:
    """For one set of inputs."""
    turns = program.grid_steps * _SECONDS_PER_STEP + program.total("copies") * _SECONDS_PER_COPY
    return turns + program.cpu_seconds + signature.nbytes / _BYTES_PER_SECOND


def choose_reduced_shapes(trace: Callable[[Sizes], ShapeTrace], task: Task, full: ShapeTrace) -> list[ShapeTrace]:
    """Smallest first. The larger ones are for a task that turns out to be degenerate at the smallest."""
    ladder = _ladder(trace, task, full, _BATCH_PASSES) if has_narrow_accumulator(full.program.traced.jaxpr) else []
    if not ladder or ladder[-1].seconds > _MOST_SECONDS_FOR_WHOLE_SUMS:
        ladder = _ladder(trace, task, full, _PASSES)
    kept: list[ShapeTrace] = []
    for rung in reversed(ladder[1:]):
        if not kept or rung.seconds > _GROWTH * kept[-1].seconds:
            kept.append(rung)
    return kept[:_SHAPES_KEPT]


def _ladder(
    trace: Callable[[Sizes], ShapeTrace], task: Task, full: ShapeTrace, passes: Sequence[_Pass]
) -> list[ShapeTrace]:
    """Ever smaller shapes, from the full one down."""
    ladder = [full]
    # No inputs are known here, so it cannot be seen whether other integers would still take a kernel down every path.
    is_blind = bool(full.program.blind_spots)
    last_resort = [_LAST_RESORT] if is_blind and passes is _PASSES else []
    for shrink in (*passes, *last_resort):
        may_steer = not is_blind or shrink is _LAST_RESORT
        dimensions = {
            name: dimension for name, dimension in task.dimensions.items() if may_steer or not dimension.steers
        }
        turning = {name for name, dimension in dimensions.items() if dimension.is_batch or not shrink.only_batches}
        while turning and ladder[-1].seconds > shrink.goal_seconds:
            name = max(turning, key=lambda name: (ladder[-1].sizes.get(name, task.dimensions[name].full), name))
            if smaller := _turn_down(trace, task, full, ladder[-1], name, shrink.least_steps):
                ladder.append(smaller)
                turning |= {other for other, dimension in dimensions.items() if name in dimension.exceeds}
            else:
                turning.remove(name)
    return ladder


def _turn_down(
    trace: Callable[[Sizes], ShapeTrace], task: Task, full: ShapeTrace, current: ShapeTrace, name: str, least_steps: int
) -> ShapeTrace | None:
    """To half or less if that works, and else to anything smaller."""
    setting = current.sizes.get(name, task.dimensions[name].full)
    settings = sorted(task.dimensions[name].extents, reverse=True)
    halved = [size for size in settings if 2 * size <= setting]
    for options in (halved, [size for size in settings if setting / 2 < size <= 0.8 * setting]):
        for size in options[:_TRIES_PER_TURN]:
            try:
                trial = trace({**current.sizes, name: size})
            except (Rejected, ValueError, ZeroDivisionError):  # An axis may have shrunk to nothing.
                continue
            if not has_enough_steps(full.program, trial.program, least_steps):
                break
            if is_same_kernel(full.program, trial.program):
                return trial
    return None
