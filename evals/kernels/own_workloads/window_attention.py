"""Swin's attention within windows of 12 by 12 pixels, with a learned bias for each head and pair of pixels."""

import jax
import jax.numpy as jnp

CONFIG = {"windows": 64, "heads": 6, "pixels": 144, "head_dim": 32}


def create_inputs(dtype=jnp.bfloat16):
    _, heads, pixels, _ = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 4)
    query, key, value = (jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in keys[:3])
    return query, key, value, jax.random.normal(keys[3], (heads, pixels, pixels), dtype)


def workload(query, key, value, bias):
    scores = jnp.einsum("whqd,whkd->whqk", query, key, preferred_element_type=jnp.float32) * query.shape[-1] ** -0.5
    return jnp.einsum("whqk,whkd->whqd", jax.nn.softmax(scores + bias).astype(value.dtype), value)
