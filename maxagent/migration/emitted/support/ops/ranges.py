"""Evenly spaced values, and windows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def arange(start: Any, end: Any, step: Any = 1, dtype: Any = None) -> jax.Array:
    """A range whose values are rounded once, where `jnp.arange` would take its step from two values of `dtype`."""
    if dtype is None:
        return jnp.arange(start, end, step)
    if jnp.issubdtype(dtype, jnp.integer) and any(bound % 1 for bound in (start, end, step)):
        # PyTorch rounds them one way for int64 and another for int32, which are the same here.
        raise ValueError(f"a range of integers needs whole numbers, not {start}, {end} and {step}: round them first")
    return jnp.asarray(np.arange(float(start), float(end), float(step)).astype(dtype))


def linspace(start: Any, end: Any, steps: int, dtype: Any = None) -> jax.Array:
    """Evenly spaced values, with no gradient for the ends. For an integer dtype, all are rounded toward zero."""
    if dtype is not None and jnp.issubdtype(dtype, jnp.integer):
        start, end = jnp.trunc(start), jnp.trunc(end)
    ends = jax.lax.stop_gradient(jnp.array([start, end]))
    wide = jnp.promote_types(ends.dtype, jnp.promote_types(dtype or jnp.float32, jnp.float32))
    start, end = ends.astype(wide)
    # Each half is measured from its own end, so that both ends are exact.
    step, counts = (end - start) / max(steps - 1, 1), jnp.arange(steps)
    values = jnp.where(counts < steps // 2, start + step * counts, end - step * (steps - 1 - counts))
    return (start[None] if steps == 1 else values).astype(dtype or wide)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, dtype: Any = None) -> jax.Array:
    is_integer = dtype is not None and jnp.issubdtype(dtype, jnp.integer)
    if is_integer:
        start, end = jnp.trunc(start), jnp.trunc(end)
    values = float(base) ** linspace(start, end, steps, dtype and jnp.promote_types(dtype, jnp.float32))
    return values.astype(dtype or values.dtype)


def periodic_window(window: Callable[[int], jax.Array], length: int) -> jax.Array:
    """The periodic form of a symmetric window function, such as `jnp.hanning`."""
    return window(length + 1)[:-1] if length > 1 else window(length)
