"""Float32 inside operations on 16-bit arrays. Like PyTorch's, they round once, at the end. Float64 stays."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp


def _widened(input: jax.Array) -> jax.Array:
    """`input` in float32, or in its own dtype if that is wider."""
    return input.astype(jnp.promote_types(input.dtype, jnp.float32))


def _plus_bias(output: jax.Array, bias: jax.Array) -> jax.Array:
    """`output + bias`, added in float32: the bias's gradient is a long sum, which would stall in 16 bits."""
    if output.dtype == bias.dtype and bias.dtype in (jnp.float16, jnp.bfloat16):
        return (_widened(output) + _widened(bias)).astype(bias.dtype)
    return output + bias


def _at_width_of(input: jax.Array) -> Any:
    """A context in which JAX does not round the constants that meet a float64 array."""
    return jax.enable_x64(True) if input.dtype == jnp.float64 else contextlib.nullcontext()
