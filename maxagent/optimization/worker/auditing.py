"""Checking each call of a patch's kernels on the values that the model gives it.

The model's output alone would hide a wrong kernel behind a residual connection, or behind weights that start at zero.
"""

import contextlib
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from maxagent.optimization.worker.programs import Function, kernels_of_the_patch


def audited(model: Function, tolerance: float) -> Function:
    """Wrap `model` so that a kernel returns NaN unless it is within `tolerance` of the code that it replaces.

    NaN carries the finding out of loops and through zeros, within the traced program that is all a device may get.
    """

    def function(*arrays: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # The model's own jitted functions must not share their traces with its other passes.
            jax.clear_caches()
            stack.callback(jax.clear_caches)
            for kernel in kernels_of_the_patch():
                checked = functools.partial(_checked_call, kernel._forward, tolerance)
                stack.enter_context(mock.patch.multiple(kernel, _forward=checked, _compiled={}))
            return model(*arrays)

    return function


def _checked_call(forward: Function, tolerance: float, plain: Function, *arrays: Any) -> list[Any]:
    """What takes the place of `Kernel._forward`. It runs both the kernel and the plain code."""
    pairs = zip(forward(plain, *arrays), plain(*arrays), strict=True)
    return [jnp.where(_agrees(actual, expected, tolerance), actual, jnp.nan) for actual, expected in pairs]


def _agrees(actual: jax.Array, expected: jax.Array, tolerance: float) -> jax.Array:
    if expected.dtype.itemsize < 4:
        actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    scale = jnp.abs(expected).max(initial=0, where=jnp.isfinite(expected))
    return jnp.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all()
