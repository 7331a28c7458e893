"""Which block of an operand each grid step uses, and so what is copied, and whether it all stays in range."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import dtypes
from jax.experimental import pallas as pl

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis.grid_walk import Grid
from maxagent.judge.worker.analysis.scalars import Frame, Memory, constant
from maxagent.judge.worker.jaxpr.jaxprs import opened

LEFT_IN_MEMORY = "left in memory"

_NOT_PIPELINED = ("any", "hbm", "gmem", "semaphore_mem")


@dataclass(frozen=True)
class BlockUse:
    """`tiling` is how the blocks relate to their array. A check at a reduced shape counts only if it is the same."""

    moved: np.ndarray  # Bytes per step. A block is copied only when it differs from that of the step before.
    buffer_bytes: int
    tiling: str
    fault: str | None = None
    gap: str | None = None  # A block that no step visits.
    is_double_buffered: bool = True

    @property
    def is_pipelined(self) -> bool:
        return self.tiling != LEFT_IN_MEMORY


def follow_blocks(mapping: Any, grid: Grid, prefetched: Sequence[np.ndarray | None]) -> BlockUse:
    """`mapping` is one of a `pallas_call`'s block mappings."""
    array = mapping.array_aval
    sizes = block_sizes(mapping)
    space = memory_space(mapping.transformed_block_aval)
    if space in _NOT_PIPELINED:
        return BlockUse(np.zeros(grid.steps), 0, LEFT_IN_MEMORY)
    if not math.prod(sizes):
        raise Rejected(
            "invalid", f"the block of {mapping.origin} is empty, {sizes}; give each axis a size of 1 or more"
        )

    block_bytes = math.prod(sizes) * array.dtype.itemsize
    held_bytes = packed_bytes(sizes, array.dtype) if space in ("vmem", "none", "default") else 0
    index_map = opened(mapping.index_map_jaxpr)
    arguments = [*grid.coordinates, *(Memory("", values, False) for values in prefetched)]
    frame = Frame(index_map, [constant(one) for one in arguments], grid.answer)
    with np.errstate(all="ignore"):
        indices = [frame.value(variable) for variable in index_map.outvars]
    if any(index is None for index in indices):
        return BlockUse(np.full(grid.steps, float(block_bytes)), held_bytes, f"{sizes} placed by data")

    indices = [np.broadcast_to(index, grid.steps) for index in indices]
    changes = np.arange(grid.steps) == 0
    for index in indices:
        changes[1:] |= index[1:] != index[:-1]
    buffers = getattr(mapping.pipeline_mode, "buffer_count", 2) if changes.sum() > 1 else 1
    buffer_bytes, moved = buffers * held_bytes, changes * float(block_bytes)
    if any(isinstance(dimension, pl.BoundedSlice) for dimension in mapping.block_shape):
        return BlockUse(moved, buffer_bytes, f"{sizes} placed by slices")
    starts = [
        index - one.padding[0] if isinstance(one, pl.Element) else index * size
        for index, size, one in zip(indices, sizes, mapping.block_shape, strict=True)
    ]
    is_padded = any(any(getattr(dimension, "padding", ())) for dimension in mapping.block_shape)
    if is_padded or any((start % size).any() for start, size in zip(starts, sizes, strict=True)):
        return _as_windows(mapping, starts, sizes, moved, buffer_bytes)
    indices = [start // size for start, size in zip(starts, sizes, strict=True)]

    counts = [-(-length // size) for length, size in zip(array.shape, sizes, strict=True)]
    if fault := _out_of_range(indices, counts, grid):
        return BlockUse(moved, buffer_bytes, "", f"the index map of {mapping.origin} {fault}")
    visits = np.ravel_multi_index(tuple(index[changes] for index in indices), counts) if counts else np.zeros(1, int)
    visited = np.unique(visits)
    gap = None
    if visited.size < math.prod(counts):
        first = next(iter(np.flatnonzero(visited != np.arange(visited.size))), visited.size)
        block = tuple(int(part) for part in np.unravel_index(first, counts))
        gap = f"the grid visits {visited.size} of the {math.prod(counts)} blocks of {mapping.origin}, and never {block}"
    ragged = [length % size != 0 for length, size in zip(array.shape, sizes, strict=True)]
    for index, length, size in itertools.compress(zip(indices, array.shape, sizes, strict=True), ragged):
        moved *= np.minimum(length / size - index, 1)  # Only what lies inside the array is copied.
    tiling = f"{sizes} ragged={ragged} covered={gap is None} revisited={visited.size < visits.size}"
    return BlockUse(moved, buffer_bytes, tiling, None, gap, is_double_buffered=buffers > 1)


def _as_windows(mapping: Any, starts: list[np.ndarray], sizes: list[int], moved: np.ndarray, held: int) -> BlockUse:
    """Blocks that start at any element, and may overlap. Each axis is looked at alone."""
    gap = None
    for axis, (start, size, length) in enumerate(zip(starts, sizes, mapping.array_aval.shape, strict=True)):
        before, after = getattr(mapping.block_shape[axis], "padding", (0, 0))
        firsts = np.unique(start)
        end = -(-(before + length + after) // size) * size - before  # As far as Pallas pads it.
        if firsts[0] < -before or firsts[-1] >= length + after or firsts[-1] + size > end:
            return BlockUse(moved, held, "", f"the index map of {mapping.origin} leaves the array on axis {axis}")
        ends, nexts = np.r_[0, firsts + size], np.r_[firsts, length]
        for missed in ends[(ends < nexts) & (ends < length)][:1]:
            gap = f"no block of {mapping.origin} holds element {missed} of axis {axis}"
    return BlockUse(moved, held, f"{sizes} placed by element, covered={gap is None}", None, gap)


def _out_of_range(indices: list[np.ndarray], counts: list[int], grid: Grid) -> str | None:
    for axis, (index, count) in enumerate(zip(indices, counts, strict=True)):
        for first in np.flatnonzero((index < 0) | (index >= count))[:1]:
            step = tuple(int(coordinate[first]) for coordinate in grid.coordinates)
            return f"asks for block {index[first]} on axis {axis} at grid step {step}, and the array has {count} there"
    return None


def block_sizes(mapping: Any) -> list[int]:
    """Along each of the array's axes. One that the kernel does not see has a size of 1."""
    return [getattr(dimension, "block_size", 1) for dimension in mapping.block_shape]


def packed_bytes(shape: Sequence[int], dtype: Any) -> int:
    """NumPy gives a 4-bit number a whole byte, and a chip does not."""
    bits = dtypes.itemsize_bits(dtype) if isinstance(dtype, np.dtype) else 8 * dtype.itemsize
    return math.prod(shape) * bits // 8


def memory_space(reference: Any) -> str:
    return str(getattr(reference, "memory_space", None)).lower()
