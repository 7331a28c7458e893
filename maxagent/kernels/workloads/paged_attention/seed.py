"""Paged decoding with a running softmax. Each step fetches several pages, and none past a sequence's end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

PAGES_PER_STEP = 1

KNOBS = {"PAGES_PER_STEP": [1, 2, 4, 8, 16]}


def decode_kernel(lengths: Any, tables: Any, query_ref: Any, *refs: Any, pages: int) -> None:
    key_refs, value_refs, (out_ref, peak_ref, denominator_ref, numerator_ref) = (
        refs[:pages],
        refs[pages : 2 * pages],
        refs[2 * pages :],
    )
    length, step = lengths[pl.program_id(0)], pl.program_id(1)
    first = step * pages * key_refs[0].shape[1]

    @pl.when(step == 0)
    def _start() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, jnp.finfo(jnp.float32).min)
        denominator_ref[...] = jnp.zeros_like(denominator_ref)
        numerator_ref[...] = jnp.zeros_like(numerator_ref)

    @pl.when(first < length)
    def _attend() -> None:
        keys, values = (jnp.concatenate([ref[...] for ref in group], axis=1) for group in (key_refs, value_refs))
        scores = jnp.einsum("hgd,htd->hgt", query_ref[...], keys, preferred_element_type=jnp.float32)
        is_cached = first + lax.broadcasted_iota(jnp.int32, scores.shape, 2) < length
        scores = jnp.where(is_cached, scores * query_ref.shape[2] ** -0.5, -jnp.inf)
        peak = jnp.maximum(peak_ref[...], scores.max(axis=2, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(peak_ref[...] - peak)
        weighted = jnp.einsum("hgt,htd->hgd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        peak_ref[...] = peak
        denominator_ref[...] = decay * denominator_ref[...] + weights.sum(axis=2, keepdims=True)
        numerator_ref[...] = decay * numerator_ref[...] + weighted

    @pl.when(step == pl.num_programs(1) - 1)
    def _finish() -> None:
        out_ref[...] = (numerator_ref[...] / denominator_ref[...]).astype(out_ref.dtype)


def workload(
    queries: jax.Array, keys: jax.Array, values: jax.Array, lengths: jax.Array, tables: jax.Array
) -> jax.Array:
    (sequences, most_pages), (_, heads, page_size, head_dim) = tables.shape, keys.shape
    grouped, pages = queries.reshape(sequences, heads, -1, head_dim), min(PAGES_PER_STEP, most_pages)

    def page_at(slot: int, sequence: Any, step: Any, lengths: Any, tables: Any) -> tuple[Any, ...]:
        """Past the end it names the page that the slot already holds, which is then not fetched again."""
        last = lax.div(jnp.maximum(lengths[sequence], 1) - 1, page_size)
        last_step = lax.div(jnp.maximum(last - slot, 0), pages)
        return tables[sequence, jnp.minimum(jnp.minimum(step, last_step) * pages + slot, last)], 0, 0, 0

    slots = [pl.BlockSpec((None, *keys.shape[1:]), functools.partial(page_at, slot)) for slot in range(pages)]
    own = pl.BlockSpec((None, *grouped.shape[1:]), lambda sequence, *_: (sequence, 0, 0, 0))
    out = pl.pallas_call(
        functools.partial(decode_kernel, pages=pages),
        out_shape=jax.ShapeDtypeStruct(grouped.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(sequences, pl.cdiv(most_pages, pages)),
            in_specs=[own, *slots, *slots],
            out_specs=own,
            scratch_shapes=[pltpu.VMEM((*grouped.shape[1:3], size), jnp.float32) for size in (1, 1, head_dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(lengths, tables, grouped, *[keys] * pages, *[values] * pages)
    return out.reshape(queries.shape)
