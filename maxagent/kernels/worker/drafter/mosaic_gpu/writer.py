"""Writing the text of a kernel for Mosaic GPU, which gets whole arrays in global memory and makes its own copies."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.kernel_writer import KernelWriter, Span, Spans, length_name, template
from maxagent.kernels.worker.drafter.mosaic_gpu.blocks import CHUNK_LENGTHS, HEAD_MULTIPLE, SWIZZLE_BYTES
from maxagent.kernels.worker.drafter.mosaic_gpu.operations import FORMS
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.sizes import formula
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind, last_two_axes, operand_axes
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis, Labels, batch_axes
from maxagent.kernels.worker.drafter.writing import as_tuple, tidy

_AxisPair = tuple[Axis | None, Axis | None]

_BLOCK_SPANS = {
    ROWS: Span("rows", "indices_along(rows.start, 0, shape)"),
    COLUMNS: Span("columns", "indices_along(columns.start, 1, shape)"),
    WIDTH: Span(":", "indices_along(0, 1, shape)"),
}
_ROW_SPANS = {
    ROWS: Span("row", "row"),
    COLUMNS: Span("columns", "columns.start + plgpu.broadcasted_iota(jnp.int32, (chunk,), 0, layout=layout)"),
}


def write_gpu_kernel(kernel: Kernel, name: str, knob_prefix: str) -> str:
    """Write the function that calls a kernel, with the kernel inside it."""
    writer = _WRITERS[kernel.kind](kernel)
    return template(f"gpu_{kernel.kind}").render(name=name, prefix=knob_prefix, **writer.variables())


class _GpuWriter(KernelWriter):
    """What the three kinds of kernel share: their operands, their outputs and their place in the grid."""

    forms = FORMS

    @abstractmethod
    def _own_variables(self) -> dict[str, Any]:
        """Return the variables that only this kind's template has."""

    @abstractmethod
    def _padded_length(self, axis: Axis | None) -> str:
        """Write the length of an axis in the arrays that the kernel gets."""

    @abstractmethod
    def _read(self, load: Tile, spans: Spans) -> str:
        """Write the reading of an operand from global memory, in its own dtype."""

    def variables(self) -> dict[str, Any]:
        outputs = dict(zip(self._output_names, self._region.outputs, strict=True))
        out_types, results = [], []
        for name, output in outputs.items():
            *batches, rows, columns = self._kernel.output_axes(output)
            shape = as_tuple([*map(length_name, batches), *map(self._padded_length, (rows, columns))])
            out_types.append(f"{shape}, {dtype_name(output.dtype)}")
            results.append(f"{name}[..., :m, :{length_name(columns)}]")
        return {
            "operands": list(self._operand_names.values()),
            "refs": [f"{array}_ref" for array in (*self._operand_names.values(), *outputs)],
            "sizes": self._size_assignments(),
            "batches": [axis.name for axis in self._region.batches],
            "outputs": as_tuple(outputs),
            "out_types": out_types,
            "out_dtypes": [dtype_name(output.dtype) for output in outputs.values()],
            "results": results,
            **self._own_variables(),
        }

    def _padding(self, load: Tile, text: str, axes: _AxisPair) -> list[str]:
        """Write the statement that pads an operand, if it needs one. `text` gives it with these as its last axes."""
        lengths = list(map(self._padded_length, axes))
        if lengths == list(map(length_name, axes)):
            return []
        return [f"{self._operand_names[load]} = zero_padded({text}, {', '.join(lengths)})"]

    def _plain_paddings(self, loads: list[Tile]) -> list[str]:
        return [line for load in loads for line in self._padding(load, self._operand_names[load], last_two_axes(load))]

    def _batch_indices(self, axes: Labels) -> list[str]:
        """Write the indices with `lax`, since `//` and `%` spend instructions on negative numbers."""
        indices = []
        for axis in batch_axes(axes):
            index = axis.name
            for operator, size in axis.steps:
                index = f"lax.{'div' if operator == '//' else 'rem'}({index}, {self._group_names[size]})"
            indices.append(index)
        return indices

    def _subscript(self, axes: Labels, spans: Spans) -> str:
        parts = [spans[axis].subscript if axis else "0" for axis in axes[-2:]]
        return ", ".join([*self._batch_indices(axes), *parts])

    def _leaf(self, tile: Tile, *, spans: Spans, keep_dtype: bool) -> str:
        if tile.op == "index":
            return spans[tile.detail].positions
        text = self._read(tile, spans)
        if tile.kind is ValueKind.BOOL:
            return f"{text} != 0"
        is_narrow = tile.kind is ValueKind.FLOAT and bool(tile.axes) and tile.detail.node.dtype != np.float32
        return f"{text}.astype(jnp.float32)" if is_narrow else text


