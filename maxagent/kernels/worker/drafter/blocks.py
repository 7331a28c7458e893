"""The block sizes that a drafted kernel offers as knobs, and those that it starts with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH

# What to call an operand with these axes, when the reference has no name for it.
ROLES = {
    "attention": {"query": [ROWS, DEPTH], "key": [COLUMNS, DEPTH], "value": [COLUMNS, WIDTH], "bias": [ROWS, COLUMNS]},
    "matmul": {"left": [ROWS, DEPTH], "right": [COLUMNS, DEPTH], "per_column": [COLUMNS], "per_row": [ROWS]},
    "rowwise": {"array": [ROWS, COLUMNS], "per_column": [COLUMNS], "per_row": [ROWS]},
}
_LANES = 128


@dataclass(frozen=True)
class Choices:
    first: Any
    options: list[Any]


def _blocks(length: int, wanted: int, least: int, most: int) -> Choices:
    """Powers of two, and the larger sizes that divide the axis. It starts near `wanted`, with little overhang."""
    powers = [1 << shift for shift in range(least.bit_length() - 1, most.bit_length())]
    options = {size for size in powers if size < 2 * length} or {least}
    divisors = [size for size in range(4 * _LANES, most + 1, 2 * _LANES) if length % size == 0]
    options |= set(divisors[-3:])
    small_enough = [size for size in options if size <= wanted] or [min(options)]
    return Choices(max(small_enough, key=lambda size: (-length % size <= length // 16, size)), sorted(options))


def for_matmul(sizes: Mapping[str, int], products: int, *, whole_rows: bool) -> dict[str, Choices]:
    rows = min(1024, 2**22 // (products * sizes["n"])) if whole_rows else 1024
    return {
        "BLOCK_M": _blocks(sizes["m"], rows, 128, 4096),
        "BLOCK_N": _blocks(sizes["n"], 1024, 256, 4096),
        "BLOCK_K": _blocks(sizes["k"], 2048, 256, 8192),
        "TILE_M": _blocks(sizes["m"], 512 // products, 256, 2048),
    }


def for_attention(sizes: Mapping[str, int], *, can_skip: bool) -> dict[str, Choices]:
    skipping = {"SKIP_MASKED": Choices(True, [False, True])} if can_skip else {}
    return {"BLOCK_M": _blocks(sizes["m"], 512, 128, 2048), "BLOCK_N": _blocks(sizes["n"], 512, 128, 2048), **skipping}


def for_rows(sizes: Mapping[str, int], operands: int, *, whole_rows: bool) -> dict[str, Choices]:
    columns = _blocks(sizes["n"], 2048 if sizes["m"] > 1 else 2**16, 512, 2**13 if sizes["m"] > 1 else 2**17)
    width = sizes["n"] if whole_rows else min(columns.first, sizes["n"])
    rows = _blocks(sizes["m"], 2**21 // (width * max(operands, 2)), 16, 4096)
    return {"BLOCK_M": rows} if whole_rows else {"BLOCK_M": rows, "BLOCK_N": columns}
