"""A kernel in which some threads share each row, and pass over it once for each round of reductions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import flydsl.expr as fx

from maxagent.kernels.worker.drafter.amd.parts.functions import where
from maxagent.kernels.worker.drafter.amd.parts.memory import Grid, Place, loop, store_all
from maxagent.kernels.workloads.amd_parts import WAVE, SharedRows

# For each reduction, how it combines two values, and the value that changes nothing.
COMBINERS = {
    "sum": (operator.add, 0.0),
    "max": (fx.max, -math.inf),
    "min": (fx.min, math.inf),
}


class Row:
    """One thread's share of a row. With `unrolled`, what it loads stays in registers from pass to pass."""

    def __init__(self, sizes: dict[str, int], starts: dict, threads: int, count: int, steps: int, unrolled: bool):
        self.threads, self.steps, self.unrolled = threads, steps, unrolled
        self.allocator = fx.SharedAllocator()
        row = starts["m"] + fx.thread_idx.x // threads
        column = starts["n"] + fx.thread_idx.x % threads * count
        self.at = lambda step: Place(sizes, starts | {"m": row, "n": column + step * threads * count}, "n", count)
        self.places = [self.at(step) for step in range(steps if unrolled else 1)]
        self.first = self.places[0]

    def _sweep(self, advance: Callable[[Place, list], list], carried: list) -> list:
        if not self.unrolled:
            return loop(0, self.steps, lambda step, values: advance(self.at(step), values), carried)
        for place in self.places:
            carried = advance(place, carried)
        return carried

    def reduce(self, terms: Callable[[Place], list], *kinds: str) -> list[fx.Vector]:
        """Reduce each of the `terms` along the row. Every thread of the row gets the results."""
        combiners = [COMBINERS[kind] for kind in kinds]

        def accumulate(at: Place, totals: list) -> list:
            is_inside = at.index("n") < at.sizes["n"]
            steps = zip(combiners, totals, terms(at), strict=True)
            return [combine(total, where(is_inside, term, neutral)) for (combine, neutral), total, term in steps]

        initial = [fx.Vector.filled(self.first.count, neutral, fx.Float32) for _, neutral in combiners]
        totals = self._sweep(accumulate, initial)
        return [self._across_threads(total, combine) for total, (combine, _) in zip(totals, combiners, strict=True)]

    def _across_threads(self, values: fx.Vector, combine: Callable) -> fx.Vector:
        total = folded(values, combine)
        for bit in range(min(self.threads, WAVE).bit_length() - 1):
            total = combine(total, fx.gpu.shuffle_xor(total, 1 << bit, WAVE))
        if self.threads > WAVE:
            waves = self.threads // WAVE
            partial = SharedRows(self.allocator, workgroup_threads(self.threads) // self.threads, waves, 1, "plain")
            row, wave = fx.thread_idx.x // self.threads, fx.thread_idx.x // WAVE % waves
            partial.write(0, row, wave, fx.Vector.from_elements([total]).bitcast(fx.Int32))
            fx.gpu.barrier()
            total = folded(partial.read(0, row, 0, waves).bitcast(fx.Float32), combine)
        return fx.Vector.from_elements([total])

    def store(self, results: Callable[[Place], dict]) -> None:
        """Write outputs that have the columns."""

        def write(at: Place, carried: list) -> list:
            store_all([at], [results(at)])
            return carried

        if self.unrolled:
            store_all(self.places, [results(place) for place in self.places])
        else:
            self._sweep(write, [fx.Int32(0)])

    def store_once(self, results: Callable[[Place], dict]) -> None:
        """Write outputs that have one element for each row."""
        store_all([self.first], [results(self.first)])


def folded(values: Any, combine: Callable) -> Any:
    total, *others = values
    for value in others:
        total = combine(total, value)
    return total


def workgroup_threads(threads_per_row: int) -> int:
    return max(threads_per_row, 4 * WAVE)


def over_rows(grid: Grid, body: Callable[[Row], None], threads: int, count: int, *, keeps_row: bool) -> None:
    """Give each row to so many `threads`, each of which takes `count` neighbours at a time."""
    steps = math.ceil(grid.sizes["n"] / (threads * count))
    if keeps_row and steps * count > 128:
        raise ValueError("a thread's share of the row is too long to keep in registers")
    blocks = {"m": workgroup_threads(threads) // threads, "n": grid.sizes["n"]}
    grid.launch(
        blocks,
        workgroup_threads(threads),
        lambda starts: body(Row(grid.sizes, starts, threads, count, steps, keeps_row)),
    )


def over_elements(grid: Grid, body: Callable[[Row], None], threads: int, count: int, steps: int) -> None:
    """With nothing to reduce, several workgroups may share a row. Each thread takes `steps` runs of `count`."""
    blocks = {"m": workgroup_threads(threads) // threads, "n": threads * count * steps}
    grid.launch(
        blocks, workgroup_threads(threads), lambda starts: body(Row(grid.sizes, starts, threads, count, steps, True))
    )
