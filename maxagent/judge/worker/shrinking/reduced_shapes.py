"""Choosing shapes that are small enough to interpret, and at which the kernel is still the same kernel.

The search is greedy. It shrinks the largest dimension that it may, traces the kernel again, and keeps the result if
the kernel is equivalent. It does so in several passes, each of which gives up more than the one before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Signature, Sizes, Task
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.shrinking.accumulators import has_narrow_accumulator
from maxagent.judge.worker.shrinking.equivalence import has_enough_steps, is_same_kernel

# The interpreter's rough speed on two cores.
_SECONDS_PER_STEP = 0.01
_SECONDS_PER_COPY = 0.004
_BYTES_PER_SECOND = 2e8


@dataclass(frozen=True)
class ShrinkPass:
    """One round of shrinking. It ends when a check would take `goal_seconds`, or when nothing more can shrink."""

    min_steps: int  # On every grid axis. Three are a first, a middle and a last. Large blocks make do with two.
    goal_seconds: float
    only_batches: bool = False  # It leaves alone the dimensions along which the reference sums or counts.
    # It changes integer inputs even if the kernel branches on data, when it cannot be seen whether the new values
    # still take the kernel down every path.
    risks_paths: bool = False
    only_parts: bool = False  # It shrinks some axes of a length without the others, and no other pass does.


_PASSES = (
    ShrinkPass(min_steps=3, goal_seconds=0.2, only_batches=True),
    ShrinkPass(min_steps=3, goal_seconds=0.3),
    ShrinkPass(min_steps=2, goal_seconds=0.8, only_batches=True),
    ShrinkPass(min_steps=2, goal_seconds=0.8),
)
_BATCH_PASSES = tuple(shrink_pass for shrink_pass in _PASSES if shrink_pass.only_batches)
_LAST_RESORT = ShrinkPass(min_steps=2, goal_seconds=3.0, risks_paths=True)
_SEPARATING_PASS = ShrinkPass(min_steps=2, goal_seconds=0.8, only_parts=True)

_MAX_SECONDS_WITH_FULL_SUMS = 6.0
_MAX_TRIES = 8  # Of sizes that halve a dimension, and again of those that shrink it less.
_MAX_SHAPES = 4
_LANES = 128
_SHORTEST_WITH_A_TAIL = 4 * _LANES  # The sizes that keep a remainder start at half of this.
_MIN_GROWTH = 2.5  # Each shape that is kept costs this many times as much as the one before.


@dataclass(frozen=True)
class ShapeTrace:
    """A candidate, traced at one shape."""

    sizes: dict[str, int]
    signature: Signature
    program: ProgramSummary
    reference_seconds: float

    @property
    def seconds(self) -> float:
        """The rough cost of a check at this shape: that of the interpreter or of the reference, whichever is more."""
        return max(interpretation_seconds(self.program, self.signature), self.reference_seconds)


Tracer = Callable[[Sizes], ShapeTrace]


def interpretation_seconds(program: ProgramSummary, signature: Signature) -> float:
    """Return roughly how long the interpreter takes for one set of inputs."""
    overhead = program.grid_steps * _SECONDS_PER_STEP + program.copies * _SECONDS_PER_COPY
    return overhead + program.cpu_seconds + signature.nbytes / _BYTES_PER_SECOND


def choose_reduced_shapes(trace: Tracer, task: Task, full: ShapeTrace) -> list[ShapeTrace]:
    """Return traces at a few reduced shapes, smallest first. The others are for a task that is degenerate there."""
    kept: list[ShapeTrace] = []
    shrinker = _Shrinker(trace, task, full)
    for reduced in reversed(_shrink_all(shrinker)):
        # If other integers turn out to miss a path, the smallest shape that has the same ones must be at hand.
        is_first_with_same_paths = bool(kept) and shrinker.risks_paths(kept[-1]) and not shrinker.risks_paths(reduced)
        if not kept or is_first_with_same_paths or reduced.seconds > _MIN_GROWTH * kept[-1].seconds:
            kept.append(reduced)
    return shrinker.with_separate_axes(kept[0] if kept else full) + kept[:_MAX_SHAPES]


@dataclass(frozen=True)
class _Shrinker:
    """Shrinks the shapes of one candidate, whose trace at the full shape is `full`."""

    trace: Tracer
    task: Task
    full: ShapeTrace

    @property
    def branches_on_data(self) -> bool:
        """Whether the kernel's paths depend on its inputs, none of which are known here."""
        return bool(self.full.program.blind_spots)

    def risks_paths(self, reduced: ShapeTrace) -> bool:
        return self.branches_on_data and any(self.task.dimensions[name].steers for name in reduced.sizes)

    def run(self, passes: Sequence[ShrinkPass]) -> list[ShapeTrace]:
        """Return ever smaller traces, beginning with the full one."""
        traces = [self.full]
        for shrink_pass in passes:
            traces += self._run_pass(shrink_pass, traces[-1])
        return traces

    def with_separate_axes(self, smallest: ShapeTrace) -> list[ShapeTrace]:
        """Return a yet smaller trace, if there is one at which axes of one length have come apart.

        A block that spans one axis of a square matrix would otherwise keep the other axis whole too.
        """
        if has_narrow_accumulator(self.full.program.traced.jaxpr):
            return []
        sizes = dict(smallest.sizes)
        for name, dimension in self.task.dimensions.items():
            if dimension.part_of in smallest.sizes:
                sizes[name] = smallest.sizes[dimension.part_of]
                sizes.pop(dimension.part_of, None)
                if sizes[name] not in dimension.extents:
                    return []
        traces = self._run_pass(_SEPARATING_PASS, replace(smallest, sizes=sizes))
        return [trace for trace in traces[-1:] if trace.seconds < smallest.seconds]

    def _run_pass(self, shrink_pass: ShrinkPass, current: ShapeTrace) -> list[ShapeTrace]:
        may_change_integers = shrink_pass.risks_paths or not self.branches_on_data
        allowed = {
            name: dimension
            for name, dimension in self.task.dimensions.items()
            if (may_change_integers or not dimension.steers) and bool(dimension.part_of) == shrink_pass.only_parts
        }
        pending = {name for name, dimension in allowed.items() if dimension.is_batch or not shrink_pass.only_batches}
        traces = []
        while pending and current.seconds > shrink_pass.goal_seconds:
            _, largest = max((self._size_of(name, current), name) for name in pending)
            smaller = self._shrink_dimension(largest, current, shrink_pass.min_steps)
            if smaller is None:
                pending.remove(largest)
                continue
            current = smaller
            traces.append(current)
            # Whatever had to stay a multiple of it may now shrink further.
            pending |= {name for name, dimension in allowed.items() if largest in dimension.exceeds}
        return traces

    def _size_of(self, name: str, current: ShapeTrace) -> int:
        return current.sizes.get(name, self.task.dimensions[name].full)

    def _shrink_dimension(self, name: str, current: ShapeTrace, min_steps: int) -> ShapeTrace | None:
        """A long, uneven dimension keeps its remainder if it can, since a kernel may mishandle only that remainder."""
        dimension = self.task.dimensions[name]
        sizes, remainder = sorted(dimension.extents, reverse=True), dimension.full % _LANES
        if remainder and dimension.full > _SHORTEST_WITH_A_TAIL and self._size_of(name, current) % _LANES == remainder:
            alike = [size for size in sizes if size % _LANES == remainder]
            smaller = self._shrink_to_one_of(alike, name, current, min_steps)
            if smaller or name in current.sizes:
                return smaller
        return self._shrink_to_one_of(sizes, name, current, min_steps)

    def _shrink_to_one_of(self, sizes: list[int], name: str, current: ShapeTrace, min_steps: int) -> ShapeTrace | None:
        """Shrink one dimension to half or less if that works, and else by at least a fifth."""
        current_size = self._size_of(name, current)
        halved = [size for size in sizes if 2 * size <= current_size]
        trimmed = [size for size in sizes if current_size / 2 < size <= 0.8 * current_size]
        for options in (halved, trimmed):
            for size in options[:_MAX_TRIES]:
                try:
                    trial = self.trace({**current.sizes, name: size})
                except (Rejected, ValueError, ZeroDivisionError):  # An axis may have shrunk to nothing.
                    continue
                if not has_enough_steps(self.full.program, trial.program, min_steps):
                    break  # The remaining options are smaller still.
                if is_same_kernel(self.full.program, trial.program):
                    return trial
        return None


def _shrink_all(shrinker: _Shrinker) -> list[ShapeTrace]:
    """Choose the passes, and return the traces at reduced shapes that they give, largest first."""
    # A sum in a narrow type goes wrong only when it is long, so such a kernel keeps its sums if that is affordable.
    if has_narrow_accumulator(shrinker.full.program.traced.jaxpr):
        traces = shrinker.run(_BATCH_PASSES)
        if traces[-1].seconds <= _MAX_SECONDS_WITH_FULL_SUMS:
            return traces[1:]
    passes = (*_PASSES, _LAST_RESORT) if shrinker.branches_on_data else _PASSES
    return shrinker.run(passes)[1:]
