"""Finding the ways in which a workload can be made smaller and still be the same task.

A dimension is a size that the workload's file names, such as `CONFIG["seq"]`, or else all the axes of one length. The
reference is traced at many smaller sizes of each, and those at which it still works are recorded. In a large workload,
axes that are equally long only by chance, as a square matrix's are, are also dimensions of their own.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Collection
from fractions import Fraction

import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.protocol.named_sizes import named_sizes
from maxagent.judge.protocol.task import LARGE_SECONDS, ShrinkableDimension, Signature
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking import axis_uses

_LONG_AXIS = 256  # An axis that is longer must be able to shrink.
_SECONDS_PER_DIMENSION = 1.0  # After this long, only the most useful sizes are still tried.
_LANES = 128
_SHORTEST_PART = 8
_MOST_AXES_TO_SEPARATE = 10
_MOST_AXES_IN_A_PART = 3  # But for the last part, which takes all that are left.

Dimensions = dict[str, ShrinkableDimension]


def find_shrinkable_dimensions(
    file: WorkloadFile, full: Signature, traced: ClosedJaxpr, integers: dict[int, np.ndarray]
) -> Dimensions:
    """Return the workload's dimensions by name. `integers` are its inputs that are not floats, by position."""
    finder = _DimensionFinder(file, full, traced, integers)
    chosen = finder.named_dimensions()
    parts: Dimensions = {}
    # Cutting an axis alone would leave the integers that count along it as they were. No mask or sign counts.
    has_counts = any(np.abs(array).max(initial=0) > 1 for array in integers.values())
    names_suffice = bool(chosen) and _covers_long_axes(full, chosen)
    if not has_counts and not names_suffice:
        by_length = finder.dimensions_by_length()
        if _log_shrinkage(by_length) > _log_shrinkage(chosen):
            chosen, parts = by_length, finder.parts_of(by_length)
    whole = {
        name: dimension.model_copy(update={"exceeds": _must_stay_multiple_of(dimension, chosen, full)})
        for name, dimension in chosen.items()
    }
    return whole | parts


