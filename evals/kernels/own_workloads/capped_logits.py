"""Soft-capped logits from a tied embedding, whose vocabulary has an odd size."""

import jax
import jax.numpy as jnp

CONFIG = {"tokens": 1000, "width": 576, "vocabulary": 8195}
CAP = 30.0


def create_inputs(dtype=jnp.bfloat16):
    tokens, width, vocabulary = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 2)
    return jax.random.normal(keys[0], (tokens, width), dtype), jax.random.normal(keys[1], (vocabulary, width), dtype)


def workload(hidden, embedding):
    logits = jnp.einsum("td,vd->tv", hidden, embedding, preferred_element_type=jnp.float32)
    return CAP * jnp.tanh(logits / CAP)
