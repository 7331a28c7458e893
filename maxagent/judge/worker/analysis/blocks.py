"""Which block of an operand each grid step uses, and so what is copied, and whether it all stays in range."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import dtypes
from jax.experimental import pallas as pl

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.worker.analysis.grid import Grid
from maxagent.judge.worker.analysis.scalars import Frame, IntegerBuffer, Value, any_unknown, constant
from maxagent.judge.worker.jaxpr.jaxprs import opened
from maxagent.sandbox.worker import releases

_UNPIPELINED_SPACES = ("any", "hbm", "gmem", "semaphore_mem")
_VMEM_SPACES = ("vmem", "none", "default")


class Placement(enum.Enum):
    """How an operand's index map places its blocks."""

    LEFT_IN_MEMORY = enum.auto()  # There are no blocks. The kernel copies what it needs itself.
    BY_BLOCK = enum.auto()  # Blocks start at multiples of their size.
    BY_ELEMENT = enum.auto()  # Blocks start at any element, and may overlap.
    BY_SLICE = enum.auto()  # The index map gives each block's length too.
    BY_DATA = enum.auto()  # The index map reads values that are not known.
    OUT_OF_RANGE = enum.auto()


@dataclass(frozen=True)
class BlockPattern:
    """How an operand's blocks relate to their array. A check at a reduced shape counts only if this is the same."""

    placement: Placement
    block_sizes: tuple[int, ...] = ()
    is_ragged: tuple[bool, ...] = ()  # For each axis, whether the last block reaches past the array's end.
    has_gap: bool = False
    revisits_blocks: bool = False


@dataclass(frozen=True)
class BlockUse:
    """How a kernel's grid goes through the blocks of one operand."""

    moved: np.ndarray  # Bytes per step. A block is copied only when it differs from that of the step before.
    buffer_bytes: int  # The VMEM that its buffers take.
    pattern: BlockPattern
    fault: str | None = None  # It describes a block that is out of range.
    gap: str | None = None  # It describes a part of the array that no step visits.
    is_double_buffered: bool = True

    @property
    def is_pipelined(self) -> bool:
        """Whether Pallas copies the operand block by block."""
        return self.pattern.placement is not Placement.LEFT_IN_MEMORY


