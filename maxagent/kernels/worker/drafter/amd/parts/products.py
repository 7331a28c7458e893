"""A kernel of matrix products: tiles of the operands pass through LDS, and each wave sums its share with MFMAs."""

import math
from collections.abc import Callable
from typing import Any

import flydsl.expr as fx
from flydsl._mlir import ir
from flydsl.runtime.device import get_rocm_arch

from maxagent.kernels.worker.drafter.amd.parts.memory import Grid, Operand, Place, part_of, store_all
from maxagent.kernels.workloads.amd_parts import TILE, WAVE, SharedRows, WaveTiles, pipelined, shares


def multiply_add(first: fx.Vector, second: fx.Vector, sums: fx.Vector) -> fx.Vector:
    """Add `second @ first.T` for a tile. A lane gives a run of a row of each, and gets four neighbours in a row."""
    is_half = first.dtype is fx.Float16
    if first.dtype is fx.Float32:
        in_order = ir.Attribute.parse("#rocdl<mfma_perm_b none>")  # FlyDSL has no wrapper for this instruction.
        for one, other in zip(first, second, strict=True):
            mfma = fx.rocdl.mfma_f32_16x16x4f32(sums.type, one.ir_value(), other.ir_value(), sums, 0, 0, in_order)
            sums = fx.Vector(mfma.result)
    elif len(first) == 8 and get_rocm_arch() == "gfx950":
        mfma = fx.rocdl.mfma_f32_16x16x32_f16 if is_half else fx.rocdl.mfma_f32_16x16x32_bf16
        sums = fx.Vector(mfma(sums.type, [first, second, sums]))
    else:
        mfma = fx.rocdl.mfma_f32_16x16x16f16 if is_half else fx.rocdl.mfma_f32_16x16x16bf16_1k
        for start in range(0, len(first), 4):
            runs = [part_of(side if is_half else side.bitcast(fx.Int16), start, 4) for side in (first, second)]
            sums = fx.Vector(mfma(sums.type, [*runs, sums]))
    return sums


def lane_runs(depth: int, dtype: Any) -> list[tuple[Any, int]]:
    """The start and length of each run that this lane gives to the MFMAs. `depth` is a multiple of 16."""
    count = 8 if dtype.width == 16 and depth % 32 == 0 else 4
    group = fx.thread_idx.x % WAVE // TILE
    return [(start + count * group, count) for start in range(0, depth, 4 * count)]


