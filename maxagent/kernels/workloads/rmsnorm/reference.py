"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"tokens": 32768, "hidden": 8192}
EPSILON = 1e-5


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, jax.Array]:
    tokens_key, scale_key = jax.random.split(jax.random.key(0))
    tokens = jax.random.normal(tokens_key, (CONFIG["tokens"], CONFIG["hidden"]))
    return tokens.astype(dtype), (1 + 0.1 * jax.random.normal(scale_key, (CONFIG["hidden"],))).astype(dtype)


def workload(tokens: jax.Array, scale: jax.Array) -> jax.Array:
    wide = tokens.astype(jnp.promote_types(tokens.dtype, jnp.float32))
    normalised = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON)
    return (normalised * scale).astype(tokens.dtype)
