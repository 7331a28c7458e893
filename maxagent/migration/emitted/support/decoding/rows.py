"""Computing only the new positions of a sequence, with those of earlier calls kept in a cache.

Nothing is assumed about the model. Wherever an old position could depend on a new one, as in the sum over the keys of
an attention, the program also computes what the new positions add to the old ones, and reports whether it is nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maxagent.migration.emitted.support.decoding.padded import (
    _AXIS_PARAMETERS,
    _ELEMENTWISE,
    _axis_index,
    _keeps_growing_axes,
    _moves_along_length,
    _Padded,
    _room,
    _sliced_axes,
    _writes_every_position,
)
from maxagent.migration.emitted.support.decoding.steps import _is_symbolic, _Operation, _Slot

_Sources = list[int | None]  # For one axis of a result, the axis of each operand that it runs along.
_SPARE_ROOM = 8  # A short sequence is padded to so many times more positions with a cache than without.
_COMBINERS = {"reduce_max": lax.max, "reduce_min": lax.min, "reduce_or": lax.bitwise_or, "reduce_and": lax.bitwise_and}


def _is_length(size: Any) -> bool:
    return _is_symbolic(size) and str(size) == "n"


def _gains_from_cache(steps: Sequence[_Operation]) -> bool:
    """Whether matrix products hold nearly all the weights. A convolution or a scan is run whole even with a cache."""

    def weights(*names: str) -> int:
        chosen = (step for step in steps if step.name in names and step.depends_on_length)
        return sum(math.prod(slot.shape) for step in chosen for slot in step.inputs if not slot.growing_axes)

    return _SPARE_ROOM * weights("conv_general_dilated", "scan") <= weights("dot_general")


def _sources(step: _Operation, axis: int) -> _Sources | None:
    """Where a growing axis of the results comes from, or None if the step moves elements along it."""
    name, params, result = step.name, step.params, step.outputs[0]
    if name in _ELEMENTWISE:
        return [axis if axis in slot.growing_axes else None for slot in step.inputs]
    if name == "iota":
        return []
    if name == "broadcast_in_dim":
        places = {params["broadcast_dimensions"][source]: source for source in step.inputs[0].growing_axes}
        return [places.get(axis)]
    if name == "transpose":
        return [params["permutation"][axis]]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return [[source for source in range(len(step.inputs[0].shape)) if source not in params["axes"]][axis]]
    if name == "dot_general":
        return _sources_of_product(step, axis)
    if name == "gather":
        return _sources_of_gather(step, axis)
    if not _leaves_growing_axes(step):
        return None
    rank = result.growing_axes.index(axis)
    return [slot.growing_axes[rank] if slot.growing_axes else None for slot in step.inputs]


def _leaves_growing_axes(step: _Operation) -> bool:
    """Whether the step only rearranges the other axes."""
    if step.name in _AXIS_PARAMETERS:
        return not _moves_along_length(step)
    if step.name == "reshape":
        return _keeps_growing_axes(step)
    if step.name in ("slice", "dynamic_slice", "tile"):
        is_fixed = not _is_symbolic(step.params.get("start_indices", ()))
        return is_fixed and step.inputs[0].growing_axes == step.outputs[0].growing_axes
    return step.name == "stack" or _writes_every_position(step)


def _sources_of_product(step: _Operation, axis: int) -> _Sources:
    contracted, batch = step.params["dimension_numbers"]
    left, right = (
        [source for source in range(len(slot.shape)) if source not in (*contracted[side], *batch[side])]
        for side, slot in enumerate(step.inputs)
    )
    pairs = [*zip(*batch, strict=True), *((source, None) for source in left), *((None, source) for source in right)]
    return list(pairs[axis])


def _sources_of_gather(step: _Operation, axis: int) -> _Sources | None:
    numbers, sliced = step.params["dimension_numbers"], _sliced_axes(step)
    if axis in sliced:
        return [sliced[axis], None] if sliced[axis] in step.inputs[0].growing_axes else None
    source = axis - sum(other < axis for other in sliced)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    return [paired.get(source), source]


class _Rows:
    """One array: the whole of it, or for each growing axis the strip of new positions along that axis.

    It `is_settled` if its old positions are known to be what they were in the call before.
    """

    def __init__(self, slot: _Slot, is_settled: bool, whole: Any = None) -> None:
        self.slot, self.is_settled, self.whole = slot, is_settled, whole
        self.strips: dict[int, Any] = {}


class _NewRows:
    """Runs steps for the `width` positions from `start` on. Without `cache`, it only finds out what one must hold."""

    def __init__(self, padded: _Padded, start: jax.Array, width: int, cache: Sequence[Any] | None) -> None:
        self._padded, self._start, self._width, self._old = padded, start, width, cache
        self._checks: list[Any] = []
        self.cache: list[Any] = []

    def is_exact(self) -> Any:
        """Whether the old positions would have come out the same, had they been computed again."""
        return (self._start == 0) | functools.reduce(lax.bitwise_and, self._checks, jnp.asarray(True))

    def whole(self, rows: _Rows) -> Any:
        if rows.whole is None:
            rows.whole = self._cached(rows.slot)
            for axis, strip in rows.strips.items():
                rows.whole = lax.dynamic_update_slice_in_dim(
                    rows.whole, strip, self._start, axis, allow_negative_indices=False
                )
            self.cache.append(rows.whole)
        return rows.whole

    def run(self, step: _Operation, operands: Sequence[_Rows]) -> list[_Rows]:
        sources = self._plan(step)
        if sources is None:
            results = self._padded.run(step, [self.whole(operand) for operand in operands])
            is_settled = not step.depends_on_length and all(operand.is_settled for operand in operands)
            return [_Rows(slot, is_settled, result) for slot, result in zip(step.outputs, results, strict=True)]
        for operand in operands:
            self._settle(operand)
        outputs = [_Rows(slot, True) for slot in step.outputs]
        for axis, places in sources.items():
            shapes = [self._strip_shape(slot, axis) for slot in step.outputs]
            strips = self._padded.run(step, list(map(self._strip, operands, places)), shapes)
            if step.name == "iota" and step.params["dimension"] == axis:
                strips = [strips[0] + self._start.astype(strips[0].dtype)]
            for output, strip in zip(outputs, strips, strict=True):
                output.strips[axis] = strip
        if summed := _summed_axes(step, sources):
            self._check_nothing_is_added(step, operands, outputs[0], summed)
        return outputs

    def _plan(self, step: _Operation) -> dict[int, _Sources] | None:
        """The sources of each growing axis of the results, if the step can be run on strips."""
        sizes = (slot.shape[axis] for slot in (*step.inputs, *step.outputs) for axis in slot.growing_axes)
        if not step.outputs[0].growing_axes or not all(map(_is_length, sizes)):
            return None
        sources: dict[int, Any] = {axis: _sources(step, axis) for axis in step.outputs[0].growing_axes}
        if None in sources.values():
            return None
        if summed := _summed_axes(step, sources):
            is_sum = step.name in (*_COMBINERS, "reduce_sum", "dot_general")
            if not is_sum or len(sources) > 1 or any(len(axes) != 1 for axes in summed):
                return None
        return sources

    def _check_nothing_is_added(
        self, step: _Operation, operands: Sequence[_Rows], result: _Rows, summed: Sequence[Sequence[int]]
    ) -> None:
        """Check that the new positions of an axis that is summed away leave the old positions of the result alone."""
        (axis,) = result.strips
        sources = _sources(step, axis) or []
        holder = next(side for side, source in enumerate(sources) if source is not None)
        for side, (operand, (along,)) in enumerate(zip(operands, summed, strict=True)):
            terms = self._strip(operand, along)
            is_harmless = jnp.isfinite(terms) if side != holder else terms == 0
            if step.name in _COMBINERS:
                old = lax.expand_dims(self.whole(result), step.params["axes"])
                is_harmless = _COMBINERS[step.name](old, terms) == old
            is_harmless |= _axis_index(terms, along) >= self._padded.length - self._start
            if (kept := sources[side]) is not None:
                is_harmless |= _axis_index(terms, kept) >= self._start
            self._checks.append(is_harmless.all())

    def _settle(self, rows: _Rows) -> None:
        """Check that an array which was computed whole has the old positions that it had."""
        if not rows.is_settled:
            is_same = rows.whole == self._cached(rows.slot)
            for axis in rows.slot.growing_axes:
                is_same |= _axis_index(rows.whole, axis) >= self._start
            self._checks.append(is_same.all())
            self.cache.append(rows.whole)
            rows.is_settled = True

    def _cached(self, slot: _Slot) -> Any:
        """The old value of the entry that is added to the cache next."""
        if self._old is None:
            return jnp.zeros(_room(slot.shape, self._padded.capacity), slot.dtype)
        return self._old[len(self.cache)]

    def _strip(self, rows: _Rows, axis: int | None) -> Any:
        if axis is None:
            return self.whole(rows)
        if axis not in rows.strips:
            rows.strips[axis] = lax.dynamic_slice_in_dim(
                rows.whole, self._start, self._width, axis, allow_negative_indices=False
            )
        return rows.strips[axis]

    def _strip_shape(self, slot: _Slot, axis: int) -> tuple[int, ...]:
        shape = _room(slot.shape, self._padded.capacity)
        return (*shape[:axis], self._width, *shape[axis + 1 :])


def _summed_axes(step: _Operation, sources: dict[int, _Sources]) -> list[list[int]]:
    """The growing axes of each operand that no axis of the result runs along. It is empty if there are none."""
    summed = [
        [axis for axis in slot.growing_axes if all(places[side] != axis for places in sources.values())]
        for side, slot in enumerate(step.inputs)
    ]
    return summed if any(summed) else []
