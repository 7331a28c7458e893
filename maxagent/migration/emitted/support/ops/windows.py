"""Sliding windows over the last axes of an array."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp


def _windows(input: jax.Array, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> jax.Array:
    """The sliding windows of `input`: from `[..., *lengths]` to `[..., *kernel, *places]`."""
    first = input.ndim - len(kernel)
    for done, (width, step, spacing) in enumerate(zip(kernel, stride, dilation, strict=True)):
        axis = first + 2 * done
        span = input.shape[axis] - spacing * (width - 1)
        if span < 1:
            raise ValueError(f"A window of {tuple(kernel)} with dilation {tuple(dilation)} does not fit in the input")
        taps = [jax.lax.slice_in_dim(input, tap * spacing, tap * spacing + span, step, axis) for tap in range(width)]
        input = jnp.stack(taps, first + done)
    return input
