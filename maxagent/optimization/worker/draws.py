"""Writing the code that draws one input of a hot spot's workload, like what the model gave it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxagent.kernels.worker.drafter import as_tuple

_DEVIATION_OF_A_CONSTANT_WEIGHT = 0.02


def draw_like(dtype: Any, shape: Sequence[str], seen: Any, lengths: Mapping[int, str]) -> str:
    """An expression in `next(keys)`. `shape` has each axis as text, and `lengths` that text for all inputs' axes.

    `seen` is the model's own array, or None for an activation, which is drawn from the standard normal.
    """
    if jnp.issubdtype(dtype, jnp.floating):
        return f"normal({as_tuple(shape)}, jnp.{dtype}, {_mean_and_deviation(seen)})"
    if not np.size(seen):
        return f"jnp.zeros({as_tuple(shape)}, jnp.{dtype})"
    if dtype.kind == "b":
        return _mask_like(np.asarray(seen), shape)
    return f"{_integers_like(np.asarray(seen), shape, lengths)}.astype(jnp.{dtype})"


def _mean_and_deviation(weight: Any) -> str:
    if weight is None:
        return "0, 1"
    values = np.asarray(weight, np.float32)
    values = values[np.isfinite(values)]  # A mask that is added has infinities.
    if not values.size:
        return "0, 1"
    return f"{values.mean():.2g}, {values.std() or _DEVIATION_OF_A_CONSTANT_WEIGHT:.2g}"


def _mask_like(mask: np.ndarray, shape: Sequence[str]) -> str:
    """A kernel may skip what a mask hides, so its time is true only on a mask with the model's pattern."""
    if mask.ndim > 1 and mask.any() and (band := _band_around(mask.reshape(-1, *mask.shape[-2:]).any(0), shape)):
        return f"jnp.broadcast_to({band}, {as_tuple(shape)})"
    if mask.ndim and (mask[..., 1:] <= mask[..., :-1]).all():
        return f"jnp.broadcast_to(jnp.arange({shape[-1]}) < {mask.mean():.2g} * {shape[-1]}, {as_tuple(shape)})"
    return f"jax.random.bernoulli(next(keys), {mask.mean():.2g}, {as_tuple(shape)})"


def _band_around(matrix: Any, shape: Sequence[str]) -> str | None:
    """The narrowest band of diagonals that holds all that is true, unless it is far from a causal or sliding mask."""
    rows, columns = np.nonzero(matrix)
    lowest, highest = int((columns - rows).min()), int((columns - rows).max())
    (row_count, column_count), size = matrix.shape, f"{shape[-2]}, {shape[-1]}"
    if row_count == 1 or highest == column_count - 1:
        return None
    ends_in_the_corner = highest == column_count - row_count and highest != 0
    last = f"{shape[-1]} - {shape[-2]}" if ends_in_the_corner else str(highest)
    band = f"jnp.tri({size}, {last}, bool)"
    has_window = highest - lowest < column_count // 2  # Padding alone can empty a few of the lowest diagonals.
    return f"{band} & ~jnp.tri({size}, {last} - {highest - lowest + 1}, bool)" if has_window else band


def _integers_like(integers: np.ndarray, shape: Sequence[str], lengths: Mapping[int, str]) -> str:
    """Group sizes, a permutation, or else uniform values, which stay within the axis that they seem to index."""
    lowest, highest = max(int(integers.min()), 0), int(integers.max())  # A negative label only marks a gap.
    if integers.ndim == 1 and len(integers) > 1:
        if np.array_equal(np.sort(integers), np.arange(len(integers))):
            return f"jax.random.permutation(next(keys), {shape[0]})"
        if integers.min() >= 0 and (rows := lengths.get(int(integers.sum()))) and integers.sum() > len(integers):
            return f"jnp.bincount(jax.random.randint(next(keys), ({rows},), 0, {shape[0]}), length={shape[0]})"
    if indexed := [length for length in lengths if highest < length <= 2 * (highest + 1)]:
        return f"jax.random.randint(next(keys), {as_tuple(shape)}, 0, {lengths[min(indexed)]})"
    return f"jax.random.randint(next(keys), {as_tuple(shape)}, {min(lowest, highest)}, {highest + 1})"
