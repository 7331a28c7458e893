"""Launching a kernel, and reading and writing its operands. Every value in a kernel is a short vector."""

import math
from collections.abc import Callable
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch

from maxagent.kernels.worker.drafter.amd.parts.view import View
from maxagent.kernels.workloads.amd_parts import OUT_OF_RANGE, Buffer


def as_argument(tensor: torch.Tensor) -> Any:
    """FlyDSL takes no booleans, and no tensor without axes."""
    stored = tensor.view(torch.int8) if tensor.dtype == torch.bool else tensor
    return flyc.from_torch_tensor(stored if stored.ndim else stored.view(1))


def shape_of(tensor: fx.Tensor) -> tuple[int, ...]:
    shape = tensor.shape.unpack()
    return (shape,) if isinstance(shape, int) else tuple(shape)


class Operand:
    """A kernel's array. Each of `axes` is a kernel axis's name, a function of the indices, or None for index 0."""

    buffer: Buffer  # It is set while the kernel is traced.

    def __init__(self, view: View, *axes: Any) -> None:
        self.view, self.dtype = view, view.tensor.element_type
        self.strides = {axis: stride for axis, stride in zip(axes, view.strides, strict=True) if axis}

    def piece_length(self, axis: str, count: int, length: int) -> int:
        """How many neighbours along `axis` one aligned access can move, without crossing the axis's end."""
        if self.strides.get(axis) != 1:
            return 1
        other_strides = [stride for other, stride in self.strides.items() if other != axis]
        return math.gcd(count, 128 // self.dtype.width, length, self.view.offset, *other_strides)

    def read(self, offset: Any, count: int, wanted: Any) -> fx.Vector:
        size = self.dtype.width // 8
        if count * size >= 4:
            return self.buffer.load(offset * size, count * size // 4, wanted).bitcast(self.dtype)
        kind = fx.Int16 if count * size == 2 else fx.Int8
        start = wanted.select(offset * size, OUT_OF_RANGE)
        loaded = fx.rocdl.raw_ptr_buffer_load(kind.ir_type, self.buffer.resource, start, fx.Int32(0))
        return fx.Vector.from_elements([kind(loaded)]).bitcast(self.dtype)

    def write(self, offset: Any, values: fx.Vector, wanted: Any) -> None:
        size = self.dtype.width // 8
        bits = values.bitcast({1: fx.Int8, 2: fx.Int16}.get(len(values) * size, fx.Int32))
        stored, start = bits if len(bits) > 1 else bits[0], wanted.select(offset * size, OUT_OF_RANGE)
        fx.rocdl.raw_ptr_buffer_store(stored.ir_value(), self.buffer.resource, start.ir_value(), fx.Int32(0).ir_value())


def part_of(values: fx.Vector, start: int, count: int) -> fx.Vector:
    return values if count == len(values) else values.shuffle(values, list(range(start, start + count)))


class Place:
    """The `count` elements that a thread works on. They start at `indices`, and run along `axis`.

    Past the end of any axis, loads give zero and stores are dropped.
    """

    def __init__(self, sizes: dict[str, int], indices: dict[str, Any], axis: str, count: int) -> None:
        self.sizes, self.indices, self.axis, self.count = sizes, indices, axis, count
        self.loaded: dict[Operand, fx.Vector] = {}

    def index(self, axis: str) -> fx.Vector:
        steps = range(self.count if axis == self.axis else 1)
        return fx.Vector.from_elements([self.indices[axis] + step for step in steps], fx.Int32)

    def _pieces(self, operand: Operand, checked_axes: list[str]) -> list[tuple[int, int, Any, Any]]:
        """For each access: its start among the elements, its length, its offset, and whether it is in range."""
        offset = fx.Int32(operand.view.offset)
        for axis, stride in operand.strides.items():
            offset += (axis(self.indices) if callable(axis) else self.indices[axis]) * stride
        is_inside = fx.Boolean(True)
        for axis in checked_axes:
            is_inside &= self.indices[axis] < self.sizes[axis]
        if self.axis not in operand.strides:
            return [(0, 1, offset, is_inside)]
        stride, size = operand.strides[self.axis], self.sizes[self.axis]
        length = operand.piece_length(self.axis, self.count, size)
        return [
            (start, length, offset + start * stride, is_inside & (self.indices[self.axis] < size - start))
            for start in range(0, self.count, length)
        ]

    def load(self, operand: Operand, dtype: Any = fx.Float32) -> fx.Vector:
        """An operand that lacks this place's axis gives a single element."""
        if operand not in self.loaded:
            checked_axes = [axis for axis in self.indices if axis in operand.strides and axis != self.axis]
            pieces = [operand.read(offset, length, ok) for _, length, offset, ok in self._pieces(operand, checked_axes)]
            joined = pieces[0] if len(pieces) == 1 else fx.Vector.from_elements([x for piece in pieces for x in piece])
            self.loaded[operand] = joined
        values = self.loaded[operand]
        return values if dtype is operand.dtype else values.to(fx.Float32 if dtype.is_float else dtype).to(dtype)

    def store(self, operand: Operand, values: fx.Vector) -> None:
        """An operand that lacks this place's axis is written by the thread at that axis's start."""
        has_axis = self.axis in operand.strides
        if operand.dtype is fx.Int8:
            values = values.select(1, 0)
        values = values.to(operand.dtype).broadcast_to((self.count if has_axis else 1,))
        for start, length, offset, ok in self._pieces(operand, [axis for axis in self.indices if axis != self.axis]):
            operand.write(
                offset, part_of(values, start, length), ok if has_axis else ok & (self.indices[self.axis] == 0)
            )


def store_all(places: list[Place], results: list[dict[Operand, fx.Vector]]) -> None:
    """The stores come after all of the results' loads, since the compiler would not move a load ahead of a store."""
    for place, outputs in zip(places, results, strict=True):
        for operand, values in outputs.items():
            place.store(operand, values)


@flyc.jit
def loop(first: Any, end: Any, advance: Callable, carried: list) -> list:
    for step in range(first, end):
        carried = advance(fx.Int32(step), carried)
    return carried


class Grid:
    """One kernel's name, axes and operands, from which a launch cuts its workgroups."""

    def __init__(self, name: str, sizes: dict[str, int], operands: list[Operand], stream: fx.Stream) -> None:
        self.name, self.sizes, self.operands, self.stream = name, sizes, operands, stream

    def launch(self, blocks: dict[str, int], threads: int, body: Callable[[dict[str, Any]], None]) -> None:
        """Run `body` on the indices at which each workgroup starts. Batch axes (`b`, `b2`...) have blocks of 1."""
        blocks = {axis: 1 for axis in self.sizes if axis.startswith("b")} | blocks
        counts = {axis: math.ceil(self.sizes[axis] / block) for axis, block in blocks.items()}

        def enter(tensors: list[fx.Tensor]) -> None:
            for operand, tensor in zip(self.operands, tensors, strict=True):
                operand.buffer = Buffer(tensor)
            number, starts = fx.Uint32(fx.block_idx.x), {}
            for axis, count in reversed(counts.items()):
                starts[axis] = fx.Int32(number % count) * blocks[axis]
                number //= count
            body(starts)

        @flyc.kernel(name=self.name, known_block_size=[threads, 1, 1])
        def kernel(tensors):  # type: ignore[no-untyped-def]  # FlyDSL warns of an annotation that is not its own.
            enter(tensors)

        call = kernel([operand.view.tensor for operand in self.operands])
        call.launch(grid=(math.prod(counts.values()),), block=(threads,), stream=self.stream)
