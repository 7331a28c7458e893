"""Causal attention in which each head's scores fall with distance, at its own slope."""

import jax
import jax.numpy as jnp

CONFIG = {"heads": 12, "seq": 1500, "head_dim": 64}


def create_inputs(dtype=jnp.bfloat16):
    heads = CONFIG["heads"]
    keys = jax.random.split(jax.random.key(0), 3)
    query, key, value = (jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in keys)
    return query, key, value, 2.0 ** (-8.0 * jnp.arange(1, heads + 1) / heads)


def workload(query, key, value, slopes):
    _, seq, head_dim = query.shape
    scores = jnp.einsum("hqd,hkd->hqk", query, key, preferred_element_type=jnp.float32) * head_dim**-0.5
    distance = jnp.arange(seq)[:, None] - jnp.arange(seq)[None, :]
    scores = jnp.where(distance >= 0, scores - slopes[:, None, None] * distance, -1e30)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(value.dtype), value)
