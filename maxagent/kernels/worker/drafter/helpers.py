"""Functions that drafts share. A draft stands alone, so those that it calls are copied into it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl


def dot(left: jax.Array, right: jax.Array, transposed: bool = False, precision: Any = None) -> jax.Array:
    axes = ((1,), (int(transposed),)), ((), ())
    return lax.dot_general(left, right, axes, precision=precision, preferred_element_type=jnp.float32)


def rows_per_block(wanted: int, rows: int) -> int:
    return min(wanted, pl.next_power_of_2(rows) if rows > 16 else rows)


def rows_per_tile(columns: int) -> int:
    """Few enough that temporaries stay small, and enough to hide the latency of a reduction."""
    return max(16, 2**17 // pl.next_power_of_2(max(columns, 128)))


def for_each_tile(rows: int, tile: int, body: Callable[[Any], Any]) -> None:
    if rows <= tile or rows % tile:
        body(pl.ds(0, rows))
    else:
        pl.loop(0, rows // tile)(lambda number: body(pl.ds(pl.multiple_of(number * tile, tile), tile)))


def row_indices(first: Any, count: int) -> jax.Array:
    return first + lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def column_indices(first: Any, count: int) -> jax.Array:
    return first + lax.broadcasted_iota(jnp.int32, (1, count), 1)


def first_along(block: jax.Array, axis: int, count: Any) -> jax.Array:
    """The last block may reach past its array, and what lies there must not enter a sum."""
    if count is None:
        return block
    is_inside = lax.broadcasted_iota(jnp.int32, block.shape, axis) < count
    return jnp.where(is_inside, block.astype(jnp.float32), 0).astype(block.dtype)


def first_columns(block: jax.Array, count: Any, fill: float) -> jax.Array:
    """The last block may reach past its array, and what lies there must not enter a reduction."""
    return block if count is None else jnp.where(lax.broadcasted_iota(jnp.int32, block.shape, 1) < count, block, fill)


def advanced(state: jax.Array, updated: Any, is_inside: Any) -> jax.Array:
    """The last block may reach past its array, and the steps there must leave a loop's state as it is."""
    updated = jnp.broadcast_to(jnp.float32(updated), state.shape)
    return updated if is_inside is None else jnp.where(is_inside, updated, state)


