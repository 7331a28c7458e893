"""A sample's region as a call of a kernel: the layout of its arrays, its passes, its knobs and its room in VMEM."""

import math
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.convolution import runtime
from maxagent.kernels.worker.drafter.convolution.reading import ConvolutionForm
from maxagent.kernels.worker.drafter.convolution.region import (
    AXES,
    CHANNEL,
    COLUMN,
    GROUP,
    MEMBER,
    PLANE,
    ROW,
    SAMPLE,
    Layout,
    SampleRegion,
    held_axes,
    is_banded,
    is_total,
    kept_layout,
)
from maxagent.kernels.worker.drafter.convolution.writer import SampleWriter
from maxagent.kernels.worker.drafter.graph import Node, ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import Axis

_HEIGHTS = 16, 32, 64  # A band starts on a whole tile of bfloat16.
_MOST_UNROLLED_BYTES = 2**24  # Of a plane in float32. The compiler's time grows with the code.
_WIDEST_FLAT_ROW, _LARGEST_FLAT_PLANE = 64, 2048


class SampleKernel(BaseKernel):
    """The interface of one region's kernel. Without a `form`, it only passes over what an earlier kernel wrote."""

    def __init__(self, region: SampleRegion, form: ConvolutionForm | None, input_names: Mapping[Node, str]) -> None:
        tiles = region.tiles()
        self.region, self.form, self.input_names = region, form, input_names
        self.loads = [tile for tile in tiles if tile.op == "load"]
        self.totals = list(filter(is_total, tiles))
        # Several nodes may be views of one output.
        self.outputs = list(dict.fromkeys((region.fused[node].tile, node.dtype) for node in region.outputs))

        self.passes_before: dict[Tile, int] = {}
        for tile in tiles:
            before = max((self.passes_before[source] for source in tile.inputs), default=0)
            self.passes_before[tile] = before + is_total(tile)
        self.kept = self._kept_between_passes(tiles)
        self.is_flat = form is not None and self._gains_from_flat_planes(form, tiles)

        operands = [form.image, form.filters] if form else []
        operands += map(self._as_passed, self.loads)
        self.call = Node("kernel", operands, params={"results": len(self.outputs)})
        self.results = [
            Node("result", [self.call], self.shape_of(self.output_layout(tile)), dtype, {"index": index})
            for index, (tile, dtype) in enumerate(self.outputs)
        ]

    def _kept_between_passes(self, tiles: list[Tile]) -> list[Tile]:
        """Return the tiles of the first pass that stay in VMEM, so that later passes need not convolve again."""

        def can_be_kept(tile: Tile) -> bool:
            is_convolved = any(source.op == "convolution" for source in ancestors([tile]))
            return not self.passes_before[tile] and tile.kind is ValueKind.FLOAT and is_convolved

        later = [tile for tile in tiles if self.passes_before[tile] and is_banded(tile)]
        needed = ancestors(later, lambda tile: tile.inputs if is_banded(tile) and not can_be_kept(tile) else ())
        return list(filter(can_be_kept, needed))

    def _gains_from_flat_planes(self, form: ConvolutionForm, tiles: list[Tile]) -> bool:
        """Whether the rows leave most lanes idle, and nothing in the region tells them from the columns."""
        sizes = self.region.sizes
        is_dense = all(window.stride == window.spacing == ONE for window in form.windows[1:])
        in_memory = [*self.loads, *(tile for tile, _ in self.outputs)]
        reductions = [tile for tile in tiles if tile.op in REDUCTIONS]
        return (
            is_dense
            and ONE not in (sizes[PLANE], sizes[ROW], sizes[COLUMN])
            and sizes[COLUMN].full <= _WIDEST_FLAT_ROW
            and sizes[ROW].full * sizes[COLUMN].full <= _LARGEST_FLAT_PLANE
            and not any(tile.axes & {ROW, COLUMN} for tile in in_memory)
            and all((ROW in tile.detail) == (COLUMN in tile.detail) for tile in reductions)
        )

    @property
    def kind(self) -> str:
        return "convolution" if self.form else "sweep"

    def write(self, name: str, knob_prefix: str) -> str:
        return SampleWriter(self).write(name, knob_prefix)

    def knobs(self, vmem_mib: int) -> dict[str, Choices]:
        sizes = {axis: size.full for axis, size in self.region.sizes.items()}
        rows = sizes[PLANE if self.is_flat else ROW]
        heights = [height for height in _HEIGHTS if height < 2 * rows] or [_HEIGHTS[0]]
        # Low bands can be checked on a small image. Rows that one band nearly covers are not worth a second.
        first_height = heights[-1] if rows <= _HEIGHTS[1] else heights[0]
        plane_bytes = _tiled_bytes([sizes[ROW], sizes[CHANNEL], sizes[COLUMN]], np.float32)
        return {
            "BAND_ROWS": Choices(first_height, heights),
            "UNROLL_BANDS": Choices(plane_bytes <= _MOST_UNROLLED_BYTES, [False, True]),
            "BFLOAT16_EPILOGUE": Choices(False, [False, True]),
        }

    # Layouts

    def shape_of(self, layout: Layout) -> tuple[Size, ...]:
        return tuple(self.region.sizes[axis] if axis else ONE for axis in layout)

    def output_layout(self, tile: Tile) -> Layout:
        return _layout({SAMPLE, *tile.axes}, banded=is_banded(tile))

    def operand_layout(self, load: Tile) -> Layout:
        held = held_axes(load.detail.labels)
        return _layout([*held, CHANNEL] if GROUP in held else held, banded=is_banded(load))

    def _in_memory_order(self, layout: Layout, held: list[Axis]) -> list[Axis]:
        """Return the `held` axes in the order that they have in a layout."""
        split = [part for axis in layout for part in ((CHANNEL, GROUP, MEMBER) if axis == CHANNEL else (axis,))]
        return sorted(held, key=split.index)

    def _rearranged(self, node: Node, order: list[Axis], new_order: list[Axis], shape: Sequence[Size]) -> Node:
        if order != new_order:
            node = node.reshaped([self.region.sizes[axis] for axis in order])
            node = node.transposed([order.index(axis) for axis in new_order])
        return node.reshaped(shape)

    def _as_passed(self, load: Tile) -> Node:
        held, layout = held_axes(load.detail.labels), self.operand_layout(load)
        node = self._rearranged(load.detail.node, held, self._in_memory_order(layout, held), self.shape_of(layout))
        return node if is_banded(load) and load.kind is ValueKind.FLOAT else node.converted(np.float32)

    def replacements(self) -> dict[Node, Node]:
        """Return, for each of the region's outputs, the kernel's result in that output's layout."""
        found = {}
        for node in self.region.outputs:
            fused = self.region.fused[node]
            held, result = held_axes(fused.labels), self.results[self.outputs.index((fused.tile, node.dtype))]
            written_order = self._in_memory_order(self.output_layout(fused.tile), held)
            found[node] = self._rearranged(result, written_order, held, node.shape)
        return found

    # Room

    def vmem_bytes(self) -> int:
        """Return what the kernel's buffers take at the full shape, with the smallest bands. Flat planes take less."""
        operands = self.call.inputs[2:] if self.form else self.call.inputs
        buffers = [(_full(node.shape), node.dtype) for node in operands]
        planes = [((2, *_full([node.shape[1], *node.shape[3:]])), node.dtype) for node in self.results]
        scratch = [(_full(self.shape_of(kept_layout(tile))), np.float32) for tile in self.kept]
        if self.form:
            image, matrices, lines = _convolution_buffers(self.form)
            buffers += [(image.shape, image.dtype), (matrices.shape, matrices.dtype)]
            scratch.append((lines.shape, lines.dtype))
        samples = [((min(shape[0], 2), *shape[1:]), dtype) for shape, dtype in buffers]
        return sum(_tiled_bytes(shape, dtype) for shape, dtype in (*samples, *planes, *scratch))


