"""What the FlyDSL seeds have in common. A seed gets a copy of what it imports from here."""

from collections.abc import Callable
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

WAVE = 64
TILE = 16  # The side of an MFMA's result.
OUT_OF_RANGE = 2**31 - 16


class Buffer:
    """A tensor in global memory, addressed in bytes. Past its end, loads give zero and stores are dropped."""

    def __init__(self, tensor: fx.Tensor) -> None:
        if fx.size(tensor.shape).unpack() * tensor.element_type.width // 8 > OUT_OF_RANGE:
            raise ValueError("offsets have 32 bits, so a tensor must be smaller than 2 GiB")
        self.resource = fx.rocdl.get_buffer_rsrc(fx.get_iter(fx.rocdl.make_buffer_tensor(tensor, max_size=False)))

    def load(self, offset: Any, words: int, wanted: Any = None) -> fx.Vector:
        offset = fx.Int32(offset) if wanted is None else wanted.select(offset, OUT_OF_RANGE)
        kind = fx.Int32.ir_type if words == 1 else fx.Vector.make_type(words, fx.Int32)
        loaded = fx.rocdl.raw_ptr_buffer_load(kind, self.resource, offset, fx.Int32(0))
        return fx.Vector.from_elements([fx.Int32(loaded)]) if words == 1 else fx.Vector(loaded)

    def store(self, offset: Any, values: fx.Vector, wanted: Any) -> None:
        offset, words = wanted.select(offset, OUT_OF_RANGE).ir_value(), values.bitcast(fx.Int32).ir_value()
        fx.rocdl.raw_ptr_buffer_store(words, self.resource, offset, fx.Int32(0).ir_value())


class SharedRows:
    """Rows of 32-bit words in LDS. "padded" and "swizzled" spread a column over the banks, and "plain" does not."""

    def __init__(self, allocator: fx.SharedAllocator, rows: int, words: int, stages: int, layout: str) -> None:
        self.rows, self.words, self.layout = rows, words, layout
        self.pitch = words + 4 * (layout == "padded")
        self.start = allocator.allocate(fx.Array[fx.Int32, stages * rows * self.pitch, 16]).peek().ptr

    def _at(self, stage: Any, row: Any, word: Any) -> Any:
        if self.layout == "swizzled":
            word = word ^ (row // max(32 // self.words, 1) * 4 % self.words)
        return self.start + ((stage * self.rows + row) * self.pitch + word)

    def read(self, stage: Any, row: Any, word: Any, count: int) -> fx.Vector:
        return fx.Vector(fx.ptr_load(self._at(stage, row, word), fx.Vector.make_type(count, fx.Int32)))

    def write(self, stage: Any, row: Any, word: Any, values: fx.Vector) -> None:
        fx.ptr_store(values.ir_value(), self._at(stage, row, word))


def shares(rows: int, columns: int, threads: int) -> list[tuple[Any, Any]]:
    """This thread's places in a grid. If the threads do not divide it, some places are taken twice."""
    places = [(start + fx.thread_idx.x) % (rows * columns) for start in range(0, rows * columns, threads)]
    return [(place // columns, place % columns) for place in places]


class RowCopy:
    """Brings a tile of a row-major matrix to LDS in two halves, so that other work can go between them."""

    def __init__(self, tensor: fx.Tensor, shared: SharedRows, first_row: Any, width: int, threads: int) -> None:
        self.buffer, self.shared, self.first_row, self.width = Buffer(tensor), shared, first_row, width
        self.row_words = tensor.shape.unpack()[-1] * tensor.element_type.width // 32
        self.places = shares(shared.rows, shared.words // width, threads)

    def fetch(self, step: Any) -> list[fx.Vector]:
        fetched = []
        for row, column in self.places:
            word = step * self.shared.words + column * self.width
            wanted = word < self.row_words if self.row_words % self.shared.words else None
            fetched.append(self.buffer.load(4 * ((self.first_row + row) * self.row_words + word), self.width, wanted))
        return fetched

    def stash(self, stage: Any, fetched: list[fx.Vector]) -> None:
        for (row, column), values in zip(self.places, fetched, strict=True):
            self.shared.write(stage, row, column * self.width, values)


@flyc.jit
def pipelined(copies: list, steps: int, pipeline: str, accumulate: Callable, sums: list) -> list:
    """`accumulate(stage, sums)` for each step's tiles.

    "prefetch" fetches the next tiles into registers meanwhile, and "double" also gives them a second stage in LDS.
    """
    stages = 2 if pipeline == "double" else 1
    stash_all(copies, 0, [copy.fetch(fx.Int32(0)) for copy in copies])
    for step in range(steps - 1):
        sums = advance(copies, step, stages, pipeline, accumulate, sums)
    return accumulate((steps - 1) % stages, sums)


def advance(copies: list, step: Any, stages: int, pipeline: str, accumulate: Callable, sums: list) -> list:
    early = None if pipeline == "none" else [copy.fetch(step + 1) for copy in copies]
    fx.rocdl.sched_barrier(0)  # Or the compiler moves the loads down to their first use.
    sums = accumulate(step % stages, sums)
    if stages == 1:
        fx.gpu.barrier()
    stash_all(copies, (step + 1) % stages, early or [copy.fetch(step + 1) for copy in copies])
    return sums


def stash_all(copies: list, stage: Any, fetched: list) -> None:
    for copy, values in zip(copies, fetched, strict=True):
        copy.stash(stage, values)
    fx.gpu.barrier()


class WaveTiles:
    """A wave's share of a workgroup's result, as MFMA tiles. `rows` and `columns` are what this lane reads for each.

    The operands are given to the MFMA swapped, so that a lane ends up with four neighbours in a row.
    """

    def __init__(self, block_m: int, block_n: int, waves_m: int, waves_n: int) -> None:
        if block_m % (TILE * waves_m) or block_n % (TILE * waves_n):
            raise ValueError(f"each wave needs whole tiles of {TILE} by {TILE}")
        wave, lane = fx.thread_idx.x // WAVE, fx.thread_idx.x % WAVE
        height, width = block_m // waves_m, block_n // waves_n
        self.group, self.lane = lane // TILE, lane % TILE
        self.rows = [wave // waves_n * height + start + self.lane for start in range(0, height, TILE)]
        self.columns = [wave % waves_n * width + start + self.lane for start in range(0, width, TILE)]
        self.pairs = [(row, column) for row in range(len(self.rows)) for column in range(len(self.columns))]

    def zeros(self) -> list[fx.Vector]:
        return [fx.Vector.filled(4, 0.0, fx.Float32) for _ in self.pairs]

    def store(self, out: fx.Tensor, sums: list, first_row: Any, end_row: Any, first_column: Any) -> None:
        buffer, n, dtype = Buffer(out), out.shape.unpack()[1], out.element_type
        if n % 4:
            raise ValueError("n must be a multiple of 4")
        for (down, across), values in zip(self.pairs, sums, strict=True):
            row, column = first_row + self.rows[down], first_column + self.columns[across] - self.lane + 4 * self.group
            buffer.store((row * n + column) * (dtype.width // 8), values.to(dtype), (row < end_row) & (column < n))
