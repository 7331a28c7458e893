"""Writing a kernel's text. A template has its loops, and this module supplies its block specs and its arithmetic."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import numpy as np

from maxagent.kernels.worker.drafter.attention import Attention
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.running import Running
from maxagent.kernels.worker.drafter.sizes import Size, formula, literal
from maxagent.kernels.worker.drafter.tiles import (
    Tile,
    ValueKind,
    as_factor,
    last_two_axes,
    operand_axes,
    product_call,
    write_tiles,
)
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis, Labels, batch_axes
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple, tidy

if TYPE_CHECKING:
    from maxagent.kernels.worker.drafter.kernel import Kernel, KernelKind

_TEMPLATES = Path(__file__).with_name("templates")

# What to call an operand with these axes, when the reference has no name for it.
_ROLES: dict["KernelKind", dict[str, set[Axis]]] = {
    "attention": {"query": {ROWS, DEPTH}, "key": {COLUMNS, DEPTH}, "value": {COLUMNS, WIDTH}, "bias": {ROWS, COLUMNS}},
    "matmul": {"left": {ROWS, DEPTH}, "right": {COLUMNS, DEPTH}, "per_column": {COLUMNS}, "per_row": {ROWS}},
    "grouped_matmul": {"left": {ROWS, DEPTH}, "right": {COLUMNS, DEPTH}},
    "rowwise": {"array": {ROWS, COLUMNS}, "per_column": {COLUMNS}, "per_row": {ROWS}},
}
_ROLES["linear_attention"] = _ROLES["chunked_attention"] = _ROLES["attention"]
# The parameters of an index map, after the batch indices.
_GRID_INDICES: dict["KernelKind", list[str]] = {
    "attention": ["i", "*_"],
    "matmul": ["i", "j", "step"],
    "rowwise": ["i", "j"],
    "linear_attention": ["i", "*_"],
    "chunked_attention": ["i"],
}


class Span(NamedTuple):
    """The part of an axis that some lines of a kernel work on, as two expressions."""

    subscript: str  # It selects that part of a block.
    positions: str  # It gives the part's positions in the whole array.


Spans = Mapping[Axis, Span]
_WHOLE_WIDTH = Span(":", "column_indices(0, width)")


class Cut(NamedTuple):
    """How a `BlockSpec` cuts one axis, as two expressions."""

    block_size: str
    block_index: str


class Output(NamedTuple):
    """An array that a kernel writes."""

    name: str
    axes: Labels
    dtype: Any


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(f"{name}.py.jinja")


@functools.cache
def template_words() -> frozenset[str]:
    """Return the words in the templates' code, none of which may become the name of an operand."""
    text = "".join(file.read_text(encoding="utf-8") for file in _TEMPLATES.iterdir())
    code = [line.partition("#")[0] for line in text.splitlines() if '"""' not in line and "{%" not in line]
    words = re.findall(r"\w+", " ".join(code))
    return frozenset([*words, "unrounded"])  # Its reference is spelt out.


