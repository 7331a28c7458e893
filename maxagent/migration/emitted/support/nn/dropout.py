"""Dropout. Each layer owns a fork of the stream that it was built with."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import Module, make_rngs


def dropout(
    input: jax.Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    rank: int = 0,
    rngs: nnx.Rngs | None = None,
) -> jax.Array:
    """Zero each element with probability `p`, and scale the rest. With `rank` spatial axes, whole channels go."""
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout rate lies between 0 and 1, and this one is {p}")
    if not training or p == 0:
        return input
    if p == 1:
        return jnp.zeros_like(input)
    is_unbatched = rank != 2 and input.ndim == rank + 1
    channel_axes = 1 if is_unbatched else 2
    drawn_axes = channel_axes if rank else input.ndim
    kept = make_rngs(rngs).bernoulli(1 - p, input.shape[:drawn_axes] + (1,) * (input.ndim - drawn_axes))
    return jnp.where(kept, input / (1 - p), 0)


class _DropoutNd(Module):
    """The base of the dropout layers. Each owns a fork of the stream that it was built with."""

    _rank = 0

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.p, self.inplace = p, inplace
        self.rngs = make_rngs(rngs).fork()

    def __call__(self, input: jax.Array) -> Any:
        return dropout(input, self.p, self.training, rank=self._rank, rngs=self.rngs)


class Dropout(_DropoutNd):
    """In training, zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`."""


class AlphaDropout(_DropoutNd):
    """Dropout that keeps the mean and variance of SELU's outputs."""

    def __call__(self, input: jax.Array) -> jax.Array:
        if not self.training or self.p == 0:
            return input
        if self.p == 1:
            return jnp.zeros_like(input)
        saturation = -1.7580993408473766
        scale = ((1 - self.p) * (1 + self.p * saturation**2)) ** -0.5
        kept = self.rngs.bernoulli(1 - self.p, input.shape)
        return scale * (jnp.where(kept, input, saturation) - self.p * saturation)


class Dropout1d(_DropoutNd):
    """Dropout of whole channels of `[batch, channels, length]`."""

    _rank = 1


class Dropout2d(_DropoutNd):
    """Dropout of whole channels of `[batch, channels, height, width]`."""

    _rank = 2


class Dropout3d(_DropoutNd):
    """Dropout of whole channels of `[batch, channels, depth, height, width]`."""

    _rank = 3
