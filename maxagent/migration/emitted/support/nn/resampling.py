"""Resizing and sampling images. `jax.image.resize` differs from PyTorch in rounding, kernels and antialiasing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32
from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.nn.pooling import adaptive_avg_pool
from maxagent.migration.emitted.support.ops.sizes import per_axis


def _cubic_near(distance: Any, a: float) -> Any:
    return ((a + 2) * distance - (a + 3)) * distance**2 + 1


def _cubic_far(distance: Any, a: float) -> Any:
    return a * (((distance - 5) * distance + 8) * distance - 4)


def _tap_weights(distance: np.ndarray, cubic: bool, a: float) -> np.ndarray:
    if not cubic:
        return np.maximum(1 - distance, 0)
    return np.where(distance <= 1, _cubic_near(distance, a), np.where(distance < 2, _cubic_far(distance, a), 0))


def _resize_axis(
    input: jax.Array, axis: int, size: int, step: float, mode: str, align_corners: bool, antialias: bool
) -> jax.Array:
    """Resample one axis to `size`. `step` is the distance between output samples, in input samples."""
    length, outputs = input.shape[axis], np.arange(size)
    if mode.startswith("nearest"):
        centres = (outputs + (0.5 if mode == "nearest-exact" else 0)).astype(np.float32) * np.float32(step)
        return jnp.take(input, np.minimum(centres.astype(int), length - 1), axis=axis)
    cubic = mode == "bicubic"
    centres = outputs * (length - 1) / max(size - 1, 1) if align_corners else (outputs + 0.5) * step - 0.5
    if not (cubic or antialias):
        centres = np.maximum(centres, 0)
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil((2 if cubic else 1) * stretch)
    taps = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    weights = _tap_weights(np.abs(taps - centres[:, None]) / stretch, cubic, -0.5 if antialias else -0.75)
    if antialias:
        weights *= (taps >= 0) & (taps < length)
        weights /= weights.sum(axis=1, keepdims=True)
    taps = taps.clip(0, length - 1)
    if input.dtype == jnp.uint8:
        return _resize_bytes(input, axis, taps, weights)
    spread = jnp.asarray(weights.reshape(*taps.shape, *[1] * (input.ndim - axis - 1)), input.dtype)
    return jnp.sum(jnp.take(input, taps, axis=axis) * spread, axis + 1)


def _resize_bytes(input: jax.Array, axis: int, taps: np.ndarray, weights: np.ndarray) -> jax.Array:
    """Resample uint8 in fixed point, with as many fractional bits as keep each weight in an int16."""
    matrix = np.zeros((len(taps), input.shape[axis]))
    np.add.at(matrix, (np.arange(len(taps))[:, None], taps), weights)
    bits = max(bits for bits in range(23) if round(matrix.max() * 2**bits) < 2**15)
    sums = jnp.tensordot(np.round(matrix * 2**bits).astype(np.int32), input.astype(jnp.int32), (1, axis))
    return jnp.moveaxis((sums + 2 ** (bits - 1)) >> bits, 0, axis).clip(0, 255).astype(jnp.uint8)


@_autocasts(autocast_float32, on="cuda")
def interpolate(
    input: jax.Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> jax.Array:
    """Resize `[batch, channels, *lengths]` to `size`, or by `scale_factor`."""
    modes = ("nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic")
    if mode not in modes:
        raise NotImplementedError(f"interpolate with mode={mode!r} was not translated to JAX. Use one of {modes}.")
    lengths = input.shape[2:]
    factors = per_axis(scale_factor, len(lengths))
    if size is None:
        size = [length * factor for length, factor in zip(lengths, factors, strict=True)]
    sizes = [int(length) for length in per_axis(size, len(lengths))]
    if mode == "area":
        return adaptive_avg_pool(input, sizes, rank=len(sizes))
    output = input if mode.startswith("nearest") or input.dtype == jnp.uint8 else _widened(input)
    axes = list(zip(range(2, input.ndim), lengths, sizes, factors, strict=True))
    for axis, length, wanted, factor in reversed(axes):
        step = length / wanted if factor is None or recompute_scale_factor else 1 / factor
        if wanted != length or (mode in ("bicubic", "nearest-exact") and not antialias):
            output = _resize_axis(output, axis, wanted, step, mode, bool(align_corners), antialias)
    return output.astype(input.dtype)


class Upsample(Module):
    """Resizes `[batch, channels, *lengths]` to `size`, or by `scale_factor`."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def __call__(self, input: jax.Array) -> jax.Array:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class UpsamplingNearest2d(Upsample):
    """Resizes `[batch, channels, height, width]` by taking the nearest pixel."""