class KernelWriter:
    """Names the operands and sizes of one kernel, and fills in its template."""

    forms: Mapping[str, str] = {}  # The operations that a subclass writes in its own way.
    _operand_suffix = "_ref"  # What an operand's name ends with inside the kernel.
    saves_statistics = False  # Whether an attention also writes each row's largest score and sum.

    def __init__(self, kernel: "Kernel") -> None:
        region = kernel.region
        self._kernel = kernel
        self._region = region
        self._names = Names([*template_words(), *(axis.name for axis in region.batches)])
        self._operand_names = {load: self._names.fresh(self._name_hint(load)) for load in kernel.loads}
        self._output_names = [self._names.fresh("out") for _ in region.outputs]

        # Where two axes are equally long, a batch's name is preferred, and then that of the earlier axis.
        self._size_names = {size: axis.name for axis, size in reversed(region.sizes.items()) if not axis.is_batch}
        self._size_names |= {region.sizes[axis]: length_name(axis) for axis in region.batches}

        self._group_names: dict[Size, str] = {}  # For sizes such as the number of query heads to a key head.
        for load in kernel.loads:
            for axis in batch_axes(load.detail.labels):
                for _, size in axis.steps:
                    if size not in self._group_names:
                        self._group_names[size] = self._names.fresh("group")

        self._operand_lengths = {
            size: f"{name}.shape[{axis}]"
            for name, node in zip(self._operand_names.values(), kernel.call.inputs, strict=False)
            for axis, size in enumerate(node.shape)
        }

    def _name_hint(self, load: Tile) -> str:
        if name := self._kernel.input_names.get(load.detail.node):
            return f"{name}_in" if name in self._names.taken else name
        return next((role for role, axes in _ROLES[self._kernel.kind].items() if axes == load.axes), "extra")

    def write(self, name: str, knob_prefix: str, for_cpu: bool) -> str:
        kernel = self._kernel
        if for_cpu and kernel.attention:
            self._operand_suffix = "_head"
        arithmetic = self._attention_code(kernel.attention, for_cpu) if kernel.attention else self._blockwise_code()
        input_axes = [self._operand_axes(load) for load in kernel.loads]
        outputs = self._outputs()
        output_axes = [output.axes for output in outputs]
        refs = [f"{array}_ref" for array in (*self._operand_names.values(), *(output.name for output in outputs))]
        return template("cpu_attention" if for_cpu and kernel.attention else kernel.kind).render(
            name=name,
            prefix=knob_prefix,
            operands=list(self._operand_names.values()),
            refs=refs,
            sizes=self._size_assignments(),
            batches=[axis.name for axis in self._region.batches],
            batch_indices=[", ".join(self._batch_indices(axes)) for axes in input_axes],
            in_specs=[
                self._block_spec(self._operand_axes(load), is_right=load.detail.is_right) for load in kernel.loads
            ],
            out_specs=[self._block_spec(axes, is_right=False) for axes in output_axes],
            out_shapes=[f"{as_tuple(map(length_name, axes))}, {dtype_name(dtype)}" for _, axes, dtype in outputs],
            padded=[  # Each operand that has the columns, and their axis, counted from the end.
                (operand, axes.index(COLUMNS) - len(axes))
                for operand, axes in zip(self._operand_names.values(), input_axes, strict=True)
                if COLUMNS in axes
            ],
            whole_rows=kernel.has_whole_rows,
            sums_columns=bool(kernel.column_sums),
            is_chain=kernel.chain is not None,
            multiplies_again=kernel.multiplies_again,
            **arithmetic,
        )

    def _outputs(self) -> list[Output]:
        named = zip(self._output_names, self._region.outputs, strict=True)
        return [
            Output(name, self._kernel.output_axes(node), np.float32 if node in self._kernel.column_sums else node.dtype)
            for name, node in named
        ]

    # Sizes and blocks

    def _operand_axes(self, load: Tile) -> Labels:
        return operand_axes(load)

    def _size_assignments(self) -> list[tuple[str, str]]:
        """Return both sides of the assignments that name the kernel's sizes."""
        block_axes = [axis for axis in (ROWS, COLUMNS, DEPTH, WIDTH) if axis in self._region.sizes]
        assignments = []
        for axes in (self._region.batches, block_axes):
            if axes:
                assignments.append((", ".join(map(length_name, axes)), ", ".join(map(self._read_length, axes))))
        for size, name in self._group_names.items():
            assignments.append((name, formula(size, self._operand_lengths | self._size_names)))
        return assignments

    def _read_length(self, axis: Axis) -> str:
        """Read an axis's length from an operand that has it, so that the kernel serves other shapes too."""
        for load, name in self._operand_names.items():
            axes = self._operand_axes(load)
            if axis in axes:
                return f"{name}.shape[{axes.index(axis)}]"
        return formula(self._region.sizes[axis], self._operand_lengths)

    def _batch_indices(self, axes: Labels) -> list[str]:
        """Write the index along each batch axis, such as `b` or `b // group`."""
        indices = []
        for axis in batch_axes(axes):
            steps = [f"{operator} {self._group_names[size]}" for operator, size in axis.steps]
            indices.append(" ".join([axis.name, *steps]))
        return indices

    def _block_spec(self, axes: Labels, *, is_right: bool) -> str:
        """Write the arguments of the `BlockSpec` of an array with these axes."""
        cuts = [Cut("None", index) for index in self._batch_indices(axes)]
        cuts += [self._cut(axis, is_right) for axis in axes[-2:]]
        parameters = [*(axis.name for axis in self._region.batches), *_GRID_INDICES[self._kernel.kind]]
        block_shape = as_tuple(cut.block_size for cut in cuts)
        block_index = as_tuple(tidy(cut.block_index) for cut in cuts)
        return f"{block_shape}, lambda {', '.join(parameters)}: {block_index}"

    def _cut(self, axis: Axis | None, is_right: bool) -> Cut:
        kind = self._kernel.kind
        if axis == ROWS:
            return Cut("block_m", "i")
        if axis == DEPTH:
            return Cut("k", "0") if kind == "attention" else Cut("block_k", "step")
        if axis == COLUMNS:
            if kind == "attention":
                return Cut("padded_n", "0")
            # Even if whole rows are gathered, the product that fills them goes block by block.
            is_whole = self._kernel.has_whole_rows and not is_right
            return Cut("n", "0") if is_whole else Cut("block_n", "j")
        return Cut(length_name(axis), "0")

    # Arithmetic

    def _blockwise_code(self) -> dict[str, Any]:
        """Return the variables of the templates for a matmul and for a rowwise kernel."""
        columns = "column_indices(0, n)" if self._kernel.has_whole_rows else "column_indices(j * block_n, block_n)"
        spans = {
            ROWS: Span("rows", "row_indices(i * block_m + rows.start, rows.size)"),
            COLUMNS: Span(":", columns),
            WIDTH: _WHOLE_WIDTH,
        }
        left_spans = spans | {DEPTH: Span(":", "column_indices(step * block_k, block_k)")}
        products = self._kernel.products
        totals = ["product" if number == 1 else f"product_{number}" for number in range(1, len(products) + 1)]
        self._names.taken.update(totals)
        prologue: list[str] = []

        def write_factor(product: Tile, side: int, spans: Spans, depth_axis: int) -> str:
            tile = product.inputs[side]
            lines, (text,) = self._compute([tile], spans, keep_dtype=True)
            self._reserve_names(lines)
            prologue.extend(lines)
            return f"within_depth({tidy(as_factor(tile, product.detail, text))}, {depth_axis})"

        calls = []
        for product in products:
            left = write_factor(product, 0, left_spans, depth_axis=1)
            right = write_factor(product, 1, {}, depth_axis=1 if product.detail.right_is_transposed else 0)
            calls.append(product_call(product.detail, left, right))
        given = dict(zip(products, totals, strict=True))
        running = self._kernel.running
        if chain := self._kernel.chain:
            states = [self._names.fresh("chained")]
            stores = self._chain_stores(chain, f"{states[0]}_ref[rows, :]", spans, given)
        else:
            states = [self._names.fresh(state.noun) for state in running.states] if running else []
            stores = self._running_stores(running, states, spans, given) if running else self._stores(spans, given)
        return {"prologue": prologue, "products": calls, "totals": totals, "states": states, "stores": stores}

    def _chain_stores(self, second: Tile, total: str, spans: Spans, given: dict[Tile, str]) -> list[str]:
        """Write the statements that add a block's second product to `total`, and after the last compute the outputs."""
        lines, texts = self._compute(second.inputs, spans, given=given, keep_dtype=True)
        self._reserve_names(lines)
        factors = [
            f"first_along({tidy(as_factor(tile, second.detail, text))}, {axis}, columns_left)"
            for tile, text, axis in zip(second.inputs, texts, (1, 0), strict=True)
        ]
        lines.append(f"{total} = {product_call(second.detail, *factors)} + jnp.where(j == 0, 0.0, {total})")
        stores = [f"    {line}" for line in self._stores(spans, given={second: total})]
        return [*lines, "@pl.when(j == column_blocks - 1)", "def _finish_rows():", *stores]

    def _running_stores(self, running: Running, names: list[str], spans: Spans, given: dict[Tile, str]) -> list[str]:
        """Write the statements that take a block into the states. The last block's outputs are the ones that stay."""
        states = dict(zip(names, running.states, strict=True))
        reads = [
            f"{name} = jnp.where(j == 0, {literal(state.initial)}, {name}_ref[rows, :])"
            for name, state in states.items()
        ]
        roots = [*(state.updated for state in running.states), *running.outputs]
        lines, texts = self._compute(
            roots, spans, given=given | {state.previous: name for name, state in states.items()}
        )
        for name, text in zip([*names, *self._output_names], texts, strict=True):
            value = text if name in states else tidy(f"({text}).astype({name}_ref.dtype)")
            lines.append(f"{name}_ref[rows, :] = {value}")
        return reads + lines

    def _attention_code(self, attention: Attention, for_cpu: bool) -> dict[str, Any]:
        """Return the variables of the templates for attention."""
        first_row = "rows.start" if for_cpu else "i * block_m + rows.start"
        spans = {
            ROWS: Span("rows", f"row_indices({first_row}, rows.size)"),
            COLUMNS: Span("columns", "column_indices(columns.start, columns.size)"),
            DEPTH: Span(":", "column_indices(0, k)"),
            WIDTH: _WHOLE_WIDTH,
        }
        scoring = self._scoring(attention, spans)
        (weights, values), how = attention.weighted.inputs, attention.weighted.detail
        _, (values_text,) = self._compute([values], spans, keep_dtype=True)
        weighted = product_call(how, as_factor(weights, how, "weights"), as_factor(values, how, values_text))
        return {
            "scoring": scoring,
            "weighted": tidy(weighted),
            "row_sums": self._row_sums(attention, for_cpu),
            "mask": self._mask_function_body(attention),
            "fill": formula(attention.fill.detail, {}) if attention.fill else None,
            "zeroes_empty_rows": attention.zeroes_empty_rows,
            "saves_statistics": self.saves_statistics,
            "stores": (self._collected if for_cpu else self._stores)(spans, given={attention.weighted: "attended"}),
        }

    def _collected(self, spans: Spans, given: Mapping[Tile, str]) -> list[str]:
        """Write the statements that compute a block of each output, and add those to the list `blocks`."""
        lines, results = self._compute(self._region.output_tiles(), spans, given=given)
        saved = ["statistics", "attended"][: len(self._outputs()) - len(results)]
        return [*lines, f"blocks.append([{', '.join([*results, *saved])}])"]

    def _row_sums(self, attention: Attention, for_cpu: bool) -> str:
        """Write the sums of the rows of `weights`."""
        return "weights.sum(axis=1, keepdims=True)"

    def _scoring(self, attention: Attention, spans: Spans) -> list[str]:
        """Write the statements that leave a block's scores in the variable `scores`."""
        product = attention.product
        prologue, texts = self._compute(product.inputs, spans, keep_dtype=True)
        self._reserve_names(prologue)
        factors = [
            tidy(as_factor(tile, product.detail, text)) for tile, text in zip(product.inputs, texts, strict=True)
        ]
        epilogue, (scores,) = self._compute([attention.scores], spans, given={product: "scores"})
        if scores != "scores":
            epilogue.append(f"scores = {scores}")
        return [*prologue, f"scores = {product_call(product.detail, *factors)}", *epilogue]

    def _mask_function_body(self, attention: Attention) -> list[str] | None:
        """Write the body of `is_visible(rows, columns)`, if there is a mask that follows from positions alone."""
        if attention.visible is None:
            return None
        spans = {ROWS: Span("", "rows"), COLUMNS: Span("", "columns")}
        lines, (visible,) = self._compute([attention.visible], spans)
        return [*lines, f"return {tidy(f'~({visible})') if attention.is_inverted else visible}"]

    def _stores(self, spans: Spans, given: Mapping[Tile, str]) -> list[str]:
        """Write the statements that compute the outputs from the `given` tiles, and store them."""
        lines, results = self._compute(self._region.output_tiles(), spans, given=given)
        rows = spans[ROWS].subscript
        subscript = "..." if rows == ":" else f"{rows}, :"
        for output, node, text in zip(self._output_names, self._region.outputs, results, strict=True):
            if node in self._kernel.column_sums:
                lines.append(f"{output}_ref[...] = {text} + jnp.where(is_first, 0.0, {output}_ref[...])")
                continue
            value = tidy(f"({text}).astype({output}_ref.dtype)")
            lines.append(f"{output}_ref[{subscript}] = {value}")
        return lines

    def _compute(
        self, roots: Sequence[Tile], spans: Spans, *, given: Mapping[Tile, str] | None = None, keep_dtype: bool = False
    ) -> tuple[list[str], list[str]]:
        """Return statements, and an expression for each root. With `keep_dtype`, a loaded root is not widened."""
        write_leaf = functools.partial(self._leaf, spans=spans)
        texts = {root: write_leaf(root, keep_dtype=True) for root in roots if keep_dtype and root.op == "load"}
        others = [root for root in roots if root not in texts]
        body = Statements(Names(self._names.taken))
        written = write_tiles(others, body, given or {}, write_leaf, self._size_names, self.forms)
        texts.update(zip(others, written, strict=True))
        return body.lines, [texts[root] for root in roots]

    def _reserve_names(self, assignments: list[str]) -> None:
        """Keep later statements from reusing the names that these assign to."""
        self._names.taken.update(line.partition(" ")[0] for line in assignments)

    def _leaf(self, tile: Tile, *, spans: Spans, keep_dtype: bool) -> str:
        if tile.op == "index":
            return spans[tile.detail].positions
        if tile.axes:
            parts = [spans[axis].subscript if axis and axis in spans else ":" for axis in last_two_axes(tile)]
            subscript = "..." if parts == [":", ":"] else ", ".join(parts)
        else:
            subscript = "0, 0"
        text = f"{self._operand_names[tile]}{self._operand_suffix}[{subscript}]"
        if tile.kind is ValueKind.BOOL:
            return f"{text} != 0"
        is_narrow = tile.kind is ValueKind.FLOAT and bool(tile.axes) and tile.detail.node.dtype != np.float32
        return f"{text}.astype(jnp.float32)" if is_narrow and not keep_dtype else text


def length_name(axis: Axis | None) -> str:
    """Return the name of an axis's length in the generated code."""
    if axis is None:
        return "1"
    return f"{axis.name}_count" if axis.is_batch else axis.name