def follow_blocks(mapping: Any, grid: Grid, prefetched: Sequence[np.ndarray | None]) -> BlockUse:
    """Evaluate one of a `pallas_call`'s block mappings at every grid step, given the prefetched scalars."""
    sizes = tuple(block_sizes(mapping))
    space = memory_space(releases.block_aval(mapping))
    if space in _UNPIPELINED_SPACES:
        return BlockUse(np.zeros(grid.steps), 0, BlockPattern(Placement.LEFT_IN_MEMORY))
    if not math.prod(sizes):
        raise Rejected(
            "invalid", f"the block of {mapping.origin} is empty, {list(sizes)}; give each axis a size of 1 or more"
        )

    dtype = mapping.array_aval.dtype
    block_bytes = float(math.prod(sizes) * dtype.itemsize)
    bytes_per_buffer = packed_bytes(sizes, dtype) if space in _VMEM_SPACES else 0
    indices = _evaluate_index_map(mapping, grid, prefetched)
    if any_unknown(indices):
        return BlockUse(np.full(grid.steps, block_bytes), bytes_per_buffer, BlockPattern(Placement.BY_DATA, sizes))

    indices = [np.broadcast_to(index, grid.steps) for index in indices]
    is_new_block = np.arange(grid.steps) == 0
    for index in indices:
        is_new_block[1:] |= index[1:] != index[:-1]
    buffer_count = getattr(mapping.pipeline_mode, "buffer_count", 2) if is_new_block.sum() > 1 else 1
    pipeline = _Pipeline(mapping, grid, sizes, is_new_block, block_bytes, bytes_per_buffer, buffer_count)
    if any(isinstance(dimension, pl.BoundedSlice) for dimension in mapping.block_shape):
        return pipeline.use(BlockPattern(Placement.BY_SLICE, sizes))

    starts = [
        index - dimension.padding[0] if isinstance(dimension, pl.Element) else index * size
        for index, size, dimension in zip(indices, sizes, mapping.block_shape, strict=True)
    ]
    is_padded = any(any(getattr(dimension, "padding", ())) for dimension in mapping.block_shape)
    is_unaligned = any((start % size).any() for start, size in zip(starts, sizes, strict=True))
    if is_padded or is_unaligned:
        return _follow_windows(pipeline, starts)
    return _follow_aligned_blocks(pipeline, [start // size for start, size in zip(starts, sizes, strict=True)])


@dataclass(frozen=True)
class _Pipeline:
    """The copies and buffers of one operand, which are known before it is known where its blocks lie."""

    mapping: Any
    grid: Grid
    sizes: tuple[int, ...]
    is_new_block: np.ndarray  # For each step, whether its block differs from that of the step before.
    block_bytes: float
    bytes_per_buffer: int
    buffer_count: int

    def use(self, pattern: BlockPattern, *, fault: str | None = None, gap: str | None = None) -> BlockUse:
        moved = np.where(self.is_new_block, self.block_bytes, 0.0)
        return BlockUse(moved, self.buffer_count * self.bytes_per_buffer, pattern, fault, gap)

    def out_of_range(self, problem: str) -> BlockUse:
        return self.use(BlockPattern(Placement.OUT_OF_RANGE), fault=f"the index map of {self.mapping.origin} {problem}")


def _evaluate_index_map(mapping: Any, grid: Grid, prefetched: Sequence[np.ndarray | None]) -> list[Value]:
    index_map = opened(mapping.index_map_jaxpr)
    buffers = [IntegerBuffer("", values, is_volatile=False) for values in prefetched]
    frame = Frame(index_map, [constant(argument) for argument in (*grid.coordinates, *buffers)], grid.answer)
    with np.errstate(all="ignore"):
        return [frame.value(variable) for variable in index_map.outvars]


def _follow_aligned_blocks(pipeline: _Pipeline, indices: list[np.ndarray]) -> BlockUse:
    """Follow blocks that start at multiples of their size. `indices` has, for each axis, every step's block number."""
    shape, sizes = pipeline.mapping.array_aval.shape, pipeline.sizes
    block_counts = [-(-length // size) for length, size in zip(shape, sizes, strict=True)]
    if problem := _first_block_out_of_range(indices, block_counts, pipeline.grid):
        return pipeline.out_of_range(problem)

    if block_counts:
        visits = np.ravel_multi_index(tuple(index[pipeline.is_new_block] for index in indices), block_counts)
    else:  # The operand is a scalar.
        visits = np.zeros(1, int)
    visited = np.unique(visits)
    gap = _first_unvisited_block(visited, block_counts, pipeline.mapping.origin)
    is_ragged = tuple(length % size != 0 for length, size in zip(shape, sizes, strict=True))
    revisits = visited.size < visits.size
    use = pipeline.use(BlockPattern(Placement.BY_BLOCK, sizes, is_ragged, gap is not None, revisits), gap=gap)

    moved = use.moved
    for index, length, size in zip(indices, shape, sizes, strict=True):
        if length % size:  # Only what lies inside the array is copied.
            moved = moved * np.minimum(length / size - index, 1)
    return replace(use, moved=moved, is_double_buffered=pipeline.buffer_count > 1)


def _first_block_out_of_range(indices: list[np.ndarray], block_counts: list[int], grid: Grid) -> str | None:
    for axis, (index, count) in enumerate(zip(indices, block_counts, strict=True)):
        bad_steps = np.flatnonzero((index < 0) | (index >= count))
        if bad_steps.size:
            first = bad_steps[0]
            step = tuple(int(coordinate[first]) for coordinate in grid.coordinates)
            return f"asks for block {index[first]} on axis {axis} at grid step {step}, and the array has {count} there"
    return None


def _first_unvisited_block(visited: np.ndarray, block_counts: list[int], operand: str) -> str | None:
    """Describe the first block that is missing from `visited`, which holds flat block numbers in ascending order."""
    total = math.prod(block_counts)
    if visited.size >= total:
        return None
    displaced = np.flatnonzero(visited != np.arange(visited.size))
    first = displaced[0] if displaced.size else visited.size
    block = tuple(int(index) for index in np.unravel_index(first, block_counts))
    return f"the grid visits {visited.size} of the {total} blocks of {operand}, and never {block}"


def _follow_windows(pipeline: _Pipeline, starts: list[np.ndarray]) -> BlockUse:
    """Follow blocks that start at any element, and may overlap. Each axis is looked at alone."""
    mapping = pipeline.mapping
    gap = None
    for axis, (start, size, length) in enumerate(zip(starts, pipeline.sizes, mapping.array_aval.shape, strict=True)):
        before, after = getattr(mapping.block_shape[axis], "padding", (0, 0))
        sorted_starts = np.unique(start)
        first, last = sorted_starts[0], sorted_starts[-1]
        padded_end = -(-(before + length + after) // size) * size - before  # Pallas pads to whole blocks.
        if first < -before or last >= length + after or last + size > padded_end:
            return pipeline.out_of_range(f"leaves the array on axis {axis}")
        ends, next_starts = np.r_[0, sorted_starts + size], np.r_[sorted_starts, length]
        missed = ends[(ends < next_starts) & (ends < length)]
        if missed.size:
            gap = f"no block of {mapping.origin} holds element {missed[0]} of axis {axis}"
    return pipeline.use(BlockPattern(Placement.BY_ELEMENT, pipeline.sizes, has_gap=gap is not None), gap=gap)


def block_sizes(mapping: Any) -> list[int]:
    """Return a block's size along each of its array's axes. An axis that the kernel does not see has a size of 1."""
    return [getattr(dimension, "block_size", 1) for dimension in mapping.block_shape]


def packed_bytes(shape: Sequence[int], dtype: Any) -> int:
    """Return an array's size on a chip, which, unlike NumPy, does not give a 4-bit number a whole byte."""
    bits = dtypes.itemsize_bits(dtype) if isinstance(dtype, np.dtype) else 8 * dtype.itemsize
    return math.prod(shape) * bits // 8


def memory_space(reference: Any) -> str:
    """Return the name of the memory that a reference's type lies in, such as `vmem`, or else `none`."""
    return str(getattr(reference, "memory_space", None)).lower()