class _TensorCoreWriter(_GpuWriter):
    """A kernel whose values all have an accumulator's shape and layout. That shape is in its variable `shape`."""

    def _padded_length(self, axis: Axis | None) -> str:
        return f"padded_{axis.name}" if axis else "1"

    def _read(self, load: Tile, spans: Spans) -> str:
        ref, subscript = f"{self._operand_names[load]}_ref", self._subscript(operand_axes(load), spans)
        if not load.axes:
            return f"{ref}[{subscript}]"
        if len(load.axes) == 2:
            return f"load_block({ref}.at[{subscript}])"
        return f"load_along({ref}.at[{subscript}], {0 if ROWS in load.axes else 1}, shape)"

    def _preparations(self, factors: Mapping[Tile, _AxisPair], dtypes: Mapping[Tile, Any]) -> list[str]:
        """Write the statements that pad all operands, and give each factor its dtype and its order of axes."""
        lines = []
        for load, axes in factors.items():
            text = self._operand_names[load]
            if load.detail.node.dtype != dtypes[load]:
                text += f".astype({dtype_name(dtypes[load])})"
            if last_two_axes(load) == axes[::-1]:
                text += ".mT"
            lines += self._padding(load, text, axes)
        return lines + self._plain_paddings([load for load in self._kernel.loads if load not in factors])

    def _source(self, load: Tile, axes: _AxisPair, spans: Spans) -> str:
        """Write the part of a factor that one copy takes."""
        subscript = self._subscript((*batch_axes(load.detail.labels), *axes), spans)
        return f"{self._operand_names[load]}_ref.at[{subscript}]"

    def _epilogue(self, spans: Spans, given: Mapping[Tile, str]) -> list[str]:
        lines, blocks = self._compute(self._region.output_tiles(), spans, given=given)
        subscripts = [self._subscript(self._kernel.output_axes(output), spans) for output in self._region.outputs]
        places = [f"{name}_ref.at[{subscript}]" for name, subscript in zip(self._output_names, subscripts, strict=True)]
        return [*lines, f"store_blocks([{', '.join(blocks)}], out_tiles, [{', '.join(places)}])"]


class _MatmulWriter(_TensorCoreWriter):
    def _own_variables(self) -> dict[str, Any]:
        products = self._kernel.products
        dtype = products[0].detail.dtype
        factors: dict[Tile, _AxisPair] = {}
        for product in products:
            left, right = product.inputs
            factors[left] = ROWS, DEPTH
            # `wgmma` takes float32 only with the depth last in memory.
            has_depth_last = product.detail.right_is_transposed or dtype == np.float32
            factors[right] = (COLUMNS, DEPTH) if has_depth_last else (DEPTH, COLUMNS)

        def tile_of(load: Tile) -> str:
            tile = f"rings[{list(factors).index(load)}].at[slot]"
            return f"{tile}.transpose((1, 0))" if factors[load] == (COLUMNS, DEPTH) else tile

        totals = {product: self._names.fresh("accumulated") for product in products}
        spans = _BLOCK_SPANS | {DEPTH: Span("depth", "")}
        return {
            "dtype": dtype_name(dtype),
            "block_k": SWIZZLE_BYTES // dtype.itemsize,
            "preparations": self._preparations(factors, dict.fromkeys(factors, dtype)),
            "sources": [self._source(load, axes, spans) for load, axes in factors.items()],
            "tile_shapes": [", ".join(f"block_{length_name(axis)}" for axis in axes) for axes in factors.values()],
            "products": [", ".join(map(tile_of, product.inputs)) for product in products],
            "totals": as_tuple(totals.values()),
            "stores": self._epilogue(spans, totals),
        }


