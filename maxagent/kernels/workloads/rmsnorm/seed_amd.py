"""RMS normalisation in FlyDSL. Some waves share a row, sum its squares by shuffles, and meet in LDS."""

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from maxagent.kernels.workloads.amd_parts import WAVE, Buffer, SharedRows

ROWS = 1
WAVES_PER_ROW = 4
LOAD_WORDS = 2
KEEP_ROW = False  # In registers, so that it is read only once.
KNOBS = {"ROWS": [1, 2, 4], "WAVES_PER_ROW": [1, 2, 4, 8], "LOAD_WORDS": [2, 4], "KEEP_ROW": [False, True]}

EPSILON = 1e-5


def sum_over_row(value: Any) -> Any:
    for distance in (32, 16, 8, 4, 2, 1):
        value += fx.gpu.shuffle_xor(value, distance, WAVE)
    if WAVES_PER_ROW == 1:
        return value
    partial = SharedRows(fx.SharedAllocator(), ROWS, WAVES_PER_ROW, 1, "plain")
    partial.write(0, fx.thread_idx.y, fx.thread_idx.x // WAVE, fx.Vector.from_elements([value]).bitcast(fx.Int32))
    fx.gpu.barrier()
    return partial.read(0, fx.thread_idx.y, 0, WAVES_PER_ROW).bitcast(fx.Float32).reduce("add")


def normalise_row(tokens: fx.Tensor, scale: fx.Tensor, out: fx.Tensor) -> None:
    (count, hidden), dtype = tokens.shape.unpack(), tokens.element_type
    row_bytes = hidden * dtype.width // 8
    if row_bytes % 8:
        raise ValueError("a row must be a multiple of 8 bytes")
    width, row = math.gcd(LOAD_WORDS, row_bytes // 4), fx.block_idx.x * ROWS + fx.thread_idx.y
    places = [start + 4 * width * fx.thread_idx.x for start in range(0, row_bytes, 4 * width * WAVE * WAVES_PER_ROW)]
    source, scales, target = Buffer(tokens), Buffer(scale), Buffer(out)

    def read(buffer: Buffer, start: Any) -> list[fx.Vector]:
        return [buffer.load(start + place, width, place < row_bytes).bitcast(dtype).to(fx.Float32) for place in places]

    parts = read(source, row * row_bytes)
    squares = sum((part * part for part in parts[1:]), parts[0] * parts[0]).reduce("add")
    factor = fx.math.rsqrt(sum_over_row(squares) / hidden + EPSILON)
    parts = parts if KEEP_ROW else read(source, row * row_bytes)
    for place, part, weights in zip(places, parts, read(scales, 0), strict=True):
        target.store(row * row_bytes + place, (part * factor * weights).to(dtype), (place < row_bytes) & (row < count))


@flyc.kernel
def rmsnorm(tokens: fx.Tensor, scale: fx.Tensor, out: fx.Tensor) -> None:
    normalise_row(tokens, scale, out)


@flyc.jit
def launch(tokens: fx.Tensor, scale: fx.Tensor, out: fx.Tensor, stream: fx.Stream) -> None:
    grid = (math.ceil(tokens.shape.unpack()[0] / ROWS),)
    rmsnorm(tokens, scale, out).launch(grid=grid, block=(WAVE * WAVES_PER_ROW, ROWS), stream=stream)


def workload(tokens: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(tokens)
    launch(*map(flyc.from_torch_tensor, (tokens, scale, out)), torch.cuda.current_stream())
    return out
