"""Layers that only move elements around."""

import math
from typing import Any

import einops
import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.ops.shapes import flatten, unflatten
from maxagent.migration.emitted.support.ops.sizes import per_axis
from maxagent.migration.emitted.support.ops.windows import _windows


def pixel_shuffle(input: jax.Array, upscale_factor: int) -> jax.Array:
    """From `[..., channels × r², height, width]` to `[..., channels, height × r, width × r]`."""
    *leading, channels, height, width = input.shape
    channels //= upscale_factor**2
    cells = input.reshape(*leading, channels, upscale_factor, upscale_factor, height, width)
    shuffled = jnp.moveaxis(cells, (-4, -3), (-3, -1))
    return shuffled.reshape(*leading, channels, height * upscale_factor, width * upscale_factor)


def pixel_unshuffle(input: jax.Array, downscale_factor: int) -> jax.Array:
    """From `[..., channels, height × r, width × r]` to `[..., channels × r², height, width]`."""
    height, width = (size // downscale_factor for size in input.shape[-2:])
    cells = input.reshape(*input.shape[:-2], height, downscale_factor, width, downscale_factor)
    return jnp.moveaxis(cells, (-3, -1), (-4, -3)).reshape(
        *input.shape[:-3], input.shape[-3] * downscale_factor**2, height, width
    )


def channel_shuffle(input: jax.Array, groups: int) -> jax.Array:
    grouped = input.reshape(len(input), groups, input.shape[1] // groups, *input.shape[2:])
    return grouped.swapaxes(1, 2).reshape(input.shape)


def unfold(input: jax.Array, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> jax.Array:
    """Sliding blocks of an image, as `[batch, channels × kernel, places]`."""
    margins = [(0, 0)] * (input.ndim - 2) + [(amount, amount) for amount in per_axis(padding, 2)]
    blocks = _windows(jnp.pad(input, margins), per_axis(kernel_size, 2), per_axis(stride, 2), per_axis(dilation, 2))
    return blocks.reshape(*input.shape[:-3], math.prod(blocks.shape[-5:-2]), math.prod(blocks.shape[-2:]))


def fold(
    input: jax.Array, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> jax.Array:
    """Sums the blocks back into an image, which makes it the transpose of `unfold`."""
    channels = input.shape[-2] // math.prod(per_axis(kernel_size, 2))
    image = jnp.zeros((*input.shape[:-2], channels, *per_axis(output_size, 2)), input.dtype)
    return jax.vjp(lambda image: unfold(image, kernel_size, dilation, padding, stride), image)[1](input)[0]


class Rearrange(Module):
    """`einops.rearrange` as a layer."""

    def __init__(self, pattern: str, *, rngs: nnx.Rngs | None = None, **axes_lengths: int) -> None:
        self.pattern, self.axes_lengths = pattern, axes_lengths

    def __call__(self, input: jax.Array) -> jax.Array:
        return einops.rearrange(input, self.pattern, **self.axes_lengths)


class Reduce(Module):
    """`einops.reduce` as a layer."""

    def __init__(self, pattern: str, reduction: Any, *, rngs: nnx.Rngs | None = None, **axes_lengths: int) -> None:
        self.pattern, self.reduction, self.axes_lengths = pattern, reduction, axes_lengths

    def __call__(self, input: jax.Array) -> jax.Array:
        return einops.reduce(input, self.pattern, self.reduction, **self.axes_lengths)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1, *, rngs: nnx.Rngs | None = None) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def __call__(self, input: jax.Array) -> jax.Array:
        return flatten(input, self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits the axis `dim` into axes of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Any, *, rngs: nnx.Rngs | None = None) -> None:
        self.dim, self.unflattened_size = dim, unflattened_size

    def __call__(self, input: jax.Array) -> jax.Array:
        return unflatten(input, self.dim, self.unflattened_size)


class PixelShuffle(Module):
    """From `[..., channels × r², height, width]` to `[..., channels, height × r, width × r]`."""

    def __init__(self, upscale_factor: int, *, rngs: nnx.Rngs | None = None) -> None:
        self.upscale_factor = upscale_factor

    def __call__(self, input: jax.Array) -> jax.Array:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    """From `[..., channels, height × r, width × r]` to `[..., channels × r², height, width]`."""

    def __init__(self, downscale_factor: int, *, rngs: nnx.Rngs | None = None) -> None:
        self.downscale_factor = downscale_factor

    def __call__(self, input: jax.Array) -> jax.Array:
        return pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Module):
    """Interleaves the groups of channels of `[batch, channels, ...]`."""

    def __init__(self, groups: int, *, rngs: nnx.Rngs | None = None) -> None:
        self.groups = groups

    def __call__(self, input: jax.Array) -> jax.Array:
        return channel_shuffle(input, self.groups)


class Unfold(Module):
    """From `[batch, channels, height, width]` to its sliding blocks, `[batch, channels × kernel, places]`."""

    def __init__(
        self, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def __call__(self, input: jax.Array) -> jax.Array:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    """Sums sliding blocks `[batch, channels × kernel, places]` into `[batch, channels, *output_size]`."""

    def __init__(
        self,
        output_size: Any,
        kernel_size: Any,
        dilation: Any = 1,
        padding: Any = 0,
        stride: Any = 1,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.output_size = output_size
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def __call__(self, input: jax.Array) -> jax.Array:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
