"""A residual sum and its layer norm. Both are outputs, as in a pre-norm transformer."""

import jax
import jax.numpy as jnp

CONFIG = {"tokens": 4100, "width": 1280}


def create_inputs(dtype=jnp.bfloat16):
    tokens, width = CONFIG.values()
    keys = jax.random.split(jax.random.key(0), 4)
    shapes = (tokens, width), (tokens, width), (width,), (width,)
    return tuple(jax.random.normal(key, shape, dtype) for key, shape in zip(keys, shapes, strict=True))


def workload(update, residual, scale, bias):
    stream = update.astype(jnp.float32) + residual.astype(jnp.float32)
    centred = stream - stream.mean(axis=-1, keepdims=True)
    normed = centred * jax.lax.rsqrt(jnp.square(centred).mean(axis=-1, keepdims=True) + 1e-5)
    return (normed * scale + bias).astype(update.dtype), stream.astype(update.dtype)