class SharedTile:
    """An operand's tile in LDS, with the contracted axis last. `block` has its two axes and their lengths.

    It is brought there in two halves, `fetch` and `stash`, so that other work can go between them.
    """

    def __init__(self, operand: Operand, dtype: Any, block: dict[str, int], workgroup: "Workgroup") -> None:
        self.operand, self.dtype, self.workgroup = operand, dtype, workgroup
        (self.row_axis, rows), (self.depth_axis, depth) = block.items()
        self.block, self.per_word = block, 32 // dtype.width
        self.shared = SharedRows(workgroup.allocator, rows, depth // self.per_word, workgroup.stages, workgroup.layout)
        self.count = 4 * self.per_word
        # If the operand lies the other way in memory, each thread takes four steps of depth and transposes them.
        self.is_transposed = operand.strides.get(self.row_axis) == 1 and operand.strides[self.depth_axis] != 1
        if self.is_transposed:
            if rows * depth < 4 * self.count * workgroup.threads:
                self.count = 4
            places = shares(rows // self.count, depth // 4, workgroup.threads)
            self.places = [(row * self.count, 4 * column) for row, column in places]
        else:
            places = shares(rows, depth // self.count, workgroup.threads)
            self.places = [(row, column * self.count) for row, column in places]

    def fetch(self, step: Any) -> list[list[fx.Vector]]:
        workgroup = self.workgroup
        starts = workgroup.starts | {workgroup.loop_axis: step * self.block[workgroup.loop_axis]}

        def load(row: Any, column: Any) -> fx.Vector:
            indices = starts | {
                self.row_axis: starts.get(self.row_axis, 0) + row,
                self.depth_axis: starts.get(self.depth_axis, 0) + column,
            }
            axis = self.row_axis if self.is_transposed else self.depth_axis
            return Place(workgroup.sizes, indices, axis, self.count).load(self.operand, self.dtype)

        depths = range(4 if self.is_transposed else 1)
        return [[load(row, column + down) for down in depths] for row, column in self.places]

    def stash(self, stage: Any, fetched: list[list[fx.Vector]]) -> None:
        for (row, column), runs in zip(self.places, fetched, strict=True):
            if self.is_transposed:
                bits = [run.bitcast(fx.Int16 if self.per_word == 2 else fx.Int32) for run in runs]
                runs = [fx.Vector.from_elements([run[across] for run in bits]) for across in range(self.count)]
            for across, run in enumerate(runs):
                self.shared.write(stage, row + across, column // self.per_word, run.bitcast(fx.Int32))

    def read(self, stage: Any, row: Any, column: Any, count: int) -> fx.Vector:
        return self.shared.read(stage, row, column // self.per_word, count // self.per_word).bitcast(self.dtype)


class Workgroup:
    """What the tiles of one workgroup have in common. They move along `loop_axis`, a block at each step."""

    def __init__(self, sizes: dict[str, int], starts: dict, loop_axis: str, threads: int, stages: int, layout: str):
        self.sizes, self.starts, self.loop_axis, self.threads = sizes, starts, loop_axis, threads
        self.allocator, self.stages, self.layout = fx.SharedAllocator(), stages, layout


def multiply(
    grid: Grid,
    products: list[tuple[Operand, Operand, Any]],
    results: Callable[..., dict],
    block: tuple[int, int, int],
    waves: tuple[int, int],
    layout: str,
    pipeline: str,
) -> None:
    """Each of `products` is a left and a right operand and a dtype. `results` takes a place and their values there."""
    (block_m, block_n, block_k), threads = block, WAVE * math.prod(waves)

    def body(starts: dict[str, Any]) -> None:
        workgroup = Workgroup(grid.sizes, starts, "k", threads, 2 if pipeline == "double" else 1, layout)
        wave = WaveTiles(block_m, block_n, *waves)
        tiles: dict[tuple[Operand, Any], SharedTile] = {}  # Products may share an operand.
        for left, right, dtype in products:
            for operand, rows in (left, {"m": block_m}), (right, {"n": block_n}):
                if (operand, dtype) not in tiles:
                    tiles[operand, dtype] = SharedTile(operand, dtype, rows | {"k": block_k}, workgroup)

        def accumulate(stage: Any, sums: list[fx.Vector]) -> list[fx.Vector]:
            sums = list(sums)
            for number, (left, right, dtype) in enumerate(products):
                for run in lane_runs(block_k, dtype):
                    rows = [tiles[left, dtype].read(stage, row, *run) for row in wave.rows]
                    columns = [tiles[right, dtype].read(stage, column, *run) for column in wave.columns]
                    for position, (down, across) in enumerate(wave.pairs, number * len(wave.pairs)):
                        sums[position] = multiply_add(columns[across], rows[down], sums[position])
            return sums

        steps = math.ceil(grid.sizes["k"] / block_k)
        sums = pipelined(list(tiles.values()), steps, pipeline, accumulate, wave.zeros() * len(products))
        for down, row in enumerate(wave.rows):
            columns = [starts["n"] + column - wave.lane + 4 * wave.group for column in wave.columns]
            places = [Place(grid.sizes, starts | {"m": starts["m"] + row, "n": column}, "n", 4) for column in columns]
            numbered = enumerate(places, down * len(places))
            store_all(places, [results(place, *sums[position :: len(wave.pairs)]) for position, place in numbered])

    grid.launch({"m": block_m, "n": block_n}, threads, body)
