"""The gated delta rule, written for one head and mapped over heads and batches."""

import jax
import jax.numpy as jnp

CONFIG = {"batch": 2, "heads": 8, "seq": 1024, "head_dim": 128}


def create_inputs(dtype=jnp.bfloat16):
    shape = tuple(CONFIG.values())
    keys = jax.random.split(jax.random.key(0), 5)
    q, k, v = (jax.random.normal(key, shape, dtype) for key in keys[:3])
    return q, k, v, jax.random.normal(keys[3], shape[:3]), jax.random.normal(keys[4], shape[:3])


def one_head(q, k, v, write, forget):
    def step(state, inputs):
        q_t, k_t, v_t, beta, alpha = inputs
        k_t = k_t * jax.lax.rsqrt(jnp.sum(k_t**2) + 1e-6)
        state = alpha * state
        state = state + jnp.outer(k_t, beta * (v_t - k_t @ state))
        return state, q_t @ state

    sequences = *(array.astype(write.dtype) for array in (q, k, v)), jax.nn.sigmoid(write), jax.nn.sigmoid(forget + 4)
    return jax.lax.scan(step, jnp.zeros((k.shape[-1], v.shape[-1]), write.dtype), sequences)[1].astype(v.dtype)


def workload(q, k, v, write, forget):
    return jax.vmap(jax.vmap(one_head))(q, k, v, write, forget)
