"""The block sizes that a drafted kernel offers as knobs, and those that it starts with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LARGE_BLOCK = 1024
_LANES = 128
_VMEM_SHARE_OF_BLOCKS = 0.75  # The rest is left for intermediates.


# The rows, columns and depth of the blocks that a matmul may start with, the best first. None is the whole depth: one
# operand's block then stays in VMEM over many steps, and an epilogue overlaps with the next product. With less depth,
# both operands are fetched at every step, which only wide blocks hide.
Start = tuple[int, int, int | None]
MATMUL_STARTS: list[Start] = [(1024, 1024, None), (1024, 512, None), (1024, 2048, 2048)]
WHOLE_ROW_STARTS: list[Start] = [(1024, 1024, None), (1024, 2048, 1024)]
CHAIN_STARTS: list[Start] = [*MATMUL_STARTS[:2], (1024, 256, None), (512, 256, None), (256, 256, 2048)]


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


def with_first_that_fits(
    knobs: dict[str, Choices],
    sizes: Mapping[str, int],
    starts: Sequence[Start],
    vmem_bytes: Callable[[Mapping[str, int]], int],
    vmem_mib: int,
) -> dict[str, Choices]:
    """Give a matmul the first of the `starts` that fits, if any does. `vmem_bytes` gets each axis's block length."""
    # A thin product has little work in each row, and a step must be long enough to hide the start of its copies.
    least_rows = min(4096, 2**20 // (sizes["n"] + sizes["k"] + sizes.get("width", 0)))
    for rows, columns, depth in starts:
        depths = knobs["BLOCK_K"].options
        firsts = {
            "m": _first_choice(sizes["m"], knobs["BLOCK_M"].options, max(rows, least_rows)),
            "n": _first_choice(sizes["n"], knobs["BLOCK_N"].options, columns),
            "k": _first_choice(sizes["k"], depths, depth) if depth else _covering(sizes["k"], depths),
        }
        block = {**sizes, **{axis: min(sizes[axis], first) for axis, first in firsts.items()}}
        has_wanted_depth = depth is not None or block["k"] == sizes["k"]
        if has_wanted_depth and _fits(vmem_bytes(block), vmem_mib):
            names = {f"BLOCK_{axis.upper()}": first for axis, first in firsts.items()}
            return knobs | {name: Choices(first, knobs[name].options) for name, first in names.items()}
    return knobs


def for_groups(
    sizes: Mapping[str, int], groups: int, products: int, itemsize: int, vmem_mib: int
) -> dict[str, Choices]:
    """Return the knobs of grouped products. A block that two groups share is visited twice, so blocks are short."""
    rows = _block_choices(sizes["m"], wanted=max(256, min(512, sizes["m"] // (4 * groups))), least=128, most=1024)
    if sizes["m"] > 768:  # On a v6e, the shortest that hides the fetch of a matrix lies between 512 and 1024.
        rows = Choices(rows.first, sorted({*rows.options, 768}))
    columns = _block_choices(sizes["n"], wanted=2048 // products, least=256, most=4096)
    knobs = {
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "BLOCK_K": _block_choices(sizes["k"], wanted=1024, least=256, most=8192),
        "TILE_M": _block_choices(min(sizes["m"], 512), wanted=256, least=128, most=512),
    }
    if sizes["m"] <= groups * rows.first:  # No matrix would serve a second block of rows.
        return knobs
    operands = 2 * itemsize * sizes["k"] * (rows.first + products * columns.first)
    depths = knobs["BLOCK_K"].options
    if depths[-1] >= sizes["k"] and _fits(operands + 2 * 4 * rows.first * columns.first, vmem_mib):
        knobs["BLOCK_K"] = Choices(_covering(sizes["k"], depths), depths)
    return knobs


def for_attention(sizes: Mapping[str, int], *, can_skip: bool, block: int = 512) -> dict[str, Choices]:
    """Return the knobs of an attention kernel. It `can_skip` blocks if its mask follows from positions alone."""
    knobs = {
        "BLOCK_M": _block_choices(sizes["m"], wanted=block, least=128, most=2048),
        "BLOCK_N": _block_choices(sizes["n"], wanted=block, least=128, most=2048),
    }
    if can_skip:
        knobs["SKIP_MASKED"] = Choices(True, [False, True])
    return knobs


def for_trainable_attention(
    sizes: Mapping[str, int], forward: Mapping[str, Choices], operand_bytes: int, vmem_mib: int
) -> dict[str, Choices]:
    """Add the backward kernel's knobs to the `forward` one's. Its operands come with gradients and their sums."""
    if not vmem_mib:  # A CPU's cache holds a few hundred rows of scores.
        rows = _block_choices(sizes["m"], wanted=256, least=64, most=1024)
        return {**forward, "BLOCK_M": rows, "BACKWARD_BLOCK_M": rows}
    backward = for_attention(sizes, can_skip=False, block=attention_block(4 * operand_bytes, vmem_mib))
    return {**forward, **{f"BACKWARD_{name}": choices for name, choices in backward.items()}}


def attention_block(operand_bytes: int, vmem_mib: int) -> int:
    """Return the side of the first blocks of scores. The operands take `operand_bytes` if it is `LARGE_BLOCK`.

    A block waits for two products and a reduction in turn, which costs a large one less of its time.
    """
    score_bytes = 4 * 4 * LARGE_BLOCK**2  # A few float32 copies.
    return LARGE_BLOCK if operand_bytes + score_bytes <= _VMEM_SHARE_OF_BLOCKS * vmem_mib * 2**20 else LARGE_BLOCK // 2


def for_paged_attention(sizes: Mapping[str, int], bytes_per_position: int, vmem_mib: int) -> dict[str, Choices]:
    """Return the knobs of a kernel that holds all heads at once. Its keys and its queries each get a part of VMEM."""
    quarter = vmem_mib * 2**20 // 4
    bytes_per_row = 4 * sizes["heads"] * (2 * _LANES + 3 * max(sizes["width"], _LANES))
    return {
        "BLOCK_M": _block_choices(sizes["m"], wanted=min(1024, quarter // bytes_per_row), least=16, most=2048),
        "BLOCK_N": _block_choices(
            sizes["n"], wanted=min(1024, quarter // (4 * bytes_per_position)), least=128, most=2048
        ),
        "BUFFERS": Choices(2, [2, 3, 4]),
    }


def for_rows(sizes: Mapping[str, int], operands: int, *, whole_rows: bool) -> dict[str, Choices]:
    """Return the knobs of a kernel without products. The blocks of its operands start at 2 ** 21 elements in all."""
    if sizes["m"] > 1:
        columns = _block_choices(sizes["n"], wanted=2048, least=512, most=2**13)
    else:
        columns = _block_choices(sizes["n"], wanted=2**16, least=512, most=2**17)
    width = sizes["n"] if whole_rows else min(columns.first, sizes["n"])
    rows = _block_choices(sizes["m"], wanted=2**21 // (width * max(operands, 2)), least=16, most=4096)
    return {"BLOCK_M": rows} if whole_rows else {"BLOCK_M": rows, "BLOCK_N": columns}


def for_chunks(sizes: Mapping[str, int]) -> dict[str, Choices]:
    """Return the knobs of a linear attention that carries a state. A block's chunks are unrolled, so as to overlap."""
    rows = 2**18 // max(sizes["k"], sizes["width"], _LANES)
    return {
        "BLOCK_M": _block_choices(sizes["m"], wanted=rows, least=128, most=4096),
        "CHUNK": Choices(256, [128, 256, 512]),
    }


def for_recurrence(sizes: Mapping[str, int], bytes_per_step: Callable[[int], int], vmem_mib: int) -> dict[str, Choices]:
    """Return the knobs of a loop over `t` steps. A block of its state starts at a quarter of the registers."""
    columns = _block_choices(sizes["n"], wanted=2**14 // max(sizes["m"], 8), least=_LANES, most=4096)
    steps = vmem_mib * 2**20 // 8 // bytes_per_step(columns.first)
    return {
        "BLOCK_T": _block_choices(sizes["t"], wanted=min(steps, 256), least=16, most=2048),
        "BLOCK_N": columns,
        "UNROLL": Choices(16, [16, 32]),  # Whole tiles of bfloat16.
    }


def _block_choices(length: int, *, wanted: int, least: int, most: int) -> Choices:
    """Offer powers of two, and a few large sizes that divide the axis. Start at or below `wanted`."""
    powers = [1 << shift for shift in range(least.bit_length() - 1, most.bit_length())]
    options = {size for size in powers if size < 2 * length} or {least}
    divisors = [size for size in range(4 * _LANES, most + 1, 2 * _LANES) if length % size == 0]
    options |= set(divisors[-3:])
    return Choices(_first_choice(length, sorted(options), wanted), sorted(options))


def _first_choice(length: int, options: Sequence[int], wanted: int) -> int:
    small_enough = [size for size in options if size <= wanted] or [min(options)]
    with_little_padding = [size for size in small_enough if -length % size <= length // 16]
    return max(with_little_padding or small_enough)


def _covering(length: int, options: Sequence[int]) -> int:
    """Return the least of the options that covers the axis, or else the largest."""
    return next((size for size in options if size >= length), options[-1])


def _fits(needed_bytes: int, vmem_mib: int) -> bool:
    return needed_bytes <= _VMEM_SHARE_OF_BLOCKS * vmem_mib * 2**20
