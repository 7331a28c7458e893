"""The block sizes that a drafted kernel offers as knobs, and those that it starts with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_LANES = 128
_VMEM_SHARE_OF_BLOCKS = 0.75  # The rest is left for intermediates.


@dataclass(frozen=True)
class Choices:
    """The values of one knob, and the one that a draft starts with."""

    first: Any
    options: list[Any]


# In the functions below, `sizes` has the length of each of the kernel's axes, by its name.


def for_matmul(sizes: Mapping[str, int], products: int, *, whole_rows: bool) -> dict[str, Choices]:
    """Return the knobs of a kernel with that many products, each of which has its own accumulator."""
    rows = min(1024, 2**22 // (products * sizes["n"])) if whole_rows else 1024
    return {
        "BLOCK_M": _block_choices(sizes["m"], wanted=rows, least=128, most=4096),
        "BLOCK_N": _block_choices(sizes["n"], wanted=1024, least=256, most=4096),
        "BLOCK_K": _block_choices(sizes["k"], wanted=2048, least=256, most=8192),
        "TILE_M": _block_choices(sizes["m"], wanted=512 // products, least=256, most=2048),
    }


def for_groups(
    sizes: Mapping[str, int], groups: int, products: int, itemsize: int, vmem_mib: int
) -> dict[str, Choices]:
    """Return the knobs of grouped products. A block that two groups share is visited twice, so blocks are short."""
    rows = _block_choices(sizes["m"], wanted=max(256, min(512, sizes["m"] // (4 * groups))), least=128, most=1024)
    columns = _block_choices(sizes["n"], wanted=2048 // products, least=256, most=4096)
    knobs = {
        "BLOCK_M": Choices(rows.first, sorted({*rows.options, *(size for size in [768] if size < sizes["m"])})),
        "BLOCK_N": columns,
        "BLOCK_K": _block_choices(sizes["k"], wanted=1024, least=256, most=8192),
        "TILE_M": _block_choices(min(sizes["m"], 512), wanted=256, least=128, most=512),
    }
    if sizes["m"] <= groups * rows.first:  # No matrix would serve a second block of rows.
        return knobs
    operands = 2 * itemsize * sizes["k"] * (rows.first + products * columns.first)
    return with_whole_depth(knobs, sizes["k"], operands + 2 * 4 * rows.first * columns.first, vmem_mib)


def with_whole_depth(knobs: dict[str, Choices], depth: int, needed_bytes: int, vmem_mib: int) -> dict[str, Choices]:
    """Start with the whole depth in one block, if the `needed_bytes` for that fit.

    One operand's block then stays in VMEM over many steps, and an epilogue overlaps with the next product.
    """
    options = knobs["BLOCK_K"].options
    whole = [size for size in options if size >= depth]
    if not whole or needed_bytes > _VMEM_SHARE_OF_BLOCKS * vmem_mib * 2**20:
        return knobs
    return knobs | {"BLOCK_K": Choices(whole[0], options)}


def for_attention(sizes: Mapping[str, int], *, can_skip: bool) -> dict[str, Choices]:
    """Return the knobs of an attention kernel. It `can_skip` blocks if its mask follows from positions alone."""
    knobs = {
        "BLOCK_M": _block_choices(sizes["m"], wanted=512, least=128, most=2048),
        "BLOCK_N": _block_choices(sizes["n"], wanted=512, least=128, most=2048),
    }
    if can_skip:
        knobs["SKIP_MASKED"] = Choices(True, [False, True])
    return knobs


def for_rows(sizes: Mapping[str, int], operands: int, *, whole_rows: bool) -> dict[str, Choices]:
    """Return the knobs of a kernel without products. The blocks of its operands start at 2 ** 21 elements in all."""
    if sizes["m"] > 1:
        columns = _block_choices(sizes["n"], wanted=2048, least=512, most=2**13)
    else:
        columns = _block_choices(sizes["n"], wanted=2**16, least=512, most=2**17)
    width = sizes["n"] if whole_rows else min(columns.first, sizes["n"])
    rows = _block_choices(sizes["m"], wanted=2**21 // (width * max(operands, 2)), least=16, most=4096)
    return {"BLOCK_M": rows} if whole_rows else {"BLOCK_M": rows, "BLOCK_N": columns}


def _block_choices(length: int, *, wanted: int, least: int, most: int) -> Choices:
    """Offer powers of two, and a few large sizes that divide the axis. Start at or below `wanted`."""
    powers = [1 << shift for shift in range(least.bit_length() - 1, most.bit_length())]
    options = {size for size in powers if size < 2 * length} or {least}
    divisors = [size for size in range(4 * _LANES, most + 1, 2 * _LANES) if length % size == 0]
    options |= set(divisors[-3:])

    small_enough = [size for size in options if size <= wanted] or [min(options)]
    with_little_padding = [size for size in small_enough if -length % size <= length // 16]
    return Choices(max(with_little_padding or small_enough), sorted(options))
