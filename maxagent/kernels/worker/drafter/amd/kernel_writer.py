"""Writing the function that launches one kernel. It holds the arithmetic, and hands that to one of the `parts`."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from maxagent.kernels.worker.drafter.amd import knobs
from maxagent.kernels.worker.drafter.amd.arithmetic import write_tiles
from maxagent.kernels.worker.drafter.amd.edges import find_edges
from maxagent.kernels.worker.drafter.amd.planning import FlydslKernel
from maxagent.kernels.worker.drafter.attention import Attention
from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import Size, literal
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS
from maxagent.kernels.worker.drafter.writing import Names, Statements, tidy

_DTYPES = {"float32": "fx.Float32", "bfloat16": "fx.BFloat16", "float16": "fx.Float16"}
_LOCAL_NAMES = (
    "at row grid sizes stream body results row_results queries scores product attended edges block waves".split()
)


class KernelWriter:
    """Afterwards, `definition` is the function. It takes the operands, then the `numbers`, the sizes and a stream.

    Knobs have a prefix only if there are other kernels. `hints` are what to call the loaded operands,
    and `taken` the file's own names.
    """

    def __init__(self, kernel: FlydslKernel, name: str, knob_prefix: str, hints: list[str], taken: Iterable[str]):
        self._kernel, self._region, self._prefix = kernel, kernel.region, knob_prefix
        self._names = Names([*taken, *_LOCAL_NAMES])
        self._sizes = {axis.name: size.full for axis, size in kernel.region.sizes.items()}
        self._operands = {load: self._names.fresh(hint) for load, hint in zip(kernel.loads, hints, strict=True)}
        self._outputs = {output: self._names.fresh("out") for output in kernel.region.outputs}
        self.numbers: dict[Size, str] = {}  # Those that follow the inputs' sizes.
        for tile in kernel.region.tiles():
            if tile.op == "number" and not tile.detail.is_fixed and tile.detail not in self.numbers:
                self.numbers[tile.detail] = self._names.fresh("number")
        self.knobs: dict[str, knobs.Setting] = {}

        if kernel.attention:
            lines = self._attention(kernel.attention)
        else:
            lines = self._matmul() if kernel.products else self._rowwise()
        operands = [*self._operands.values(), *self._outputs.values()]
        parameters = ", ".join([*operands, *self.numbers.values(), "sizes", "stream"])
        grid = f'grid = Grid("{name}", sizes, [{", ".join(operands)}], stream)'
        self.definition = "\n".join(_function(name, parameters, [grid, "", *lines])).rstrip()

    def _add_knobs(self, settings: dict[str, knobs.Setting]) -> list[str]:
        """Return the knobs' names in the file."""
        self.knobs = {self._prefix + knob: setting for knob, setting in settings.items()}
        return list(self.knobs)

    # The three kinds of kernel

    def _rowwise(self) -> list[str]:
        rounds = _rounds_of_reductions(self._region.tiles())
        itemsizes = [load.detail.node.dtype.itemsize for load in self._kernel.loads if COLUMNS in load.axes]
        settings = knobs.for_rows(
            self._sizes, max(itemsizes, default=4), reduces=bool(rounds), is_alone=not self._prefix
        )
        threads, count, last_knob = self._add_knobs(settings)

        given: dict[Tile, str] = {}
        lines = []
        for reductions in rounds:
            terms = self._names.fresh("terms")
            statements, texts = self._compute([reduction.inputs[0] for reduction in reductions], given)
            lines += _function(terms, "at", [*statements, f"return [{', '.join(texts)}]"])
            kinds = [REDUCTIONS[reduction.op] for reduction in reductions]
            totals = [self._names.fresh(f"row_{kind}") for kind in kinds]
            given.update(zip(reductions, totals, strict=True))
            lines += [f"[{', '.join(totals)}] = row.reduce({terms}, {', '.join(map(repr, kinds))})", ""]
        for method, name, has_columns in ("store", "results", True), ("store_once", "row_results", False):
            outputs = [node for node in self._outputs if (COLUMNS in self._region.fused[node].labels) == has_columns]
            if outputs:
                lines += [*self._results(name, "at", outputs, given), f"row.{method}({name})", ""]
        if rounds:
            call = f"over_rows(grid, body, {threads}, {count}, keeps_row={last_knob})"
        else:
            call = f"over_elements(grid, body, {threads}, {count}, {last_knob})"
        return [*_function("body", "row", lines[:-1]), call]

    def _matmul(self) -> list[str]:
        products = self._kernel.products
        itemsize = max(product.detail.dtype.itemsize for product in products)
        *block, waves_m, waves_n, layout, pipeline = self._add_knobs(
            knobs.for_matmul(self._sizes, itemsize, len(products))
        )
        given = {product: self._names.fresh("total") for product in products}
        factors = [
            f"({', '.join(self._operands[side] for side in product.inputs)}, {_dtype_of(product)})"
            for product in products
        ]
        return [
            *self._results("results", ", ".join(["at", *given.values()]), list(self._outputs), given),
            f"block, waves = ({', '.join(block)}), ({waves_m}, {waves_n})",
            f"multiply(grid, [{', '.join(factors)}], results, block, waves, {layout}, {pipeline})",
        ]

    def _attention(self, attention: Attention) -> list[str]:
        product, weighted = attention.product, attention.weighted
        edges = find_edges(attention, self._leaf)
        itemsize = max(product.detail.dtype.itemsize, weighted.detail.dtype.itemsize)
        rows, waves, block_n, *skips = self._add_knobs(knobs.for_attention(self._sizes, itemsize, len(edges)))
        listed = tidy(f"[{', '.join(f'({a}, {b}, {c})' for a, b, c in edges)}]")

        query_lines, (query,) = self._compute([product.inputs[0]], {})
        score_lines, (score,) = self._compute([_masked_scores(attention)], {product: "product"})
        keys, values = (f"({self._operands[tile.inputs[1]]}, {_dtype_of(tile)})" for tile in (product, weighted))
        return [
            *_function("queries", "at", [*query_lines, f"return {query}"]),
            *_function("scores", "at, product", [*score_lines, f"return {score}"]),
            *self._results("results", "at, attended", list(self._outputs), {weighted: "attended"}),
            f"edges = {listed} if {skips[0]} else []" if edges else "edges = []",
            f"attend(grid, queries, {keys}, scores, {values}, results, edges, {rows}, {waves}, {block_n})",
        ]

    # Arithmetic

    def _results(self, name: str, parameters: str, outputs: list[Any], given: Mapping[Tile, str]) -> list[str]:
        """Write a function that returns the value of each of these outputs at a place."""
        statements, texts = self._compute([self._region.fused[output].tile for output in outputs], given)
        items = [f"{self._outputs[output]}: {text}" for output, text in zip(outputs, texts, strict=True)]
        return _function(name, parameters, [*statements, f"return {{{', '.join(items)}}}"])

    def _compute(self, roots: Sequence[Tile], given: Mapping[Tile, str]) -> tuple[list[str], list[str]]:
        body = Statements(Names(self._names.taken))
        return body.lines, write_tiles(roots, body, given, self._leaf)

    def _leaf(self, tile: Tile) -> str:
        if tile.op == "index":
            return f"at.index({tile.detail.name!r})"
        if tile.op == "number":
            if tile.detail.is_fixed:
                return literal(tile.kind.value(tile.number)).replace("jnp.", "math.")
            return f"{tile.kind.value.__name__}({self.numbers[tile.detail]})"
        if tile.kind is ValueKind.FLOAT:
            return f"at.load({self._operands[tile]})"
        text = f"at.load({self._operands[tile]}, fx.Int32)"
        return f"{text} != 0" if tile.kind is ValueKind.BOOL else text


def _function(name: str, parameters: str, lines: list[str]) -> list[str]:
    return [f"def {name}({parameters}):", *(textwrap.indent(line, "    ") for line in lines), ""]


def _dtype_of(product: Tile) -> str:
    return _DTYPES[product.detail.dtype.name]


def _masked_scores(attention: Attention) -> Tile:
    """Return what the softmax takes, which is also what its maximum is taken of."""
    return next(tile for tile in ancestors([attention.weighted]) if tile.op == "reduce_max").inputs[0]


def _rounds_of_reductions(tiles: list[Tile]) -> list[list[Tile]]:
    """Group the reductions into passes over the row, each as early as it can be. `tiles` follow their inputs."""
    passes_before: dict[Tile, int] = {}
    rounds: dict[int, list[Tile]] = {}
    for tile in tiles:
        passes_before[tile] = max((passes_before[source] for source in tile.inputs), default=0)
        if tile.op in REDUCTIONS:
            rounds.setdefault(passes_before[tile], []).append(tile)
            passes_before[tile] += 1
    return [rounds[number] for number in sorted(rounds)]
