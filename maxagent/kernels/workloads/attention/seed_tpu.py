"""Causal flash attention: a block of queries walks the keys up to its diagonal, with a running softmax."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

BLOCK_Q = 128
BLOCK_K = 128

KNOBS = {
    "BLOCK_Q": [128, 256, 512, 1024, 2048],
    "BLOCK_K": [128, 256, 512, 1024, 2048],
}

MASKED = -1e30  # Finite, so that a row with nothing to see in a block gives no NaN.

RunningSoftmax = tuple[jax.Array, jax.Array, jax.Array]


def attention_kernel(query_ref: Any, key_ref: Any, value_ref: Any, out_ref: Any, *, block_k: int, seq: int) -> None:
    block_q, head_dim = query_ref.shape
    first_row = pl.program_id(1) * block_q
    query = query_ref[...]

    def visit(block: jax.Array, running: RunningSoftmax, *, on_diagonal: bool) -> RunningSoftmax:
        peak, denominator, numerator = running
        first_column = pl.multiple_of(block * block_k, block_k)
        key, value = key_ref[pl.ds(first_column, block_k), :], value_ref[pl.ds(first_column, block_k), :]
        scores = lax.dot_general(query, key, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        scores *= head_dim**-0.5
        if on_diagonal:
            rows = first_row + lax.broadcasted_iota(jnp.int32, scores.shape, 0)
            columns = first_column + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            scores = jnp.where(columns <= rows, scores, MASKED)
            if seq < key_ref.shape[0]:  # What lies past the array's end may be NaN, which a weight of zero would keep.
                positions = first_column + lax.broadcasted_iota(jnp.int32, value.shape, 0)
                value = jnp.where(positions < seq, value.astype(jnp.float32), 0).astype(value.dtype)
        new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = jnp.dot(weights.astype(value.dtype), value, preferred_element_type=jnp.float32)
        return new_peak, decay * denominator + weights.sum(axis=1, keepdims=True), decay * numerator + weighted

    running = (
        jnp.full((block_q, 1), MASKED, jnp.float32),
        jnp.zeros((block_q, 1), jnp.float32),
        jnp.zeros((block_q, head_dim), jnp.float32),
    )
    diagonal, end = lax.div(first_row, block_k), lax.div(first_row + block_q + block_k - 1, block_k)
    running = lax.fori_loop(0, diagonal, functools.partial(visit, on_diagonal=False), running)
    _, denominator, numerator = lax.fori_loop(diagonal, end, functools.partial(visit, on_diagonal=True), running)
    out_ref[...] = (numerator / denominator).astype(out_ref.dtype)


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    heads, seq, head_dim = query.shape
    longest = pl.next_power_of_2(max(seq, 128))
    block_q, block_k = min(BLOCK_Q, longest), min(BLOCK_K, longest)
    # The last blocks overhang the arrays, which spares XLA padded copies. The causal mask hides the keys there.
    padded = seq + -seq % math.lcm(block_q, block_k)
    rows = pl.BlockSpec((None, block_q, head_dim), lambda head, block: (head, block, 0))
    whole_head = pl.BlockSpec((None, padded, head_dim), lambda head, block: (head, 0, 0))
    return pl.pallas_call(
        functools.partial(attention_kernel, block_k=block_k, seq=seq),
        out_shape=jax.ShapeDtypeStruct(query.shape, query.dtype),
        grid=(heads, pl.cdiv(seq, block_q)),
        in_specs=[rows, whole_head, whole_head],
        out_specs=rows,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
    )(query, key, value)
