"""Growing one kernel's region of the graph from an anchor: back through what feeds it, and on through what uses it."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import Operand, Product, Tile, Tiles
from maxagent.kernels.worker.drafter.views import (
    COLUMNS,
    DEPTH,
    ROWS,
    VIEWS,
    WIDTH,
    Axis,
    Labels,
    fitted,
    labels_after,
    labels_before,
)

_KINDS = {"float32": "f", "bfloat16": "f", "float16": "f", "int32": "i", "bool": "b"}
_MOST_PRODUCTS = 3  # Each has its own accumulator.
_WIDEST_SECOND_PRODUCT = 1024


class DoesNotFit(Exception):
    """The operation stays outside the region."""


@dataclass(frozen=True)
class Fused:
    tile: Tile
    labels: Labels


def kind_of(node: Node) -> str | None:
    return _KINDS.get(getattr(node.dtype, "name", ""))


def is_elementwise(node: Node) -> bool:
    if node.op == "select_n" and (len(node.inputs) != 3 or node.inputs[0].dtype != bool):
        return False
    return (node.op in ELEMENTWISE or node.op == "convert_element_type") and all(map(kind_of, [node, *node.inputs]))


def is_product(node: Node) -> bool:
    has_depth = node.op == "dot_general" and len(node.params["dimension_numbers"][0][0]) == 1
    return has_depth and all(kind_of(one) == "f" for one in (node, *node.inputs))


def _free_axes(product: Node, side: int) -> list[int]:
    contracted, batches = product.params["dimension_numbers"]
    return [axis for axis in range(len(product.inputs[side].shape)) if axis not in (*contracted[side], *batches[side])]


def _operand_labels(product: Node, labels: Labels, depth: Axis) -> list[Labels]:
    """From those of the result, whose axes are the batches, the left's free ones and the right's."""
    contracted, batches = product.params["dimension_numbers"]
    free, found = iter(labels[len(batches[0]) :]), []
    for side, operand in enumerate(product.inputs):
        known = {contracted[side][0]: depth, **dict(zip(batches[side], labels, strict=False))}
        known |= {axis: next(free) for axis in _free_axes(product, side)}
        found.append(fitted(tuple(known[axis] for axis in range(len(operand.shape))), operand))
    return found


class Region:
    """With `whole_rows`, a kernel sees all its columns at once, and so may reduce along them or multiply again."""

    def __init__(self, graph: Graph, anchor: Node, *, whole_rows: bool) -> None:
        self._graph, self._consumers, self._whole_rows = graph, graph.consumers(), whole_rows
        self._tiles, self._pulled = Tiles(), dict[tuple[Node, Labels, bool], Tile]()
        self._is_right = False
        self.fused: dict[Node, Fused] = {}
        labels = self._label_product(anchor) if is_product(anchor) else _label_array(anchor)
        self.sizes = {ROWS: ONE, **{label: size for label, size in zip(labels, anchor.shape, strict=True) if label}}
        self.batches = [label for label in labels if label and label.is_batch]
        anchors = [anchor, *self._siblings(anchor)][:_MOST_PRODUCTS] if is_product(anchor) else [anchor]
        self._descendants = self._reached_from(anchors)
        for one in anchors:
            self.fused[one] = Fused(
                self._first_product(one, labels) if is_product(one) else self._pull(one, labels), labels
            )
        self._grow()
        self.outputs = self._choose_outputs(anchors if is_product(anchor) else [])

    def _label_product(self, product: Node) -> Labels:
        """The columns are the free axis that ends up last, and the rows are the other side's longest."""
        first = len(product.params["dimension_numbers"][1][0])
        middle, users = first + len(_free_axes(product, 0)), self._consumers[product]
        order = (
            users[0].params["permutation"] if [one.op for one in users] == ["transpose"] else range(len(product.shape))
        )
        sides = [range(first, middle), range(middle, len(product.shape))]
        columns = next((axis for axis in reversed(order) if axis >= first and product.shape[axis] != ONE), None)
        if columns is None or Size.product([product.shape[columns]]).full < 2:
            raise DoesNotFit
        others = [axis for axis in sides[columns in sides[0]] if product.shape[axis] != ONE]
        rows = max(reversed(others), key=lambda axis: product.shape[axis].full, default=None)
        return _labels(product, rows, columns)

    def _siblings(self, product: Node) -> list[Node]:
        """Products like this one that meet it in an elementwise operation, as a gate meets what it gates."""

        def downstream(node: Node) -> set[Node]:
            users = lambda one: [user for user in self._consumers[one] if is_elementwise(user) or user.op in VIEWS]  # noqa: E731
            return set(ancestors([node], users))

        def form(node: Node) -> object:
            return [one.shape for one in node.inputs], node.params["dimension_numbers"]

        reach, after, before = downstream(product), self._reached_from([product]), set(ancestors([product]))
        others = (one for one in self._graph.nodes() if is_product(one) and one not in after | before)
        alike = [one for one in others if form(one) == form(product) and downstream(one) & reach]
        return [one for one in alike if not any(other in ancestors(one.inputs) for other in alike)]

    def _reached_from(self, nodes: list[Node]) -> set[Node]:
        return set(ancestors(nodes, lambda node: self._consumers[node]))

    def _first_product(self, product: Node, labels: Labels) -> Tile:
        depth = product.inputs[0].shape[product.params["dimension_numbers"][0][0][0]]
        self.sizes[DEPTH] = depth
        pairs = list(zip(product.inputs, _operand_labels(product, labels, DEPTH), strict=True))
        pairs.sort(key=lambda pair: COLUMNS in pair[1])
        if depth == ONE:
            raise DoesNotFit
        left, self._is_right = self._factor(*pairs[0]), True
        right, self._is_right = self._factor(*pairs[1]), False
        if is_transposed := right.op == "load" and _is_before(COLUMNS, DEPTH, right.detail.labels):
            right = self._tiles.make("load", (), "f", dataclasses.replace(right.detail, is_transposed=True), right.axes)
        detail = _product_detail(product, left, right, is_transposed)
        return self._tiles.make("product", (left, right), "f", detail, {ROWS, COLUMNS})

    def _factor(self, node: Node, labels: Labels) -> Tile:
        """A factor must span its whole block, which a broadcast does not."""
        tile, spanned = self._pull(node, labels), {label for label in labels if label and not label.is_batch}
        return tile if tile.axes >= spanned else self._load(node, labels)

    def _load(self, node: Node, labels: Labels) -> Tile:
        if not (kind := kind_of(node)) or node in self._descendants:
            raise DoesNotFit
        axes = {label for label in labels if label and not label.is_batch}
        return self._tiles.make("load", (), kind, Operand(node, labels, self._is_right), axes)

    def _pull(self, node: Node, labels: Labels) -> Tile:
        """The tile for a node whose axes have these labels."""
        if (key := (node, labels, self._is_right)) not in self._pulled:
            self._pulled[key] = self._pull_afresh(node, labels)
        return self._pulled[key]

    def _pull_afresh(self, node: Node, labels: Labels) -> Tile:
        kind, axes = kind_of(node), [label for label in labels if label and not label.is_batch]
        if node in self.fused:
            if self.fused[node].labels != labels:
                raise DoesNotFit
            return self.fused[node].tile
        if node.op == "literal" and kind:
            return self._tiles.make("number", (), kind, node.params["value"])
        if node.op in VIEWS and (before := labels_before(node, labels)) is not None:
            return self._pull(node.inputs[0], before)
        if node.op == "iota" and kind and not self._is_right and (axis := labels[node.params["dimension"]]) in axes:
            index = self._tiles.make("index", (), "i", axis, {axis})
            return index if kind == "i" else self._tiles.make("convert", [index], kind)
        # Vectors are cheap, and are left to XLA unless they need no memory at all.
        is_whole_tile = len(axes) > 1 or (self.sizes[ROWS] == ONE and axes)
        if is_elementwise(node) and (self.fused == {} or node not in self._descendants):
            tile = self._elementwise(node, labels)
            if is_whole_tile or tile.is_of_indices or tile.op == "load":
                return tile
        return self._load(node, labels)

    def _elementwise(self, node: Node, labels: Labels) -> Tile:
        operands, kind = [self._pull(one, fitted(labels, one)) for one in node.inputs], kind_of(node) or ""
        if node.op != "convert_element_type":
            return self._tiles.make(node.op, operands, kind, node.params.get("y"))
        return operands[0] if operands[0].kind == kind else self._tiles.make("convert", operands, kind)

    def _known_labels(self, node: Node) -> Labels | None:
        """If it is fused, or is a view of what is."""
        if node in self.fused:
            return self.fused[node].labels
        before = self._known_labels(node.inputs[0]) if node.op in VIEWS else None
        return None if before is None else labels_after(node, before)

    def _completed(self, node: Node, partial: list[Labels]) -> Labels:
        """An axis that no fused operand has can only be the columns, along which a row's sum is spread."""
        merged = [next(filter(None, options), None) for options in zip(*filter(None, partial), strict=True)]
        merged = merged or [None] * len(node.shape)
        for axis, size in enumerate(node.shape):
            if merged[axis] is None and size != ONE:
                if size != self.sizes[COLUMNS] or COLUMNS in merged or WIDTH in merged:
                    raise DoesNotFit
                merged[axis] = COLUMNS
        named = [label for label in merged if label]
        if len(set(named)) < len(named) or {COLUMNS, WIDTH} <= set(named):
            raise DoesNotFit
        return tuple(merged)

    def _grow(self) -> None:
        for node in self._graph.nodes():
            known = [self._known_labels(one) for one in node.inputs]
            if node in self.fused or node.op in VIEWS or all(labels is None for labels in known):
                continue
            try:
                if is_elementwise(node):
                    labels = self._completed(node, [one for one in known if one is not None])
                    self.fused[node] = Fused(self._elementwise(node, labels), labels)
                elif node.op in REDUCTIONS and kind_of(node) == "f":
                    self.fused[node] = self._reduction(node, self._completed(node.inputs[0], [known[0] or ()]))
                elif is_product(node) and self._whole_rows and WIDTH not in self.sizes:
                    self.fused[node] = self._second_product(node, known)
            except DoesNotFit:
                continue

    def _reduction(self, node: Node, labels: Labels) -> Fused:
        tile, axes = self._pull(node.inputs[0], labels), node.params["axes"]
        reduced = {labels[axis] for axis in axes} - {None}
        if reduced:
            if not self._whole_rows or not reduced <= tile.axes & {COLUMNS, WIDTH}:
                raise DoesNotFit
            tile = self._tiles.make(node.op, [tile], "f", axes=tile.axes - reduced)
        return Fused(tile, tuple(label for axis, label in enumerate(labels) if axis not in axes))

    def _second_product(self, node: Node, known: list[Labels | None]) -> Fused:
        """The rows, times an array that stays in VMEM whole."""
        side = int(known[0] is None)
        own, (contracted, batches) = (
            self._completed(node.inputs[side], [known[side] or ()]),
            node.params["dimension_numbers"],
        )
        other, free = node.inputs[1 - side], _free_axes(node, 1 - side)
        shared = tuple(own[axis] for axis in batches[side])
        if own[contracted[side][0]] != COLUMNS or ROWS in shared or len(free) != 1:
            raise DoesNotFit
        if not 1 < (width := other.shape[free[0]]).full <= _WIDEST_SECOND_PRODUCT:
            raise DoesNotFit
        kept = tuple(own[axis] for axis in _free_axes(node, side))
        labels = (*shared, WIDTH, *kept) if side else (*shared, *kept, WIDTH)
        left, right = (
            self._pull(node.inputs[side], own),
            self._factor(other, _operand_labels(node, labels, COLUMNS)[1 - side]),
        )
        if COLUMNS not in left.axes or right.op != "load":
            raise DoesNotFit
        self.sizes[WIDTH] = width
        detail = _product_detail(node, left, right, False)
        return Fused(self._tiles.make("second product", (left, right), "f", detail, {ROWS, WIDTH}), labels)

    def _choose_outputs(self, kept: list[Node]) -> list[Node]:
        """The fused nodes that the rest of the graph reads, but for those that XLA derives more cheaply itself."""
        inside = set(self.fused)

        def reached(roots: list[Node]) -> list[Node]:
            return [
                one for one in ancestors(roots, lambda node: () if node in inside else node.inputs) if one in inside
            ]

        while True:
            outputs = reached(self._graph.outputs)
            for node in reversed(outputs):
                is_widening = node.op == "convert_element_type" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
                is_derived = is_elementwise(node) and set(reached(node.inputs)) <= set(outputs) and len(outputs) > 1
                is_thin = self.fused[node].tile.axes < {
                    one for one in self.fused[node].labels if one and not one.is_batch
                }
                if node not in kept and (node.dtype == bool or is_widening or is_derived or is_thin):
                    inside.remove(node)
                    break
            else:
                return outputs

    def tiles(self) -> list[Tile]:
        return ancestors([self.fused[node].tile for node in self.outputs])


