"""Writing the arithmetic of the two kernels for linear attention."""

from collections.abc import Mapping, Sequence
from typing import Any

from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.kernel_writer import Cut, KernelWriter, Span, Spans, length_name
from maxagent.kernels.worker.drafter.linear_attention.chunks import Chunks
from maxagent.kernels.worker.drafter.linear_attention.reading import Factor, LinearAttention
from maxagent.kernels.worker.drafter.operations import elementwise
from maxagent.kernels.worker.drafter.tiles import Tile, as_factor, product_call
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis
from maxagent.kernels.worker.drafter.writing import tidy

_WHOLE_HEADS = {DEPTH: Span(":", "column_indices(0, k)"), WIDTH: Span(":", "column_indices(0, width)")}
_GIVEN_POSITIONS = {ROWS: Span("", "rows"), COLUMNS: Span("", "columns")}  # In a function that takes them.


class _Writer(KernelWriter):
    """What both kernels do: multiply queries by keys, mask, normalise and store."""

    def __init__(self, kernel: Kernel, form: LinearAttention) -> None:
        super().__init__(kernel)
        self._form = form

    def _write(
        self, lines: list[str], roots: Sequence[Tile], spans: Spans, given: Mapping[Tile, str] | None = None
    ) -> list[str]:
        """Add statements to `lines`, whose names no later ones reuse, and return an expression for each root."""
        statements, texts = self._compute(roots, spans, given=given)
        self._reserve_names(statements)
        lines += statements
        return texts

    def _scaled(
        self, lines: list[str], value: str, factors: Sequence[Factor], spans: Spans, given: Mapping[Tile, str]
    ) -> str:
        texts = self._write(lines, [tile for _, tile in factors], spans, given)
        for (op, _), text in zip(factors, texts, strict=True):
            value = elementwise(op, [value, text], is_float=True)
        return tidy(value)

    def _multiply_heads(self, spans: Spans) -> list[str]:
        """Write the statements that set `queries`, `keys`, `values` and `scores`."""
        product, weighted = self._form.product, self._form.weighted
        factors = {"queries": product.inputs[0], "keys": product.inputs[1], "values": weighted.inputs[1]}
        lines, texts = self._compute(list(factors.values()), spans, keep_dtype=True)
        self._reserve_names(lines)
        for (name, tile), text in zip(factors.items(), texts, strict=True):
            how = weighted.detail if name == "values" else product.detail
            lines.append(f"{name} = {tidy(as_factor(tile, how, text))}")
        return [*lines, f"scores = {product_call(product.detail, 'queries', 'keys')}"]

    def _multiplied(self, left: str, right: str) -> str:
        """Write a product at the precision of the reference's second one. `values` already has that dtype."""
        how = self._form.weighted.detail
        left, right = (text if text == "values" else f"({text}).astype(jnp.{how.dtype.name})" for text in (left, right))
        return tidy(product_call(how, left, right))

    def _mask(self) -> list[str]:
        """Write the body of `is_visible(rows, columns)`."""
        masks = self._form.masks
        if not masks:
            return []
        lines, texts = self._compute([mask.condition for mask in masks], _GIVEN_POSITIONS)
        parts = [f"({text})" if mask.when_visible else f"~({text})" for mask, text in zip(masks, texts, strict=True)]
        return [*lines, f"return {tidy(' & '.join(parts))}"]

    def _finish(self, spans: Spans, totals: Mapping[Tile, str]) -> list[str]:
        """Write the statements that go from `attended` and the rows' `totals` to the outputs."""
        lines: list[str] = []
        if self._form.normalisers:
            normalised = self._scaled(lines, "attended", self._form.normalisers, spans, totals)
            lines.append(f"attended = {normalised}")
        return lines + self._stores(spans, {self._form.weighted: "attended", **totals})


class StreamedWriter(_Writer):
    """Fills in the template `linear_attention`."""

    def _cut(self, axis: Axis | None, is_right: bool) -> Cut:
        if axis == ROWS:
            return Cut("block_m", "i")
        return Cut("padded_n" if axis == COLUMNS else length_name(axis), "0")

    def _blockwise_code(self) -> dict[str, Any]:
        form = self._form
        spans = _WHOLE_HEADS | {
            ROWS: Span(":", "row_indices(i * block_m, block_m)"),
            COLUMNS: Span("columns", "column_indices(columns.start, block_n)"),
        }
        totals = {total: self._names.fresh("row_sum") for total in form.sums}
        scoring = self._multiply_heads(spans)
        weights, *terms = self._write(scoring, [form.weights, *form.sums.values()], spans, {form.product: "scores"})
        return {
            "scoring": scoring,
            "mask": self._mask(),
            "weighted": self._multiplied(f"shown({weights})", "values"),
            "sums": dict(zip(totals.values(), terms, strict=True)),
            "stores": self._finish(spans, totals),
        }


class ChunkedWriter(_Writer):
    """Fills in the template `chunked_attention`."""

    def __init__(self, kernel: Kernel, form: LinearAttention, chunks: Chunks) -> None:
        super().__init__(kernel, form)
        self._chunks = chunks

    def _cut(self, axis: Axis | None, is_right: bool) -> Cut:
        return Cut("block_m", "i") if axis in (ROWS, COLUMNS) else Cut(length_name(axis), "0")

    def _blockwise_code(self) -> dict[str, Any]:
        form, chunks = self._form, self._chunks
        spans = _WHOLE_HEADS | {
            ROWS: Span("rows", "row_indices(first, chunk)"),
            COLUMNS: Span("rows", "column_indices(first, chunk)"),
        }
        scoring = self._multiply_heads(spans)
        key_scale = self._scaled(scoring, "array", chunks.per_key, spans, {})
        query_scale = self._scaled(scoring, "array", chunks.per_query, spans, {})
        first_position = {COLUMNS: Span(":1", "")}
        return {
            "scoring": scoring,
            "mask": self._mask(),
            "decay": self._decay(),
            "levels": [self._leaf(load, spans=spans, keep_dtype=False) for load in chunks.levels.values()],
            "first_levels": [
                self._leaf(load, spans=first_position, keep_dtype=False) for load in chunks.levels.values()
            ],
            "key_scale": key_scale if chunks.per_key else None,
            "query_scale": query_scale if chunks.per_query else None,
            "keys_are_rows": form.product.detail.right_is_transposed,
            "multiplied": self._multiplied,
            "has_sum": bool(form.sums),
            "stores": self._finish(spans, dict.fromkeys(form.sums, "row_sum")),
        }

    def _decay(self) -> list[str]:
        """Write the body of `decay(later, earlier)`. Each argument has some positions, and then the levels there."""
        if not self._chunks.decays:
            return []
        given: dict[Tile, str] = {}
        for number, (at_query, at_key) in enumerate(self._chunks.levels.items(), 1):
            given |= {at_query: f"later[{number}]", at_key: f"earlier[{number}]"}
        spans = {ROWS: Span("", "later[0]"), COLUMNS: Span("", "earlier[0]")}
        lines, texts = self._compute([tile for _, tile in self._chunks.decays], spans, given=given)
        return [*lines, f"return {tidy(' * '.join(f'({text})' for text in texts))}"]
