"""Counting values, and finding the bins that they fall in."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.ops.elementwise import promoted
from maxagent.migration.emitted.support.ops.indexing import _require_between


def bincount(array: jax.Array, weights: jax.Array | None = None, minlength: int = 0) -> jax.Array:
    """How often each integer occurs, or the sum of its `weights` in float32 at least."""
    array = array.astype(jnp.int32)
    length = max(int(array.max()) + 1 if array.size else 0, minlength)
    _require_between(array, 0, length)
    if weights is not None:
        weights = weights.astype(jnp.promote_types(weights.dtype, jnp.float32))
    return jnp.bincount(array, weights, length=length)


def histogram(array: jax.Array, bins: int = 100, lowest: float = 0, highest: float = 0) -> jax.Array:
    """The counts of `bins` equal bins, in the array's own dtype. Equal bounds mean those of the data."""
    values = jax.lax.stop_gradient(_widened(array)).ravel()
    low, high = (values.min(), values.max()) if lowest == highest and values.size else (lowest, highest)
    low, high = low - (low == high), high + (low == high)
    positions = jnp.minimum(((values - low) * bins / (high - low)).astype(int), bins - 1)
    is_counted = (values >= low) & (values <= high)
    return jnp.zeros(bins, int).at[positions].add(is_counted.astype(int)).astype(array.dtype)


def searchsorted(boundaries: jax.Array, values: Any, right: bool = False) -> jax.Array:
    """Where each value belongs among sorted boundaries, which may have one row for each row of values."""
    search = functools.partial(jnp.searchsorted, side="right" if right else "left")
    for _ in range(boundaries.ndim - 1):
        search = jax.vmap(search)
    return search(*promoted(boundaries, values))
