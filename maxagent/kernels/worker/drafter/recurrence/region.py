"""A `scan` as tiles for one step of time, with the steps before and after the loop that go one time at a time too."""

import contextlib
from dataclasses import dataclass

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Fused, first_inside, is_elementwise, kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, free_axes
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.recurrence.axes import (
    TIME,
    is_float_reduction_or_product,
    label_body,
    source_labels,
)
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import Operand, Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import VIEWS, Axis, Labels

_LONGEST_REDUCTION_AFTER = 256  # A kernel holds a reduced axis whole, which a longer one is not worth.


@dataclass(frozen=True)
class State:
    """What the loop carries: its value before the first step, before any step, and after that step."""

    initial: Tile
    previous: Tile
    updated: Tile


def reduction_over(op: str, axis: Axis) -> str:
    """Return the `op` of a tile that reduces one axis."""
    return f"{op} over {axis.name}"


class LoopRegion:
    """The nodes that a loop's kernel computes. Raises `DoesNotFit` if no kernel can hold its body.

    A tile's `axes` are all those along which it varies, including `TIME`. An output without `TIME` is a last state.
    """

    def __init__(self, graph: Graph, scan: Node) -> None:
        consumers = graph.consumers()
        self._descendants = set(ancestors([scan], lambda node: consumers[node]))
        self._tiles = TileFactory()
        self._tile_cache: dict[tuple[Node, Labels], Tile] = {}
        self.is_reversed: bool = scan.params["reverse"]
        self.fused: dict[Node, Fused] = {}
        self.states: list[State] = []
        self.sizes: dict[Axis, Size] = {}
        self.reduced: set[Axis] = set()

        self._read_body(scan, consumers[scan])
        for node in graph.nodes():
            if any(source in self.fused and TIME in self.fused[source].labels for source in node.inputs):
                with contextlib.suppress(DoesNotFit):
                    self.fused[node] = self._fuse_consumer(node)
        self.outputs = self._choose_outputs(graph)

    def tiles(self) -> list[Tile]:
        """Return all the tiles that the kernel needs, each after its inputs."""
        of_states = [tile for state in self.states for tile in (state.initial, state.updated)]
        return ancestors([*of_states, *(self.fused[output].tile for output in self.outputs)])

    # The loop

    def _read_body(self, scan: Node, results: list[Node]) -> None:
        body: Graph = scan.params["jaxpr"]
        const_count, carry_count = scan.params["num_consts"], scan.params["num_carry"]
        carries, items = body.inputs[const_count:][:carry_count], body.inputs[const_count + carry_count :]
        outer = dict(zip(body.inputs, scan.inputs, strict=True))

        # A state that no result needs is left out.
        updates = dict(zip(carries, body.outputs, strict=False))
        wanted = [(carries + body.outputs[carry_count:])[result.params["index"]] for result in results]
        needed = ancestors(wanted, lambda node: [updates[node]] if node in updates else node.inputs)
        updates = {carry: update for carry, update in updates.items() if carry in needed}
        if not items or not updates or any(kind_of(carry) is not ValueKind.FLOAT for carry in updates):
            raise DoesNotFit
        nodes = ancestors([*updates, *updates.values(), *wanted])
        labels = label_body(nodes, updates)
        for carry in updates:
            self.sizes |= {label: size for label, size in zip(labels[carry], carry.shape, strict=True) if label}
        self.sizes = dict(sorted(self.sizes.items(), key=lambda item: item[0].name))
        self.sizes[TIME] = outer[items[0]].shape[0]

        tiles: dict[Node, Tile] = {}
        for node in nodes:
            if node in updates:
                tiles[node] = Tile("state", (), ValueKind.FLOAT, frozenset({TIME, *_named(labels[node])}))
            elif node.inputs:
                operands = [Fused(tiles[source], labels[source]) for source in node.inputs]
                tiles[node] = self._operation(node, labels[node], operands)
            else:  # A constant of the body can as well be made outside it.
                outer_labels = (TIME, *labels[node]) if node in items else labels[node]
                tiles[node] = self._tile_for(outer.get(node, node), outer_labels)
        for carry, update in updates.items():
            self.states.append(State(self._tile_for(outer[carry], labels[carry]), tiles[carry], tiles[update]))

        for result, node in zip(results, wanted, strict=True):
            if kind_of(result) is not ValueKind.FLOAT:
                raise DoesNotFit
            is_last_state = result.params["index"] < carry_count
            self.fused[result] = Fused(tiles[node], labels[node] if is_last_state else (TIME, *labels[node]))

    def _operation(self, node: Node, labels: Labels, operands: list[Fused]) -> Tile:
        """Return the tile for a view, an elementwise operation, a reduction or a product."""
        inputs, kind = [operand.tile for operand in operands], kind_of(node)
        if kind is None:
            raise DoesNotFit
        if node.op in VIEWS:
            return inputs[0]
        if node.op == "convert_element_type":
            return inputs[0] if inputs[0].kind is kind else self._tiles.make("convert", inputs, kind)
        if is_elementwise(node):
            return self._tiles.make(node.op, inputs, kind, node.params.get("y"))

        is_product = node.op == "dot_general"
        tile = self._tiles.make("mul", inputs, kind) if is_product else inputs[0]
        for axis in _named(operands[0].labels):
            if axis not in labels:
                if axis not in tile.axes:
                    raise DoesNotFit
                op = reduction_over("reduce_sum" if is_product else node.op, axis)
                tile = self._tiles.make(op, [tile], kind, axes=tile.axes - {axis})
                self.reduced.add(axis)
        return tile

    # Backwards, through what feeds the loop

    def _tile_for(self, node: Node, labels: Labels) -> Tile:
        if node in self.fused and self.fused[node].labels == labels and TIME in labels:
            return self.fused[node].tile
        if (node, labels) not in self._tile_cache:
            self._tile_cache[node, labels] = self._new_tile(node, labels)
        return self._tile_cache[node, labels]

    def _new_tile(self, node: Node, labels: Labels) -> Tile:
        kind = kind_of(node)
        if kind is None or node in self._descendants:
            raise DoesNotFit
        if node.op == "literal":
            return self._tiles.make("number", (), kind, node.params["value"])
        # What is the same at all times is left to XLA, which computes it once.
        if node.op in VIEWS or (TIME in labels and (is_elementwise(node) or _is_outer_product(node))):
            with contextlib.suppress(DoesNotFit):
                return self._computed(node, labels, source_labels(node, labels))

        stored_kind = ValueKind.INT if kind is ValueKind.BOOL else kind  # Mosaic reads no booleans.
        load = self._tiles.make("load", (), stored_kind, Operand(node, labels), _named(labels))
        return load if stored_kind is kind else self._tiles.make("convert", [load], kind)

    def _computed(self, node: Node, labels: Labels, input_labels: list[Labels]) -> Tile:
        inputs = zip(node.inputs, input_labels, strict=True)
        return self._operation(node, labels, [Fused(self._tile_for(*source), source[1]) for source in inputs])

    # Forwards, through what uses its results

    def _fuse_consumer(self, node: Node) -> Fused:
        known = [self.fused[source].labels if source in self.fused else None for source in node.inputs]
        labels = _result_labels(node, known)
        named = _named(labels)
        is_complete = len(set(named)) == len(named) == len(node.long_axes)
        if not is_complete or TIME not in labels or kind_of(node) is not ValueKind.FLOAT:
            raise DoesNotFit
        if node.op in VIEWS or is_elementwise(node):
            return Fused(self._computed(node, labels, source_labels(node, labels)), labels)

        dropped = {label for operand in known for label in _named(operand or ())} - set(named)
        if len(dropped | self.reduced) > 1 or any(self.sizes[axis].full > _LONGEST_REDUCTION_AFTER for axis in dropped):
            raise DoesNotFit
        depth = next(iter(dropped), None)
        input_labels = [
            tuple(label if label is None or label in self.sizes else depth for label in operand)
            for operand in source_labels(node, labels)
        ]
        return Fused(self._computed(node, labels, input_labels), labels)

    def _choose_outputs(self, graph: Graph) -> list[Node]:
        """Return the fused nodes that the rest reads. A last conversion to a wider type is left to XLA."""
        inside = set(self.fused)
        while True:
            outputs = first_inside(graph.outputs, inside)
            conversions = [node for node in outputs if node.op == "convert_element_type"]
            widened = {node for node in conversions if node.dtype.itemsize > node.inputs[0].dtype.itemsize}
            if not widened:
                return outputs
            inside -= widened


def _named(labels: Labels) -> list[Axis]:
    return [label for label in labels if label]


def _is_outer_product(node: Node) -> bool:
    return node.op == "dot_general" and not node.params["dimension_numbers"][0][0]


def _result_labels(node: Node, known: list[Labels | None]) -> Labels:
    """Return what the `known` labels of some inputs say about a node's axes. Raises `DoesNotFit`."""
    if is_elementwise(node):
        by_axis = zip(*filter(None, known), strict=True)
        return tuple(next(filter(None, labels), None) for labels in by_axis)
    if node.op in VIEWS and known[0] and (labels := views.labels_after(node, known[0])):
        return labels
    if not is_float_reduction_or_product(node):
        raise DoesNotFit
    operands = [labels or (None,) * len(source.shape) for labels, source in zip(known, node.inputs, strict=True)]
    if node.op in REDUCTIONS:
        return tuple(label for axis, label in enumerate(operands[0]) if axis not in node.params["axes"])
    _, (left_batches, right_batches) = node.params["dimension_numbers"]
    batches = [operands[0][left] or operands[1][right] for left, right in zip(left_batches, right_batches, strict=True)]
    return (*batches, *(operands[side][axis] for side in (0, 1) for axis in free_axes(node, side)))
