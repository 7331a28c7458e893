"""64-bit types, for the code that depends on them. JAX's defaults stay 32 bits wide."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _allowed(dtype: Any) -> Any:
    """Let arrays be given this 64-bit dtype from now on, and return it. Those given none still get 32 bits."""
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    return dtype


int64 = _allowed(jnp.int64)
float64 = _allowed(jnp.float64)
complex128 = _allowed(jnp.complex128)


def wide(operand: Any) -> Any:
    """`operand` as int64, if it is an int32 array or a Python integer that needs more than 32 bits."""
    is_large = isinstance(operand, int) and not -(2**31) <= operand < 2**31
    if is_large or getattr(operand, "dtype", None) in (jnp.int32, int64):
        return x64(jnp.asarray)(operand, int64)
    return operand


def double(number: float) -> jax.Array:
    """A Python number as an array that keeps all 64 of its bits."""
    return x64(jnp.asarray)(number)


def usual_width(dtype: Any) -> Any:
    """`dtype` with int64 read as int32, for comparisons: PyTorch's int64 may have either width here."""
    return jnp.dtype(jnp.int32) if dtype == jnp.int64 else dtype


def widest(array: jax.Array) -> jax.Array:
    """Integers of any width as int64, in which PyTorch sums and multiplies them."""
    return array.astype(_allowed(int64)) if jnp.issubdtype(array.dtype, jnp.integer) else array


def single(result: jax.Array) -> jax.Array:
    """`result` with float64 narrowed to float32. From int64, JAX computes the first and PyTorch the second."""
    return result.astype(jnp.float32) if result.dtype == jnp.float64 else result


def wide_if_array(operand: Any) -> Any:
    """`wide(operand)` for an array. Any other value stays as it is."""
    return wide(operand) if isinstance(operand, jax.Array) else operand


def x64(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` in JAX's 64-bit mode, outside which it would round its arguments or refuse them."""
    _allowed(jnp.int64)
    return jax.enable_x64(True)(function)


def by_rank(search: Callable[[jax.Array], Any], array: jax.Array) -> Any:
    """`search(array)`, run on the elements' ranks: JAX cannot find where a 64-bit array is largest or least."""
    in_order = jnp.sort(array.ravel())
    found = search(jnp.searchsorted(in_order, array))
    return found._replace(values=in_order[found.values]) if hasattr(found, "values") else found


def _as_wide_as_needed(values: np.ndarray) -> jax.Array:
    """A JAX array of `values`, in 64 bits if integers need them or if the code computes in float64."""
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    needs_them = values.dtype.kind in "iu" and narrow != values.dtype and (values.astype(narrow) != values).any()
    keeps_doubles = values.dtype == np.float64 and jax.config.values["jax_explicit_x64_dtypes"].name == "ALLOW"
    return (x64(jnp.array) if needs_them or keeps_doubles else jnp.array)(values)
