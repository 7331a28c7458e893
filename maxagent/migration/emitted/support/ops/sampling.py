"""Distributions, and draws that take more than one call to a stream."""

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
    if replacement:
        return rngs.categorical(logits[..., None, :], shape=(*input.shape[:-1], num_samples))
    return jax.lax.top_k(logits + rngs.gumbel(logits.shape), num_samples)[1]


def normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None, *, rngs: nnx.Rngs | None = None) -> jax.Array:
    """Draws from normal distributions, with no gradient. The shape is `size`, or that of `mean` and `std`."""
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if size is None else tuple(size)
    mean, std = map(_inexact, promoted(mean, std))
    return jax.lax.stop_gradient(mean + std * make_rngs(rngs).normal(shape, mean.dtype))


class Normal:
    """A normal distribution, like `torch.distributions.Normal`."""

    def __init__(self, loc: Any, scale: Any, validate_args: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.loc, self.scale = self.mean, self.stddev = jnp.broadcast_arrays(loc, scale)
        self._rngs = rngs

    def rsample(self, sample_shape: Any = ()) -> jax.Array:
        return self.loc + self.scale * make_rngs(self._rngs).normal((*sample_shape, *self.loc.shape))

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.lax.stop_gradient(self.rsample(sample_shape))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(value, self.loc, self.scale)

    def cdf(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.cdf(value, self.loc, self.scale)

    def entropy(self) -> jax.Array:
        return jnp.log(self.scale) + jnp.log(2 * jnp.pi * jnp.e) / 2


class Categorical:
    """A distribution over the classes on the last axis, like `torch.distributions.Categorical`."""

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        if logits is None:
            self.probs, tiny = probs / probs.sum(-1, keepdims=True), jnp.finfo(probs.dtype).eps
            self.logits = jnp.log(jnp.clip(self.probs, tiny, 1 - tiny))
        else:
            self.probs, self.logits = jax.nn.softmax(logits[...]), jax.nn.log_softmax(logits[...])
        self._rngs = rngs

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return make_rngs(self._rngs).categorical(self.logits, shape=(*sample_shape, *self.logits.shape[:-1]))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.where(value[..., None] == jnp.arange(self.logits.shape[-1]), self.logits, 0).sum(-1)

    def entropy(self) -> jax.Array:
        return -jnp.sum(self.probs * jnp.where(self.probs > 0, self.logits, 0), axis=-1)
