"""Attention in which each query sees itself and the 255 positions before it."""

import jax
import jax.numpy as jnp

CONFIG = {"heads": 8, "seq": 2048, "head_dim": 64}
WINDOW = 256


def create_inputs(dtype=jnp.float32):
    shape = CONFIG["heads"], CONFIG["seq"], CONFIG["head_dim"]
    return tuple(jax.random.normal(key, shape, dtype) for key in jax.random.split(jax.random.key(0), 3))


def workload(query, key, value):
    _, seq, head_dim = query.shape
    scores = jnp.einsum("hqd,hkd->hqk", query, key, preferred_element_type=jnp.float32) * head_dim**-0.5
    distance = jnp.arange(seq)[:, None] - jnp.arange(seq)
    weights = jax.nn.softmax(jnp.where((distance >= 0) & (distance < WINDOW), scores, -jnp.inf))
    return jnp.einsum("hqk,hkd->hqd", weights.astype(value.dtype), value)
