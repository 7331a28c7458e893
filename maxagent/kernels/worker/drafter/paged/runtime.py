"""Functions that drafts of paged attention share. Like those of `helpers`, they are copied into a draft."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxagent.kernels.worker.drafter.helpers import padded_to


class BlockPlan(NamedTuple):
    """Which blocks of scores a kernel visits. Blocks are numbered by their sequence, their rows and their columns."""

    states: Any  # For each block: 0 if it is skipped, 1 if it needs no mask, and 2 if it needs one.
    visits: Any  # For each block, how many are visited up to and including it.
    order: Any  # The visited blocks, followed by the others.


def plan_blocks(visible: jax.Array, shape: tuple[int, int, int], block_m: int, block_n: int) -> BlockPlan:
    """Plan for scores of `[sequences, m, n]`. `visible` broadcasts to `[sequence, head, run of rows, column]`."""
    sequences, m, n = shape
    visible = jnp.broadcast_to(visible, (sequences, *visible.shape[1:3], n))
    by_block = padded_to(n + -n % block_n, visible, axis=3).reshape(*visible.shape[:3], -1, block_n)
    is_seen = by_block.any(axis=4)

    def in_any_row(flags: jax.Array) -> jax.Array:
        by_row = jnp.repeat(flags.any(axis=1), m // flags.shape[2], axis=1)
        return padded_to(m + -m % block_m, by_row, axis=1).reshape(sequences, -1, block_m, flags.shape[3]).any(axis=2)

    # A row that sees nothing averages over every column.
    is_needed = in_any_row(is_seen | ~is_seen.any(axis=3, keepdims=True))
    states = jnp.where(is_needed, 1 + in_any_row(~by_block.all(axis=4)), 0).ravel()
    return BlockPlan(states, jnp.cumsum(states > 0), jnp.argsort(states == 0, stable=True))


def in_whole_tiles(cache: jax.Array, pads_heads: bool) -> jax.Array:
    """A copy moves only whole tiles, so XLA must pad a cache whose last two axes do not fill theirs."""
    if pads_heads:
        heads, packing = cache.shape[2], 4 // cache.dtype.itemsize
        tile_height = min(max(pl.next_power_of_2(heads), packing), 8)
        cache = padded_to(heads + -heads % tile_height, cache, axis=2)
    return padded_to(cache.shape[3] + -cache.shape[3] % 128, cache, axis=3)


def as_row_blocks(vector: jax.Array, m: int) -> jax.Array:
    """Give each row its own value, in a type that a kernel can read."""
    return jnp.repeat(vector.astype(jnp.result_type(vector, jnp.int32)), m // vector.shape[2], axis=2)


def as_column_blocks(vector: jax.Array, block_n: int) -> jax.Array:
    """Give the blocks of columns an axis of their own, in a type that a kernel can read."""
    sequences, heads, _, n = vector.shape
    padded = padded_to(n + -n % block_n, vector.astype(jnp.result_type(vector, jnp.int32)), axis=3)
    return padded.reshape(sequences, heads, -1, 1, block_n)


def separate_heads(pages_ref: Any) -> list[jax.Array]:
    """Each head's rows, from `[page, head, position, feature]`."""
    _, heads, _, width = pages_ref.shape
    return [pages_ref[:, head].reshape(-1, width) for head in range(heads)]


def interleaved_heads(pages_ref: Any) -> list[jax.Array]:
    """Each head's rows, from `[page, position, head, feature]`, in which the heads share registers."""
    pages, page_size, heads, width = pages_ref.shape
    if width > 128:  # No load of such rows can have a stride.
        by_head = pages_ref[...].reshape(-1, heads, width).swapaxes(0, 1)
        return [by_head[head] for head in range(heads)]
    rows_ref = pages_ref.reshape(pages * page_size * heads, width)
    if rows_ref.dtype == jnp.float32:
        return [rows_ref[head::heads, :] for head in range(heads)]
    # Two heads share each word, and a bfloat16 is the upper half of a float32.
    pairs = [rows_ref.bitcast(jnp.uint32)[pair :: heads // 2, :] for pair in range(heads // 2)]
    halves = [half for words in pairs for half in (words << 16, words & jnp.uint32(0xFFFF0000))]
    return [pltpu.bitcast(half, jnp.float32).astype(jnp.bfloat16) for half in halves]
