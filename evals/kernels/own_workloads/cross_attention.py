"""A diffusion model's pixels attend to the 77 tokens of a prompt, with heads of 40."""

import jax
import jax.numpy as jnp

CONFIG = {"images": 2, "heads": 8, "pixels": 4096, "tokens": 77, "head_dim": 40}


def create_inputs(dtype=jnp.bfloat16):
    images, heads, pixels, tokens, head_dim = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 3)
    return (
        jax.random.normal(keys[0], (images, heads, pixels, head_dim), dtype),
        jax.random.normal(keys[1], (images, heads, tokens, head_dim), dtype),
        jax.random.normal(keys[2], (images, heads, tokens, head_dim), dtype),
    )


def workload(query, key, value):
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32) * query.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores).astype(value.dtype), value)
