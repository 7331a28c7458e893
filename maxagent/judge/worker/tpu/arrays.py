"""The shapes and types of a jaxpr's values, as a TPU holds them."""

from typing import Any

import jax.numpy as jnp
from jax import dtypes

from maxagent.judge.cost_model.tpu.tiling import WORD_BITS, packing

Shape = tuple[int, ...]


def shape_of(variable: Any) -> Shape:
    """The shape of a jaxpr's variable or literal. A token has none, and counts as a scalar."""
    return tuple(getattr(variable.aval, "shape", ()))


def dtype_of(variable: Any) -> Any:
    return variable.aval.dtype


def bits_of(dtype: Any) -> int:
    """The bits that one element takes. A boolean takes a whole word, and a random key or a semaphore takes two."""
    if jnp.issubdtype(dtype, dtypes.extended):
        return 2 * WORD_BITS
    if dtype == dtypes.float0:
        return 0
    return WORD_BITS if dtype == jnp.bool_ else dtypes.itemsize_bits(dtype)


def packing_of(dtype: Any) -> int:
    """How many rows of this type share the words of one sublane."""
    return packing(bits_of(dtype))


def described(array: Any) -> str:
    """Anything with a shape and a dtype, written as `float32[8, 128]`."""
    return f"{array.dtype}{list(array.shape)}"


def is_numeric(dtype: Any) -> bool:
    """Whether it is a type of numbers or booleans. Semaphores, random keys and the gradients of integers are not."""
    return dtype is not None and dtype != dtypes.float0 and not dtypes.issubdtype(dtype, dtypes.extended)
