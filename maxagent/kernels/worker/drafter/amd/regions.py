"""A region of a graph that has no XLA to leave anything to."""

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Fused, Region, is_elementwise, is_product, kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS, VIEWS, WIDTH, Axis, Labels


class StandaloneRegion(Region):
    """It also takes in vectors' arithmetic and other reductions of its rows, which would each cost a launch.

    `target` is the node that it is made for: the anchor, or a reduction of the anchor.
    """

    def __init__(self, graph: Graph, anchor: Node, target: Node, *, whole_rows: bool) -> None:
        self._anchor = anchor
        self._required = {target, *map(_behind_views, graph.outputs)}
        super().__init__(graph, anchor, whole_rows=whole_rows)

    def _factor(self, node: Node, labels: Labels) -> Tile:
        """Arithmetic on an operand would be repeated for every tile of a product, except on attention's queries."""
        if self._whole_rows and ROWS in labels:
            return super()._factor(node, labels)
        source, source_labels = node, labels
        while True:
            if source.op in VIEWS:
                before = views.labels_before(source, source_labels)
                if before is None or views.block_axes(before) != views.block_axes(labels):
                    break
                source_labels = before
            elif not _is_widening(source):
                break
            source = source.inputs[0]
        return self._load(source, source_labels)

    def _computed_tile(self, node: Node, labels: Labels) -> Tile | None:
        if tile := super()._computed_tile(node, labels):
            return tile
        if node in self._descendants and node is not self._anchor:
            return None
        if is_elementwise(node):
            return self._elementwise(node, labels)
        if node.op == "iota" and (kind := kind_of(node)):
            return self._batch_index(labels[node.params["dimension"]], kind)
        if node.op in REDUCTIONS and kind_of(node) is ValueKind.FLOAT and not is_product(self._anchor):
            return self._other_reduction(node, labels)
        return None

    def _batch_index(self, axis: Axis | None, kind: ValueKind) -> Tile | None:
        if axis is None:
            return self._tiles.make("number", (), kind, Size((kind.value(0),)))
        if axis.steps:
            return None
        index = self._tiles.make("index", (), ValueKind.INT, axis)
        return index if kind is ValueKind.INT else self._tiles.make("convert", [index], kind)

    def _other_reduction(self, node: Node, labels: Labels) -> Tile | None:
        """Return the tile for a reduction that does not depend on the anchor, if it runs along the same rows."""
        operand, axes = node.inputs[0], node.params["axes"]
        reduced = [axis for axis in operand.long_axes if axis in axes]
        if reduced != operand.long_axes[-1:] or [operand.shape[axis] for axis in reduced] != [self.sizes[COLUMNS]]:
            return None
        has_same_rows = set(filter(None, labels)) - {ROWS} == set(self.batches)
        if not has_same_rows or (ROWS not in labels and self.sizes[ROWS] != ONE):
            return None
        kept = iter(labels)
        operand_labels = tuple(COLUMNS if axis in axes else next(kept) for axis in range(len(operand.shape)))
        tile = self._tile_for(operand, views.fitted(operand_labels, operand))
        return self._tiles.make(node.op, [tile], ValueKind.FLOAT, axes=tile.axes - {COLUMNS})

    def _reduction(self, node: Node, labels: Labels) -> Fused:
        if WIDTH in labels:
            raise DoesNotFit
        return super()._reduction(node, labels)

    def _is_better_outside(self, node: Node, outputs: list[Node], inside: set[Node]) -> bool:
        return node not in self._required and super()._is_better_outside(node, outputs, inside)


def _behind_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def _is_widening(node: Node) -> bool:
    if node.op != "convert_element_type" or kind_of(node.inputs[0]) is not ValueKind.FLOAT:
        return False
    return bool(node.dtype.itemsize > node.inputs[0].dtype.itemsize)
