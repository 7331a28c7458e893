"""Joining, slicing and padding arrays whose shape is new at every step. NumPy copies faster than JAX compiles."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.ops.shapes import concatenate

_MOST_BYTES_VIA_HOST = 2**26  # From an accelerator, a larger array takes longer to copy than a slice takes to compile.


def _is_on_one_device(value: Any) -> bool:
    """Whether `value` is a concrete array that is not sharded."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.sharding.num_devices == 1


def _goes_via_host(value: Any) -> bool:
    if not _is_on_one_device(value) or value.weak_type or not isinstance(value.dtype, np.dtype):
        return False
    return all(device.platform == "cpu" for device in value.devices()) or value.nbytes <= _MOST_BYTES_VIA_HOST


def _from_host(values: Any, like: jax.Array) -> jax.Array:
    """`values` on the device of `like`, in their own width."""
    with jax.enable_x64(True):
        return jax.device_put(np.array(values, order="C"), like.sharding if like.committed else None)


def _cut_or_padded(array: Any, shape: Sequence[int]) -> Any:
    """`array` cut off, or padded with zeros, at the end of each axis. It stays in its own library."""
    if array.shape == tuple(shape):
        return array
    kept = array[tuple(slice(size) for size in shape)]
    widths = [(0, size - held) for size, held in zip(shape, kept.shape, strict=True)]
    return kept if kept.shape == tuple(shape) else (np if isinstance(kept, np.ndarray) else jnp).pad(kept, widths)


def _with_shape(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    if array.shape != tuple(shape) and _goes_via_host(array):
        return _from_host(_cut_or_padded(np.asarray(array), shape), array)
    return _cut_or_padded(array, shape)


def join_growing(arrays: Sequence[Any], axis: int = 0) -> jax.Array:
    """`concatenate` for a sequence that gets longer at every step."""
    are_plain = all(_goes_via_host(array) and array.size for array in arrays)
    if are_plain and len({(array.dtype, array.ndim, *array.devices()) for array in arrays}) == 1:
        like = max(arrays, key=lambda array: array.committed)
        return _from_host(np.concatenate([np.asarray(array) for array in arrays], axis), like)
    return concatenate(arrays, axis)


class growing:
    """`growing(x)[index]` is `x[index]`, for an array or a slice that gets longer at every step."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        is_basic = all(part is None or type(part) in (int, slice, EllipsisType) for part in parts)
        if is_basic and _goes_via_host(self._array):
            return _from_host(np.asarray(self._array)[index], self._array)
        return self._array[index]
