"""Reshaping and splitting, where JAX's function of the same name means something else."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def split(array: jax.Array, sizes: Any, axis: int = 0) -> tuple[jax.Array, ...]:
    """Into pieces of the given size or sizes, where `jnp.split` takes their number."""
    if np.ndim(sizes) == 0:
        return tuple(jnp.split(array, list(range(sizes, array.shape[axis], sizes)), axis))
    return tuple(jnp.split(array, list(itertools.accumulate(map(int, sizes)))[:-1], axis))


def chunk(array: jax.Array, count: int, axis: int = 0) -> tuple[jax.Array, ...]:
    """Into at most `count` pieces, of which only the last may be smaller."""
    return split(array, max(-(-array.shape[axis] // count), 1), axis)


def flatten(array: jax.Array, start: int = 0, end: int = -1) -> jax.Array:
    shape = array.shape or (1,)
    start, stop = start % len(shape), end % len(shape) + 1
    return array.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def unflatten(array: jax.Array, axis: int, sizes: Sequence[int]) -> jax.Array:
    axis %= array.ndim
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])


def squeeze(array: jax.Array, axis: int | Sequence[int]) -> jax.Array:
    """Leaves an axis alone unless its size is one, where `jnp.squeeze` raises."""
    return array.squeeze([one for one in np.atleast_1d(axis).tolist() if array.ndim and array.shape[one] == 1])


def expand(array: jax.Array, sizes: Sequence[int]) -> jax.Array:
    """Broadcast, with -1 for a size that stays."""
    return jnp.broadcast_to(array, [array.shape[i] if n == -1 else n for i, n in enumerate(sizes, -len(sizes))])


def narrow(array: jax.Array, axis: int, start: Any, length: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, length, axis % array.ndim)


def sliding_windows(array: jax.Array, axis: int, size: int, step: int) -> jax.Array:
    """The windows take the place of `axis`, and their elements form a new last axis."""
    axis %= array.ndim
    positions = np.arange(0, array.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(array, positions, axis=axis), axis + 1, -1)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> jax.Array:
    """Passes over arrays of shape (0,), with which loops start an accumulation."""
    return jnp.concatenate([array[...] for array in arrays if array.shape != (0,)] or [arrays[0]], axis)


def diag_embed(array: jax.Array, offset: int = 0) -> jax.Array:
    return jnp.vectorize(lambda row: jnp.diag(row, offset), signature="(n)->(m,m)")(array)


def cartesian_prod(*arrays: jax.Array) -> jax.Array:
    return (
        jnp.stack(jnp.meshgrid(*arrays, indexing="ij"), axis=-1).reshape(-1, len(arrays)) if arrays[1:] else arrays[0]
    )