class _AttentionWriter(_TensorCoreWriter):
    def _own_variables(self) -> dict[str, Any]:
        attention = self._kernel.attention
        assert attention is not None
        (query, key), value = attention.product.inputs, attention.weighted.inputs[1]
        key_dtype, value_dtype = attention.product.detail.dtype, attention.weighted.detail.dtype
        is_float32 = value_dtype == np.float32
        factors: dict[Tile, _AxisPair] = {
            query: (ROWS, DEPTH),
            key: (COLUMNS, DEPTH),
            value: (WIDTH, COLUMNS) if is_float32 else (COLUMNS, WIDTH),
        }
        spans = _BLOCK_SPANS | {DEPTH: Span(":", "")}
        scoring, (scores,) = self._compute([attention.scores], spans, given={attention.product: "scores"})
        return {
            "head_multiple": HEAD_MULTIPLE,
            "key_dtype": dtype_name(key_dtype),
            "value_dtype": dtype_name(value_dtype),
            "is_float32": is_float32,
            "preparations": self._preparations(factors, {query: key_dtype, key: key_dtype, value: value_dtype}),
            "sources": [self._source(load, axes, spans) for load, axes in factors.items()],
            "scoring": scoring if scores == "scores" else [*scoring, f"scores = {scores}"],
            "mask": self._mask_function_body(attention),
            "fill": formula(attention.fill.detail, {}) if attention.fill else None,
            "zeroes_empty_rows": attention.zeroes_empty_rows,
            "stores": self._epilogue(spans, {attention.weighted: "attended"}),
        }


class _RowWriter(_GpuWriter):
    """A kernel that takes one row, a chunk at a time. What does not vary along the row is a scalar."""

    def _padded_length(self, axis: Axis | None) -> str:
        return "padded_n" if axis == COLUMNS else length_name(axis)

    def _read(self, load: Tile, spans: Spans) -> str:
        ref, subscript = f"{self._operand_names[load]}_ref", self._subscript(operand_axes(load), spans)
        return f"load_chunk({ref}.at[{subscript}], layout)" if COLUMNS in load.axes else f"{ref}[{subscript}]"

    def _own_variables(self) -> dict[str, Any]:
        reductions = [tile for tile in self._region.tiles() if tile.op in REDUCTIONS]
        names = {tile: self._names.fresh(f"row_{REDUCTIONS[tile.op]}") for tile in reductions}
        passes = []
        for together in _by_pass(reductions):
            lines, terms = self._compute([tile.inputs[0] for tile in together], _ROW_SPANS, given=names)
            passes.append(
                {
                    "lines": [*lines, f"return [{', '.join(terms)}]"],
                    "targets": as_tuple(names[tile] for tile in together),
                    "methods": [REDUCTIONS[tile.op] for tile in together],
                }
            )
        return {
            "preparations": self._plain_paddings(self._kernel.loads),
            "grid": {"m": "m"} if passes else self._grid_of_chunks(),
            "passes": passes,
            "chunk_stores": self._row_stores(names, has_columns=True),
            "row_stores": self._row_stores(names, has_columns=False),
        }

    def _grid_of_chunks(self) -> dict[str, str]:
        """Return the grid's axes over rows and chunks. The longer goes last, since CUDA limits the others."""
        axes = [("m", "m"), ("n", "pl.cdiv(n, chunk)")]
        chunks = self._region.sizes[COLUMNS].full // min(CHUNK_LENGTHS)
        return dict(axes if chunks > self._region.sizes[ROWS].full else reversed(axes))

    def _row_stores(self, given: Mapping[Tile, str], *, has_columns: bool) -> list[str]:
        """Write the statements that store the outputs that run along the row, or else those with one number for it."""
        outputs = {
            name: output
            for name, output in zip(self._output_names, self._region.outputs, strict=True)
            if (COLUMNS in self._kernel.output_axes(output)) == has_columns
        }
        tiles = [self._region.fused[output].tile for output in outputs.values()]
        lines, values = self._compute(tiles, _ROW_SPANS, given=given)
        for (name, output), value in zip(outputs.items(), values, strict=True):
            subscript = self._subscript(self._kernel.output_axes(output), _ROW_SPANS)
            lines.append(f"{name}_ref[{subscript}] = {tidy(f'({value}).astype({name}_ref.dtype)')}")
        return lines


def _by_pass(reductions: list[Tile]) -> list[list[Tile]]:
    """Group reductions, which come each after its inputs, into as few passes over the row as can be."""
    numbers: dict[Tile, int] = {}
    for reduction in reductions:
        earlier = [numbers[tile] for tile in ancestors(reduction.inputs) if tile in numbers]
        numbers[reduction] = max(earlier, default=-1) + 1
    return [[tile for tile in reductions if numbers[tile] == number] for number in sorted(set(numbers.values()))]


_WRITERS: dict[str, type[_GpuWriter]] = {"matmul": _MatmulWriter, "attention": _AttentionWriter, "rowwise": _RowWriter}
