"""Checking each call of a patch's kernels on the values that the model gives it.

The model's output alone would hide a wrong kernel behind a residual connection, or behind weights that start at zero.
"""

import contextlib
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from maxagent.optimization.worker.comparison import GRADIENT_SLACK
from maxagent.optimization.worker.programs import Function, kernels_of_the_patch

_LEAST_SCALE = 1e-3  # Of a call's largest gradient.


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


def _checked_call(forward: Function, tolerance: float, plain: Function, fast: Function, *arrays: Any) -> list[Any]:
    """What takes the place of `Kernel._forward`. It runs both the kernel and the plain code, in each pass."""
    kernel = functools.partial(forward, plain, fast)

    def checked(*arrays: Any) -> list[Any]:
        pairs = zip(kernel(*arrays), plain(*arrays), strict=True)
        return [_nan_unless_close(actual, expected, tolerance * _largest(expected)) for actual, expected in pairs]

    def checked_backward(arrays: tuple[Any, ...], cotangents: list[Any]) -> tuple[Any, ...]:
        actual, expected = (jax.vjp(function, *arrays)[1](cotangents) for function in (kernel, plain))
        places = [place for place, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.floating)]
        # A gradient that is zero but for rounding, as that of a key's bias is, has no scale of its own.
        floor = _LEAST_SCALE * jnp.stack([_largest(expected[place]) for place in places]).max()
        gradients: list[Any] = [None] * len(arrays)
        for place in places:
            limit = GRADIENT_SLACK * tolerance * jnp.maximum(_largest(expected[place]), floor)
            gradients[place] = _nan_unless_close(actual[place], expected[place], limit)
        return tuple(gradients)

    both_passes = jax.custom_vjp(checked)
    both_passes.defvjp(lambda *arrays: (checked(*arrays), arrays), checked_backward)
    return both_passes(*arrays)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _largest(array: jax.Array) -> jax.Array:
    return jnp.abs(_widened(array)).max(initial=0, where=jnp.isfinite(array))


def _nan_unless_close(actual: jax.Array, expected: jax.Array, limit: jax.Array) -> jax.Array:
    agrees = jnp.isclose(_widened(actual), _widened(expected), rtol=0, atol=limit, equal_nan=True).all()
    return jnp.where(agrees, actual, jnp.nan)
