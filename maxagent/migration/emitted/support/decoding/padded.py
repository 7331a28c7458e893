"""Running steps on arrays that are padded to a fixed capacity, with the true length as a traced value.

The true elements come first along each axis. The padding may hold anything, even NaN, and no rule lets it out.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jax_core

from maxagent.migration.emitted.support.decoding.lengths import _size_at
from maxagent.migration.emitted.support.decoding.resizing import _cut_or_padded
from maxagent.migration.emitted.support.decoding.snapshots import _Uncompilable
from maxagent.migration.emitted.support.decoding.steps import _is_symbolic, _Operation, _Slot

_Sizes = tuple[int, ...]
_ELEMENTWISE = frozenset(
    (
        "abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type "
        "copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le "
        "lgamma log log1p log2 logistic lt max min mul ne neg not one_minus_square or pow real reduce_precision rem "
        "round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square "
        "stop_gradient sub tan tanh xor"
    ).split()
)
_CUMULATIVE = frozenset({"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"})
# These leave every axis alone but those that the parameter names.
_AXIS_PARAMETERS = {
    **dict.fromkeys((*_CUMULATIVE, "top_k", "split", "unstack"), "axis"),
    **{"sort": "dimension", "concatenate": "dimension", "rev": "dimensions", "squeeze": "dimensions"},
}
# The value that each reduction passes over.
_NEUTRAL = {
    **{"reduce_sum": 0, "reduce_prod": 1, "reduce_or": 0, "reduce_and": -1},
    **{"reduce_max": -math.inf, "argmax": -math.inf, "reduce_min": math.inf, "argmin": math.inf},
}


def _room(shape: Sequence[Any], capacity: int) -> _Sizes:
    """The smallest shape that holds `shape` at every length up to `capacity`."""
    return tuple(
        int(np.max(_size_at(size, np.arange(1, capacity + 1)))) if _is_symbolic(size) else size for size in shape
    )


def _axis_index(array: Any, axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, array.shape, axis)


def _neutral(name: str, dtype: Any) -> Any:
    value = _NEUTRAL[name]
    if math.isinf(value) and dtype == np.bool_:
        value = value > 0
    elif math.isinf(value) and jnp.issubdtype(dtype, jnp.integer):
        value = jnp.iinfo(dtype).max if value > 0 else jnp.iinfo(dtype).min
    return np.array(value).astype(dtype)


def _moves_along_length(step: _Operation) -> bool:
    """Whether a step that works along some axes has a growing one among them."""
    axes = np.ravel(step.params[_AXIS_PARAMETERS[step.name]])
    return any(_is_symbolic(slot.shape[axis]) for slot in step.inputs for axis in axes)


def _keeps_growing_axes(step: _Operation) -> bool:
    """Whether a reshape only regroups the axes between the growing ones."""
    before, after = (
        [(slot.shape[axis], math.prod(slot.shape[:axis])) for axis in slot.growing_axes]
        for slot in (step.inputs[0], step.outputs[0])
    )
    return before == after and step.params["dimensions"] is None


def _writes_every_position(step: _Operation) -> bool:
    """Whether it is a write by index that spans the growing axes, as `x[..., ::2] = y` does."""
    if not step.name.startswith("scatter"):
        return False
    (array, indices, update), numbers = step.inputs, step.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    if indices.growing_axes or {*dropped, *numbers.scatter_dims_to_operand_dims} & set(array.growing_axes):
        return False
    spanned = [axis for axis in range(len(array.shape)) if axis not in dropped]
    pairs = zip(spanned, numbers.update_window_dims, strict=True)
    sizes = ((array.shape[axis], update.shape[update_axis]) for axis, update_axis in pairs)
    return all(whole == part or not _is_symbolic((whole, part)) for whole, part in sizes)


def _run_along(array: Any, axis: int, start: Any, size: int, stride: int = 1) -> jax.Array:
    """`size` elements from `start` on. Those outside the array may be anything."""
    if isinstance(start, int) and 0 <= start <= array.shape[axis]:
        rest = lax.slice_in_dim(array, start, None, stride, axis)
        return _cut_or_padded(rest, (*rest.shape[:axis], size, *rest.shape[axis + 1 :]))
    return jnp.take(array, start + stride * np.arange(size), axis, mode="clip")


class _Padded:
    """The rule for each primitive. One takes a step, its operands, and the shape that its result is to have."""

    def __init__(self, capacity: int, length: jax.Array) -> None:
        self.capacity, self.length = capacity, length

    def size(self, size: Any) -> Any:
        return _size_at(size, self.length)

    def masked(self, array: Any, slot: _Slot, axes: Sequence[int], value: Any = 0) -> Any:
        """`array` with `value` in the padding of these axes."""
        for axis in axes:
            if _is_symbolic(slot.shape[axis]):
                is_true = _axis_index(array, axis) < self.size(slot.shape[axis])
                array = lax.select(is_true, array, lax.full_like(array, value))
        return array

    def run(self, step: _Operation, operands: Sequence[Any], shapes: Sequence[_Sizes] | None = None) -> list[Any]:
        """The results of a step. They are padded to the capacity, unless `shapes` asks for fewer rows."""
        shapes = shapes or [_room(slot.shape, self.capacity) for slot in step.outputs]
        results = self._rule(step)(step, operands, shapes[0])
        results = list(results) if step.primitive.multiple_results else [results]
        for result, slot in zip(results, step.outputs, strict=True):
            if result.dtype != slot.dtype:
                raise _Uncompilable(f"its {step.name} needs JAX's 64-bit mode")
        return [_cut_or_padded(result, shape) for result, shape in zip(results, shapes, strict=True)]

    def is_out_of_range(self, step: _Operation, indices: Sequence[Any]) -> Any:
        """Whether the `_unchecked_indices` of a step lie outside its array, where the plain call would raise."""
        shape, numbers = step.inputs[0].shape, step.params.get("dimension_numbers", ())
        axes = numbers.start_index_map if numbers else range(len(shape))
        limits = [shape[axis] - step.params["slice_sizes"][axis] for axis in axes]
        starts = jnp.unstack(jnp.asarray(indices[0]), axis=-1) if numbers else indices
        pairs = zip(starts, limits, strict=True)
        return jnp.array([jnp.any((start < 0) | (start > self.size(limit))) for start, limit in pairs]).any()

    def _rule(self, step: _Operation) -> Callable[[_Operation, Sequence[Any], _Sizes], Any]:
        is_forward_sum = step.name in _CUMULATIVE and not step.params["reverse"]
        is_along_others = step.name in _AXIS_PARAMETERS and not _moves_along_length(step)
        is_unaffected = step.name in (*_ELEMENTWISE, "transpose", "stack") or is_forward_sum or is_along_others
        if is_unaffected or _writes_every_position(step) or not step.depends_on_length:
            return lambda step, operands, shape: step.bind(operands)
        if rule := getattr(self, "_reduce" if step.name in _NEUTRAL else f"_{step.name}", None):
            return rule
        raise _Uncompilable(f"it applies {step.name} to an array that grows")

    def _dim_as_value(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        return jnp.asarray(self.size(step.params["dim"]), step.outputs[0].dtype)

    def _iota(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        return step.bind(operands, shape=shape)

    _broadcast_in_dim = _iota

    def _reduce(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        (slot,) = step.inputs
        return step.bind([self.masked(operands[0], slot, step.params["axes"], _neutral(step.name, slot.dtype))])

    def _dot_general(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        contracted = step.params["dimension_numbers"][0]
        return step.bind(list(map(self.masked, operands, step.inputs, contracted)))

    def _conv_general_dilated(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        signal, kernel = step.inputs
        if kernel.growing_axes or _is_symbolic(tuple(step.params.values())) or step.params["batch_group_count"] != 1:
            raise _Uncompilable("it has a convolution whose kernel or padding depends on the length")
        return step.bind([self.masked(operands[0], signal, signal.growing_axes), operands[1]])

    def _reshape(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        if _keeps_growing_axes(step):
            return lax.reshape(operands[0], shape)
        if step.params["dimensions"] is not None:
            raise _Uncompilable("it reshapes an array that grows in another order than by rows")
        # Each element is fetched from where it would lie without any padding.
        flat: Any = 0
        for axis, size in enumerate(step.outputs[0].shape):
            flat = flat * self.size(size) + lax.broadcasted_iota(np.int32, shape, axis)
        places = []
        for size in reversed(step.inputs[0].shape):
            flat, place = jnp.divmod(flat, self.size(size))
            places.append(place)
        return jnp.asarray(operands[0]).at[tuple(reversed(places))].get(mode="clip")

    def _tile(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        array = operands[0]
        for axis, count in enumerate(step.params["reps"]):
            if count != 1:
                places = jnp.arange(shape[axis]) % self.size(step.inputs[0].shape[axis])
                array = jnp.take(array, places, axis, mode="clip")
        return array

    def _rev(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        array = operands[0]
        for axis in step.params["dimensions"]:
            last = jnp.asarray(self.size(step.inputs[0].shape[axis]) - 1)
            array = _run_along(array, axis, last, shape[axis], -1)
        return array

    def _slice(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        array, strides = operands[0], step.params["strides"] or [1] * len(shape)
        for axis, start in enumerate(step.params["start_indices"]):
            array = _run_along(array, axis, self.size(start), shape[axis], strides[axis])
        return array

    def _dynamic_slice(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        array, *starts = operands
        for axis, (whole, part) in enumerate(zip(step.inputs[0].shape, step.outputs[0].shape, strict=True)):
            if whole != part:
                array = _run_along(array, axis, jnp.clip(starts[axis], 0, self.size(whole - part)), shape[axis])
        return array

    def _split(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        axis, sizes = step.params["axis"], step.params["sizes"]
        starts = itertools.accumulate(sizes, initial=0)
        pieces = zip(starts, _room(sizes, self.capacity), strict=False)
        return [_run_along(operands[0], axis, self.size(start), room) for start, room in pieces]

    def _concatenate(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        axis = step.params["dimension"]
        joined = _run_along(operands[0], axis, 0, sum(piece.shape[axis] for piece in operands))
        ends = itertools.accumulate(slot.shape[axis] for slot in step.inputs)
        for start, piece in zip(ends, operands[1:], strict=False):  # Each overwrites the padding of the one before.
            joined = lax.dynamic_update_slice_in_dim(joined, piece, self.size(start), axis)
        return joined

    def _pad(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        array, value = operands
        for axis, (before, after, between) in enumerate(step.params["padding_config"]):
            if (before, after, between) != (0, 0, 0):
                places, rest = jnp.divmod(jnp.arange(shape[axis]) - self.size(before), between + 1)
                is_inside = (rest == 0) & (places >= 0) & (places < self.size(step.inputs[0].shape[axis]))
                array = jnp.take(array, places, axis, mode="clip")
                is_inside = lax.broadcast_in_dim(is_inside, array.shape, (axis,))
                array = lax.select(is_inside, array, lax.full_like(array, value))
        return array

    def _gather(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        (array, indices), numbers = operands, step.params["dimension_numbers"]
        sizes = list(step.params["slice_sizes"])
        spare = [step.inputs[0].shape[axis] - sizes[axis] for axis in numbers.start_index_map]
        for result_axis, axis in _sliced_axes(step).items():
            sizes[axis] = shape[result_axis]
        if _is_symbolic(spare):
            # The indices are clamped, or found out of range, by the true size. The array gets room for any slice.
            last = jnp.stack([jnp.asarray(self.size(size), indices.dtype) for size in spare])
            is_filled = step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
            indices = jnp.where(indices > last, -1, indices) if is_filled else jnp.clip(indices, 0, last)
            for axis, room in zip(numbers.start_index_map, _room(spare, self.capacity), strict=True):
                array = _run_along(array, axis, 0, max(room, 0) + sizes[axis])
        array = _cut_or_padded(array, tuple(map(max, array.shape, sizes)))
        mode = step.params["mode"]
        if mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:  # The padding promises nothing.
            mode = lax.GatherScatterMode.CLIP
        options = {"slice_sizes": tuple(sizes), "mode": mode, "unique_indices": False, "indices_are_sorted": False}
        return step.bind([array, indices], **options)

    def _scan(self, step: _Operation, operands: Sequence[Any], shape: _Sizes) -> Any:
        body, length = step.params["jaxpr"], step.params["length"]
        if any(_is_symbolic(aval.shape) for aval in (*body.in_avals, *body.out_avals)):
            raise _Uncompilable("it has a scan over arrays that grow along another axis")
        # What is scanned over has one more axis than the body sees. JAX's releases record the counts differently.
        carried = sum(len(slot.shape) == aval.ndim for slot, aval in zip(step.outputs, body.out_avals, strict=True))
        fixed = sum(len(slot.shape) == aval.ndim for slot, aval in zip(step.inputs, body.in_avals, strict=True))
        fixed -= carried

        def advance(carry: list[Any], row: tuple[Any, list[Any]]) -> tuple[list[Any], list[Any]]:
            results = jax_core.jaxpr_as_fun(body)(*operands[:fixed], *carry, *row[1])
            is_true = row[0] < self.size(length)
            return [jnp.where(is_true, new, old) for new, old in zip(results, carry, strict=False)], results[carried:]

        rows = jnp.arange(_room([length], self.capacity)[0]), list(operands[fixed + carried :])
        carry, stacked = lax.scan(advance, list(operands[fixed:][:carried]), rows, reverse=step.params["reverse"])
        return [*carry, *stacked]


def _unchecked_indices(step: _Operation) -> list[_Slot]:
    """The operands of a step that may stand for Python's integers, as in `x[:, -3]`. Compiled code clamps them."""
    if step.name == "dynamic_slice":
        return step.inputs[1:]
    is_plain_read = step.name == "gather" and step.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return [step.inputs[1]] if is_plain_read and len(step.inputs[1].shape) == 1 else []


def _sliced_axes(gather: _Operation) -> dict[int, int]:
    """For each axis of a gather's result that runs along a slice, the axis of the array that it slices."""
    numbers = gather.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(gather.inputs[0].shape)) if axis not in dropped]
    return dict(zip(numbers.offset_dims, kept, strict=True))
