"""Recognising a softmax between a product with gathered keys and one with values that are gathered in the same way."""

import contextlib
import itertools
from dataclasses import dataclass

from maxagent.kernels.worker.drafter.attention import softmax_operand, split_mask
from maxagent.kernels.worker.drafter.fusion import (
    DoesNotFit,
    describe_product,
    is_elementwise,
    is_product,
    kind_of,
    require,
)
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, free_axes
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.paged import factors
from maxagent.kernels.worker.drafter.paged.factors import Factors, Layout, as_term, flattened, new_factors
from maxagent.kernels.worker.drafter.paged.pages import Pages, Paging, gather_behind, read_pages
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.terms import Term
from maxagent.kernels.worker.drafter.tiles import Operand, Product, Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS, VIEWS


@dataclass(frozen=True)
class PagedAttention:
    """One attention. Its tiles span `ROWS` and `COLUMNS`, and the `detail` of a load among them is a `Term`."""

    result: Node  # The product of the weights and the values.
    result_layout: Layout
    queries: Term
    keys: Pages
    values: Pages
    paging: Paging
    rows: Factors  # All that tells apart the queries of one key head: their positions, and the heads of a group.
    depth: Factors
    width: Factors
    scoring: Product
    weighing: Product
    scores: Tile  # What the softmax takes, before its mask.
    visible: Tile | None
    fill: Tile | None  # The score of what is hidden.

    @property
    def roots(self) -> list[Tile]:
        return [self.scores, *filter(None, [self.visible])]

    @property
    def loads(self) -> list[Tile]:
        return [tile for tile in ancestors(self.roots) if tile.op == "load"]


def find_paged_attentions(graph: Graph) -> list[PagedAttention]:
    """Return the graph's paged attentions, each after those that it depends on."""
    found = {}
    for weighing in filter(is_product, graph.nodes()):
        for value_side, key_side in itertools.product((0, 1), repeat=2):
            for scoring in filter(is_product, ancestors([weighing.inputs[1 - value_side]], factors.steps_back)):
                with contextlib.suppress(DoesNotFit):
                    found[weighing] = _read_attention(scoring, key_side, weighing, value_side)
    return list(found.values())


def _read_attention(scoring: Node, key_side: int, weighing: Node, value_side: int) -> PagedAttention:
    """Read two products as an attention, whose keys and values are their operands on these sides."""
    values, weights = weighing.inputs[value_side], weighing.inputs[1 - value_side]
    keys, queries = scoring.inputs[key_side], scoring.inputs[1 - key_side]
    gather = gather_behind(keys)
    key_layout = factors.layouts_between(gather, tuple(map(new_factors, gather.shape)), keys)[keys]
    query_layout, score_layout, depth = _product_layouts(scoring, key_side, key_layout)
    columns = flattened(key_layout[axis] for axis in free_axes(scoring, key_side))
    key_pages, paging = read_pages(keys, key_layout, columns, depth)
    rows = tuple(
        factor for factor in flattened(score_layout) if factor not in (*paging.sequences, *paging.heads, *columns)
    )

    layouts = factors.layouts_between(scoring, score_layout, weights)
    value_layout, result_layout, contracted = _product_layouts(weighing, 1 - value_side, layouts[weights])
    require(set(contracted) == set(columns) and set(flattened(layouts[weights])) == set(flattened(score_layout)))
    width = flattened(value_layout[axis] for axis in free_axes(weighing, value_side))
    value_pages, value_paging = read_pages(values, value_layout, columns, width)
    key_cache, value_cache = key_pages.cache, value_pages.cache
    require(value_paging == paging and (value_cache.order, value_cache.pages) == (key_cache.order, key_cache.pages))

    reader = _TileReader(scoring, layouts, rows, columns)
    scores = softmax_operand(reader.tile_for(weights, layouts[weights]))
    if scores is None or any(tile.op in REDUCTIONS for tile in ancestors([scores])):
        raise DoesNotFit
    scores, visible, fill = reader.without_masks(scores)
    require(any(tile.op == "product" for tile in ancestors([scores])))
    return PagedAttention(
        result=weighing,
        result_layout=result_layout,
        queries=as_term(queries, query_layout),
        keys=key_pages,
        values=value_pages,
        paging=paging,
        rows=rows,
        depth=depth,
        width=width,
        scoring=_describe(scoring, key_side, key_pages, is_transposed=True),
        weighing=_describe(weighing, value_side, value_pages, is_transposed=False),
        scores=scores,
        visible=visible,
        fill=fill,
    )


