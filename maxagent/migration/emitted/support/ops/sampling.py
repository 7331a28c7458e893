"""Draws that take more than one call to a stream."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import make_rngs
from maxagent.migration.emitted.support.ops.elementwise import _inexact, promoted


def multinomial(
    input: jax.Array, num_samples: int, replacement: bool = False, *, rngs: nnx.Rngs | None = None
) -> jax.Array:
    """Indices drawn in proportion to the weights along the last axis."""
    rngs, logits = make_rngs(rngs), jnp.log(input)
    if replacement or num_samples == 1:
        return rngs.categorical(logits[..., None, :], shape=(*input.shape[:-1], num_samples))
    return jax.lax.top_k(logits + rngs.gumbel(logits.shape), num_samples)[1]


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, rngs: nnx.Rngs | None = None) -> jax.Array:
    """Draws from normal distributions, with no gradient. The shape is `size`, or that of `mean` and `std`."""
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if size is None else tuple(size)
    mean, std = map(_inexact, promoted(mean, std))
    return jax.lax.stop_gradient(mean + std * make_rngs(rngs).normal(shape, mean.dtype))
