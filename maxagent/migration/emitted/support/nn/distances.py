"""Norms and distances, whose gradient at zero is zero and not NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.ops.elementwise import _with_gradient_of, absolute, clamp, promoted
from maxagent.migration.emitted.support.ops.reductions import _reduced_axes, reduce_sum


def norm(input: jax.Array, p: Any = 2, dim: Any = None, keepdim: bool = False) -> jax.Array:
    """The vector norm over `dim`, or over everything."""
    axis, p = _reduced_axes(input, dim), 2 if p in ("fro", None) else p
    if p == "nuc":
        return jnp.linalg.norm(input, "nuc", axis, keepdim)
    magnitudes = absolute(_widened(input))
    if p == 0:
        result = jnp.sum(magnitudes != 0, axis, keepdims=keepdim)
    elif p in (jnp.inf, -jnp.inf):
        result = (jnp.max if p > 0 else jnp.min)(magnitudes, axis, keepdims=keepdim, initial=-p if input.size else 0)
    else:
        total = jnp.sum(magnitudes**p, axis, keepdims=keepdim)
        result = jnp.where(total == 0, 0 if p > 0 else jnp.inf, jnp.where(total == 0, 1, total) ** (1 / p))
    return result.astype(input.real.dtype)


def linalg_norm(input: jax.Array, ord: Any = None, dim: Any = None, keepdim: bool = False) -> jax.Array:
    """A matrix norm over two axes, and a vector norm over one."""
    axes = _reduced_axes(input, dim) or tuple(range(input.ndim))
    if len(axes) != 2 or ord in (None, "fro"):
        return norm(input, ord, dim, keepdim)
    if ord in ("nuc", 2, -2):
        return jnp.linalg.norm(input, ord, axes, keepdim)
    if abs(ord) not in (1, jnp.inf):
        raise ValueError(f"a matrix norm's order is 'fro', 'nuc', or plus or minus 1, 2 or inf, and not {ord!r}")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    result = norm(norm(input, 1, summed, keepdim=True), jnp.inf if ord > 0 else -jnp.inf, compared, keepdim=True)
    return result if keepdim else result.squeeze(axes)


def normalize(input: jax.Array, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> jax.Array:
    """`input` divided by its `p`-norm along `dim`."""
    wide = _widened(input)
    # In float16 the default `eps` is zero, as it is in PyTorch.
    return (wide / clamp(norm(wide, p, dim, keepdim=True), min=jnp.asarray(eps, input.real.dtype))).astype(input.dtype)


def cosine_similarity(x1: jax.Array, x2: Any, dim: int = 1, eps: float = 1e-8) -> jax.Array:
    first, second = promoted(*jnp.broadcast_arrays(x1, x2[...]))
    return reduce_sum(normalize(first, 2, dim, eps) * normalize(second, 2, dim, eps), dim)


def pairwise_distance(x1: jax.Array, x2: Any, p: float = 2, eps: float = 1e-6, keepdim: bool = False) -> jax.Array:
    return norm(jnp.subtract(*promoted(x1, x2[...])) + eps, p, -1, keepdim)


def cdist(x1: jax.Array, x2: Any, p: float = 2, compute_mode: str | None = None) -> jax.Array:
    """The distances `[..., m, n]` between the rows of `[..., m, size]` and `[..., n, size]`.

    `compute_mode` only picks one of PyTorch's algorithms.
    """
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    if p != jnp.inf:
        return norm(differences, p, -1)
    # Here, unlike in a norm, each of the largest differences gets the whole gradient.
    magnitudes = absolute(differences)
    largest = jnp.max(magnitudes, -1, where=~jnp.isnan(magnitudes), initial=0)
    return _with_gradient_of(largest, jnp.sum(magnitudes, -1, where=magnitudes == largest[..., None]))


def renorm(input: jax.Array, p: float, dim: int, maxnorm: float) -> jax.Array:
    """`input`, with each slice along `dim` scaled down until its `p`-norm is at most `maxnorm`."""
    norms = norm(input, p, tuple(axis for axis in range(input.ndim) if axis != dim % input.ndim), keepdim=True)
    return input * jnp.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


class CosineSimilarity(Module):
    """The cosine of the angle between two arrays along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8, *, rngs: nnx.Rngs | None = None) -> None:
        self.dim, self.eps = dim, eps

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """The `p`-norm of the difference between two arrays, along their last axis."""

    def __init__(self, p: float = 2, eps: float = 1e-6, keepdim: bool = False, *, rngs: nnx.Rngs | None = None) -> None:
        self.p, self.eps, self.keepdim = p, eps, keepdim

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        return pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
