"""Causal linear attention as a cumulative sum of outer products."""

import jax
import jax.numpy as jnp

CONFIG = {"batch": 2, "heads": 8, "seq": 1024, "head_dim": 64}


def create_inputs(dtype=jnp.float32):
    return tuple(
        jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in jax.random.split(jax.random.key(0), 3)
    )


def workload(q, k, v):
    states = jnp.cumsum(k[..., :, None] * v[..., None, :], axis=2)
    return jnp.einsum("bhtk,bhtkv->bhtv", q, states)
