"""Which searches a job with several shapes needs, and their limits."""

import math
from collections.abc import Mapping, Sequence

from maxagent.evolve.budget import Budget
from maxagent.evolve.plan import Plan
from maxagent.evolve.shapes.judges import key_of
from maxagent.kernels.shapes import Shape, ShapeRange, SizeRange, highest, lowest, split_range
from maxagent.kernels.workload import load_workload

_STAGNATION_OF_A_LATER_SEARCH = 8  # It starts from the earlier winners, so it has little left to find.


def ranges_of(plan: Plan, backend: str) -> list[ShapeRange]:
    """Each shape or range that a plan names, once, with all of the workload's sizes."""

    def sizes(shape: str | Shape) -> Shape:
        return load_workload(plan.workload, backend, shape).shape

    given: Sequence[str | Mapping[str, int | str] | None] = plan.shape if isinstance(plan.shape, list) else [plan.shape]
    all_ranges: list[ShapeRange] = []
    for shape in filter(None, given):
        low, high, steps = map(sizes, split_range(shape))
        ranges = {name: SizeRange(low[name], high[name], steps[name] if low[name] < high[name] else 1) for name in high}
        if ranges not in all_ranges:
            all_ranges.append(ranges)
    return all_ranges


def shapes_to_search(all_ranges: Sequence[ShapeRange]) -> list[Shape]:
    """The single shapes and the ends of the ranges. The largest goes first, since its kernels offer the most blocks."""
    shapes = {key_of(end): end for ranges in all_ranges for end in (highest(ranges), lowest(ranges))}
    return sorted(shapes.values(), key=lambda shape: -math.prod(shape.values()))


def share_of(budget: Budget, position: int, searches: int) -> Budget:
    """The limits of one of a workload's searches. The first has half of the time, and the others share the rest."""
    if searches == 1:
        return budget
    seconds = budget.seconds and budget.seconds / (2 * (searches - 1) if position else 2)
    stagnation = budget.stagnation or (_STAGNATION_OF_A_LATER_SEARCH if position else None)
    return Budget(budget.evaluations, seconds, stagnation)
