"""The operations after a convolution that a kernel can apply to one sample: elementwise ones, and reductions.

Each axis of a node is labelled with the axes of the convolution's output that it holds. It holds several after a
reshape that merges them, and none if its length is 1.
"""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from maxagent.kernels.worker.drafter.convolution.reading import DTYPES, derived
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, first_inside, is_elementwise, kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import Axis, is_plain_reshape

# Each is named for its length. A group norm splits the channels into `GROUP` and `MEMBER`.
SAMPLE, CHANNEL, PLANE, ROW, COLUMN = map(Axis, ("samples", "channels", "planes", "rows", "columns"))
GROUP, MEMBER = Axis("groups"), Axis("members")
AXES = SAMPLE, CHANNEL, PLANE, ROW, COLUMN
SWEPT = frozenset({PLANE, ROW})  # A kernel loops over these, and holds the others whole.

Layout = tuple[Axis | None, ...]  # The five axes of an array as a kernel takes it. None has a length of 1.
Label = tuple[Axis, ...]
Labels = tuple[Label | None, ...]  # None is a long axis along which the array only repeats.


@dataclass(frozen=True)
class Labelled:
    """An array of the graph, with what its axes hold."""

    node: Node
    labels: Labels


@dataclass(frozen=True)
class _Fused:
    tile: Tile
    labels: Labels


def held_axes(labels: Iterable[Label | None]) -> list[Axis]:
    """Return all that the labels hold, in the order of memory."""
    return [axis for label in labels if label for axis in label]


def is_banded(tile: Tile) -> bool:
    """Whether the tile has a value for each band of rows. Any other is a summary, with one for the whole sample."""
    return ROW in tile.axes


def kept_layout(tile: Tile) -> Layout:
    """Return the axes of the scratch that holds all bands of a tile."""
    return tuple(axis if axis in tile.axes else None for axis in (PLANE, ROW, CHANNEL, COLUMN))


def is_total(tile: Tile) -> bool:
    """Whether the tile reduces over bands, and so is known only after a pass over the sample."""
    return tile.op in REDUCTIONS and is_banded(tile.inputs[0]) and not is_banded(tile)


