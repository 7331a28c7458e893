"""How arrays lie in a TPU's memory and registers: in tiles over their last two axes.

A vector register holds one tile of 8 sublanes (rows) by 128 lanes (columns) of 32-bit words. A narrower type packs
several rows into each sublane. In this module, `bits` is the width of one element.
"""

import math
from collections.abc import Sequence

SUBLANES, LANES = 8, 128
WORD_BITS = 32
REGISTER_BYTES = 4 * SUBLANES * LANES
VECTOR_REGISTERS = 64  # The number that one core has.

# A copy that gathers pieces from far apart loses the time of this many bytes for each, as published for a v5e.
_BYTES_PER_PIECE = 450


def packing(bits: int) -> int:
    """How many rows share the words of one sublane."""
    return max(1, WORD_BITS // bits)


def registers(shape: Sequence[int], bits: int = WORD_BITS) -> int:
    """How many vector registers hold an array. Its last two axes are padded to fill whole ones."""
    *leading, rows, columns = (1, 1, *shape)
    return math.prod(leading) * math.ceil(rows * bits / (WORD_BITS * SUBLANES)) * math.ceil(columns / LANES)


def tile_rows(rows: int, bits: int) -> int:
    """The height of the tiles of a buffer in memory. The compiler may choose taller ones for a packed type."""
    return max(packing(bits), _padded_height(rows))


def tiled_bytes(shape: Sequence[int], bits: int) -> int:
    """The room that a buffer takes once it is padded to whole tiles."""
    if len(shape) < 2:
        return _rounded_up(math.prod(shape), LANES * packing(bits)) * bits // 8
    *leading, rows, columns = shape
    matrix_elements = _rounded_up(rows, tile_rows(rows, bits)) * _rounded_up(columns, LANES)
    return math.prod(leading) * matrix_elements * bits // 8


def copy_cost_bytes(window: Sequence[int], shape: Sequence[int], bits: int) -> float:
    """The cost of copying a `window` of an array, as the bytes that one long copy would move in the same time.

    It pads less than `tiled_bytes`, because it measures traffic and not room. A buffer must reserve whole words in
    whole tiles, even for a vector or for one row of a packed type. A copy is charged only for the rows that it takes
    from each tile, and for a vector's own elements.
    """
    if len(window) < 2 or not math.prod(window):
        return math.prod(window) * bits / 8
    leading_ones = [1] * (len(window) - 2)
    tile = (*leading_ones, _padded_height(window[-2]), LANES)
    window_tiles = [math.ceil(size / side) for size, side in zip(window, tile, strict=True)]
    array_tiles = [math.ceil(size / side) for size, side in zip(shape, tile, strict=True)]
    # The window is contiguous from the last axis that it takes only in part. The axes before that break it up.
    partial_axes = [axis for axis, count in enumerate(window_tiles) if count < array_tiles[axis]]
    pieces = math.prod(window_tiles[: max(partial_axes, default=0)])
    return math.prod(window_tiles) * math.prod(tile) * bits / 8 + (pieces - 1) * _BYTES_PER_PIECE


def _padded_height(rows: int) -> int:
    """Few rows get a short tile: the smallest power of two that holds them."""
    return min(SUBLANES, 1 << max(0, rows - 1).bit_length())


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
