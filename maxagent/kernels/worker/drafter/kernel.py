"""A region as a Pallas kernel: its text from a template, its knobs, and the nodes that stand for it in the graph."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.attention import Attention, find_attention
from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.sizes import ONE, formula
from maxagent.kernels.worker.drafter.tiles import Operand, Tile, factor, product_call, write_tiles
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis, Labels
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple, tidy

_TEMPLATES = Path(__file__).with_name("templates")


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(f"{name}.py.jinja")


@functools.cache
def _template_words() -> frozenset[str]:
    """No operand may have a name that a template uses."""
    text = "".join(file.read_text(encoding="utf-8") for file in _TEMPLATES.iterdir())
    code = (line.partition("#")[0] for line in text.splitlines() if '"""' not in line and "{%" not in line)
    return frozenset("".join(letter if letter.isalnum() or letter == "_" else " " for letter in " ".join(code)).split())


class Kernel:
    """`hints` name the arrays that have names in the reference."""

    def __init__(self, region: Region, hints: Mapping[Node, str]) -> None:
        self._region, tiles = region, region.tiles()
        self._roots = [region.fused[node].tile for node in region.outputs]
        self._products = [tile for tile in tiles if tile.op == "product"]
        self._attention = find_attention(region) if self._products else None
        self.multiplies_again = any(tile.op == "second product" for tile in tiles)
        self.has_whole_rows = self.multiplies_again or any(tile.op in REDUCTIONS for tile in tiles)
        self.kind = "attention" if self._attention else "matmul" if self._products else "rowwise"
        self._names = Names([*_template_words(), *(axis.name for axis in region.batches)])
        self._loads = {tile: self._arranged_axes(tile) for tile in tiles if tile.op == "load"}
        self._operands = {
            tile: self._names.fresh(self._hint(tile, hints.get(tile.detail.node))) for tile in self._loads
        }
        self._outputs = [self._names.fresh("out") for _ in self._roots]
        self.call = Node("kernel", [self._arranged(tile) for tile in self._loads], params={"results": len(self._roots)})
        self._sizes = {size: axis.name for axis, size in reversed(region.sizes.items()) if not axis.is_batch}
        self._sizes |= {region.sizes[axis]: f"{axis.name}_count" for axis in region.batches}
        parts = (
            size for tile in self._loads for axis in self._batches_of(tile.detail.labels) for _, size in axis.steps
        )
        self._groups = {size: self._names.fresh("group") for size in dict.fromkeys(parts)}
        pairs = zip(self._operands.values(), self.call.inputs, strict=True)
        self._extents = {one: f"{name}.shape[{axis}]" for name, node in pairs for axis, one in enumerate(node.shape)}

    def _hint(self, tile: Tile, given: str | None) -> str:
        if given:
            return f"{given}_in" if given in self._names.taken else given
        roles = {frozenset(axes): role for role, axes in blocks.ROLES[self.kind].items()}
        return roles.get(tile.axes, "extra")

    def _arranged_axes(self, tile: Tile) -> tuple[Axis | None, Axis | None]:
        """The last two axes of the array as the kernel gets it."""
        axes = tile.axes
        if WIDTH in axes and COLUMNS in axes:
            return COLUMNS, WIDTH
        if tile.detail.is_transposed:
            return COLUMNS, DEPTH
        if tile.detail.is_right:
            return DEPTH if DEPTH in axes else None, COLUMNS if COLUMNS in axes else None
        return ROWS if ROWS in axes else None, next((one for one in (COLUMNS, DEPTH, WIDTH) if one in axes), None)

    def _batches_of(self, labels: Labels) -> list[Axis]:
        return [label for label in labels if label and label.is_batch]

    def _arranged(self, tile: Tile) -> Node:
        operand: Operand = tile.detail
        sizes = {label: size for label, size in zip(operand.labels, operand.node.shape, strict=True) if label}
        wanted = [*self._batches_of(operand.labels), *self._loads[tile]]
        order, present = list(sizes), [label for label in wanted if label]
        node = operand.node
        if order != present:
            node = node.reshaped(list(sizes.values())).transposed([order.index(label) for label in present])
        node = node.reshaped([sizes[label] if label else ONE for label in wanted])
        # Mosaic reads no booleans, and only scalars of 32 bits.
        return node.converted(np.int32 if tile.kind != "f" else node.dtype if tile.axes else np.float32)

    def _output_axes(self, node: Node) -> list[Axis | None]:
        labels = self._region.fused[node].labels
        return [*self._region.batches, ROWS, next((one for one in (COLUMNS, WIDTH) if one in labels), None)]

    def replacements(self) -> dict[Node, Node]:
        found, sizes = {}, self._region.sizes
        for index, node in enumerate(self._region.outputs):
            axes, labels = self._output_axes(node), [one for one in self._region.fused[node].labels if one]
            shape = tuple(sizes[axis] if axis else ONE for axis in axes)
            result, present = (
                Node("result", [self.call], shape, node.dtype, {"index": index}),
                [one for one in axes if one in labels],
            )
            if present != labels:
                result = result.reshaped([sizes[one] for one in present if one]).transposed(
                    list(map(present.index, labels))
                )
            found[node] = result.reshaped(node.shape)
        return found

    def knobs(self) -> dict[str, blocks.Choices]:
        sizes = {axis.name: size.full for axis, size in self._region.sizes.items()}
        if self._attention:
            return blocks.for_attention(sizes, can_skip=self._attention.visible is not None)
        if self._products:
            return blocks.for_matmul(sizes, len(self._products), whole_rows=self.has_whole_rows)
        return blocks.for_rows(sizes, len(self._loads), whole_rows=self.has_whole_rows)

    def write(self, name: str, prefix: str, for_cpu: bool) -> str:
        """`prefix` goes before the names of its knobs."""
        self.call.params |= {"name": name, "noun": f"{name}_out"}
        outputs = self._region.outputs
        lengths = self._region.batches, [axis for axis in (ROWS, COLUMNS, DEPTH, WIDTH) if axis in self._region.sizes]
        batches = [axis.name for axis in self._region.batches]
        sections = self._attention_sections(self._attention, for_cpu) if self._attention else self._sections()
        arrays = [(self._operands[tile], tile.detail, axes) for tile, axes in self._loads.items()]
        shapes = [as_tuple(self._length(axis) for axis in self._output_axes(node)) for node in outputs]
        refs = [f"{one}_ref" for one in (*self._operands.values(), *self._outputs)]
        own_batches = [*(self._batches_of(one.labels) for _, one, _ in arrays), *[self._region.batches] * len(outputs)]
        return template("cpu_attention" if for_cpu and self._attention else self.kind).render(
            name=name,
            prefix=prefix,
            operands=list(self._operands.values()),
            refs=refs,
            batch_indices=[(ref, ", ".join(self._indices(one))) for ref, one in zip(refs, own_batches, strict=True)],
            sizes=[
                *(
                    (", ".join(map(self._length, axes)), ", ".join(map(self._measured, axes)))
                    for axes in lengths
                    if axes
                ),
                *((name, formula(size, {**self._extents, **self._sizes})) for size, name in self._groups.items()),
            ],
            batches=batches,
            in_specs=[self._spec(self._batches_of(one.labels), axes, one.is_right) for _, one, axes in arrays],
            out_specs=[self._spec(self._region.batches, self._output_axes(node)[-2:]) for node in outputs],
            out_shapes=[f"{shape}, {dtype_name(node.dtype)}" for shape, node in zip(shapes, outputs, strict=True)],
            padded=[(one, axes.index(COLUMNS) - 2) for one, _, axes in arrays if COLUMNS in axes],
            whole_rows=self.has_whole_rows,
            multiplies_again=self.multiplies_again,
            **sections,
        )

    def _length(self, axis: Axis | None) -> str:
        return "1" if axis is None else f"{axis.name}_count" if axis.is_batch else axis.name

    def _measured(self, axis: Axis) -> str:
        """From an operand that has the axis, so that the kernel serves other shapes too."""
        for tile, axes in self._loads.items():
            if axis in (own := [*self._batches_of(tile.detail.labels), *axes]):
                return f"{self._operands[tile]}.shape[{own.index(axis)}]"
        return formula(self._region.sizes[axis], self._extents)

    def _indices(self, batches: Sequence[Axis]) -> list[str]:
        return [one.name + "".join(f" {sign} {self._groups[size]}" for sign, size in one.steps) for one in batches]

    def _spec(self, batches: Sequence[Axis], axes: Sequence[Axis | None], is_right: bool = False) -> str:
        """The arguments of a `BlockSpec`."""
        is_whole = self.has_whole_rows and (self.kind != "matmul" or not is_right)
        cuts = {ROWS: ("block_m", "i"), WIDTH: ("width", "0"), None: ("1", "0")}
        cuts[COLUMNS] = ("padded_n" if self._attention else "n", "0") if is_whole else ("block_n", "j")
        cuts[DEPTH] = ("k", "0") if self._attention else ("block_k", "step")
        steps = {"attention": ["i", "*_"], "matmul": ["i", "j", "step"], "rowwise": ["i", "j"]}[self.kind]
        indices = self._indices(batches)
        shape = as_tuple([*["None"] * len(batches), *(cuts[axis][0] for axis in axes)])
        arguments = ", ".join([*(axis.name for axis in self._region.batches), *steps])
        return f"{shape}, lambda {arguments}: {as_tuple(map(tidy, [*indices, *(cuts[axis][1] for axis in axes)]))}"

    def _section(
        self,
        roots: Sequence[Tile],
        given: Mapping[Tile, str],
        places: Mapping[Axis, tuple[str, str]],
        own_dtype: bool = False,
    ) -> tuple[list[str], list[str]]:
        """Statements, and an expression for each root. `places` give each axis's slice, and its indices."""

        def leaf(tile: Tile, as_it_is: bool) -> str:
            if tile.op == "index":
                return places[tile.detail][1]
            parts = (
                [places[axis][0] if axis and axis in places else ":" for axis in self._loads[tile]]
                if tile.axes
                else ["0", "0"]
            )
            text = f"{self._operands[tile]}_ref[{'...' if parts == [':', ':'] else ', '.join(parts)}]"
            if tile.kind == "b":
                return f"{text} != 0"
            is_narrow = tile.kind == "f" and tile.axes and tile.detail.node.dtype != np.float32
            return f"{text}.astype(jnp.float32)" if is_narrow and not as_it_is else text

        body = Statements(Names(self._names.taken))
        direct = {tile: leaf(tile, True) for tile in roots if own_dtype and tile.op == "load"}
        computed = iter(write_tiles([one for one in roots if one not in direct], body, given, leaf, self._sizes))
        return body.lines, [direct.get(tile) or next(computed) for tile in roots]

    def _stores(self, given: Mapping[Tile, str], places: Mapping[Axis, tuple[str, str]]) -> list[str]:
        lines, results = self._section(self._roots, given, places)
        target = f"{places[ROWS][0]}, :" if places[ROWS][0] != ":" else "..."
        pairs = zip(self._outputs, results, strict=True)
        return [*lines, *(f"{out}_ref[{target}] = {tidy(f'({text}).astype({out}_ref.dtype)')}" for out, text in pairs)]

    def _factors(self, places: Mapping[Axis, tuple[str, str]]) -> tuple[list[str], list[str]]:
        lines, texts = self._section([one for tile in self._products for one in tile.inputs], {}, places, True)
        pairs = [(one, tile.detail) for tile in self._products for one in tile.inputs]
        return lines, [tidy(factor(*pair, text)) for pair, text in zip(pairs, texts, strict=True)]

    def _sections(self) -> dict[str, Any]:
        first_column, width = ("0", "n") if self.has_whole_rows else ("j * block_n", "block_n")
        places = {
            ROWS: ("rows", "row_indices(i * block_m + rows.start, rows.size)"),
            COLUMNS: (":", f"column_indices({first_column}, {width})"),
            WIDTH: (":", "column_indices(0, width)"),
        }
        totals = ["product" if number == 1 else f"product_{number}" for number in range(1, len(self._products) + 1)]
        self._names.taken.update(totals)
        lines, calls = [], []
        for tile in self._products:
            sides = [{**places, DEPTH: (":", "column_indices(step * block_k, block_k)")}, {}]
            texts = []
            for one, side, axis in zip(tile.inputs, sides, (1, int(tile.detail.right_is_transposed)), strict=True):
                own, (text,) = self._section([one], {}, side, True)
                self._names.taken.update(line.partition(" ")[0] for line in own)
                lines += own
                texts.append(f"within_depth({tidy(factor(one, tile.detail, text))}, {axis})")
            calls.append(product_call(tile.detail, *texts))
        stores = self._stores(dict(zip(self._products, totals, strict=True)), places)
        return {"prologue": lines, "products": calls, "totals": totals, "stores": stores}

    def _attention_sections(self, attention: Attention, for_cpu: bool) -> dict[str, Any]:
        places = {
            ROWS: (":", "row_indices(i * block_m, block_m)"),
            COLUMNS: ("columns", "column_indices(columns.start, block_n)"),
            WIDTH: (":", "column_indices(0, width)"),
            DEPTH: (":", "column_indices(0, k)"),
        }
        if for_cpu:
            places[ROWS] = "rows", "row_indices(rows.start, rows.size)"
            places[COLUMNS] = "columns", "column_indices(columns.start, columns.size)"
        product, weighted = attention.product, attention.weighted
        prologue, factors = self._factors(places)
        self._names.taken.update(line.partition(" ")[0] for line in prologue)
        lines, (scores,) = self._section([attention.scores], {product: "scores"}, places)
        (values,) = self._section([weighted.inputs[1]], {}, places, True)[1]
        weights = factor(weighted.inputs[0], weighted.detail, "weights")
        mask = None
        if attention.visible and attention.fill:
            positions = {ROWS: ("", "rows"), COLUMNS: ("", "columns")}
            mask_lines, (visible,) = self._section([attention.visible], {}, positions)
            mask = [*mask_lines, f"return {tidy(f'~({visible})') if attention.is_inverted else visible}"]
        return {
            "scoring": [
                *prologue,
                f"scores = {product_call(product.detail, *factors)}",
                *lines,
                *[f"scores = {scores}"] * (scores != "scores"),
            ],
            "weighted": tidy(
                product_call(weighted.detail, weights, factor(weighted.inputs[1], weighted.detail, values))
            ),
            "mask": mask,
            "fill": attention.fill and formula(attention.fill.detail, {}),
            "stores": self._stores({weighted: "attended"}, places),
        }
