"""The end of a ConvNeXt block: a projection, scaled for each channel and each row, joins the residual stream."""

import jax
import jax.numpy as jnp

CONFIG = {"pixels": 3136, "hidden": 1200, "channels": 304}


def create_inputs(dtype=jnp.bfloat16):
    pixels, hidden, channels = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 5)
    return (
        jax.random.normal(keys[0], (pixels, hidden), dtype),
        jax.random.normal(keys[1], (hidden, channels), dtype) * hidden**-0.5,
        jax.random.normal(keys[2], (channels,), dtype),
        jax.random.uniform(keys[3], (pixels,), dtype),
        jax.random.normal(keys[4], (pixels, channels), dtype),
    )


def workload(activations, projection, channel_scale, row_scale, residual):
    return residual + (activations @ projection) * channel_scale * row_scale[:, None]
