"""Griffin's gated linear recurrence, which starts from a given state and also returns its last."""

import jax
import jax.numpy as jnp

CONFIG = {"batch": 8, "seq": 1000, "width": 2560}


def create_inputs(dtype=jnp.bfloat16):
    batch, _, width = shape = tuple(CONFIG.values())
    keys = jax.random.split(jax.random.key(0), 5)
    x, input_gate, decay_gate = (jax.random.normal(key, shape, dtype) for key in keys[:3])
    return x, input_gate, decay_gate, jax.random.normal(keys[3], (width,)), jax.random.normal(keys[4], (batch, width))


def workload(x, input_gate, decay_gate, rate, initial):
    a = jnp.exp(-8 * jax.nn.sigmoid(decay_gate.astype(rate.dtype)) * jax.nn.softplus(rate - 3))
    gated = jnp.sqrt(1 - a**2) * jax.nn.sigmoid(input_gate) * x

    def step(h, inputs):
        a_t, x_t = inputs
        h = a_t * h + x_t
        return h, h.astype(x.dtype)

    last, y = jax.lax.scan(step, initial, (jnp.moveaxis(a, 1, 0), jnp.moveaxis(gated, 1, 0)))
    return jnp.moveaxis(y, 0, 1), last
