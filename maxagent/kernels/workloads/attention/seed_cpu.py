"""Causal attention, one head per grid step, in products that cover little more than the triangle.

Each row's scores are shifted by the largest in its tile on the diagonal, and not by the largest of all. That saves a
pass over the scores, and lets the parts of a row be added as they are. A head that overflows so is computed again.

The operands are not blocked, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TILE = 64
PANEL = 512
SUM_BY_PRODUCT = False

KNOBS = {
    "TILE": [32, 64, 128, 256],
    "PANEL": [256, 512, 1024, 2048],
    "SUM_BY_PRODUCT": [False, True],
}

LARGEST_DENOMINATOR = 2.0**100  # Its reciprocal is still a normal number.


def scores_of(query: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.einsum("...qd,...kd->...qk", query, key)


def weighted(scores: jax.Array, shift: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What some keys add to a softmax's numerator and denominator."""
    weights = jnp.exp(scores - shift)
    if SUM_BY_PRODUCT:
        return weights @ value, weights @ jnp.ones((weights.shape[-1], 1), weights.dtype)
    return weights @ value, weights.sum(axis=-1, keepdims=True)


def with_local_shifts(query: jax.Array, key: jax.Array, value: jax.Array, panel: int) -> tuple[jax.Array, jax.Array]:
    """The numerators and denominators of one head, whose length is a multiple of `panel`."""
    seq, tile = len(query), min(TILE, panel)

    def tiles(rows: jax.Array) -> jax.Array:
        return rows.reshape(-1, tile, rows.shape[-1])

    def halves(rows: jax.Array, side: int) -> jax.Array:
        return rows.reshape(-1, 2, side, rows.shape[-1])

    diagonal = jnp.where(jnp.tri(tile, dtype=bool), scores_of(tiles(query), tiles(key)), -jnp.inf)
    shift = diagonal.max(axis=-1, keepdims=True)
    parts = [[sums.reshape(seq, -1) for sums in weighted(diagonal, shift, tiles(value))]]
    shift = shift.reshape(seq, 1)

    # A triangle is two smaller ones and a square, in which the later queries meet the earlier keys.
    side = tile
    while side < panel:
        scores = scores_of(halves(query, side)[:, 1], halves(key, side)[:, 0])
        square = weighted(scores, halves(shift, side)[:, 1], halves(value, side)[:, 0])
        parts.append([jnp.pad(sums, ((0, 0), (side, 0), (0, 0))).reshape(seq, -1) for sums in square])
        side *= 2

    if seq > panel:
        earlier = []
        for start in range(panel, seq, panel):
            rows = slice(start, start + panel)
            earlier.append(weighted(scores_of(query[rows], key[:start]), shift[rows], value[:start]))
        parts.append([jnp.pad(jnp.concatenate(sums), ((panel, 0), (0, 0))) for sums in zip(*earlier, strict=True)])
    numerators, denominators = zip(*parts, strict=True)
    return sum(numerators), sum(denominators)


def with_row_maxima(query: jax.Array, key: jax.Array, value: jax.Array, panel: int) -> jax.Array:
    blocks = []
    for start in range(0, len(query), panel):
        stop = start + panel
        is_visible = jnp.tri(panel, stop, start, dtype=bool)
        scores = jnp.where(is_visible, scores_of(query[start:stop], key[:stop]), -jnp.inf)
        blocks.append(jax.nn.softmax(scores) @ value[:stop])
    return jnp.concatenate(blocks)


def attention_kernel(query_ref: Any, key_ref: Any, value_ref: Any, out_ref: Any) -> None:
    head = pl.program_id(0)
    _, seq, head_dim = query_ref.shape
    panel = min(PANEL, pl.next_power_of_2(seq))
    # The rows that are added come last, so no real query sees them.
    padding = ((0, -seq % panel), (0, 0))
    query, key, value = (jnp.pad(ref[head].astype(jnp.float32), padding) for ref in (query_ref, key_ref, value_ref))
    query *= head_dim**-0.5

    numerator, denominator = with_local_shifts(query, key, value, panel)
    out = numerator / denominator
    has_fitted = (denominator.max() < LARGEST_DENOMINATOR) & jnp.isfinite(out.sum())
    out = jax.lax.cond(has_fitted, lambda: out, lambda: with_row_maxima(query, key, value, panel))
    out_ref[head] = out[:seq].astype(out_ref.dtype)


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    out_shape = jax.ShapeDtypeStruct(query.shape, query.dtype)
    return pl.pallas_call(attention_kernel, out_shape=out_shape, grid=(len(query),))(query, key, value)
