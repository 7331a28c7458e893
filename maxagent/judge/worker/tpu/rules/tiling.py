"""How arrays lie in a TPU's memory and registers: in tiles over their last two axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from maxagent.judge.worker.tpu.units import LANES, SUBLANES, bits_of

WORD_BITS = 32


def is_numeric(dtype: Any) -> bool:
    """Semaphores, random keys and the gradients of integers are not."""
    return dtype is not None and dtype != jax.dtypes.float0 and not jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def packing(dtype: Any) -> int:
    """How many rows share the words of one sublane."""
    return max(1, WORD_BITS // bits_of(dtype))


def tile_rows(rows: int, dtype: Any) -> int:
    """A short array gets a shorter tile. The compiler may choose a taller one for a packed type that fills it."""
    return max(packing(dtype), min(SUBLANES, 1 << max(0, rows - 1).bit_length()))


def tiled_bytes(shape: Sequence[int], dtype: Any) -> int:
    """The size of an array that is padded to whole tiles."""
    if len(shape) < 2:
        return _rounded_up(math.prod(shape), LANES * packing(dtype)) * bits_of(dtype) // 8
    *leading, rows, columns = shape
    matrix = _rounded_up(rows, tile_rows(rows, dtype)) * _rounded_up(columns, LANES)
    return math.prod(leading) * matrix * bits_of(dtype) // 8


def described(array: Any) -> str:
    """Anything with a shape and a dtype, as `float32[8, 128]`."""
    return f"{array.dtype}{list(array.shape)}"


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