def _is_before(first: Axis, second: Axis, labels: Labels) -> bool:
    return labels.index(first) < labels.index(second)


def _product_detail(node: Node, left: Tile, right: Tile, right_is_transposed: bool) -> Product:
    """An array that the reference widens only for the product is multiplied as it is, which gives the same."""
    tiles = zip((left, right), [one.dtype for one in node.inputs], strict=True)
    dtypes = [
        min(tile.detail.node.dtype, own, key=lambda one: one.itemsize) if tile.op == "load" else own
        for tile, own in tiles
    ]
    dtype = np.dtype(jnp.promote_types(*dtypes))
    is_default = node.params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    return Product(dtype, dtype == np.float32 and not is_default, right_is_transposed)


def _labels(node: Node, rows: int | None, columns: int) -> Labels:
    batches = (Axis(f"b{count if count > 1 else ''}") for count in range(1, len(node.shape) + 1))
    named = {rows: ROWS, columns: COLUMNS}
    return tuple(None if size == ONE else named.get(axis) or next(batches) for axis, size in enumerate(node.shape))


def _label_array(node: Node) -> Labels:
    long = [axis for axis, size in enumerate(node.shape) if size != ONE]
    if not long:
        raise DoesNotFit
    return _labels(node, long[-2] if len(long) > 1 else None, long[-1])
