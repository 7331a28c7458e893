"""The first half of T5's feed-forward layer: one projection gates another through a GELU."""

import jax
import jax.numpy as jnp

CONFIG = {"tokens": 2048, "width": 1024, "hidden": 2816}


def create_inputs(dtype=jnp.bfloat16):
    tokens, width, hidden = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 3)
    return (
        jax.random.normal(keys[0], (tokens, width), dtype),
        jax.random.normal(keys[1], (width, hidden), dtype) * width**-0.5,
        jax.random.normal(keys[2], (width, hidden), dtype) * width**-0.5,
    )


def workload(tokens, gate, up):
    return jax.nn.gelu(tokens @ gate) * (tokens @ up)
