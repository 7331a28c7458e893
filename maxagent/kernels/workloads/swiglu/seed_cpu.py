"""The gated feed-forward layer for a CPU, a block of tokens at a time, so that the wide activations stay in cache.

There is no grid, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

BLOCK_TOKENS = 512

KNOBS = {"BLOCK_TOKENS": [128, 256, 512, 1024, 2048, 8192]}


def swiglu_kernel(tokens_ref: Any, gate_ref: Any, up_ref: Any, down_ref: Any, out_ref: Any) -> None:
    gate, up, down = gate_ref[...], up_ref[...], down_ref[...]

    def feed_forward(token: jax.Array) -> jax.Array:
        gated, raised = (jnp.dot(token, weights, preferred_element_type=jnp.float32) for weights in (gate, up))
        return (jax.nn.silu(gated) * raised).astype(token.dtype) @ down

    out_ref[...] = jax.lax.map(feed_forward, tokens_ref[...], batch_size=min(BLOCK_TOKENS, tokens_ref.shape[0]))


def workload(tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    out_shape = jax.ShapeDtypeStruct(tokens.shape, tokens.dtype)
    return pl.pallas_call(swiglu_kernel, out_shape=out_shape)(tokens, gate, up, down)
