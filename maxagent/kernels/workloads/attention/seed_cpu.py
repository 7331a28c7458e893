"""Causal attention, one head per grid step: each block of queries sees only the keys up to its diagonal.

The operands are not blocked, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

BLOCK_Q = 128
MASK_DIAGONAL_ONLY = False
TRANSPOSE_KEYS_FIRST = False

KNOBS = {
    "BLOCK_Q": [64, 128, 256, 512, 1024, 2048],
    "MASK_DIAGONAL_ONLY": [False, True],
    "TRANSPOSE_KEYS_FIRST": [False, True],
}


def attention_kernel(query_ref: Any, key_ref: Any, value_ref: Any, out_ref: Any) -> None:
    head = pl.program_id(0)
    _, seq, head_dim = query_ref.shape

    def attend(query: jax.Array, first_row: int, start: int, stop: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The softmax over keys `start:stop`, as its peak, denominator and numerator."""
        keys = key_ref[head, start:stop, :].T
        if TRANSPOSE_KEYS_FIRST:
            keys = jax.lax.optimization_barrier(keys)  # Or XLA folds the transpose into the product.
        scores = jnp.dot(query, keys, preferred_element_type=jnp.float32)
        if stop > first_row:
            scores += jnp.where(jnp.tri(len(query), stop - start, first_row - start, dtype=bool), 0, -jnp.inf)
        peak = scores.max(axis=1, keepdims=True)
        weights = jnp.exp(scores - peak)
        return peak, weights.sum(axis=1, keepdims=True), weights @ value_ref[head, start:stop, :]

    blocks = []
    for first_row in range(0, seq, BLOCK_Q):
        end = min(first_row + BLOCK_Q, seq)
        query = query_ref[head, first_row:end, :].astype(jnp.float32) * head_dim**-0.5
        spans = [(0, first_row), (first_row, end)] if MASK_DIAGONAL_ONLY and first_row else [(0, end)]
        parts = [attend(query, first_row, start, stop) for start, stop in spans]
        highest = jnp.maximum(parts[0][0], parts[-1][0])
        denominator = sum(jnp.exp(peak - highest) * part for peak, part, _ in parts)
        numerator = sum(jnp.exp(peak - highest) * part for peak, _, part in parts)
        blocks.append(jnp.divide(numerator, denominator))
    out_ref[head] = jnp.concatenate(blocks).astype(out_ref.dtype)


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    out_shape = jax.ShapeDtypeStruct(query.shape, query.dtype)
    return pl.pallas_call(attention_kernel, out_shape=out_shape, grid=(len(query),))(query, key, value)
