"""Subscripts that check their range, where JAX would clamp a read and drop a write."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

_LONGEST_LIST_OF_AXES = 31  # PyTorch reads a longer list as positions, whatever it holds.
_AUGMENTED_ASSIGNMENTS = {
    **{"+=": operator.iadd, "-=": operator.isub, "*=": operator.imul, "/=": operator.itruediv, "%=": operator.imod},
    **{"//=": operator.ifloordiv, "**=": operator.ipow, "@=": operator.imatmul, "&=": operator.iand},
    **{"|=": operator.ior, "^=": operator.ixor, "<<=": operator.ilshift, ">>=": operator.irshift},
}


def _is_array_index(part: Any) -> bool:
    return isinstance(part, jax.Array | np.ndarray)


def _is_mask_index(part: Any) -> bool:
    return _is_array_index(part) and part.dtype == bool


def _index_part(part: Any) -> Any:
    """One entry of an index as JAX takes it: a sequence becomes an array, and an array of bytes a mask."""
    if isinstance(part, nnx.Variable):
        part = part[...]
    if isinstance(part, list | tuple | range):
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(part))
        part = (jnp if is_traced else np).asarray(part, None if len(part) else int)
    if isinstance(part, bool):
        return np.asarray(part)
    if _is_array_index(part):
        return part.astype(bool) if part.dtype == np.uint8 else part
    return operator.index(part) if isinstance(part, np.integer) else part


def _index_parts(index: Any) -> list[Any]:
    """The entries of an index. A short list that holds more than numbers stands for a tuple."""
    is_short_list = isinstance(index, list) and len(index) <= _LONGEST_LIST_OF_AXES
    if isinstance(index, tuple) or (is_short_list and not all(map(np.isscalar, index))):
        return [_index_part(part) for part in index]
    return [_index_part(index)]


def _axes_indexed(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if _is_mask_index(part) else 1


def _require_in_range(positions: Any, axis: int, size: int) -> None:
    positions = np.asarray(positions)
    outside = positions[(positions < -size) | (positions >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")


class _Selection:
    """The elements of `array` that `index` picks."""

    def __init__(self, array: jax.Array, index: Any) -> None:
        self._array, self._parts = array, _index_parts(index)
        self._in_range: Any = True  # Traced, if an index is and the array can hold NaN.
        axis, unnamed = 0, array.ndim - sum(map(_axes_indexed, self._parts))
        if unnamed < 0:
            raise IndexError(f"too many indices for an array of shape {array.shape}")
        for part in self._parts:
            if isinstance(part, int) or (_is_array_index(part) and not _is_mask_index(part)):
                self._check(part, axis)
            axis += unnamed if part is ... else _axes_indexed(part)

    def _check(self, positions: Any, axis: int) -> None:
        size = self._array.shape[axis]
        require = functools.partial(_require_in_range, axis=axis, size=size)
        if not isinstance(positions, jax.core.Tracer):
            return require(positions)
        in_range = ((positions >= -size) & (positions < size)).all()
        if jnp.issubdtype(self._array.dtype, jnp.inexact):
            self._in_range &= in_range
        else:
            jax.lax.cond(in_range, lambda: None, lambda: jax.debug.callback(require, positions))

    def _in_two_steps(self) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """The integers, and then the rest, if it matters: NumPy would move the indexed axis of `x[0, :, ids]` first."""
        integers, others, places = [], [], []
        for place, part in enumerate(self._parts):
            is_integer = isinstance(part, int) or (_is_array_index(part) and not part.ndim and part.dtype != bool)
            if is_integer or _is_array_index(part):
                places.append(place)
            if is_integer or part is ...:
                integers.append(part)
            else:
                integers += [slice(None)] * _axes_indexed(part)
            if not is_integer:
                others.append(part)
        is_mixed = len(others) < len(self._parts) and any(map(_is_array_index, others))
        return (tuple(integers), tuple(others)) if is_mixed and places[-1] - places[0] >= len(places) else None

    def _or_nan(self, value: jax.Array) -> jax.Array:
        return value if self._in_range is True else jnp.where(self._in_range, value, jnp.nan)

    def get(self) -> jax.Array:
        steps = self._in_two_steps() or (tuple(self._parts),)
        return self._or_nan(functools.reduce(operator.getitem, steps, self._array))

    def set(self, value: Any) -> jax.Array:
        """The whole array, with `value` in these places."""
        value = self._or_nan(jnp.asarray(value).astype(self._array.dtype))
        while value.shape[:1] == (1,):  # It may have more axes than its place, if they are of size one.
            value = value[0]
        if self._is_lone_mask(value):
            return self._where_masked(lambda old, mask: value)
        # With `unique_indices`, every value that is written to a place gets its gradient, as in PyTorch.
        options: Any = {"mode": "clip", "unique_indices": True}
        if steps := self._in_two_steps():
            integers, others = steps
            return self._array.at[integers].set(self._array[integers].at[others].set(value, **options), **options)
        return self._array.at[tuple(self._parts)].set(value, **options)

    def update(self, symbol: str, value: Any) -> jax.Array:
        """`array[index] += value` and its kin. A place that is named twice changes once, unlike with `.at[].add`."""
        function = _AUGMENTED_ASSIGNMENTS[symbol]
        if self._is_lone_mask(value):
            # Places that are left alone must not put NaN into the gradient.
            return self._where_masked(lambda old, mask: function(jnp.where(mask, old, jnp.ones_like(old)), value))
        return self.set(function(self.get(), value))

    def _is_lone_mask(self, value: Any) -> bool:
        """Whether `jnp.where` can do the write. Unlike indexing by a mask, it works under jit."""
        arrays = [part for part in self._parts if _is_array_index(part)]
        if len(arrays) != 1 or not _is_mask_index(arrays[0]) or not arrays[0].ndim:
            return False
        return np.ndim(value) <= self._axes_after_mask()

    def _axes_after_mask(self) -> int:
        place = next(place for place, part in enumerate(self._parts) if _is_mask_index(part))
        kept = sum(part is None or isinstance(part, slice) for part in self._parts[place:])
        unnamed = self._array.ndim - sum(map(_axes_indexed, self._parts))
        return kept if any(part is ... for part in self._parts[:place]) else kept + unnamed

    def _where_masked(self, new: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        region: tuple[Any, ...] = ()
        for part in self._parts:
            region += (slice(None),) * part.ndim if _is_mask_index(part) else (part,)
        old, after = self._array[region], self._axes_after_mask()
        mask = next(filter(_is_mask_index, self._parts))
        if old.shape[: old.ndim - after][-mask.ndim :] != mask.shape:
            raise IndexError(f"a mask of shape {mask.shape} does not fit an array of shape {self._array.shape}")
        mask = mask.reshape(mask.shape + (1,) * after)
        return self._array.at[region].set(jnp.where(mask, new(old, mask).astype(old.dtype), old))


class _Item:
    """What `at` gives for a list, a dictionary or a NumPy array, which is changed in place."""

    def __init__(self, container: Any, key: Any) -> None:
        self._container, self._key = container, key

    def get(self) -> Any:
        return self._container[self._key]

    def set(self, value: Any) -> Any:
        self._container[self._key] = value
        return self._container

    def update(self, symbol: str, value: Any) -> Any:
        return self.set(_AUGMENTED_ASSIGNMENTS[symbol](self.get(), value))


class at:
    """`at(x)[index]` is like `x.at[index]`, with PyTorch's rules for indices and for the dtype of what is written.

    An index out of range raises. Under jit, if the array holds floats and the index is traced, it gives NaN instead.
    """

    def __init__(self, array: Any) -> None:
        self._array = array[...] if isinstance(array, nnx.Variable) else array

    def __getitem__(self, index: Any) -> _Selection | _Item:
        return _Selection(self._array, index) if isinstance(self._array, jax.Array) else _Item(self._array, index)


def set_where(array: Any, mask: Any, number: float) -> Any:
    """`array` after `array[mask] = number`, for a mask of the array's own shape."""
    if not isinstance(array, jax.Array | nnx.Variable):
        array[mask] = number
        return array
    if mask.shape != array.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not fit an array of shape {array.shape}")
    return jnp.where(mask, jnp.asarray(number).astype(array.dtype), array[...])
