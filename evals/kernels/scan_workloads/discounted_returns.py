"""Generalised advantage estimation: a moving average that runs backwards, and starts afresh where an episode ends."""

import jax
import jax.numpy as jnp

CONFIG = {"steps": 500, "environments": 4096}


def create_inputs(dtype=jnp.float32):
    shape = tuple(CONFIG.values())
    keys = jax.random.split(jax.random.key(0), 3)
    rewards, values = (jax.random.normal(key, shape, dtype) for key in keys[:2])
    return rewards, values, jax.random.bernoulli(keys[2], 0.02, shape)


def workload(rewards, values, is_done):
    def step(carry, inputs):
        (advantage, next_value), (reward, value, done) = carry, inputs
        discount = jnp.where(done, 0, 0.99)
        advantage = reward + discount * next_value - value + 0.95 * discount * advantage
        return (advantage, value), advantage

    zeros = jnp.zeros_like(values[0])
    return jax.lax.scan(step, (zeros, zeros), (rewards, values, is_done), reverse=True)[1]
