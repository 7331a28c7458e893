"""What a kernel's copies cost beyond their elements' own bytes."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.worker.analysis.blocks import BlockUse, block_sizes, memory_space
from maxagent.judge.worker.analysis.summary import KernelCall
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs
from maxagent.judge.worker.tpu.units import LANES, SUBLANES, bits_of

# A copy that gathers pieces from far apart loses the time of this many bytes for each, as published for a v5e.
_BYTES_PER_PIECE = 450


def with_copy_overheads(call: KernelCall, pace: TpuRates) -> KernelCall:
    """The same kernel, each of whose copies moves as many bytes as it takes the time of."""
    walk = copy.copy(call.walk)
    walk.copied_bytes = walk.copied_bytes + walk.latencies * DMA_LATENCY_SECONDS * pace.bytes_per_second
    walk.copied_bytes += _own_overheads(call, inner_jaxprs(call.equation)[0], "", np.ones(walk.grid.steps))
    mappings = call.equation.params["grid_mapping"].block_mappings if call.inputs or call.outputs else ()
    uses = [_in_tiles(use, mapping) for use, mapping in zip((*call.inputs, *call.outputs), mappings, strict=True)]
    return dataclasses.replace(call, walk=walk, inputs=uses[: len(call.inputs)], outputs=uses[len(call.inputs) :])


def _in_tiles(use: BlockUse, mapping: Any) -> BlockUse:
    if not use.moved.any():
        return use
    array, sizes = mapping.array_aval, block_sizes(mapping)
    overhead = _effective_bytes(sizes, array.shape, array.dtype) / (math.prod(sizes) * array.dtype.itemsize)
    return dataclasses.replace(use, moved=use.moved * overhead)


def _own_overheads(call: KernelCall, jaxpr: Any, place: str, runs: np.ndarray) -> np.ndarray:
    """The further bytes at each grid step, for the copies that this part of the kernel starts itself."""
    total, each_run = np.zeros(len(runs)), 0.0
    for index, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name == "dma_start":
            each_run += _copy_overhead(equation)
        for number, body in enumerate(inner_jaxprs(equation)):
            inner = f"{place}/{index}.{number}"
            total += _own_overheads(call, body, inner, call.walk.runs.get(inner, runs))
    return total + runs * each_run


def _copy_overhead(equation: JaxprEqn) -> float:
    """Nothing if its size is not static, or if neither end is a plain window of an array in main memory."""
    for end in equation.params["tree"].unflatten([operand.aval for operand in equation.invars])[:2]:
        array, transforms = getattr(end, "ref", end), getattr(end, "transforms", ())
        is_window = all(hasattr(transform, "indices") for transform in transforms) and not hasattr(array, "ref")
        if memory_space(array) in ("any", "hbm") and is_window and all(isinstance(size, int) for size in end.shape):
            sizes = _window_sizes(array.shape, transforms)
            return _effective_bytes(sizes, array.shape, array.dtype) - math.prod(sizes) * array.dtype.itemsize
    return 0.0


def _window_sizes(shape: Sequence[int], indexers: Sequence[Any]) -> list[int]:
    """Along each of the array's axes, those that an index removes included."""
    sizes, axes = list(shape), list(range(len(shape)))
    for indexer in indexers:
        parts = list(zip(axes, indexer.indices, strict=True))
        for axis, part in parts:
            sizes[axis] = part.size if hasattr(part, "stride") else 1
        axes = [axis for axis, part in parts if hasattr(part, "stride")]
    return sizes


def _effective_bytes(sizes: Sequence[int], shape: Sequence[int], dtype: Any) -> float:
    """In whose time a window of an array moves. Memory holds the array as tiles, and a mask as words."""
    if len(sizes) < 2 or not math.prod(sizes):
        return math.prod(sizes) * bits_of(dtype) / 8
    # A window of few rows takes only those from a tile.
    tile = (*[1] * (len(sizes) - 2), min(SUBLANES, 2 ** math.ceil(math.log2(sizes[-2]))), LANES)
    window_tiles = [math.ceil(size / side) for size, side in zip(sizes, tile, strict=True)]
    array_tiles = [math.ceil(size / side) for size, side in zip(shape, tile, strict=True)]
    partial_axes = [axis for axis, count in enumerate(window_tiles) if count < array_tiles[axis]]
    pieces = math.prod(window_tiles[: max(partial_axes, default=0)])
    return math.prod(window_tiles) * math.prod(tile) * bits_of(dtype) / 8 + (pieces - 1) * _BYTES_PER_PIECE
