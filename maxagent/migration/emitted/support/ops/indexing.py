"""Reading and writing by index or mask. An index out of range raises, or under jit turns floats into NaN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.ops.elementwise import _cast, _with_gradient_of


def _require_between(index: Any, lowest: int, size: int) -> None:
    index = np.asarray(index)
    outside = index[(index < lowest) | (index >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds: it must be from {lowest} to {size - 1}")


def _if_in_range(result: jax.Array, index: Any, size: int, may_be_negative: bool = False) -> jax.Array:
    """`result`, unless an element of `index` lies outside an axis of `size`."""
    lowest = -size if may_be_negative else 0
    require = functools.partial(_require_between, lowest=lowest, size=size)
    if not isinstance(index, jax.core.Tracer):
        require(index)
        return result
    in_range = jnp.all((index >= lowest) & (index < size))
    if jnp.issubdtype(result.dtype, jnp.inexact):
        return jnp.where(in_range, result, jnp.nan)
    jax.lax.cond(in_range, lambda: None, lambda: jax.debug.callback(require, index))
    return result


def _along(array: jax.Array, axis: int, index: jax.Array) -> tuple[jax.Array, ...]:
    """The places that `index` names, when it may be smaller than the array on the other axes."""
    others = [place for place in range(array.ndim) if place != range(array.ndim)[axis]]
    if index.ndim != array.ndim or any(index.shape[place] > array.shape[place] for place in others):
        raise IndexError(f"an index of shape {index.shape} along axis {axis} does not fit the shape {array.shape}")
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def gather(array: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    """The elements that `index` names along `axis`. The result has the shape of `index`."""
    if not index.size:
        return jnp.zeros(index.shape, array.dtype)
    array = jnp.atleast_1d(array)
    result = array[_along(array, axis, jnp.atleast_1d(index))].reshape(index.shape)
    return _if_in_range(result, index, array.shape[axis])


def _adding(array: jax.Array) -> str:
    """The method of `array.at[...]` that adds. For bools that is a logical or."""
    return "max" if array.dtype == bool else "add"


def _scatter_product(array: jax.Array, places: tuple[jax.Array, ...], source: jax.Array) -> jax.Array:
    """`array` with `source` multiplied into `places`. JAX has no gradient for a place that is named twice."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array.at[places].min(source) if array.dtype == bool else array.at[places].multiply(source)

    def differential(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (array, source, places), (array_tangent, source_tangent, _) = primals, tangents
        is_zero = source == 0
        nonzero = jnp.where(is_zero, 1, source)
        zeros = jnp.zeros(array.shape, int).at[places].add(is_zero.astype(int))
        product = _scatter_product(jnp.ones_like(array), places, nonzero)
        others = jnp.where(zeros[places] == is_zero, product[places] / nonzero, 0)
        tangent = (array_tangent * jnp.where(zeros, 0, product)).at[places].add(source_tangent * others * array[places])
        return _scatter_product(array, places, source), tangent

    function = jax.custom_jvp(lambda array, source, places: array.at[places].multiply(source))
    function.defjvp(differential)
    return function(array, source, places)


def _scatter_extreme(
    array: jax.Array, places: tuple[jax.Array, ...], source: jax.Array, method: str, include_self: bool
) -> jax.Array:
    """`array` with the largest or least of what is sent to each place. `method` is "max" or "min"."""
    if include_self:
        return getattr(array.at[places], method)(source)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return getattr(array.at[places].set(source).at[places], method)(source)
    result = getattr(array.at[places].set(-jnp.inf if method == "max" else jnp.inf).at[places], method)(source)
    # Ties share the gradient, and PyTorch counts the old value among them even when it is left out.
    fixed = jax.lax.stop_gradient(result)
    is_tie = source == fixed[places]
    ties = (array == fixed).astype(array.dtype).at[places].add(is_tie.astype(array.dtype))
    shares = jnp.where(is_tie, source, 0) / jnp.maximum(ties[places], 1)
    return _with_gradient_of(fixed, array.at[places].set(0).at[places].add(shares))


def _scattered(
    array: jax.Array, places: tuple[jax.Array, ...], source: jax.Array, reduce: str | None, include_self: bool
) -> jax.Array:
    if reduce is None:
        return array.at[places].set(source)
    if reduce in ("amax", "amin"):
        return _scatter_extreme(array, places, source, reduce.removeprefix("a"), include_self)
    if reduce in ("prod", "multiply"):
        return _scatter_product(array if include_self else array.at[places].set(_cast(1, array.dtype)), places, source)
    if reduce not in ("add", "sum", "mean"):
        raise ValueError(f"reduce is {reduce!r}, but must be 'sum', 'prod', 'mean', 'amax' or 'amin'")
    start = array if include_self else array.at[places].set(_cast(0, array.dtype))
    total = getattr(start.at[places], _adding(array))(source)
    if reduce != "mean":
        return total
    counts = jnp.maximum(jnp.full(array.shape, int(include_self)).at[places].add(1), 1)
    return (total / counts if jnp.issubdtype(array.dtype, jnp.inexact) else total // counts).astype(array.dtype)


def scatter(
    array: jax.Array, axis: int, index: jax.Array, source: Any, reduce: str | None = None, include_self: bool = True
) -> jax.Array:
    """`array` with `source` written, or combined by `reduce`, at the places that `index` names along `axis`."""
    if not index.size:
        return array
    with_axis, index, source = jnp.atleast_1d(array), jnp.atleast_1d(index), _cast(source, array.dtype)
    source = source[tuple(map(slice, index.shape))] if source.ndim else jnp.broadcast_to(source, index.shape)
    result = _scattered(with_axis, _along(with_axis, axis, index), source, reduce, include_self)
    return _if_in_range(result.reshape(array.shape), index, with_axis.shape[axis])


def _on_axis(array: jax.Array, axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * range(array.ndim)[axis], index)


def select(array: jax.Array, axis: int, index: Any) -> jax.Array:
    """The slice of `array` at one position of `axis`, without that axis."""
    return _if_in_range(array[_on_axis(array, axis, index)], index, array.shape[axis], may_be_negative=True)


def index_select(array: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    """The slices of `array` at the positions `index` of `axis`."""
    with_axis = jnp.atleast_1d(array)
    result = jnp.take(with_axis, index.ravel(), axis, mode="clip")
    return _if_in_range(result if array.ndim else result.reshape(()), index, with_axis.shape[axis])


def take(array: jax.Array, index: jax.Array) -> jax.Array:
    return select(array.ravel(), 0, index)


def take_along_axis(array: jax.Array, index: jax.Array, axis: int | None = None) -> jax.Array:
    """Like `jnp.take_along_axis`, except that along an axis every index wraps around, as in PyTorch."""
    if axis is None:
        return gather(array.ravel(), 0, index.ravel())
    return jnp.take_along_axis(array, index % max(array.shape[axis], 1), axis)


def _index_update(
    array: jax.Array, axis: int, index: jax.Array, method: str, value: Any, may_be_negative: bool = False
) -> jax.Array:
    with_axis = jnp.atleast_1d(array)
    places = with_axis.at[_on_axis(with_axis, axis, index.ravel())]
    result = getattr(places, method)(_cast(value, array.dtype)).reshape(array.shape)
    return _if_in_range(result, index, with_axis.shape[axis], may_be_negative)


def index_add(array: jax.Array, axis: int, index: jax.Array, source: jax.Array, alpha: Any = 1) -> jax.Array:
    return _index_update(array, axis, index, _adding(array), _cast(alpha, source.dtype) * source)


def index_copy(array: jax.Array, axis: int, index: jax.Array, source: jax.Array) -> jax.Array:
    return _index_update(array, axis, index, "set", source)


def index_fill(array: jax.Array, axis: int, index: jax.Array, value: Any) -> jax.Array:
    return _index_update(array, axis, index, "set", value, may_be_negative=True)


def narrow(array: jax.Array, axis: int, start: Any, length: int) -> jax.Array:
    """The `length` slices of `array` from `start` along `axis`."""
    size = array.shape[axis]
    result = jax.lax.dynamic_slice_in_dim(array, start, length, range(array.ndim)[axis])
    return _if_in_range(result, start + size * (start < 0), size - length + 1)


def masked_fill(array: jax.Array, mask: jax.Array, value: Any) -> jax.Array:
    """`array` with `value` where `mask` is true. It keeps its dtype, where `jnp.where` would promote it."""
    return jnp.where(mask, _cast(value, array.dtype), array)


def masked_select(array: jax.Array, mask: jax.Array) -> jax.Array:
    """The elements where `mask` is true, as a vector. Its length depends on the data, so jit refuses it."""
    array, mask = jnp.broadcast_arrays(array, mask)
    return array[mask.astype(bool)]


def masked_scatter(array: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    """`array` with the elements of `source`, in order, where `mask` is true."""
    array, mask = jnp.broadcast_arrays(array, mask.astype(bool))
    positions = mask.cumsum().reshape(array.shape) - 1
    result = jnp.where(mask, source.ravel()[positions], array) if source.size else array
    return _if_in_range(result, mask.sum(), source.size + 1)


def nonzero(array: jax.Array) -> tuple[jax.Array, ...]:
    return jnp.nonzero(jnp.atleast_1d(array))


def one_hot(indices: jax.Array, num_classes: int = -1) -> jax.Array:
    """From indices `[...]` to integers `[..., num_classes]`. By default the largest index sets that number."""
    num_classes = int(np.asarray(indices).max()) + 1 if num_classes == -1 else num_classes
    return _if_in_range(jax.nn.one_hot(indices, num_classes, dtype=int), indices, num_classes)
