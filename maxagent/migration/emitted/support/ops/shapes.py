"""Reshaping and splitting, where JAX's function of the same name means something else."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def split(array: jax.Array, sizes: Any, axis: int = 0) -> tuple[jax.Array, ...]:
    """Split `array` into pieces of the given size or sizes, where `jnp.split` takes their number."""
    if np.ndim(sizes) == 0:
        return tuple(jnp.split(array, list(range(sizes, array.shape[axis], sizes or 1)), axis))
    return tuple(jnp.split(array, list(itertools.accumulate(map(int, sizes)))[:-1], axis))


def chunk(array: jax.Array, count: int, axis: int = 0) -> tuple[jax.Array, ...]:
    """Split `array` into at most `count` pieces, of which only the last may be smaller."""
    if not array.shape[axis]:
        return (array,) * count
    return split(array, -(-array.shape[axis] // count), axis)


def tensor_split(array: jax.Array, cuts: Any, axis: int = 0) -> tuple[jax.Array, ...]:
    """Split `array` into a number of pieces, or at positions, which may be negative or out of order."""
    if np.ndim(cuts) == 0:
        return tuple(jnp.array_split(array, int(cuts), axis))
    before = (slice(None),) * range(array.ndim)[axis]
    return tuple(array[(*before, slice(*ends))] for ends in itertools.pairwise([None, *map(int, cuts), None]))


def flatten(array: jax.Array, start: int = 0, end: int = -1) -> jax.Array:
    """`array` with the axes from `start` to `end`, both included, merged into one."""
    shape = array.shape or (1,)
    start, stop = start % len(shape), end % len(shape) + 1
    return array.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def unflatten(array: jax.Array, axis: int, sizes: Sequence[int]) -> jax.Array:
    """`array` with `axis` split into axes of `sizes`, of which one may be -1."""
    axis %= array.ndim
    known = math.prod(size for size in sizes if size != -1)
    sizes = [array.shape[axis] // known if size == -1 else size for size in sizes]  # `reshape` cannot, if it is empty.
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])


def squeeze(array: jax.Array, axis: int | Sequence[int]) -> jax.Array:
    """`array` without those of the given axes whose size is one. `jnp.squeeze` raises for the others."""
    return array.squeeze([place for place in np.atleast_1d(axis).tolist() if array.ndim and array.shape[place] == 1])


def swapaxes(array: jax.Array, first: int, second: int) -> jax.Array:
    """Like `jnp.swapaxes`, except that it takes a 0-d array."""
    return array.swapaxes(first, second) if array.ndim else array


def expand(array: jax.Array, sizes: Sequence[int]) -> jax.Array:
    """`array` broadcast to `sizes`, in which -1 keeps an axis as it is."""
    shape = [array.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -len(sizes))]
    return jnp.broadcast_to(array, shape)


def resize(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The first elements in a new shape. Any further ones, which PyTorch leaves unset, are zero."""
    size = math.prod(shape)
    return jnp.pad(array.ravel()[:size], (0, max(size - array.size, 0))).reshape(shape)


def sliding_windows(array: jax.Array, axis: int, size: int, step: int) -> jax.Array:
    """Windows of `size` along `axis`. They take that axis's place, and their elements form a new last one."""
    if not array.ndim:
        return array[None][:size]
    axis %= array.ndim
    positions = np.arange(0, array.shape[axis] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(array, positions, axis=axis), axis + 1, -1)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> jax.Array:
    """Join arrays along `axis`, passing over those of shape (0,), with which loops start an accumulation."""
    arrays = [array[...] for array in arrays]
    kept = [array for array in arrays if array.shape != (0,)]
    dtype = functools.reduce(jnp.promote_types, [array.dtype for array in arrays])
    return (jnp.concatenate(kept, axis) if kept else arrays[0]).astype(dtype)


def diag_embed(array: jax.Array, offset: int = 0) -> jax.Array:
    """From `[..., n]` to matrices `[..., m, m]` that have those elements on one diagonal."""
    return jnp.vectorize(lambda row: jnp.diag(row, offset), signature="(n)->(m,m)")(array)


def meshgrid(*arrays: Any, indexing: str | None = None) -> tuple[jax.Array, ...]:
    """Grids from arrays, or from one list of them. The default indexing is "ij", where `jnp`'s is "xy"."""
    vectors = [array[...].ravel() for array in (arrays[0] if isinstance(arrays[0], list | tuple) else arrays)]
    return tuple(jnp.meshgrid(*vectors, indexing=indexing or "ij"))


def cartesian_prod(*arrays: jax.Array) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    return jnp.stack(jnp.meshgrid(*arrays, indexing="ij"), axis=-1).reshape(-1, len(arrays))
