"""Choosing the reduced shapes at which a FlyDSL kernel is checked, from its tile and its loops at the full shape."""

import math
from collections.abc import Iterator

from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.task import ShrinkableDimension, Sizes, Task

_WANTED_TRIPS = 4
_SHORT_AXIS = 16  # No dimension is shrunk below this.
_GROWTH_FACTORS = 1, 2, 8  # A shape is tried as small as wanted, and then larger.


def reduced_shapes(task: Task, full: SurveySummary) -> Iterator[Sizes]:
    """Yield shapes, best first, with two or three tiles along each axis of the output and a few trips of a loop."""
    wanted, along_output = _wanted_sizes(task, full)
    # A size that is unrolled into the code cannot be shrunk, so later tries leave more dimensions as they are.
    choices = [list(wanted), along_output, *([name] for name in along_output)]
    tries = [(names, factor) for names in choices for factor in _GROWTH_FACTORS]
    if len(wanted) > 2:  # Leaving one dimension whole is far cheaper than the largest growth of them all.
        position = len(_GROWTH_FACTORS) - 1
        tries[position:position] = [([name for name in wanted if name != whole], 1) for whole in reversed(along_output)]
    seen: list[Sizes] = [{}]
    for names, factor in tries:
        sizes = {}
        for name in names:
            if size := _smallest_size(task.dimensions[name], factor * max(wanted[name], _SHORT_AXIS)):
                sizes[name] = size
        if sizes not in seen and _go_together(task, sizes):
            seen.append(sizes)
            yield sizes


def _wanted_sizes(task: Task, full: SurveySummary) -> tuple[dict[str, float], list[str]]:
    """The least size for each dimension that is worth shrinking, and the names of those along the first output."""
    wanted: dict[str, float] = {}
    along_output: list[str] = []
    most_trips = max(full.trips, default=0)
    for name, dimension in task.dimensions.items():
        if dimension.part_of:
            continue
        if tile_shares := _tile_shares(task, dimension, full):
            tiles = 2 + len(along_output) % 2  # Unequal numbers show a kernel that mixes two axes up.
            wanted[name] = dimension.full * max(tile_shares) * tiles
            along_output.append(name)
        elif dimension.full > _SHORT_AXIS and most_trips > _WANTED_TRIPS:
            wanted[name] = dimension.full * _WANTED_TRIPS / most_trips
    return wanted, along_output


def _tile_shares(task: Task, dimension: ShrinkableDimension, full: SurveySummary) -> list[float]:
    """The share that one workgroup writes of each axis of the first output that shrinks with `dimension`."""
    input_axes = sum(len(spec.shape) for spec in task.full.inputs)
    shrunk_lengths = next(iter(dimension.extents.values()))[input_axes:]
    axes = zip(task.full.outputs[0].shape, shrunk_lengths, full.tile, strict=False)
    return [tile / length for length, shrunk_length, tile in axes if shrunk_length != length]


def _smallest_size(dimension: ShrinkableDimension, least: float) -> int | None:
    """The smallest size from `least` on. If the full size is ragged, it keeps that end; otherwise it is round."""
    large_enough = [size for size in dimension.extents if size >= least - 1e-6]
    ragged_end = dimension.full % 128
    ragged = [size for size in large_enough if ragged_end and size % 128 == ragged_end]
    alignment = math.gcd(dimension.full, 32)
    round_sizes = [size for size in large_enough if _is_round(size) and math.gcd(size, 32) == alignment]
    return min(ragged or round_sizes or large_enough, default=None)


def _is_round(size: int) -> bool:
    """Whether it is a power of two, or three times one."""
    without_lowest_bit = size & (size - 1)
    return without_lowest_bit in (0, size * 2 // 3)


def _go_together(task: Task, sizes: Sizes) -> bool:
    try:
        task.at(sizes)
    except ValueError:
        return False
    return True