def padded_to(length: int, array: jax.Array, axis: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return jnp.pad(array, widths) if length > array.shape[axis] else array


def visible_to_rows(first: int, stop: int, n: int, block_n: int, is_visible: Any) -> np.ndarray:
    """For each of the rows from `first` to `stop`, which columns it sees. Those are padded to whole blocks."""
    rows, columns = np.arange(first, stop)[:, None], np.arange(n + -n % block_n)[None, :]
    with jax.ensure_compile_time_eval():
        return np.asarray(is_visible(rows, columns) if is_visible else True) & (columns < n) & (rows >= 0)


def spans_to_visit(
    m: int, n: int, block_m: int, block_n: int, is_visible: Any = None, skips: bool = True
) -> np.ndarray:
    """Four bounds for each block of rows. They enclose blocks of columns that need a mask, need none, and need one."""
    spans = []
    for first in range(0, m, block_m):
        visible = visible_to_rows(first, min(first + block_m, m), n, block_n, is_visible)
        by_block = visible.reshape(len(visible), -1, block_n)
        # A row that sees nothing averages over every column.
        can_skip = skips and visible.any(axis=1).all()
        needed = np.flatnonzero(by_block.any(axis=(0, 2)) | (not can_skip))
        clear = np.flatnonzero(by_block.all(axis=(0, 2)) & skips)
        start, stop = (clear[0], clear[-1] + 1) if len(clear) and np.ptp(clear) < len(clear) else (needed[-1],) * 2
        spans.append((needed[0], start, stop, needed[-1] + 1))
    return np.array(spans, np.int32).T


def edge_tiles(
    m: int, n: int, block_m: int, block_n: int, is_visible: Any, bounds: np.ndarray
) -> list[tuple[int, int, int, int]]:
    """Cut the blocks between two rows of `bounds` into bands, and leave out the columns that a band never sees.

    Each tile is its first row, the row after its last, and the same for its columns. It may have none.
    """
    is_seen = np.zeros((block_m, block_n), bool)
    for first, (start, stop) in zip(range(0, m, block_m), bounds.T, strict=True):
        visible = visible_to_rows(first, min(first + block_m, m), n, block_n, is_visible)
        needed = visible | ~visible.any(axis=1, keepdims=True)  # A row that sees nothing averages over every column.
        is_seen[: len(needed)] |= needed.reshape(len(needed), -1, block_n)[:, start:stop].any(axis=1)
    tiles: list[tuple[int, int, int, int]] = []
    for top in range(0, block_m, 256):  # Fewer rows would not keep the matrix units busy.
        bottom = min(top + 256, block_m)
        lanes = np.flatnonzero(is_seen[top:bottom].reshape(bottom - top, -1, 128).any(axis=(0, 2))).tolist()
        columns = (128 * lanes[0], 128 * lanes[-1] + 128) if lanes else (0, 0)
        joins_last = bool(tiles) and tiles[-1][2:] == columns
        tiles.append((tiles.pop()[0] if joins_last else top, bottom, *columns))
    return tiles


def for_each_head(
    of_head: Callable[..., list[jax.Array]], batches: tuple[int, ...], operands: list[jax.Array], shapes: list[Any]
) -> Any:
    """A kernel for a CPU, which stacks the results of `of_head(operands, number)`.

    It has no grid, and writes each result once, because Pallas there copies a whole array for each block or update.
    """

    def kernel(*refs: Any) -> None:
        arrays = [ref[...] for ref in refs[: len(operands)]]
        results = lax.map(lambda number: of_head(arrays, number), jnp.arange(np.prod(batches, dtype=int)))
        for ref, result in zip(refs[len(operands) :], results, strict=True):
            ref[...] = result.reshape(ref.shape).astype(ref.dtype)

    return pl.pallas_call(kernel, out_shape=shapes)(*operands)


def plan_visits(sizes: jax.Array, m: int, block_m: int) -> tuple[jax.Array, list[jax.Array]]:
    """How many visits there are, and for each its group, its block of rows, and where the group starts and stops."""
    ends, blocks = jnp.minimum(jnp.cumsum(sizes), m), pl.cdiv(m, block_m)
    # The rows after the last group are visited like one more. Any spare visits repeat its last, which is harmless.
    starts, stops, groups = jnp.pad(ends, (1, 0)), jnp.append(ends, m), jnp.arange(len(sizes) + 1)
    counts = jnp.where(stops > starts, pl.cdiv(stops, block_m) - starts // block_m, 0)
    numbers = jnp.arange(len(sizes) + blocks)[:, None] - (jnp.cumsum(counts) - counts)
    is_its_own = (numbers >= 0) & ((numbers < counts) | (groups == len(sizes)))
    fields = groups, jnp.minimum(starts // block_m + numbers, blocks - 1), starts, stops
    return counts.sum(), [jnp.where(is_its_own, field, 0).sum(axis=1) for field in fields]


def store_unless(is_kept: jax.Array, ref: Any, rows: Any, value: jax.Array) -> None:
    ref[rows, :] = jnp.where(is_kept, ref[rows, :].astype(value.dtype), value).astype(ref.dtype)


def half_a_group(m: int, groups: int) -> int:
    """The longest block of rows with which those that two groups share add at most half to the visits."""
    return max(128, pl.next_power_of_2(m // groups + 1) // 4)


def sort_pairs(choices: jax.Array, experts: jax.Array) -> tuple[jax.Array, ...]:
    """Sort `choices[slot, token]` by expert: each pair's token and expert, each choice's place, and the counts."""
    flat = choices.reshape(-1)
    sorted_experts, order = lax.sort_key_val(flat, jnp.arange(len(flat)))
    return order % choices.shape[1], sorted_experts, jnp.argsort(order), (flat == experts[:, None]).sum(axis=1)


def take_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(table, indices, axis=0, mode="clip")


def windows_as_groups(
    reads: jax.Array, writes: jax.Array, counts: jax.Array, matrices: jax.Array, window: jax.Array, m: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """1 if a loop's windows hold consecutive groups, each with its own matrix, and else 0; and the groups' sizes."""
    sizes = jnp.clip(counts, 0, window)
    starts = jnp.cumsum(sizes) - sizes
    is_in_place = (reads == starts) & (writes == starts) & (starts + window <= m)
    is_regular = (is_in_place & (matrices == jnp.arange(len(sizes)))) | (sizes == 0)
    return is_regular.all().astype(jnp.int32), sizes