def _product_layouts(product: Node, side: int, layout: Layout) -> tuple[Layout, Layout, Factors]:
    """From the layout of one operand, return those of the other and of the result, and the contracted factors."""
    contracted, batches = product.params["dimension_numbers"]
    other_side = 1 - side
    own_axes, other_axes = ((*contracted[number], *batches[number]) for number in (side, other_side))
    shared = {other: layout[own] for own, other in zip(own_axes, other_axes, strict=True)}
    other_shape = product.inputs[other_side].shape
    other_layout = tuple(shared.get(axis) or new_factors(size) for axis, size in enumerate(other_shape))
    operands = {side: layout, other_side: other_layout}
    free = [operands[number][axis] for number in (0, 1) for axis in free_axes(product, number)]
    return other_layout, (*(layout[axis] for axis in batches[side]), *free), layout[contracted[side][0]]


def _describe(product: Node, side: int, pages: Pages, *, is_transposed: bool) -> Product:
    stored = [pages.cache.node if number == side else operand for number, operand in enumerate(product.inputs)]
    left, right = (Tile("load", (), ValueKind.FLOAT, frozenset(), Operand(node, ())) for node in stored)
    return describe_product(product, left, right, right_is_transposed=is_transposed)


class _TileReader:
    """Makes the tiles for what is computed from one product. `layouts` has the nodes that depend on it."""

    def __init__(self, product: Node, layouts: dict[Node, Layout], rows: Factors, columns: Factors) -> None:
        self._layouts = layouts
        self._columns = columns
        self._block_axes = dict.fromkeys(rows, ROWS) | dict.fromkeys(columns, COLUMNS)
        self._tiles = TileFactory()
        self._product = self._tiles.make("product", (), ValueKind.FLOAT, axes={ROWS, COLUMNS})
        self._made = {(product, layouts[product]): self._product}

    def tile_for(self, node: Node, layout: Layout) -> Tile:
        if (node, layout) not in self._made:
            self._made[node, layout] = self._new_tile(node, layout)
        return self._made[node, layout]

    def without_masks(self, scores: Tile) -> tuple[Tile, Tile | None, Tile | None]:
        """Return the scores before the masks that are known ahead of them, what those leave visible, and their fill."""
        visible, fill = None, None
        while (mask := split_mask(scores)) and self._product not in ancestors([mask.condition]):
            if fill and fill is not mask.fill:
                break
            shown = self._tiles.make("not", [mask.condition], ValueKind.BOOL) if mask.is_inverted else mask.condition
            visible = self._tiles.make("and", [visible, shown], ValueKind.BOOL) if visible else shown
            scores, fill = mask.scores, mask.fill
        return scores, visible, fill

    def _new_tile(self, node: Node, layout: Layout) -> Tile:
        kind = kind_of(node)
        if kind is None:
            raise DoesNotFit
        if node.op == "literal":
            return self._tiles.make("number", (), kind, node.params["value"])
        if node.op == "iota":
            return self._iota(node, layout[node.params["dimension"]], kind)
        if node.op in VIEWS:
            with contextlib.suppress(DoesNotFit):
                return self.tile_for(node.inputs[0], factors.layout_before(node, layout))
        if node.op in REDUCTIONS and node in self._layouts:
            return self._reduction(node, layout)
        # Floats are always followed, since a mask may hide among them as an addition.
        if is_elementwise(node) and (kind is ValueKind.FLOAT or node in self._layouts or self._spans_block(layout)):
            operands = [self.tile_for(source, factors.of_operand(layout, source)) for source in node.inputs]
            if node.op != "convert_element_type":
                return self._tiles.make(node.op, operands, kind, node.params.get("y"))
            return operands[0] if operands[0].kind is kind else self._tiles.make("convert", operands, kind)
        require(node not in self._layouts)
        return self._load(node, layout, kind)

    def _spans_block(self, layout: Layout) -> bool:
        return {ROWS, COLUMNS} <= set(map(self._block_axes.get, flattened(layout)))

    def _iota(self, node: Node, counted: Factors, kind: ValueKind) -> Tile:
        if not counted:
            return self._tiles.make("number", (), kind, Size((kind.value(0),)))
        vector = Node("iota", [], (factors.length_of(counted),), node.dtype, {"dimension": 0})
        return self._load(vector, (counted,), kind)

    def _load(self, node: Node, layout: Layout, kind: ValueKind) -> Tile:
        require(not self._spans_block(layout))
        axes = [self._block_axes[factor] for factor in flattened(layout) if factor in self._block_axes]
        return self._tiles.make("load", (), kind, as_term(node, layout), axes)

    def _reduction(self, node: Node, layout: Layout) -> Tile:
        source = node.inputs[0]
        reduced = flattened(self._layouts[source][axis] for axis in node.params["axes"])
        require(layout == self._layouts[node] and set(reduced) == set(self._columns))
        tile = self.tile_for(source, self._layouts[source])
        return self._tiles.make(node.op, [tile], ValueKind.FLOAT, axes={ROWS})
