"""What a pipeline's copies cost beyond their blocks' own bytes."""

import dataclasses
import math
from typing import Any

from maxagent.judge.tpu.units import LANES, SUBLANES
from maxagent.judge.tracing.blocks import BlockUse, packed_bytes
from maxagent.judge.tracing.summary import KernelCall

# A copy that gathers pieces from far apart loses the time of this many bytes for each, as published for a v5e.
_BYTES_PER_PIECE = 450


def with_whole_tiles(call: KernelCall) -> KernelCall:
    """The same kernel, whose blocks move as the tiles in which the chip's memory holds their arrays."""
    if not (uses := [*call.inputs, *call.outputs]):
        return call
    mappings = call.equation.params["grid_mapping"].block_mappings
    scaled: list[BlockUse] = [
        dataclasses.replace(use, moved=use.moved * _overhead(mapping))
        for use, mapping in zip(uses, mappings, strict=True)
    ]
    return dataclasses.replace(call, inputs=scaled[: len(call.inputs)], outputs=scaled[len(call.inputs) :])


def _overhead(mapping: Any) -> float:
    """The bytes in whose time a block moves, over those that it holds."""
    array = mapping.array_aval
    sizes = [getattr(dimension, "block_size", 1) for dimension in mapping.block_shape]
    if len(sizes) < 2 or not math.prod(sizes):
        return 1.0
    # An array of few rows gets tiles of as few.
    tile = (*[1] * (len(sizes) - 2), min(SUBLANES, 2 ** math.ceil(math.log2(array.shape[-2]))), LANES)
    block_tiles = [math.ceil(size / side) for size, side in zip(sizes, tile, strict=True)]
    array_tiles = [math.ceil(size / side) for size, side in zip(array.shape, tile, strict=True)]
    partial_axes = [axis for axis, count in enumerate(block_tiles) if count < array_tiles[axis]]
    pieces = math.prod(block_tiles[: max(partial_axes, default=0)])
    padded_bytes = packed_bytes([*block_tiles, *tile], array.dtype)
    return float((padded_bytes + (pieces - 1) * _BYTES_PER_PIECE) / max(packed_bytes(sizes, array.dtype), 1))