class UpsamplingBilinear2d(Upsample):
    """Resizes `[batch, channels, height, width]` bilinearly, with the corners aligned."""

    def __init__(self, size: Any = None, scale_factor: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


def _inside_image(position: jax.Array, length: int, padding_mode: str, align_corners: bool) -> jax.Array:
    """`position`, moved into the image as `padding_mode` says. On the border the gradient is zero."""
    if padding_mode == "zeros":
        return position
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if padding_mode == "reflection" and span:
        position = low + span - jnp.abs(jnp.abs(position - low) % (2 * span) - span)
    return jnp.where(position <= 0, 0, jnp.where(position >= length - 1, length - 1, position))


def _grid_taps(
    coordinate: jax.Array, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[jax.Array, jax.Array]]:
    """The places along one axis that each coordinate reads, with their weights."""
    position = (coordinate + 1) / 2 * (length - 1) if align_corners else ((coordinate + 1) * length - 1) / 2
    if mode != "bicubic":
        position = _inside_image(position, length, padding_mode, align_corners)
    if mode == "nearest":
        return [(jnp.round(position), jnp.ones_like(position))]
    below = jnp.floor(position)
    past = position - below
    if mode != "bicubic":
        return [(below, 1 - past), (below + 1, past)]
    weights = (
        _cubic_far(1 + past, -0.75),
        _cubic_near(past, -0.75),
        _cubic_near(1 - past, -0.75),
        _cubic_far(2 - past, -0.75),
    )
    places = (_inside_image(below + offset, length, padding_mode, align_corners) for offset in (-1, 0, 1, 2))
    return list(zip(places, weights, strict=True))


@_autocasts(autocast_float32)
def grid_sample(
    input: jax.Array, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> jax.Array:
    """Sample `[batch, channels, *lengths]` at `grid`, whose last axis holds (x, y) or (x, y, z) from -1 to 1."""
    taps_per_axis = [
        _grid_taps(_widened(grid[..., -1 - axis]), length, mode, padding_mode, bool(align_corners))
        for axis, length in enumerate(input.shape[2:])
    ]

    @jax.vmap
    def pick(image: jax.Array, *places: jax.Array) -> jax.Array:
        index = (slice(None), *(place.astype(int) for place in places))
        return image.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    corners = [
        pick(_widened(input), *(place for place, _ in corner)) * math.prod(weight[:, None] for _, weight in corner)
        for corner in itertools.product(*taps_per_axis)
    ]
    return sum(corners[1:], corners[0]).astype(jnp.result_type(input, grid))


def _sample_centres(length: int, align_corners: bool) -> np.ndarray:
    """The centres of `length` pixels, on an axis from -1 to 1."""
    if length == 1:
        return np.zeros(1)
    return np.linspace(-1, 1, length) * (1 if align_corners else (length - 1) / length)


def affine_grid(theta: jax.Array, size: Sequence[int], align_corners: bool | None = None) -> jax.Array:
    """The grid for `grid_sample` that applies the matrices `theta`: `[batch, 2, 3]` or `[batch, 3, 4]`."""
    axes = [_sample_centres(length, bool(align_corners)) for length in size[2:]]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], axis=-1)
    return jnp.einsum("...j,nij->n...i", jnp.asarray(points, theta.dtype), theta)
