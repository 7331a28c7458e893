"""Carrying a write over to the arrays that shared memory in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def set_view(array: jax.Array, view: Callable[[jax.Array], jax.Array], value: jax.Array) -> jax.Array:
    """`array`, changed so that `view` of it gives `value`."""
    positions = view(jnp.arange(array.size).reshape(array.shape))
    return array.ravel().at[positions].set(value.astype(array.dtype)).reshape(array.shape)


def _picked_positions(array: jax.Array, view: Callable[[jax.Array], jax.Array]) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(view(jnp.arange(array.size).reshape(array.shape)))


def is_strided(array: jax.Array, view: Callable[[jax.Array], jax.Array]) -> bool:
    """Whether PyTorch's `reshape` at the end of `view` needs no copy: each axis steps evenly through `array`."""
    positions = _picked_positions(array, view)
    strides = (np.diff(positions, axis=axis) for axis in range(positions.ndim))
    return all(stride.min() == stride.max() for stride in strides if stride.size)


def is_contiguous(array: jax.Array, view: Callable[[jax.Array], jax.Array]) -> bool:
    """Whether the elements that `view` picks lie side by side in `array`, and in order."""
    return bool((np.diff(_picked_positions(array, view).ravel()) == 1).all())


def unless_view(array: jax.Array, is_view: bool) -> jax.Array:
    """`array`, which later writes take for a copy."""
    if is_view:
        raise NotImplementedError("For this input PyTorch gives a view, and a write to it was not translated to JAX.")
    return array


def gives_view(*indices: Any) -> bool:
    """Whether PyTorch gives a view for these indices. Numbers and slices do, and any other index copies."""
    parts = [part for index in indices for part in (index if isinstance(index, tuple) else [index])]
    return not any(isinstance(part, bool | list | range) or getattr(part, "ndim", 0) for part in parts)


def rebound(holder: Any, old: Any, new: jax.Array) -> Any:
    """`holder` with `new` wherever it is or holds the very array `old`. Only a tuple is not changed in place."""
    if isinstance(old, nnx.Variable):
        old.set_value(new[...])
    if not isinstance(old, jax.Array):  # Nor can a write change a number.
        return holder
    if hasattr(holder, "__dict__") and not isinstance(holder, jax.Array | nnx.Variable | nnx.Module):
        _swapped(vars(holder), old, new)
    return _swapped(holder, old, new)


def _swapped(holder: Any, old: jax.Array, new: jax.Array) -> Any:
    if holder is old:
        return new
    if isinstance(holder, nnx.Variable) and holder.get_raw_value() is old:
        holder.set_value(new)
    elif isinstance(holder, tuple):
        items = [_swapped(item, old, new) for item in holder]
        return holder._make(items) if hasattr(holder, "_make") else type(holder)(items)
    elif isinstance(holder, list | dict):
        for key in range(len(holder)) if isinstance(holder, list) else holder:
            holder[key] = _swapped(holder[key], old, new)
    return holder


def rebind_in(container: Any, old: jax.Array, new: jax.Array) -> None:
    """`rebound` for a container that belongs to the caller."""
    is_in_tuple = isinstance(container, tuple) and any(item is old for item in container)
    if isinstance(old, jax.Array) and (is_in_tuple or isinstance(container, jax.Array)):
        raise NotImplementedError("A write to part of the caller's tuple or array was not translated to JAX.")
    rebound(container, old, new)


def replaced(old: Any, new: jax.Array) -> Any:
    """What takes the place of `old` after a write. A variable stays, and takes the value."""
    if not isinstance(old, nnx.Variable):
        return new
    old.set_value(new[...])
    return old


def with_values(array: Any, values: Any) -> Any:
    """Gradients pass to `array` as if it were unchanged, as they do after a write that autograd does not see."""
    if isinstance(array, nnx.Variable):
        return replaced(array, values)
    replace = jax.custom_jvp(lambda array, values: values)
    replace.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
    return replace(array, values.astype(array.dtype))


def as_variable(argument: Any) -> nnx.Variable:
    return argument if isinstance(argument, nnx.Variable) else nnx.Variable(argument)


def handing_back(function: Callable[..., Any], *written: int | str) -> Callable[..., tuple[Any, ...]]:
    """`function`, returning after its result what it left in the arguments at these positions or keywords."""

    def call(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        given |= {key: nnx.Variable(given[key]) for key in written}
        result = function(*(given[index] for index in range(len(args))), **{name: given[name] for name in kwargs})
        return result, *(given[key].get_value() for key in written)

    return call
