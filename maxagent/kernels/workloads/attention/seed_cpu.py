"""Causal attention, a head at a time, in products that cover little more than the triangle.

The scores are exponentiated as they are. That saves the pass that finds each row's maximum, and lets the parts of a row
be added in any order. If a row's sum then leaves a safe range, everything is computed again with maxima, which more
than doubles the time. That takes scores of about 65 or more, or a row with none above -20.

There is no grid, because on a CPU Pallas copies a blocked input whole at every grid step.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

TILE = 64
PANEL = 512
SUM_BY_PRODUCT = False

KNOBS = {
    "TILE": [32, 64, 128],
    "PANEL": [256, 512, 1024, 2048],
    "SUM_BY_PRODUCT": [False, True],
}

SMALLEST_SUM, LARGEST_SUM = 2.0**-30, 2.0**100


def weights_of(query: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.exp(jnp.einsum("...qd,...kd->...qk", query, key))


def sums_of(weights: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What some keys add to a softmax's numerator and denominator."""
    if SUM_BY_PRODUCT:
        return weights @ value, weights @ jnp.ones((weights.shape[-1], 1), weights.dtype)
    return weights @ value, weights.sum(axis=-1, keepdims=True)


def without_maxima(query: jax.Array, key: jax.Array, value: jax.Array, panel: int) -> tuple[jax.Array, jax.Array]:
    """The numerators and denominators of one head, whose length is a multiple of `panel`."""
    seq, tile = len(query), min(TILE, panel)

    def tiles(rows: jax.Array) -> jax.Array:
        return rows.reshape(-1, tile, rows.shape[-1])

    def halves(rows: jax.Array, side: int) -> jax.Array:
        return rows.reshape(-1, 2, side, rows.shape[-1])

    diagonal = jnp.where(jnp.tri(tile, dtype=bool), weights_of(tiles(query), tiles(key)), 0)
    parts = [[sums.reshape(seq, -1) for sums in sums_of(diagonal, tiles(value))]]

    # A triangle is two smaller ones and a square, in which the later queries meet the earlier keys.
    side = tile
    while side < panel:
        weights = weights_of(halves(query, side)[:, 1], halves(key, side)[:, 0])
        square = sums_of(weights, halves(value, side)[:, 0])
        parts.append([jnp.pad(sums, ((0, 0), (side, 0), (0, 0))).reshape(seq, -1) for sums in square])
        side *= 2

    if seq > panel:
        starts = range(panel, seq, panel)
        earlier = [sums_of(weights_of(query[start : start + panel], key[:start]), value[:start]) for start in starts]
        parts.append([jnp.pad(jnp.concatenate(sums), ((panel, 0), (0, 0))) for sums in zip(*earlier, strict=True)])
    numerators, denominators = zip(*parts, strict=True)
    return functools.reduce(jnp.add, numerators), functools.reduce(jnp.add, denominators)


def with_maxima(query: jax.Array, key: jax.Array, value: jax.Array, panel: int) -> jax.Array:
    blocks = []
    for start in range(0, len(query), panel):
        stop = start + panel
        is_visible = jnp.tri(panel, stop, start, dtype=bool)
        blocks.append(jax.nn.softmax(jnp.where(is_visible, query[start:stop] @ key[:stop].T, -jnp.inf)) @ value[:stop])
    return jnp.concatenate(blocks)


def attention_kernel(query_ref: Any, key_ref: Any, value_ref: Any, out_ref: Any) -> None:
    _, seq, head_dim = query_ref.shape
    panel = min(PANEL, pl.next_power_of_2(seq))
    heads = query_ref[...], key_ref[...], value_ref[...]

    def prepared(head: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
        # The rows that are added come last, so no real query sees them.
        query, key, value = (jnp.pad(rows.astype(jnp.float32), ((0, -seq % panel), (0, 0))) for rows in head)
        return query * head_dim**-0.5, key, value

    def quickly(head: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        numerator, denominator = without_maxima(*prepared(head), panel)
        return (numerator / denominator)[:seq], denominator[:seq]

    def safely(head: tuple[jax.Array, ...]) -> jax.Array:
        return with_maxima(*prepared(head), panel)[:seq]

    out, denominators = jax.lax.map(quickly, heads)
    is_in_range = ((denominators > SMALLEST_SUM) & (denominators < LARGEST_SUM)).all() & jnp.isfinite(out.sum())
    out = jax.lax.cond(is_in_range, lambda: out, lambda: jax.lax.map(safely, heads))
    out_ref[...] = out.astype(out_ref.dtype)


def workload(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return pl.pallas_call(attention_kernel, out_shape=jax.ShapeDtypeStruct(query.shape, query.dtype))(query, key, value)