def _layout(axes: Collection[Axis], *, banded: bool) -> Layout:
    order = AXES if banded else (SAMPLE, PLANE, ROW, CHANNEL, COLUMN)
    return tuple(axis if axis in axes else None for axis in order)


def _convolution_buffers(form: ConvolutionForm) -> list[jax.ShapeDtypeStruct]:
    def prepare(image: jax.Array, filters: jax.Array) -> list[jax.Array]:
        windows = [runtime.Window(*_full(window)) for window in form.windows]
        convolution = runtime.Convolution(image, filters, windows, _HEIGHTS[0], unroll=False, precision=None)
        return [convolution.image, convolution.matrices, jax.lax.empty(convolution.lines.shape, image.dtype)]

    arrays = [jax.ShapeDtypeStruct(_full(node.shape), node.dtype) for node in (form.image, form.filters)]
    return list(jax.eval_shape(prepare, *arrays))


def _full(sizes: Sequence[Size]) -> tuple[int, ...]:
    return tuple(size.full for size in sizes)


def _tiled_bytes(shape: Sequence[int], dtype: type | np.dtype) -> int:
    *leading, rows, columns = shape
    return (
        math.prod(leading) * runtime.rounded_up(rows, 8) * runtime.rounded_up(columns, 128) * np.dtype(dtype).itemsize
    )
