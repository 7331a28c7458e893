"""Float32 inside operations on 16-bit arrays. Like PyTorch's, they round once, at the end."""

import jax
import jax.numpy as jnp


def _widened(input: jax.Array) -> jax.Array:
    return input.astype(jnp.promote_types(input.dtype, jnp.float32))
