"""Linear attention as a recurrence, with a matrix and a normaliser for each head, on arrays that have time first."""

import jax
import jax.numpy as jnp

CONFIG = {"seq": 1024, "batch": 2, "heads": 8, "head_dim": 128}


def create_inputs(dtype=jnp.float32):
    return tuple(
        jax.random.normal(key, tuple(CONFIG.values()), dtype) for key in jax.random.split(jax.random.key(0), 3)
    )


def workload(q, k, v):
    def step(carry, inputs):
        (state, key_sum), (q_t, k_t, v_t) = carry, inputs
        state, key_sum = state + jnp.einsum("bhk,bhv->bhkv", k_t, v_t), key_sum + k_t
        normaliser = (q_t * key_sum).sum(-1, keepdims=True) + 1e-6
        return (state, key_sum), jnp.einsum("bhk,bhkv->bhv", q_t, state) / normaliser

    initial = jnp.zeros((*k.shape[1:], v.shape[-1]), v.dtype), jnp.zeros_like(k[0])
    return jax.lax.scan(step, initial, (jax.nn.relu(q) + 0.1, jax.nn.relu(k) + 0.1, v))[1]
