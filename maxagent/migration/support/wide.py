"""64-bit types, for the code that depends on them. JAX's defaults stay 32 bits wide."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _allowed(dtype: Any) -> Any:
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    return dtype


int64 = _allowed(jnp.int64)
float64 = _allowed(jnp.float64)
complex128 = _allowed(jnp.complex128)


def wide(operand: Any) -> Any:
    """An int32 array as int64, and a Python number with all of its bits."""
    if isinstance(operand, int | float | np.generic):
        with jax.enable_x64():
            return jnp.asarray(operand)
    return jnp.asarray(operand, int64) if operand.dtype in (jnp.int32, int64) else operand


def x64(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in JAX's 64-bit mode, outside which it would round its arguments or refuse them."""
    _allowed(None)
    return jax.enable_x64(True)(function)
