"""Causal self-attention."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

CONFIG = {"heads": 32, "seq": 4096, "head_dim": 128}


def create_inputs(dtype: DTypeLike = jnp.bfloat16) -> tuple[jax.Array, ...]:
    shape = CONFIG["heads"], CONFIG["seq"], CONFIG["head_dim"]
    return tuple(jax.random.normal(key, shape).astype(dtype) for key in jax.random.split(jax.random.key(0), 3))


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    _, seq, head_dim = query.shape
    score_dtype = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("hqd,hkd->hqk", query, key, preferred_element_type=score_dtype) * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(seq, dtype=bool), scores, -jnp.inf), axis=-1)
    return jnp.einsum("hqk,hkd->hqd", weights.astype(value.dtype), value)


def get_flops() -> int:
    """The two products, over the unmasked pairs alone."""
    pairs = CONFIG["seq"] * (CONFIG["seq"] + 1) // 2
    return 4 * CONFIG["heads"] * pairs * CONFIG["head_dim"]
