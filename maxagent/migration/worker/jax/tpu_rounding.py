"""A simulation of a TPU's default matmul precision: operands rounded to bfloat16, and products summed in float32."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, primitives

_DEFAULT = (jax.lax.Precision.DEFAULT,) * 2


@contextlib.contextmanager
def rounded_operands() -> Iterator[None]:
    """Round the operands of every product that is traced inside, in inner jits and scans too.

    A product that asks for more than the default precision is left alone.
    """
    # The setting is part of the key of JAX's caches, so these traces are not confused with any made outside.
    with jax.default_matmul_precision("bfloat16"), contextlib.ExitStack() as patches:
        for primitive in _products():
            patches.enter_context(mock.patch.object(primitive, "bind", _rounding(primitive.bind)))
        yield


@functools.cache
def _products() -> tuple[Primitive, ...]:
    """The primitives that a TPU runs on its matrix unit."""
    # JAX does not export the primitive behind `ragged_dot`, so it is taken from a trace.
    left, right = jax.ShapeDtypeStruct((1, 1), jnp.float32), jax.ShapeDtypeStruct((1, 1, 1), jnp.float32)
    group_sizes = jax.ShapeDtypeStruct((1,), jnp.int32)
    ragged_dot = jax.make_jaxpr(jax.lax.ragged_dot)(left, right, group_sizes).eqns[-1].primitive
    return primitives.dot_general_p, primitives.conv_general_dilated_p, ragged_dot


def _rounding(bind: Callable[..., Any]) -> Callable[..., Any]:
    def rounding_bind(left: Any, right: Any, *rest: Any, **parameters: Any) -> Any:
        if parameters["precision"] in (None, _DEFAULT):
            left, right = _rounded(left), _rounded(right)
        return bind(left, right, *rest, **parameters)

    return rounding_bind


def _rounded(operand: Any) -> Any:
    """Round float32 to bfloat16's precision. XLA may drop a cast there and back, but never `reduce_precision`."""
    is_float32 = jnp.result_type(operand) == jnp.float32
    return jax.lax.reduce_precision(operand, exponent_bits=8, mantissa_bits=7) if is_float32 else operand
