"""Which block of an operand each grid step uses, and so what is copied and whether it stays in range."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from maxagent.judge.tracing.grid_walk import GridWalk
from maxagent.judge.tracing.jaxprs import opened

_NOT_PIPELINED = ("any", "hbm")


@dataclass(frozen=True)
class BlockUse:
    block_bytes: int
    changes: np.ndarray  # Per step: whether the block differs from the step before, and so is copied.
    buffer_bytes: int
    tiling: str
    fault: str | None


def follow_blocks(mapping: Any, walk: GridWalk) -> BlockUse:
    """`mapping` is one of a `pallas_call`'s block mappings."""
    array, steps = mapping.array_aval, math.prod(walk.grid)
    sizes = [getattr(dimension, "block_size", 1) for dimension in mapping.block_shape]
    block_bytes = math.prod(sizes) * array.dtype.itemsize
    # JAX 0.10 has the longer name.
    space = memory_space(getattr(mapping, "transformed_block_aval", None) or mapping.block_aval)
    only_at_start = np.arange(steps) == 0
    if space in _NOT_PIPELINED:
        return BlockUse(block_bytes, only_at_start, 0, "whole", None)

    indices = GridWalk(()).run(opened(mapping.index_map_jaxpr), walk.coordinates)
    is_blocked = all(isinstance(dimension, pl.Blocked | pl.Squeezed) for dimension in mapping.block_shape)
    if not is_blocked or any(index is None for index in indices):
        return BlockUse(block_bytes, np.ones(steps, bool), block_bytes, f"{sizes} placed by data", None)

    changes, visited, fault = only_at_start, np.zeros(steps, np.int64), None
    counts = [-(-length // size) for length, size in zip(array.shape, sizes, strict=True)]
    for axis, (per_step, count) in enumerate(zip(indices, counts, strict=True)):
        index = np.broadcast_to(per_step, steps)
        changes[1:] |= index[1:] != index[:-1]
        visited = visited * count + index
        if (outside := np.flatnonzero((index < 0) | (index >= count))).size:
            step = tuple(int(coordinate[outside[0]]) for coordinate in walk.coordinates)
            fault = (
                f"the index map of {mapping.origin} asks for block {index[outside[0]]} on axis {axis} "
                f"at grid step {step}, and the array has {count} there"
            )
    ragged = [length % size != 0 for length, size in zip(array.shape, sizes, strict=True)]
    covered = np.unique(visited[changes]).size == math.prod(counts)
    buffers = getattr(mapping.pipeline_mode, "buffer_count", 2) if changes.sum() > 1 else 1
    tiling = f"{sizes} ragged={ragged} covered={covered}"
    in_vmem = space in ("vmem", "none", "default")
    return BlockUse(block_bytes, changes, buffers * block_bytes * in_vmem, tiling, fault)


def memory_space(reference: Any) -> str:
    return str(getattr(reference, "memory_space", None)).lower()
