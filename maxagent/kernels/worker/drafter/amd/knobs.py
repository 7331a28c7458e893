"""The knobs of FlyDSL kernels, with first values that fit gfx942's 64 KiB of LDS and its registers."""

import math
from typing import Any, NamedTuple

_COMPUTE_UNITS = 304  # A smaller grid than this leaves part of an MI300X idle.
_LONGEST_KEPT_SHARE = 32  # The elements of one operand that a thread keeps in registers.


class Setting(NamedTuple):
    """A knob's first value, and all that a search may try."""

    value: Any
    choices: list[Any]


def for_rows(sizes: dict[str, int], itemsize: int, *, reduces: bool, is_alone: bool) -> dict[str, Setting]:
    """`itemsize` is that of the widest array with the columns. `is_alone` says that the draft has no other kernel."""
    count = min(16 // max(itemsize, 2), _next_power_of_2(sizes["n"]))
    runs = _next_power_of_2(math.ceil(sizes["n"] / count))
    if not reduces:
        threads = min(runs, 256)
    elif is_alone:  # A single wave needs no barrier, so each of its lanes takes up to four runs.
        threads = min(runs, max(64, runs // 4), 1024)
    else:  # With one run each, the code is the same for shorter rows, so that the whole draft can be checked small.
        threads = min(runs, 1024)
    knobs = {
        "THREADS_PER_ROW": Setting(threads, [2**bit for bit in range(11) if threads / 4 <= 2**bit <= threads * 4]),
        "ELEMENTS": Setting(count, sorted({count, 2, 4, 8})),
    }
    if not reduces:
        return knobs | {"STEPS": Setting(1, [1, 2, 4])}
    return knobs | {"KEEP_ROW": Setting(sizes["n"] <= threads * _LONGEST_KEPT_SHARE, [False, True])}


def for_matmul(sizes: dict[str, int], itemsize: int, products: int) -> dict[str, Setting]:
    batch = math.prod(size for axis, size in sizes.items() if axis.startswith("b"))
    fills_chip = batch * (sizes["m"] // 128) * (sizes["n"] // 128) >= _COMPUTE_UNITS
    block_m = 128 if fills_chip and products < 3 else 64
    block_n = 128 if fills_chip and products == 1 else 64
    return {
        "BLOCK_M": Setting(32 if sizes["m"] <= 32 else block_m, [32, 64, 128, 256]),
        "BLOCK_N": Setting(32 if sizes["n"] <= 32 else block_n, [32, 64, 128, 256]),
        "BLOCK_K": Setting(32 if sizes["k"] <= 32 else 128 // itemsize, [32, 64, 128]),
        "WAVES_M": Setting(2, [1, 2, 4]),
        "WAVES_N": Setting(2, [1, 2, 4]),
        "LDS_LAYOUT": Setting("swizzled", ["plain", "padded", "swizzled"]),
        "PIPELINE": Setting("prefetch", ["none", "prefetch", "double"]),
    }


def for_attention(sizes: dict[str, int], itemsize: int, edges: int) -> dict[str, Setting]:
    bytes_per_key = itemsize * (sizes["k"] + sizes["width"])
    block_n = 64 if bytes_per_key <= 512 else 32 if bytes_per_key <= 1024 else 16
    knobs = {
        "ROWS_PER_WAVE": Setting(16, [16, 32, 64]),
        "WAVES": Setting(4, [1, 2, 4, 8]),
        "BLOCK_N": Setting(block_n, [16, 32, 64, 128]),
    }
    # A band skips far more at the full shape than at a reduced one, so only a check at the full shape can pass it.
    return knobs | {"SKIP_BLOCKS": Setting(edges == 1, [False, True])} if edges else knobs


def _next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()
