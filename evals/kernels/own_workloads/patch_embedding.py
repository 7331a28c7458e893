"""A vision transformer's first layer: a projection of 196 patches, with a bias and a position for each."""

import jax
import jax.numpy as jnp

CONFIG = {"images": 32, "patches": 196, "pixels": 768, "width": 384}


def create_inputs(dtype=jnp.bfloat16):
    images, patches, pixels, width = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 4)
    return (
        jax.random.normal(keys[0], (images, patches, pixels), dtype),
        jax.random.normal(keys[1], (pixels, width), dtype) * pixels**-0.5,
        jax.random.normal(keys[2], (width,), dtype),
        jax.random.normal(keys[3], (patches, width), dtype),
    )


def workload(patches, projection, bias, positions):
    return patches @ projection + bias + positions