class _DimensionFinder:
    """Traces one workload's reference at smaller sizes, and compares it with the reference at the full shape."""

    def __init__(self, file: WorkloadFile, full: Signature, traced: ClosedJaxpr, integers: dict[int, np.ndarray]):
        self._file = file
        self._full = full
        self._integers = integers
        self._cpu_seconds = summarise(traced).cpu_seconds
        self._indexable_lengths = axis_uses.indexable_lengths(traced)
        self._non_batch_lengths = axis_uses.non_batch_lengths(traced)
        self._constants = axis_uses.integer_constants(traced)

    def named_dimensions(self) -> Dimensions:
        sizes = named_sizes(self._file.module)
        found = {name: self._named_dimension(name, size) for name, size in sizes.items() if size > 2}
        return {name: dimension for name, dimension in found.items() if dimension}

    def dimensions_by_length(self) -> Dimensions:
        found = {length: self._dimension_of_length(length) for length in sorted(set(_input_lengths(self._full)))}
        return {f"axes of {length}": dimension for length, dimension in found.items() if dimension}

    def parts_of(self, dimensions: Dimensions) -> Dimensions:
        """Split the axes of each length into groups that can shrink alone, unless they are short and shrink well."""
        if self._cpu_seconds <= LARGE_SECONDS:
            return {}
        parts: Dimensions = {}
        for length in sorted(set(_input_lengths(self._full))):
            name = f"axes of {length}"
            is_worth_splitting = length > _LONG_AXIS or (length >= _SHORTEST_PART and name not in dimensions)
            groups = self._independent_groups(length) if is_worth_splitting else []
            if len(groups) < 2:
                continue
            for number, axes in enumerate(groups, start=1):
                if part := self._dimension_of_axes(axes, length):
                    parts[f"{name}, part {number}"] = part.model_copy(update={"part_of": name})
        return parts

    def _independent_groups(self, length: int) -> list[Collection[int]]:
        left = set(self._axes_of_length(length))
        if len(left) > _MOST_AXES_TO_SEPARATE:
            return []
        groups: list[Collection[int]] = []
        for count in range(1, _MOST_AXES_IN_A_PART + 1):
            for axes in itertools.combinations(sorted(left), count):
                if left > set(axes):
                    with contextlib.suppress(Exception):  # The reference needs these axes to equal some others.
                        self._file.trace(self._with_axes(axes, length // 2))
                        groups.append(axes)
                        left -= set(axes)
        return [*groups, left]

    def _dimension_of_length(self, length: int) -> ShrinkableDimension | None:
        """Shrink all input axes of one length together, so that whatever relied on their being equal still holds."""
        return self._dimension_of_axes(self._axes_of_length(length), length)

    def _dimension_of_axes(self, axes: Collection[int], length: int) -> ShrinkableDimension | None:
        return self._try_sizes(None, length, lambda size: self._with_axes(axes, size))

    def _axes_of_length(self, length: int) -> list[int]:
        """Return the input axes of a length, by their positions among the signature's extents."""
        return [position for position, other in enumerate(_input_lengths(self._full)) if other == length]

    def _with_axes(self, axes: Collection[int], size: int) -> Signature:
        extents = enumerate(self._full.extents())
        return self._full.with_extents([size if position in axes else extent for position, extent in extents])

    def _named_dimension(self, name: str, full_size: int) -> ShrinkableDimension | None:
        """Learn from one smaller size, the probe, whether and how the inputs follow a name. Then try all sizes."""
        probe_size = next(size for size in _sizes_to_try(full_size) if 2 * size <= full_size or size == 2)
        try:
            with self._file.at({name: probe_size}):
                probe = self._current_arguments()
                if probe.inputs == self._full.inputs or not self._differs_only_in_extents(probe):
                    return None
                integers = dict(zip(self._integers, self._file.draw(list(self._integers)), strict=True))
                if integers and not self._integers_fit(integers, probe, probe_size):
                    return None
        except Exception:  # The workload's own code may refuse the size in any way.
            return None

        def arguments_at(size: int) -> Signature:
            if probe.static_inputs != self._full.static_inputs:  # A scalar is often a quotient, which is not linear.
                return self._current_arguments()
            # Tracing `create_inputs` is slow, so the extents are taken to be linear in the size.
            return _interpolated(self._full, probe, Fraction(full_size - size, full_size - probe_size))

        steers = bool(self._changed_inputs(integers))
        return self._try_sizes(name, full_size, arguments_at, steers=steers)

    def _current_arguments(self) -> Signature:
        """Return the arguments at the sizes that the file now has. The outputs are still those of the full shape."""
        return self._file.arguments().model_copy(update={"outputs": self._full.outputs})

    def _differs_only_in_extents(self, signature: Signature) -> bool:
        return signature == self._full.with_extents(signature.extents())

    def _changed_inputs(self, integers: dict[int, np.ndarray]) -> set[int]:
        return {index for index, array in integers.items() if not np.array_equal(array, self._integers[index])}

    def _integers_fit(self, integers: dict[int, np.ndarray], probe: Signature, probe_size: int) -> bool:
        """Whether lengths and indices shrank along with what they count. One that is written as a number does not."""
        lengths = zip(self._indexable_lengths, axis_uses.indexable_lengths(self._file.trace(probe)), strict=False)
        shrunk_axes = [(large, small) for large, small in lengths if large != small]
        changed = self._changed_inputs(integers)
        for index, array in integers.items():
            old_maximum, new_maximum = int(self._integers[index].max(initial=0)), int(array.max(initial=0))
            for large, small in shrunk_axes:
                counted_along_axis = old_maximum <= large < 2 * old_maximum
                if counted_along_axis and new_maximum > small:
                    return False
            was_left_behind = bool(changed) and index not in changed
            if was_left_behind and new_maximum > probe_size:
                return False
        return True

    def _try_sizes(
        self, name: str | None, full_size: int, arguments_at: Callable[[int], Signature], *, steers: bool = False
    ) -> ShrinkableDimension | None:
        """Trace the reference at ever smaller sizes of one dimension. Return None if it works at none of them."""
        extents: dict[int, list[int]] = {}
        costs: dict[int, float] = {}
        is_batch = True
        deadline = time.monotonic() + _SECONDS_PER_DIMENSION
        for size in _sizes_to_try(full_size):
            if time.monotonic() > deadline and not _is_essential(size, full_size):
                continue
            with contextlib.suppress(Exception), self._file.at({name: size} if name else {}):
                arguments = arguments_at(size)
                traced = self._file.trace(arguments)
                only_batches_shrank = axis_uses.non_batch_lengths(traced) == self._non_batch_lengths
                if not only_batches_shrank and self._is_too_short_for_a_constant(traced, size, full_size):
                    break
                signature = arguments.model_copy(update={"outputs": jaxprs.output_specs(traced)})
                if self._differs_only_in_extents(signature):
                    extents[size] = signature.extents()
                    is_batch = is_batch and only_batches_shrank
                    costs[size] = summarise(traced).cpu_seconds / self._cpu_seconds
        if not extents:
            return None
        return ShrinkableDimension(full=full_size, extents=extents, costs=costs, is_batch=is_batch, steers=steers)

    def _is_too_short_for_a_constant(self, traced: ClosedJaxpr, size: int, full_size: int) -> bool:
        """Whether a fixed window or segment length would lose its effect, as the axis is no longer twice as long."""
        fixed_constants = axis_uses.integer_constants(traced) & self._constants
        return any(size < 2 * constant and constant < full_size for constant in fixed_constants)


def _sizes_to_try(full_size: int) -> list[int]:
    """Return, largest first: divisors, sizes that hold two to four blocks, and those again with the same ragged end."""
    factors = [factor for factor in range(2, math.isqrt(full_size) + 1) if full_size % factor == 0]
    divisors = {*factors, *(full_size // factor for factor in factors)}
    whole_blocks = {count << shift for count in (2, 3) for shift in range(full_size.bit_length())}
    if full_size % (4 * _LANES) == 0:  # It may be four blocks, of a size that is no power of two.
        whole_blocks.add(full_size // 4 * 3)
    ragged = {size + full_size % _LANES for size in whole_blocks if size > _LANES}
    if full_size % 2:
        ragged |= {size + 1 for size in whole_blocks}
    return sorted((size for size in divisors | whole_blocks | ragged if size < full_size), reverse=True)


def _is_essential(size: int, full_size: int) -> bool:
    """Whether a size is worth trying even when time is short."""
    is_early_halving = size in (full_size // 2, full_size // 4, full_size // 8)
    is_power_of_two = size.bit_count() == 1
    keeps_the_remainder = size % _LANES == full_size % _LANES != 0 and (size // _LANES).bit_count() == 1
    return is_early_halving or keeps_the_remainder or (is_power_of_two and full_size % size == 0)


def _interpolated(full: Signature, probe: Signature, share: Fraction) -> Signature:
    """Return the signature whose extents lie `share` of the way from the full ones to the probe's."""
    extents = []
    for large, small in zip(full.extents(), probe.extents(), strict=True):
        extent = large + share * (small - large)
        if extent.denominator != 1 or extent < min(1, large):
            raise ValueError("the sizes do not divide")
        extents.append(int(extent))
    return full.with_extents(extents)


def _input_lengths(signature: Signature) -> list[int]:
    """Return the lengths of all axes of all inputs, which are the first of the signature's extents."""
    return [length for spec in signature.inputs for length in spec.shape]


def _changed_extents(dimension: ShrinkableDimension, full: Signature) -> list[int]:
    """Return the positions of those of the signature's extents that follow a dimension."""
    pairs = zip(full.extents(), next(iter(dimension.extents.values())), strict=True)
    return [position for position, (large, small) in enumerate(pairs) if large != small]


def _covers_long_axes(full: Signature, dimensions: Dimensions) -> bool:
    covered = {position for dimension in dimensions.values() for position in _changed_extents(dimension, full)}
    return all(position in covered for position, length in enumerate(_input_lengths(full)) if length > _LONG_AXIS)


def _log_shrinkage(dimensions: Dimensions) -> float:
    """Return the logarithm of the factor by which all the dimensions together can shrink."""
    return sum(math.log(dimension.full / min(dimension.extents)) for dimension in dimensions.values())


def _must_stay_multiple_of(dimension: ShrinkableDimension, dimensions: Dimensions, full: Signature) -> list[str]:
    """Name the smaller dimensions that divide this one and lie on the same axis of another input, as heads do.

    If there were as many query heads as key heads, a kernel that pairs them wrongly would pass.
    """
    if dimension.full > _LONG_AXIS:
        return []
    own_axes = _ranks_and_axes(dimension, full)
    names = []
    for name, other in dimensions.items():
        is_proper_divisor = other.full < dimension.full and dimension.full % other.full == 0
        if is_proper_divisor and own_axes & _ranks_and_axes(other, full):
            names.append(name)
    return names


def _ranks_and_axes(dimension: ShrinkableDimension, full: Signature) -> set[tuple[int, int]]:
    """Return where a dimension lies in inputs of more than two axes, as pairs of the input's rank and the axis."""
    input_axes = [(len(spec.shape), axis) for spec in full.inputs for axis in range(len(spec.shape))]
    changed = _changed_extents(dimension, full)
    return {(rank, axis) for position, (rank, axis) in enumerate(input_axes) if position in changed and rank > 2}
