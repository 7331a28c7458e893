"""Sorting, and reductions that also say where."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Ranked(NamedTuple):
    """Chosen elements, and their indices along the axis that was searched."""

    values: jax.Array
    indices: jax.Array


def _ranked(array: jax.Array, axis: int, find: Callable[[jax.Array], jax.Array], keepdims: bool = True) -> Ranked:
    """The elements at the indices that `find` gives along `axis`. `find` must keep that axis."""
    with_axis = jnp.atleast_1d(array)
    indices = find(with_axis)
    values = jnp.take_along_axis(with_axis, indices, axis)
    return Ranked(values, indices) if keepdims and array.ndim else Ranked(values.squeeze(axis), indices.squeeze(axis))


def max_along(array: jax.Array, axis: int, keepdims: bool = False) -> Ranked:
    """The largest values along `axis`, and their indices. At a tie the first gets the whole gradient."""
    return _ranked(array, axis, lambda array: array.argmax(axis, keepdims=True), keepdims)


def min_along(array: jax.Array, axis: int, keepdims: bool = False) -> Ranked:
    """The smallest values along `axis`, and their indices. At a tie the first gets the whole gradient."""
    return _ranked(array, axis, lambda array: array.argmin(axis, keepdims=True), keepdims)


def sort(array: jax.Array, axis: int = -1, descending: bool = False) -> Ranked:
    return _ranked(array, axis, lambda array: jnp.argsort(array, axis, descending=descending))


def top_k(array: jax.Array, k: int, axis: int = -1, largest: bool = True) -> Ranked:
    """The `k` largest or smallest values along `axis`, in order, and their indices."""

    def find(array: jax.Array) -> jax.Array:
        if jnp.issubdtype(array.dtype, jnp.floating):
            # `lax.top_k` puts a NaN first or last by its sign. To PyTorch every NaN is the largest.
            array = jnp.where(jnp.isnan(array), jnp.nan, array)
            keys = array if largest else -array
        else:
            keys = array if largest else ~array  # Negating would overflow.
        return jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(keys, axis, -1), k)[1], -1, axis)

    return _ranked(array, axis, find)


def kth_value(array: jax.Array, k: int, axis: int = -1, keepdims: bool = False) -> Ranked:
    """The `k`-th smallest value along `axis`, counting from one, and its index."""
    size = jnp.atleast_1d(array).shape[axis]
    if not 1 <= k <= size:
        raise IndexError(f"k is {k}, but must be from 1 to the size of the axis, {size}")
    return _ranked(array, axis, lambda array: jax.lax.index_in_dim(jnp.argsort(array, axis), k - 1, axis), keepdims)


def median(array: jax.Array, axis: int | None = None, keepdims: bool = False) -> Any:
    """The lower of the two middle values, where `jnp.median` takes their mean. With an axis, also its index."""
    if axis is None:
        if not array.size:
            return jnp.full((), jnp.nan).astype(array.dtype)
        middle = median(array.ravel(), 0).values
        return jnp.where(array > middle, array.min(), array).max()  # So that equal elements share the gradient.

    def find(array: jax.Array) -> jax.Array:
        middle = jax.lax.index_in_dim(jnp.argsort(array, axis), (array.shape[axis] - 1) // 2, axis)
        is_nan = jnp.isnan(array)
        return jnp.where(is_nan.any(axis, keepdims=True), is_nan.argmax(axis, keepdims=True), middle)

    return _ranked(array, axis, find, keepdims)


def running_extreme(array: jax.Array, axis: int, largest: bool) -> Ranked:
    """The cumulative maximum or minimum along `axis`, and the index at which each was last reached."""

    def find(array: jax.Array) -> jax.Array:
        place = range(array.ndim)[axis]
        keys = array.astype(jnp.int8) if array.dtype == bool else array
        extremes = (jax.lax.cummax if largest else jax.lax.cummin)(keys, place)
        positions = jax.lax.broadcasted_iota(int, array.shape, place)
        return jax.lax.cummax(jnp.where((keys == extremes) | jnp.isnan(keys), positions, 0), place)

    return _ranked(array, axis, find)
