"""64-bit types, for the code that depends on them. JAX's defaults stay 32 bits wide."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _allowed(dtype: Any) -> Any:
    """From now on an array may be given this dtype. One that is given none still gets 32 bits."""
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    return dtype


int64 = _allowed(jnp.int64)
float64 = _allowed(jnp.float64)
complex128 = _allowed(jnp.complex128)


def wide(operand: Any) -> Any:
    """Integers as int64, unless they are narrower than int32 on purpose. A Python number that fits stays one."""
    is_large = isinstance(operand, int) and not -(2**31) <= operand < 2**31
    if is_large or getattr(operand, "dtype", None) in (jnp.int32, int64):
        return x64(jnp.asarray)(operand, int64)
    return operand


def double(number: float) -> jax.Array:
    """A Python number with all of its bits."""
    return x64(jnp.asarray)(number)


def usual_width(dtype: Any) -> Any:
    """For comparing dtypes, since what was int64 in PyTorch may have either width here."""
    return jnp.dtype(jnp.int32) if dtype == jnp.int64 else dtype


def widest(array: jax.Array) -> jax.Array:
    """Integers of any width as int64, in which PyTorch sums and multiplies them."""
    return array.astype(_allowed(int64)) if jnp.issubdtype(array.dtype, jnp.integer) else array


def single(result: jax.Array) -> jax.Array:
    """From int64, JAX computes float64 where PyTorch computes float32."""
    return result.astype(jnp.float32) if result.dtype == jnp.float64 else result


def wide_if_array(operand: Any) -> Any:
    return wide(operand) if isinstance(operand, jax.Array) else operand


def x64(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in JAX's 64-bit mode, outside which it would round its arguments or refuse them."""
    _allowed(jnp.int64)
    return jax.enable_x64(True)(function)


def by_rank(search: Callable[[jax.Array], Any], array: jax.Array) -> Any:
    """JAX cannot find where a 64-bit array is largest or least, so `search` is given each element's rank."""
    in_order = jnp.sort(array.ravel())
    found = search(jnp.searchsorted(in_order, array))
    return found._replace(values=in_order[found.values]) if hasattr(found, "values") else found


def _as_wide_as_needed(values: np.ndarray) -> jax.Array:
    """In 64 bits if integers need them, or if they are doubles and the code computes in those."""
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    needs_them = values.dtype.kind in "iu" and narrow != values.dtype and (values.astype(narrow) != values).any()
    keeps_doubles = values.dtype == np.float64 and jax.config.values["jax_explicit_x64_dtypes"].name == "ALLOW"
    return (x64(jnp.array) if needs_them or keeps_doubles else jnp.array)(values)
