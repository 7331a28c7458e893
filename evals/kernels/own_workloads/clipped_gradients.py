"""Differentially private training's clipping: each example's float32 gradient is scaled down to a norm of 1."""

import jax
import jax.numpy as jnp

CONFIG = {"devices": 4, "examples": 250, "parameters": 3072}


def create_inputs():
    keys = jax.random.split(jax.random.key(0), 2)
    shape = tuple(CONFIG.values())
    lengths = 2 * jax.random.uniform(keys[1], (*shape[:2], 1)) * shape[2] ** -0.5
    return (jax.random.normal(keys[0], shape) * lengths,)


def workload(gradients):
    norm = jnp.sqrt(jnp.square(gradients).sum(axis=-1, keepdims=True))
    return gradients / jnp.maximum(norm, 1.0)
