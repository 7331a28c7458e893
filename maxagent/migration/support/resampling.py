"""Resizing and sampling images. `jax.image.resize` differs from PyTorch in rounding, kernels and antialiasing."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.support.autocast import _autocasts, autocast_float32
from maxagent.migration.support.module import Module
from maxagent.migration.support.pooling import adaptive_avg_pool
from maxagent.migration.support.sizes import per_axis


def _tap_weights(distance: np.ndarray, cubic: bool, a: float) -> np.ndarray:
    if not cubic:
        return np.maximum(1 - distance, 0)
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _resize_axis(
    input: jax.Array, axis: int, size: int, step: float, mode: str, align_corners: bool, antialias: bool
) -> jax.Array:
    """`step` is the distance between output samples, in input samples."""
    length, outputs = input.shape[axis], np.arange(size)
    if mode.startswith("nearest"):
        centres = (outputs + (0.5 if mode == "nearest-exact" else 0)).astype(np.float32) * np.float32(step)
        return jnp.take(input, np.minimum(centres.astype(int), length - 1), axis=axis)
    cubic = mode == "bicubic"
    centres = outputs * (length - 1) / max(size - 1, 1) if align_corners else (outputs + 0.5) * step - 0.5
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil((2 if cubic else 1) * stretch)
    taps = np.floor(centres).astype(int)[:, None] + np.arange(1 - reach, 1 + reach)
    weights = _tap_weights(np.abs(taps - centres[:, None]) / stretch, cubic, -0.5 if antialias else -0.75)
    if antialias:
        weights *= (taps >= 0) & (taps < length)
        weights /= weights.sum(axis=1, keepdims=True)
    gathered = jnp.take(input, taps.clip(0, length - 1), axis=axis)
    return jnp.sum(gathered * weights.reshape(*taps.shape, *[1] * (input.ndim - axis - 1)), axis + 1).astype(
        input.dtype
    )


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
    lengths = input.shape[2:]
    factors = per_axis(scale_factor, len(lengths))
    if size is None:
        size = [length * factor for length, factor in zip(lengths, factors, strict=True)]
    sizes = [int(one) for one in per_axis(size, len(lengths))]
    if mode == "area":
        return adaptive_avg_pool(input, sizes, rank=len(sizes))
    for axis, (length, wanted, factor) in enumerate(zip(lengths, sizes, factors, strict=True), 2):
        step = length / wanted if factor is None or recompute_scale_factor else 1 / factor
        if wanted != length or (mode in ("bicubic", "nearest-exact") and not antialias):
            input = _resize_axis(input, axis, wanted, step, mode, bool(align_corners), antialias)
    return input


class Upsample(Module):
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
    pass


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Any = None, scale_factor: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)


def _sample_position(coordinate: jax.Array, length: int, padding_mode: str, align_corners: bool) -> jax.Array:
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    position = (coordinate + 1) / 2 * span
    if padding_mode == "reflection" and span:
        position = span - jnp.abs(jnp.abs(position) % (2 * span) - span)
    return position + low if padding_mode == "zeros" else jnp.clip(position + low, 0, length - 1)


@_autocasts(autocast_float32)
def grid_sample(
    input: jax.Array, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> jax.Array:
    """`grid` holds (x, y) or (x, y, z) from -1 to 1."""
    if mode == "bicubic":
        raise NotImplementedError("grid_sample with mode='bicubic' was not translated to JAX")
    taps_per_axis = []
    for axis, length in enumerate(input.shape[2:]):
        position = _sample_position(grid[..., -1 - axis], length, padding_mode, bool(align_corners))
        below = jnp.floor(position)
        linear_taps = [(below, below + 1 - position), (below + 1, position - below)]
        taps = [(jnp.round(position), jnp.ones_like(position))] if mode == "nearest" else linear_taps
        taps_per_axis.append([(at.astype(int), weight * (at >= 0) * (at < length)) for at, weight in taps])
    pick = jax.vmap(lambda image, *where: image.at[(slice(None), *where)].get(mode="clip"))
    corners = [
        pick(input, *(at for at, _ in corner)) * math.prod(weight[:, None] for _, weight in corner)
        for corner in itertools.product(*taps_per_axis)
    ]
    return sum(corners[1:], corners[0])


def affine_grid(theta: jax.Array, size: Sequence[int], align_corners: bool | None = None) -> jax.Array:
    axes = [np.linspace(-1, 1, n) * (n > 1 if align_corners else (n - 1) / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], axis=-1)
    return jnp.einsum("...j,nij->n...i", points.astype(theta.dtype), theta)