class SampleRegion:
    """The nodes that one kernel computes from `anchor`, which is a convolution or an array to be loaded.

    With `many_passes`, a total may be applied to the bands that it came from, as in a norm. A reduction tile's `detail`
    is the axes that it reduces, and a load's is a `Labelled`.
    """

    def __init__(self, graph: Graph, anchor: Labelled, sizes: Mapping[Axis, Size], *, many_passes: bool) -> None:
        self.sizes = dict(sizes)
        self._many_passes = many_passes
        self._tiles = TileFactory()
        self.narrow_tiles: set[Tile] = set()  # The reference computes them in bfloat16.
        self._dependents: set[Node] = set()  # They need what the kernel computes, so none can be its operand.
        self.convolves = anchor.node.op == "conv_general_dilated"
        op = "convolution" if self.convolves else "load"
        tile = self._tiles.make(op, (), ValueKind.FLOAT, anchor, {*SWEPT, *held_axes(anchor.labels)})
        self.fused = {anchor.node: _Fused(tile, anchor.labels)}

        for node in graph.nodes():
            if any(source in self.fused for source in node.inputs):
                with contextlib.suppress(DoesNotFit):
                    self._fuse(node)
            for array in (*node.inputs, node):
                is_computed = array in self.fused and self.fused[array].tile.op != "load"
                if is_computed or array in self._dependents:
                    self._dependents.update((array, node))
        self.outputs = self._choose_outputs(graph)

    def tiles(self) -> list[Tile]:
        """Return all the tiles that the outputs need, each after its inputs."""
        return ancestors([self.fused[node].tile for node in self.outputs])

    def _fuse(self, node: Node) -> None:
        if is_elementwise(node) and all(_can_hold(array) for array in (node, *node.inputs)):
            self.fused[node] = self._elementwise(node)
        elif node.inputs[0] not in self.fused:
            raise DoesNotFit
        elif node.op in REDUCTIONS and node.is_float:
            self._fuse_reduction(node)
        else:
            source = self.fused[node.inputs[0]]
            self.fused[node] = _Fused(source.tile, self._labels_of_view(node, source.labels))

    # Views

    def _labels_of_view(self, view: Node, labels: Labels) -> Labels:
        if view.op == "transpose":
            return tuple(labels[axis] for axis in view.params["permutation"])
        if is_plain_reshape(view) and None not in labels:
            return self._regrouped(held_axes(labels), view.shape)
        if view.op != "broadcast_in_dim":
            raise DoesNotFit
        kept = dict(zip(view.params["broadcast_dimensions"], labels, strict=True))
        spread = [() if size == ONE else kept.get(axis) or None for axis, size in enumerate(view.shape)]
        for axis in range(1, len(spread)):
            # A group's value is already held by each of its channels.
            repeats_group = spread[axis] is None and spread[axis - 1] == (GROUP,) and MEMBER not in held_axes(spread)
            if repeats_group and view.shape[axis] == self.sizes[MEMBER]:
                spread[axis] = (MEMBER,)
        return tuple(spread)

    def _regrouped(self, axes: list[Axis], shape: Sequence[Size]) -> Labels:
        """Label the result of a reshape, which may merge axes, and may split only the channels."""
        labels = []
        for size in shape:
            label: list[Axis] = []
            if axes[:1] == [CHANNEL] and size != ONE and size.full < self.sizes[CHANNEL].full:
                self._split_channels(size)
                axes = [GROUP, MEMBER, *axes[1:]]
            while Size.product(self.sizes[axis] for axis in label) != size:
                if not axes:
                    raise DoesNotFit
                label.append(axes.pop(0))
            if (GROUP, MEMBER) in itertools.pairwise(label):
                label = [CHANNEL if axis == GROUP else axis for axis in label if axis != MEMBER]
            labels.append(tuple(label))
        return tuple(labels)

    def _split_channels(self, groups: Size) -> None:
        channels = self.sizes[CHANNEL]
        if any(derived(np.mod, channels, groups).values) or self.sizes.setdefault(GROUP, groups) != groups:
            raise DoesNotFit
        self.sizes[MEMBER] = derived(np.floor_divide, channels, groups)

    # Elementwise operations

    def _elementwise(self, node: Node) -> _Fused:
        inside = [self.fused[source] for source in node.inputs if source in self.fused and source.shape]
        labels = []
        for axis, size in enumerate(node.shape):
            found = {source.labels[axis] for source in inside if source.labels[axis]}
            if size != ONE and len(found) != 1:
                raise DoesNotFit
            labels.append(found.pop() if found else ())
        held = held_axes(labels)
        if len(set(held)) < len(held) or (CHANNEL in held and {GROUP, MEMBER} & set(held)):
            raise DoesNotFit

        operands = [self._operand(source, tuple(labels)) for source in node.inputs]
        kind = ValueKind.FLOAT if node.is_float else ValueKind.BOOL
        if node.op != "convert_element_type":
            tile = self._tiles.make(node.op, operands, kind, node.params.get("y"))
            if node.dtype.name == "bfloat16" and is_banded(tile) and tile.op == node.op and tile not in operands:
                self.narrow_tiles.add(tile)
        else:
            tile = operands[0] if operands[0].kind is kind else self._tiles.make("convert", operands, kind)
        needs_another_pass = is_banded(tile) and any(map(is_total, ancestors([tile])))
        only_repeats = not tile.axes >= _unsplit(held) - {SAMPLE}
        if only_repeats or (needs_another_pass and not self._many_passes):
            raise DoesNotFit
        return _Fused(tile, tuple(labels))

    def _operand(self, node: Node, labels: Labels) -> Tile:
        """Return the tile for an operand of an elementwise operation whose result has these labels."""
        if node in self.fused:
            return self.fused[node].tile
        if node in self._dependents:
            raise DoesNotFit
        while node.op in ("broadcast_in_dim", "transpose"):
            if node.op == "transpose":
                labels = tuple(labels[node.params["permutation"].index(axis)] for axis in range(len(labels)))
            else:
                labels = tuple(labels[axis] for axis in node.params["broadcast_dimensions"])
            node = node.inputs[0]
        kind = ValueKind.FLOAT if node.is_float else ValueKind.BOOL
        if node.op == "literal":
            return self._tiles.make("number", (), kind, node.params["value"])
        labels = tuple(() if size == ONE else label for label, size in zip(labels, node.shape, strict=False))
        held = held_axes(labels)
        if _has_half_of_split(held):
            raise DoesNotFit
        axes = _unsplit(held) | (SWEPT if SWEPT & set(held) else set())
        return self._tiles.make("load", (), kind, Labelled(node, labels), axes)

    # Reductions

    def _fuse_reduction(self, node: Node) -> None:
        source, axes = self.fused[node.inputs[0]], node.params["axes"]
        if None in source.labels:
            raise DoesNotFit
        across_samples = [axis for axis in axes if source.labels[axis] == (SAMPLE,)]
        axes = tuple(axis for axis in axes if axis not in across_samples)
        labels = tuple(label for axis, label in enumerate(source.labels) if axis not in axes)
        kept = set(held_axes(labels))
        reduced = set(held_axes(source.labels)) - kept
        sweeps_in_part = bool(reduced & SWEPT) and bool(kept & SWEPT)
        mixes_groups = GROUP in reduced and MEMBER not in reduced
        if SAMPLE in reduced or sweeps_in_part or mixes_groups or (across_samples and not reduced):
            raise DoesNotFit

        if GROUP in reduced:
            reduced = _unsplit(reduced)
        tile = source.tile
        if reduced:
            remaining = tile.axes - reduced - (SWEPT if reduced & SWEPT else set())
            tile = self._tiles.make(node.op, [tile], ValueKind.FLOAT, frozenset(reduced), remaining)
        if across_samples:
            node = _split_reduction(node, axes, last_axis=labels.index((SAMPLE,)))
        self.fused[node] = _Fused(tile, labels)

    # Outputs

    def _choose_outputs(self, graph: Graph) -> list[Node]:
        """Return the fused nodes that the rest of the graph reads, once those that are better made later are left."""
        inside = {node for node, fused in self.fused.items() if fused.tile.op != "load"}
        while True:
            outputs = first_inside(graph.outputs, inside)
            if not (unwritten := set(filter(self._is_better_outside, outputs))):
                break
            inside -= unwritten
        summaries = [node for node in outputs if not is_banded(self.fused[node].tile)]
        # What follows from a loaded array is computed again when the summaries are there, and is not stored meanwhile.
        return summaries if summaries and not self.convolves else outputs

    def _is_better_outside(self, node: Node) -> bool:
        labels = self.fused[node].labels
        is_widening = node.op == "convert_element_type" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
        return node.dtype == bool or is_widening or None in labels or _has_half_of_split(held_axes(labels))


def _split_reduction(node: Node, first_axes: tuple[int, ...], last_axis: int) -> Node:
    """Make a reduction go over `first_axes` first, and return that step. XLA then combines the samples' results."""
    shape = tuple(size for axis, size in enumerate(node.inputs[0].shape) if axis not in first_axes)
    first_step = Node(node.op, node.inputs, shape, node.dtype, {"axes": first_axes})
    node.inputs, node.params = [first_step], {"axes": (last_axis,)}
    return first_step


def _can_hold(node: Node) -> bool:
    return kind_of(node) is ValueKind.BOOL or node.dtype.name in DTYPES


def _has_half_of_split(axes: list[Axis]) -> bool:
    return (GROUP in axes) != (MEMBER in axes)


def _unsplit(axes: Iterable[Axis]) -> set[Axis]:
    return {CHANNEL if axis in (GROUP, MEMBER) else axis for axis in axes}
