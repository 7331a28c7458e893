"""A kernel of attention with a running softmax. Each wave keeps some queries, and keys and values pass through LDS."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import flydsl.expr as fx

from maxagent.kernels.worker.drafter.amd.parts.functions import exp, where
from maxagent.kernels.worker.drafter.amd.parts.memory import Grid, Operand, Place, loop, store_all
from maxagent.kernels.worker.drafter.amd.parts.products import SharedTile, Workgroup, lane_runs, multiply_add
from maxagent.kernels.worker.drafter.amd.parts.rows import folded
from maxagent.kernels.workloads.amd_parts import TILE, WAVE, stash_all

LOWEST = -3.4028234663852886e38  # A running maximum starts here, since minus infinity minus itself is NaN.


def visible_columns(edges: list[tuple[int, int, int]], rows: tuple[Any, Any], n: int, library: Any) -> tuple[Any, Any]:
    """The first column that any row from one of `rows` to the other may see, and the end of those columns.

    A row sees a column if `a * row + b * column + c >= 0` for each `(a, b, c)` of `edges`. No `b` is zero.
    """
    first, end = 0, n
    for a, b, c in edges:
        slack = a * rows[a > 0] + c
        if b > 0:
            first = library.max(first, -(slack // b))
        else:
            end = library.min(end, slack // -b + 1)
    return first, end


def across_groups(value: Any, combine: Callable) -> Any:
    """Combine the values of the four lanes that share a row of a tile."""
    for distance in (TILE, 2 * TILE):
        value = combine(value, fx.gpu.shuffle_xor(value, distance, WAVE))
    return value


def running_softmax(scores: list[fx.Vector], peak: Any, total: Any) -> tuple[list[fx.Vector], Any, Any, Any]:
    """Return a block's weights, the factor for what was summed before, the row's maximum, and this lane's sum."""
    highest = folded(folded(scores, fx.maxnumf), fx.maxnumf)
    new_peak = fx.maxnumf(peak, across_groups(highest, fx.maxnumf))
    weights = [exp(tile - new_peak) for tile in scores]
    decay = exp(fx.Vector.from_elements([peak - new_peak]))[0]
    return weights, decay, new_peak, total * decay + sum(weights[1:], weights[0]).reduce("add")


def attend(
    grid: Grid,
    queries: Callable[[Place], fx.Vector],
    keys: tuple[Operand, Any],
    scores: Callable[[Place, fx.Vector], fx.Vector],
    values: tuple[Operand, Any],
    results: Callable[[Place, fx.Vector], dict],
    edges: list[tuple[int, int, int]],
    rows_per_wave: int,
    waves: int,
    block_n: int,
) -> None:
    """`keys` and `values` come with the dtypes of their products. Blocks that `edges` rule out are skipped."""
    sizes, key_dtype, value_dtype = grid.sizes, keys[1], values[1]
    depth, width = (TILE * math.ceil(sizes[axis] / TILE) for axis in ("k", "width"))
    block_m, row_tiles, width_tiles = rows_per_wave * waves, rows_per_wave // TILE, width // TILE
    # A row that sees nothing averages over every column.
    spans = [visible_columns(edges, (row, row), sizes["n"], builtins) for row in range(sizes["m"])]
    edges = edges if all(first < end for first, end in spans) else []

    def body(starts: dict[str, Any]) -> None:
        workgroup = Workgroup(sizes, starts, "n", WAVE * waves, 1, "padded")
        key_tile = SharedTile(*keys, {"n": block_n, "k": depth}, workgroup)
        value_tile = SharedTile(*values, {"width": width, "n": block_n}, workgroup)
        lane, quad = fx.thread_idx.x % TILE, fx.thread_idx.x % WAVE // TILE * 4
        first_row = starts["m"] + fx.thread_idx.x // WAVE * rows_per_wave + lane
        rows = [starts | {"m": first_row + TILE * tile} for tile in range(row_tiles)]
        runs, columns = lane_runs(depth, key_dtype), range(0, block_n, TILE)

        def query_run(at: Place) -> fx.Vector:
            return where(at.index("k") < sizes["k"], queries(at), 0.0).to(key_dtype)

        held = [[query_run(Place(sizes, row | {"k": start}, "k", count)) for start, count in runs] for row in rows]

        def score_tile(step: Any, tile: int, column: int) -> fx.Vector:
            product = fx.Vector.filled(4, 0.0, fx.Float32)
            for run, query in zip(runs, held[tile], strict=True):
                product = multiply_add(key_tile.read(0, column + lane, *run), query, product)
            at = Place(sizes, rows[tile] | {"n": step * block_n + column + quad}, "n", 4)
            return where(at.index("n") < sizes["n"], scores(at, product), -math.inf)

        def advance(step: Any, carried: list) -> list:
            fetched = [key_tile.fetch(step + 1), value_tile.fetch(step + 1)]
            fx.rocdl.sched_barrier(0)  # Or the compiler moves the loads down to their first use.
            updated = []
            for tile in range(row_tiles):
                peak, total, *sums = carried[tile * (2 + width_tiles) : (tile + 1) * (2 + width_tiles)]
                block = [score_tile(step, tile, column) for column in columns]
                weights, decay, peak, total = running_softmax(block, peak, total)
                sums = [part * decay for part in sums]
                for column, weight in zip(columns, weights, strict=True):
                    narrow = weight.to(value_dtype)
                    runs_of_values = [value_tile.read(0, row + lane, column + quad, 4) for row in range(0, width, TILE)]
                    sums = [multiply_add(run, narrow, part) for run, part in zip(runs_of_values, sums, strict=True)]
                updated += [peak, total, *sums]
            fx.gpu.barrier()
            stash_all([key_tile, value_tile], 0, fetched)
            return updated

        first, end = visible_columns(edges, (starts["m"], starts["m"] + block_m - 1), sizes["n"], fx)
        first_step, end_step = fx.Int32(first // block_n), fx.Int32((end + block_n - 1) // block_n)
        stash_all([key_tile, value_tile], 0, [key_tile.fetch(first_step), value_tile.fetch(first_step)])
        initial = [fx.Float32(LOWEST), fx.Float32(0), *[fx.Vector.filled(4, 0.0, fx.Float32)] * width_tiles]
        carried = loop(first_step, end_step, advance, initial * row_tiles)
        for tile, row in enumerate(rows):
            _, total, *sums = carried[tile * (2 + width_tiles) : (tile + 1) * (2 + width_tiles)]
            scale = 1.0 / across_groups(total, operator.add)
            places = [Place(sizes, row | {"width": start + quad}, "width", 4) for start in range(0, width, TILE)]
            store_all(places, [results(place, part * scale) for place, part in zip(places, sums, strict=True)])

    grid.launch({"m": block_m}, WAVE * waves, body)
