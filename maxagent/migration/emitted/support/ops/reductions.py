"""Reductions whose axes, integer widths or gradients are not those of `jnp`'s."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.ops.elementwise import logaddexp


def _reduced_axes(array: jax.Array, axis: Any) -> tuple[int, ...] | None:
    """The axes to reduce, or None for all. An empty list means all, and so do 0 and -1 for a 0-d array."""
    axes = () if axis is None else tuple(np.atleast_1d(axis).tolist())
    return axes if axes and (array.ndim or not set(axes) <= {0, -1}) else None


def reduce_with(function: Callable[..., jax.Array], array: jax.Array, axis: Any = None, **options: Any) -> jax.Array:
    """One of `jnp`'s reductions, over axes as PyTorch reads them."""
    axes = _reduced_axes(array, axis)
    return function(array, axis=axes[0] if axes and len(axes) == 1 else axes, **options)


def _for_accumulating(array: jax.Array, dtype: Any) -> jax.Array:
    """`array` in the dtype of its sum: signed, full-width integers for bools and narrow integers."""
    if dtype is not None:
        return array.astype(dtype)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) or array.dtype.itemsize == 8 else array.astype(int)


def _accumulated(function: Callable[..., jax.Array], array: jax.Array, dtype: Any, **options: Any) -> jax.Array:
    array = _for_accumulating(array, dtype)
    terms = _widened(array) if jnp.issubdtype(array.dtype, jnp.inexact) else array
    return function(terms, **options).astype(array.dtype)


def reduce_sum(array: jax.Array, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> jax.Array:
    return _accumulated(jnp.sum, array, dtype, axis=_reduced_axes(array, axis), keepdims=keepdims)


def reduce_nansum(array: jax.Array, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> jax.Array:
    return reduce_sum(jnp.where(jnp.isnan(array), jnp.zeros_like(array), array), axis, keepdims, dtype)


def reduce_prod(array: jax.Array, axis: Any = None, keepdims: bool = False, dtype: Any = None) -> jax.Array:
    return _accumulated(jnp.prod, array, dtype, axis=_reduced_axes(array, axis), keepdims=keepdims)


def cumsum(array: jax.Array, axis: int, dtype: Any = None) -> jax.Array:
    return _accumulated(jnp.cumsum, jnp.atleast_1d(array), dtype, axis=axis).reshape(array.shape)


def cumprod(array: jax.Array, axis: int, dtype: Any = None) -> jax.Array:
    return _accumulated(jnp.cumprod, jnp.atleast_1d(array), dtype, axis=axis).reshape(array.shape)


def cumlogsumexp(array: jax.Array, axis: int) -> jax.Array:
    if not array.ndim:
        return array
    wide = jnp.moveaxis(_widened(array), axis, 0)
    if jnp.iscomplexobj(wide) and len(wide):  # The phases depend on the order of the sums.
        _, later = jax.lax.scan(lambda total, term: (logaddexp(term, total),) * 2, wide[0], wide[1:])
        result = jnp.concatenate([wide[:1], later])
    else:  # Two terms of -inf would put NaN into the gradient.
        lowest = jnp.finfo(wide.dtype).min
        result = jax.lax.cumlogsumexp(jnp.where(wide == -jnp.inf, lowest, wide))
        result = jnp.where(jnp.cumsum(wide != -jnp.inf, 0) == 0, -jnp.inf, result)
    return jnp.moveaxis(result, 0, axis).astype(array.dtype)


def _wide_variance(array: jax.Array, axis: Any, keepdims: bool, ddof: float | None) -> jax.Array:
    axes = _reduced_axes(array, axis) or tuple(range(array.ndim))
    wide = _widened(array)
    first = wide
    for place in axes:
        first = jax.lax.slice_in_dim(first, 0, min(first.shape[place], 1), axis=place)
    # Measured from its first element, a constant row has a variance of exactly zero, however its mean would round.
    shifted = wide - jax.lax.stop_gradient(first)
    deviations = shifted - shifted.mean(axes, keepdims=True)
    freedom = math.prod(array.shape[place] for place in axes) - (1 if ddof is None else ddof)
    return jnp.sum(jnp.real(deviations * deviations.conj()), axes, keepdims=keepdims) / max(freedom, 0)


def variance(array: jax.Array, axis: Any = None, keepdims: bool = False, ddof: float | None = 1) -> jax.Array:
    return _wide_variance(array, axis, keepdims, ddof).astype(array.real.dtype)


def standard_deviation(array: jax.Array, axis: Any = None, keepdims: bool = False, ddof: float | None = 1) -> jax.Array:
    """The standard deviation. On a constant row its gradient is zero, where that of `jnp.std` is NaN."""
    squared = _wide_variance(array, axis, keepdims, ddof)
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared))).astype(array.real.dtype)


def with_mean(
    spread: Callable[..., jax.Array], array: jax.Array, axis: Any = None, keepdims: bool = False, ddof: float | None = 1
) -> tuple[jax.Array, jax.Array]:
    """`spread`, which is `variance` or `standard_deviation`, and the mean over the same axes."""
    return spread(array, axis, keepdims, ddof), reduce_with(jnp.mean, array, axis, keepdims=keepdims)


def reduce_truth(function: Callable[..., jax.Array], array: jax.Array, axis: Any = None, **options: Any) -> jax.Array:
    """`jnp.any` or `jnp.all`, which for uint8 give uint8."""
    result = function(array != 0, axis=axis if array.ndim else None, **options)
    return result.astype(jnp.uint8) if array.dtype == jnp.uint8 else result
