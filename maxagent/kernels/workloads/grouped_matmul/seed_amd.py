"""A grouped matmul in FlyDSL. Each group's rows are cut into tiles of their own, so a tile has one expert."""

import math

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from maxagent.kernels.workloads.matmul.seed_amd import BLOCK_M, BLOCK_N, KNOBS, WAVE, WAVES_M, WAVES_N, multiply_tile

__all__ = ["KNOBS", "launch", "workload"]


@flyc.kernel
def grouped_matmul(rows: fx.Tensor, weights: fx.Tensor, sizes: fx.Tensor, out: fx.Tensor) -> None:
    expert, first_row, end_row = fx.Int32(0), fx.Int32(0), fx.Int32(0)
    tile, start = fx.block_idx.x, fx.Int32(0)
    for group in range(sizes.shape.unpack()):
        size = sizes[group]
        is_reached = tile >= 0
        expert = is_reached.select(group, expert)
        first_row = is_reached.select(start + tile * BLOCK_M, first_row)
        end_row = is_reached.select(start + size, end_row)
        tile, start = tile - (size + BLOCK_M - 1) // BLOCK_M, start + size
    if first_row < end_row:
        multiply_tile(rows, weights, out, expert, first_row, end_row)


@flyc.jit
def launch(rows: fx.Tensor, weights: fx.Tensor, sizes: fx.Tensor, out: fx.Tensor, stream: fx.Stream) -> None:
    m, n = out.shape.unpack()
    grid = m // BLOCK_M + sizes.shape.unpack(), math.ceil(n / BLOCK_N)  # Each group may end in a partial tile.
    grouped_matmul(rows, weights, sizes, out).launch(grid=grid, block=(WAVE * WAVES_M * WAVES_N,), stream=stream)


def workload(rows: torch.Tensor, weights: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    out = rows.new_empty(len(rows), weights.shape[2])
    launch(*map(flyc.from_torch_tensor, (rows, weights, sizes, out)), torch.cuda.current_stream())
    return out
