"""PyTorch's type promotion, where JAX's differs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def weak(operand: Any) -> Any:
    """A 0-d array or a NumPy scalar that, like a Python number, leaves the dtype to the array that it meets."""
    if isinstance(operand, np.generic):
        return operand.item()
    if not isinstance(operand, jax.Array) or operand.ndim or operand.dtype == bool:
        return operand
    return jnp.full_like(np.zeros((), operand.dtype).item(), operand)


def strong(result: Any) -> Any:
    """`result` with a fixed dtype. Integers times a float then stay float32, and do not follow a bfloat16."""
    return result.astype(result.dtype) if isinstance(result, jax.Array) else result
