"""Tracing a model's regions at other batch sizes and lengths than its example has."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from maxagent.optimization.worker.probes import ProbedRegion, Probes
from maxagent.optimization.worker.programs import Function

_SHORTEST_LENGTH = 16  # A shorter axis is not taken for a length.
_USUAL_BLOCK = 128
_MOST_LENGTHS_TRIED = 2

_Axes = frozenset[tuple[int, int]]  # Each is an array's place, and one of its axes.


class RegionAt(NamedTuple):
    """A region's trace when the model has this batch size and this length."""

    batch: int
    length: int
    traced: Any


def traces_at_other_sizes(
    probes: Probes, forward: Function, arrays: Sequence[Any], weight_count: int, regions: Collection[ProbedRegion]
) -> dict[ProbedRegion, list[RegionAt]]:
    """Each region's traces, that of the example first. Sizes that the model refuses are left out."""
    shapes = {place: array.shape for place, array in enumerate(arrays) if place >= weight_count and array.ndim}

    def traces_with(*changes: tuple[_Axes, int]) -> dict[ProbedRegion, Any]:
        sizes = {axis: size for axes, size in changes for axis in axes}
        resized = [
            jax.ShapeDtypeStruct([sizes.get((place, axis), size) for axis, size in enumerate(array.shape)], array.dtype)
            for place, array in enumerate(arrays)
        ]
        with contextlib.suppress(Exception):  # The model's own code may refuse a size in any way.
            return probes.retrace(forward, resized, regions)
        return {}

    def size_of(axes: _Axes) -> int:
        return next((shapes[place][axis] for place, axis in axes), 1)

    no_axes = frozenset[tuple[int, int]]()
    batch_axes = next((axes for axes in _batch_axes(shapes) if traces_with((axes, size_of(axes) + 1))), no_axes)
    length_axes = next(
        (axes for axes in _length_axes(shapes, batch_axes) if traces_with((axes, _lengths(size_of(axes))[-1]))), no_axes
    )
    batch, length = size_of(batch_axes), size_of(length_axes)
    lengths = _lengths(length) if length_axes else [length] * 3
    # JAX writes other operations for a batch of one, so that needs a whole set of traces beside the larger ones.
    points = [(batch, other) for other in lengths]
    if batch_axes:
        points += [(1, other) for other in (length, *lengths)]
        points += zip((3, 2, 5, batch + 1), (*lengths, length), strict=True)

    found = {region: [RegionAt(batch, length, region.traced)] for region in regions}
    for point in dict.fromkeys(point for point in points if point != (batch, length)):
        for region, traced in traces_with((batch_axes, point[0]), (length_axes, point[1])).items():
            found[region].append(RegionAt(*point, traced))
    return found


def _lengths(longest: int) -> list[int]:
    """The shortest length of a range, and two uneven ones within it."""
    return [max(longest // 8, min(_USUAL_BLOCK, longest // 2)), longest // 2 + 3, longest * 3 // 4 + 1]


def _batch_axes(shapes: dict[int, tuple[int, ...]]) -> Iterator[_Axes]:
    """Guesses at the axes that hold the batch. A vector may hold labels, or be a key or as long by chance."""
    if shapes:
        batch = max(shapes.values(), key=lambda shape: len(shape) > 1)[0]
        axes = frozenset((place, 0) for place, shape in shapes.items() if shape[0] == batch)
        yield axes
        if not_vectors := frozenset((place, 0) for place, _ in axes if len(shapes[place]) > 1):
            yield not_vectors


def _length_axes(shapes: dict[int, tuple[int, ...]], batch_axes: _Axes) -> Iterator[_Axes]:
    """Guesses at the axes that hold the length, the longest first. A width may be as long by chance."""
    lengths = {(place, axis): size for place, shape in shapes.items() for axis, size in enumerate(shape)}
    lengths = {axis: size for axis, size in lengths.items() if axis not in batch_axes and size >= _SHORTEST_LENGTH}
    for length in sorted(set(lengths.values()), reverse=True)[:_MOST_LENGTHS_TRIED]:
        axes = frozenset(axis for axis, size in lengths.items() if size == length)
        yield axes
        first_of_each = frozenset((place, min(axis for other, axis in axes if other == place)) for place, _ in axes)
        if first_of_each != axes:
            yield first_of_each
