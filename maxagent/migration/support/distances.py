"""Norms and distances, whose gradient at zero is zero and not NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.support.module import Module


def norm(input: jax.Array, p: Any = 2, dim: Any = None, keepdim: bool = False) -> jax.Array:
    """The vector norm over `dim`, or over everything."""
    axis = tuple(dim) if isinstance(dim, list) else dim
    p = 2 if p in ("fro", None) else p
    if p == "nuc":
        return jnp.linalg.norm(input, "nuc", axis, keepdim)
    if p in (0, jnp.inf, -jnp.inf):
        return jnp.linalg.vector_norm(input, ord=p, axis=axis, keepdims=keepdim)
    total = jnp.sum(jnp.where(input == 0, 0, jnp.abs(input)) ** p, axis=axis, keepdims=keepdim)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))


def normalize(input: jax.Array, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> jax.Array:
    return input / jnp.maximum(norm(input, p, dim, keepdim=True), eps)


def cosine_similarity(x1: jax.Array, x2: Any, dim: int = 1, eps: float = 1e-8) -> jax.Array:
    first, second = jnp.broadcast_arrays(x1, x2[...])
    return jnp.sum(normalize(first, 2, dim, eps) * normalize(second, 2, dim, eps), axis=dim)


def pairwise_distance(x1: jax.Array, x2: Any, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> jax.Array:
    return norm(x1 - x2 + eps, p, -1, keepdim)


def cdist(x1: jax.Array, x2: Any, p: float = 2) -> jax.Array:
    return norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


def renorm(input: jax.Array, p: float, dim: int, maxnorm: float) -> jax.Array:
    norms = norm(input, p, tuple(axis for axis in range(input.ndim) if axis != dim % input.ndim), keepdim=True)
    return input * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


class CosineSimilarity(Module):
    def __init__(self, dim: int = 1, eps: float = 1e-8, *, rngs: nnx.Rngs | None = None) -> None:
        self.dim, self.eps = dim, eps

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    def __init__(self, p: float = 2, eps: float = 1e-6, keepdim: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.p, self.eps, self.keepdim = p, eps, keepdim

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
