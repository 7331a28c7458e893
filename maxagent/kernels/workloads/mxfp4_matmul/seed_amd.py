"""An MXFP4 matmul in FlyDSL for gfx950, whose MFMA reads the 4-bit codes and applies their scales itself."""

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.runtime.device import get_rocm_arch

from maxagent.kernels.workloads.amd_parts import WAVE, RowCopy, SharedRows, WaveTiles, pipelined

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 128
WAVES_M = 2
WAVES_N = 2
LOAD_WORDS = 4
LDS_LAYOUT = "plain"
PIPELINE = "none"
KNOBS = {
    "BLOCK_M": [32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256],
    "BLOCK_K": [128, 256, 512],
    "WAVES_M": [1, 2, 4],
    "WAVES_N": [1, 2, 4],
    "LOAD_WORDS": [2, 4],
    "LDS_LAYOUT": ["plain", "padded", "swizzled"],
    "PIPELINE": ["none", "prefetch", "double"],
}

DEPTH = 128  # Of one MFMA: for each row, 16 words of codes and one of scales.
FP4 = 4  # The MFMA's number for the format.


class Operand:
    def __init__(self, allocator: fx.SharedAllocator, codes: fx.Tensor, scales: fx.Tensor, rows: int, first: Any):
        threads, stages, slices = WAVE * WAVES_M * WAVES_N, 1 + (PIPELINE == "double"), BLOCK_K // DEPTH
        self.codes = SharedRows(allocator, rows, 16 * slices, stages, LDS_LAYOUT)
        self.scales = SharedRows(allocator, rows, slices, stages, "plain")
        self.copies = [
            RowCopy(codes, self.codes, first, LOAD_WORDS, threads),
            RowCopy(scales, self.scales, first, math.gcd(slices, scales.shape.unpack()[1] // 4), threads),
        ]

    def read(self, stage: Any, row: Any, part: int, group: Any) -> tuple[fx.Vector, Any]:
        """A lane's 32 codes, and their scale in the lowest byte."""
        scales = self.scales.read(stage, row, part, 1)[0]
        return self.codes.read(stage, row, 16 * part + 4 * group, 4), scales >> 8 * group


def multiply_add(first: tuple[fx.Vector, Any], second: tuple[fx.Vector, Any], sums: fx.Vector) -> fx.Vector:
    operands = [first[0], second[0], sums, FP4, FP4, 0, first[1], 0, second[1]]
    return fx.Vector(fx.rocdl.mfma_scale_f32_16x16x128_f8f6f4(sums.type, operands))


def multiply_tile(left: tuple[fx.Tensor, fx.Tensor], right: tuple[fx.Tensor, fx.Tensor], out: fx.Tensor) -> None:
    k = 2 * left[0].shape.unpack()[1]
    if get_rocm_arch() != "gfx950" or k % DEPTH:
        raise ValueError(f"this kernel needs gfx950 (mi355x), and a k that is a multiple of {DEPTH}")
    allocator, first_row, first_column = fx.SharedAllocator(), fx.block_idx.x * BLOCK_M, fx.block_idx.y * BLOCK_N
    lefts, rights = Operand(allocator, *left, BLOCK_M, first_row), Operand(allocator, *right, BLOCK_N, first_column)
    tiles = WaveTiles(BLOCK_M, BLOCK_N, WAVES_M, WAVES_N)

    def accumulate(stage: Any, sums: list[fx.Vector]) -> list[fx.Vector]:
        for part in range(BLOCK_K // DEPTH):
            rows = [lefts.read(stage, row, part, tiles.group) for row in tiles.rows]
            columns = [rights.read(stage, column, part, tiles.group) for column in tiles.columns]
            pairs = zip(tiles.pairs, sums, strict=True)
            sums = [multiply_add(columns[across], rows[down], total) for (down, across), total in pairs]
        return sums

    sums = pipelined(lefts.copies + rights.copies, math.ceil(k / BLOCK_K), PIPELINE, accumulate, tiles.zeros())
    tiles.store(out, sums, first_row, out.shape.unpack()[0], first_column)


@flyc.kernel
def matmul(left: fx.Tensor, left_scales: fx.Tensor, right: fx.Tensor, right_scales: fx.Tensor, out: fx.Tensor) -> None:
    multiply_tile((left, left_scales), (right, right_scales), out)


@flyc.jit
def launch(
    left: fx.Tensor,
    left_scales: fx.Tensor,
    right: fx.Tensor,
    right_scales: fx.Tensor,
    out: fx.Tensor,
    stream: fx.Stream,
) -> None:
    m, n = out.shape.unpack()
    grid, block = (math.ceil(m / BLOCK_M), math.ceil(n / BLOCK_N)), (WAVE * WAVES_M * WAVES_N,)
    matmul(left, left_scales, right, right_scales, out).launch(grid=grid, block=block, stream=stream)


def workload(*operands: torch.Tensor) -> torch.Tensor:
    out = operands[0].new_empty(len(operands[0]), len(operands[2]), dtype=torch.bfloat16)
    launch(*map(flyc.from_torch_tensor, (*operands, out)), torch.cuda.current_stream())
    return out
