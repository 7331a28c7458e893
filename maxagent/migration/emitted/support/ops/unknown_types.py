"""For code that never ran, where it was not known whether a value is an array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.module import Module, cast_module
from maxagent.migration.emitted.support.ops.ranking import max_along, min_along


def is_array(value: Any) -> bool:
    """Whether `value` would have been a tensor in PyTorch. NumPy's arrays would not."""
    return isinstance(value, jax.Array | nnx.Variable)


def data_of(value: Any) -> Any:
    """`value.data`, which for a tensor is its elements without their gradient."""
    return jax.lax.stop_gradient(value[...]) if is_array(value) else value.data


def max_of(array: jax.Array, other: Any) -> Any:
    """With another array, the larger of each pair. With an axis, the largest values along it and their indices."""
    return jnp.maximum(array, other[...]) if is_array(other) else max_along(array, other)


def min_of(array: jax.Array, other: Any) -> Any:
    """With another array, the smaller of each pair. With an axis, the smallest values along it and their indices."""
    return jnp.minimum(array, other[...]) if is_array(other) else min_along(array, other)


def new_array(size_or_values: Any, dtype: Any) -> jax.Array:
    """What `torch.Tensor` makes: from 3 an array of three zeros, and from [3] an array of that one value."""
    if isinstance(size_or_values, int | np.integer):
        return jnp.zeros(size_or_values, dtype)
    return jnp.array(size_or_values, dtype)


def module_to(model: Module, target: Any) -> Module:
    """`model` cast to the dtype of `target`, which is a dtype or an array. A device changes nothing."""
    if isinstance(target, type | np.dtype):
        return cast_module(model, target)
    return cast_module(model, target.dtype) if is_array(target) else model


def unless_array(value: Any, what: str) -> Any:
    """`value`, for a use that was not translated for arrays."""
    if is_array(value):
        raise NotImplementedError(f"{what} was not translated to JAX")
    return value
