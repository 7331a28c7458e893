"""Mamba's selective scan, with its discretisation before the loop, and its skip connection and gate after it."""

import jax
import jax.numpy as jnp

CONFIG = {"batch": 4, "seq": 1024, "channels": 1536, "state": 16}


def create_inputs(dtype=jnp.bfloat16):
    batch, seq, channels, state = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 7)
    x, dt, gate = (jax.random.normal(key, (batch, seq, channels), dtype) for key in keys[:3])
    b, c = (jax.random.normal(key, (batch, seq, state), dtype) for key in keys[3:5])
    return x, dt, gate, b, c, jax.random.normal(keys[5], (channels, state)), jax.random.normal(keys[6], (channels,))


def workload(x, dt, gate, b, c, a_log, skip):
    dtype = x.dtype
    x, dt, gate, b, c = (array.astype(a_log.dtype) for array in (x, dt, gate, b, c))
    dt = jax.nn.softplus(dt - 3)
    decays = jnp.exp(jnp.einsum("btd,dn->btdn", dt, -jnp.exp(a_log)))
    updates = (dt * x)[..., None] * b[:, :, None, :]

    def step(h, inputs):
        decay, update, c_t = inputs
        h = decay * h + update
        return h, jnp.einsum("bdn,bn->bd", h, c_t)

    sequences = tuple(array.swapaxes(0, 1) for array in (decays, updates, c))
    _, y = jax.lax.scan(step, jnp.zeros_like(decays[:, 0]), sequences)
    return ((y.swapaxes(0, 1) + x * skip) * jax.nn.silu(gate)).astype(dtype)
