"""Reading and writing by index or mask, and reductions that also say where."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Ranked(NamedTuple):
    values: jax.Array
    indices: jax.Array


def _ranked(array: jax.Array, indices: jax.Array, axis: int, keepdims: bool = True) -> Ranked:
    values = jnp.take_along_axis(array, indices, axis)
    return Ranked(values, indices) if keepdims else Ranked(values.squeeze(axis), indices.squeeze(axis))


def max_along(array: jax.Array, axis: int, keepdims: bool = False) -> Ranked:
    return _ranked(array, array.argmax(axis, keepdims=True), axis, keepdims)


def min_along(array: jax.Array, axis: int, keepdims: bool = False) -> Ranked:
    return _ranked(array, array.argmin(axis, keepdims=True), axis, keepdims)


def sort(array: jax.Array, axis: int = -1, descending: bool = False) -> Ranked:
    return _ranked(array, jnp.argsort(array, axis, descending=descending), axis)


def top_k(array: jax.Array, k: int, axis: int = -1, largest: bool = True) -> Ranked:
    _, indices = jax.lax.top_k(jnp.moveaxis(array if largest else -array, axis, -1), k)
    return _ranked(array, jnp.moveaxis(indices, -1, axis), axis)


def kth_value(array: jax.Array, k: int, axis: int = -1, keepdims: bool = False) -> Ranked:
    return _ranked(array, jnp.take(jnp.argsort(array, axis), jnp.array([k - 1]), axis), axis, keepdims)


def median(array: jax.Array, axis: int | None = None, keepdims: bool = False) -> Any:
    """The lower of the two middle values, where `jnp.median` takes their mean."""
    if axis is None:
        return jnp.sort(array.ravel())[(array.size - 1) // 2]
    return kth_value(array, (array.shape[axis] + 1) // 2, axis, keepdims)


def running_extreme(array: jax.Array, axis: int, largest: bool) -> Ranked:
    axis %= array.ndim
    extremes = (jax.lax.cummax if largest else jax.lax.cummin)(array, axis)
    positions = jax.lax.broadcasted_iota(int, array.shape, axis)
    return _ranked(array, jax.lax.cummax(jnp.where(array == extremes, positions, 0), axis), axis)


def _along(axis: int, index: jax.Array) -> tuple[jax.Array, ...]:
    """The places that `index` names, when it may be smaller than the array on the other axes."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def gather(array: jax.Array, axis: int, index: jax.Array) -> jax.Array:
    return array.at[_along(axis, index)].get(mode="fill")


def scatter(
    array: jax.Array, axis: int, index: jax.Array, source: Any, reduce: str | None = None, include_self: bool = True
) -> jax.Array:
    if jnp.ndim(source):
        source = source[tuple(map(slice, index.shape))]
    places, source = _along(axis, index), jnp.asarray(source, array.dtype)
    if reduce == "mean":
        counts = scatter(jnp.ones_like(array), axis, index, 1, "sum", include_self)
        return scatter(array, axis, index, source, "sum", include_self) / counts
    method = {None: "set", "sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}.get(reduce, reduce)
    if not include_self:
        array = array.at[places].set({"add": 0, "multiply": 1, "max": -jnp.inf, "min": jnp.inf}[str(method)])
    return getattr(array.at[places], str(method))(source)


def along_axis(array: jax.Array, axis: int, index: Any) -> Any:
    """`array.at[...]` with `index` on one axis."""
    return array.at[(*[slice(None)] * (axis % array.ndim), index)]


def masked_fill(array: jax.Array, mask: jax.Array, value: Any) -> jax.Array:
    """The mask covers the leading axes, as it does when used as an index."""
    mask = mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))
    return jnp.where(mask, jnp.asarray(value, array.dtype), array)


def masked_select(array: jax.Array, mask: jax.Array) -> jax.Array:
    array, mask = jnp.broadcast_arrays(array, mask)
    return array[mask.astype(bool)]


def masked_scatter(array: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    mask = jnp.broadcast_to(mask, array.shape)
    return jnp.where(mask, source.ravel()[mask.cumsum().reshape(array.shape) - 1], array)


def one_hot(indices: jax.Array, num_classes: int = -1) -> jax.Array:
    return jax.nn.one_hot(indices, int(indices.max()) + 1 if num_classes == -1 else num_classes, dtype=int)


def clamp(array: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    """On a bound the gradient is one, where that of `jnp.clip` is a half."""
    array = array if min is None else jnp.where(array < min, min, array)
    return array if max is None else jnp.where(array > max, max, array)
