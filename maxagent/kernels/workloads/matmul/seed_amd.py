"""A matmul in FlyDSL: tiles of both operands pass through LDS, and each wave sums its share with 16×16 MFMAs."""

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.runtime.device import get_rocm_arch

from maxagent.kernels.workloads.amd_parts import WAVE, Buffer, RowCopy, SharedRows, WaveTiles, pipelined, shares

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 32
WAVES_M = 2
WAVES_N = 2
LOAD_WORDS = 4
LDS_LAYOUT = "plain"
PIPELINE = "none"
KNOBS = {
    "BLOCK_M": [32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256],
    "BLOCK_K": [32, 64, 128],
    "WAVES_M": [1, 2, 4],
    "WAVES_N": [1, 2, 4],
    "LOAD_WORDS": [2, 4],
    "LDS_LAYOUT": ["plain", "padded", "swizzled"],
    "PIPELINE": ["none", "prefetch", "double"],
}


class ColumnCopy:
    """An MFMA wants a column's elements side by side, so each thread takes four rows and transposes them."""

    def __init__(self, right: fx.Tensor, shared: SharedRows, matrix: Any, first_column: Any, width: int, threads: int):
        self.buffer, self.shared, self.width = Buffer(right), shared, width
        self.k, self.n = right.shape.unpack()[-2:]
        self.start = matrix * (self.k * self.n) + first_column
        self.places = shares(BLOCK_N // (2 * width), BLOCK_K // 4, threads)

    def fetch(self, step: Any) -> list[list[fx.Vector]]:
        fetched = []
        for across, down in self.places:
            row = step * BLOCK_K + 4 * down
            first, wanted = (
                self.start + row * self.n + across * 2 * self.width,
                row < self.k if self.k % BLOCK_K else None,
            )
            fetched.append([self.buffer.load(2 * (first + down * self.n), self.width, wanted) for down in range(4)])
        return fetched

    def stash(self, stage: Any, fetched: list[list[fx.Vector]]) -> None:
        for (across, down), words in zip(self.places, fetched, strict=True):
            rows = [word.bitcast(fx.Int16) for word in words]
            for place in range(2 * self.width):
                column = fx.Vector.from_elements([row[place] for row in rows]).bitcast(fx.Int32)
                self.shared.write(stage, across * 2 * self.width + place, 2 * down, column)


def multiply_add(first: fx.Vector, second: fx.Vector, sums: fx.Vector, dtype: Any) -> fx.Vector:
    """Over the 8 elements that each lane holds: one instruction on gfx950, and two on gfx942."""
    is_half = dtype is fx.Float16
    if get_rocm_arch() == "gfx950":
        mfma = fx.rocdl.mfma_f32_16x16x32_f16 if is_half else fx.rocdl.mfma_f32_16x16x32_bf16
        return fx.Vector(mfma(sums.type, [first.bitcast(dtype), second.bitcast(dtype), sums]))
    mfma = fx.rocdl.mfma_f32_16x16x16f16 if is_half else fx.rocdl.mfma_f32_16x16x16bf16_1k
    for half in ([0, 1], [2, 3]):
        operands = [side.shuffle(side, half).bitcast(dtype if is_half else fx.Int16) for side in (first, second)]
        sums = fx.Vector(mfma(sums.type, [*operands, sums]))
    return sums


def multiply_tile(left: fx.Tensor, right: fx.Tensor, out: fx.Tensor, matrix: Any, first_row: Any, end_row: Any) -> None:
    """`right` may be a stack of matrices, of which `matrix` picks one."""
    (k, n), dtype = right.shape.unpack()[-2:], left.element_type
    if dtype.width != 16 or k % 4 or n % 4:
        raise ValueError("this kernel takes bfloat16 or float16, and k and n that are multiples of 4")
    threads, width = WAVE * WAVES_M * WAVES_N, math.gcd(LOAD_WORDS, k // 2, n // 2)
    allocator, stages, first_column = fx.SharedAllocator(), 1 + (PIPELINE == "double"), fx.block_idx.y * BLOCK_N
    lefts, rights = (SharedRows(allocator, rows, BLOCK_K // 2, stages, LDS_LAYOUT) for rows in (BLOCK_M, BLOCK_N))
    tiles = WaveTiles(BLOCK_M, BLOCK_N, WAVES_M, WAVES_N)

    def accumulate(stage: Any, sums: list[fx.Vector]) -> list[fx.Vector]:
        for start in range(0, BLOCK_K // 2, 16):
            rows = [lefts.read(stage, row, start + 4 * tiles.group, 4) for row in tiles.rows]
            columns = [rights.read(stage, column, start + 4 * tiles.group, 4) for column in tiles.columns]
            pairs = zip(tiles.pairs, sums, strict=True)
            sums = [multiply_add(columns[across], rows[down], total, dtype) for (down, across), total in pairs]
        return sums

    copies = [
        RowCopy(left, lefts, first_row, width, threads),
        ColumnCopy(right, rights, matrix, first_column, width, threads),
    ]
    sums = pipelined(copies, math.ceil(k / BLOCK_K), PIPELINE, accumulate, tiles.zeros())
    tiles.store(out, sums, first_row, end_row, first_column)


@flyc.kernel
def matmul(left: fx.Tensor, right: fx.Tensor, out: fx.Tensor) -> None:
    multiply_tile(left, right, out, 0, fx.block_idx.x * BLOCK_M, out.shape.unpack()[0])


@flyc.jit
def launch(left: fx.Tensor, right: fx.Tensor, out: fx.Tensor, stream: fx.Stream) -> None:
    m, n = out.shape.unpack()
    grid = math.ceil(m / BLOCK_M), math.ceil(n / BLOCK_N)
    matmul(left, right, out).launch(grid=grid, block=(WAVE * WAVES_M * WAVES_N,), stream=stream)


def workload(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    out = left.new_empty(len(left), right.shape[1])
    launch(*map(flyc.from_torch_tensor, (left, right, out)), torch.cuda.current_stream())
    return out
