"""Growing one kernel's region of the graph from an anchor: back through what feeds it, and on through what uses it.

The anchor's axes are labelled as the kernel's rows, columns and batches. A node can join the region as long as each of
its axes is one of the kernel's.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, depth_of, free_axes
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import COLUMN_SUM, Operand, Product, Tile, TileFactory, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, VIEWS, WIDTH, Axis, Labels

_KINDS = {
    **dict.fromkeys(("float32", "bfloat16", "float16"), ValueKind.FLOAT),
    "int32": ValueKind.INT,
    "bool": ValueKind.BOOL,
}
_MAX_PRODUCTS = 3  # Each has its own accumulator.


class DoesNotFit(Exception):
    """An operation cannot join the region, or an anchor cannot start one."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotFit


@dataclass(frozen=True)
class Fused:
    """A node of the region: its value inside the kernel, and which of the kernel's axes its own are."""

    tile: Tile
    labels: Labels


def kind_of(node: Node) -> ValueKind | None:
    """Return what the node holds, or None if a kernel cannot take its dtype."""
    return _KINDS.get(getattr(node.dtype, "name", ""))


def is_elementwise(node: Node) -> bool:
    """Whether the node is an elementwise operation that a kernel can hold."""
    if node.op == "select_n" and (len(node.inputs) != 3 or node.inputs[0].dtype != bool):
        return False
    is_known = node.op in ELEMENTWISE or node.op == "convert_element_type"
    return is_known and all(map(kind_of, [node, *node.inputs]))


def is_product(node: Node) -> bool:
    """Whether the node is a product of floats that contracts one axis."""
    if node.op != "dot_general":
        return False
    (left_contracted, _), _ = node.params["dimension_numbers"]
    return len(left_contracted) == 1 and all(kind_of(array) is ValueKind.FLOAT for array in (node, *node.inputs))


def local_sources(node: Node) -> list[Node]:
    """Return the inputs of an elementwise operation or a view. Any other node has none."""
    return node.inputs if is_elementwise(node) or node.op in VIEWS else []


@dataclass(frozen=True)
class Abilities:
    """What a back end's kernels can compute themselves. The rest is left to XLA."""

    holds: Callable[[Node], bool] = is_elementwise  # Says so of an elementwise operation.
    computes_factors: bool = True  # If not, a product's operands must come straight from memory.
    widest_second_product: int = 1024
    sums_columns: bool = False  # Over all rows and batches, as for the gradient of a norm's scale.
    selects_for_added_masks: bool = True  # Whether `x + where(mask, 0, fill)` may become `where(mask, x, fill)`.


ALL_ABILITIES = Abilities()


class Region:
    """The nodes that one kernel computes. Raises `DoesNotFit` if the anchor can start no region.

    With `whole_rows`, the kernel sees all its columns at once, and so may reduce along them or multiply again.
    """

    def __init__(self, graph: Graph, anchor: Node, *, whole_rows: bool, abilities: Abilities = ALL_ABILITIES) -> None:
        self._abilities = abilities
        self._graph = graph
        self._consumers = graph.consumers()
        self._whole_rows = whole_rows
        self._tiles = TileFactory(abilities.selects_for_added_masks)
        self._tile_cache: dict[tuple[Node, Labels, bool], Tile] = {}
        self._is_right = False  # Whether the tiles that are being made feed the right of the first product.
        self.fused: dict[Node, Fused] = {}

        labels = self._label_product(anchor) if is_product(anchor) else _label_array(anchor)
        self.sizes = {ROWS: ONE} | {label: size for label, size in zip(labels, anchor.shape, strict=True) if label}
        self.batches = views.batch_axes(labels)
        self.folded: dict[Axis, Size] = {}  # The axes that make up the rows, if batches have been folded into them.

        products = [anchor, *self._sibling_products(anchor)][:_MAX_PRODUCTS] if is_product(anchor) else []
        self._descendants = self._reached_from(products or [anchor])  # No operand of the kernel can be one of them.
        self._descendants -= set(graph.cotangents)  # An anchor that is one of these is itself loaded.
        for product in products:
            self.fused[product] = Fused(self._first_product(product, labels), labels)
        if not products:
            self.fused[anchor] = Fused(self._tile_for(anchor, labels), labels)
        self._fuse_consumers()
        self.outputs = self._choose_outputs(products)

    def output_tiles(self) -> list[Tile]:
        return [self.fused[node].tile for node in self.outputs]

    def tiles(self) -> list[Tile]:
        """Return all the tiles that the outputs need, each after its inputs."""
        return ancestors(self.output_tiles())

    # The anchor

    def _label_product(self, product: Node) -> Labels:
        """Label a product's axes. The columns are the free one that ends up last, the rows the other side's longest."""
        _, (left_batches, _) = product.params["dimension_numbers"]
        left_start = len(left_batches)
        right_start = left_start + len(free_axes(product, 0))
        left_axes, right_axes = range(left_start, right_start), range(right_start, len(product.shape))

        users = self._consumers[product]
        can_swap_sides = "groups" not in product.params  # The groups must stay along the rows.
        is_only_transposed = can_swap_sides and [user.op for user in users] == ["transpose"]
        final_order = users[0].params["permutation"] if is_only_transposed else range(len(product.shape))
        long_free_axes = [axis for axis in final_order if axis >= left_start and product.shape[axis] != ONE]
        if not long_free_axes or product.shape[long_free_axes[-1]].full < 2:
            raise DoesNotFit
        columns = long_free_axes[-1]

        other_side = right_axes if columns in left_axes else left_axes
        candidates = [axis for axis in reversed(other_side) if product.shape[axis] != ONE]
        rows = max(candidates, key=lambda axis: product.shape[axis].full, default=None)
        return _label_axes(product, rows, columns)

    def _sibling_products(self, product: Node) -> list[Node]:
        """Return the products like this one that meet it elementwise, as a gate meets what it gates."""

        def elementwise_users(node: Node) -> list[Node]:
            return [user for user in self._consumers[node] if is_elementwise(user) or user.op in VIEWS]

        def epilogue(node: Node) -> set[Node]:
            return set(ancestors([node], elementwise_users))

        def form(node: Node) -> object:
            shapes = [operand.shape for operand in node.inputs]
            return shapes, node.params["dimension_numbers"], node.params.get("groups")

        own_epilogue = epilogue(product)
        related = self._reached_from([product]) | set(ancestors([product]))
        independent = [node for node in self._graph.nodes() if is_product(node) and node not in related]
        alike = [node for node in independent if form(node) == form(product) and epilogue(node) & own_epilogue]
        return [node for node in alike if set(alike).isdisjoint(ancestors(node.inputs))]

    def _reached_from(self, nodes: list[Node]) -> set[Node]:
        """Return the nodes, and all that depend on them."""
        return set(ancestors(nodes, lambda node: self._consumers[node]))

    def _first_product(self, product: Node, labels: Labels) -> Tile:
        self.sizes[DEPTH] = depth_of(product)
        if self.sizes[DEPTH] == ONE:
            raise DoesNotFit
        # In the kernel, the operand that has the columns is on the right.
        operands = zip(product.inputs, operand_labels(product, labels, DEPTH), strict=True)
        (left_node, left_labels), (right_node, right_labels) = sorted(operands, key=lambda pair: COLUMNS in pair[1])
        left = self._factor(left_node, left_labels)
        self._is_right = True
        right = self._factor(right_node, right_labels)
        self._is_right = False

        # An array that lies in memory as [columns, depth] is read so, since the product can transpose it for free.
        is_transposed = right.op == "load" and right.detail.labels.index(COLUMNS) < right.detail.labels.index(DEPTH)
        if is_transposed:
            operand = dataclasses.replace(right.detail, is_transposed=True)
            right = self._tiles.make("load", (), ValueKind.FLOAT, operand, right.axes)
        detail = describe_product(product, left, right, right_is_transposed=is_transposed)
        return self._tiles.make("product", (left, right), ValueKind.FLOAT, detail, {ROWS, COLUMNS})

    # Backwards, through what feeds a node

    def _factor(self, node: Node, labels: Labels) -> Tile:
        """Return the tile for an operand of a product. It must span its whole block, which a broadcast does not."""
        tile = self._tile_for(node, labels)
        is_allowed = tile.op == "load" or self._abilities.computes_factors
        return tile if is_allowed and tile.axes >= views.block_axes(labels) else self._load(node, labels)

    def _load(self, node: Node, labels: Labels) -> Tile:
        kind = kind_of(node)
        if kind is None or node in self._descendants:
            raise DoesNotFit
        return self._tiles.make("load", (), kind, Operand(node, labels, self._is_right), views.block_axes(labels))

    def _tile_for(self, node: Node, labels: Labels) -> Tile:
        """Return the tile for a node whose axes have these labels. It is computed in the kernel, or else loaded."""
        key = node, labels, self._is_right
        if key not in self._tile_cache:
            self._tile_cache[key] = self._computed_tile(node, labels) or self._load(node, labels)
        return self._tile_cache[key]

    def _computed_tile(self, node: Node, labels: Labels) -> Tile | None:
        """Return a tile that computes the node inside the kernel, or None if it had better be loaded."""
        if node in self.fused:
            if self.fused[node].labels != labels or self.fused[node].tile.op == COLUMN_SUM:
                raise DoesNotFit
            return self.fused[node].tile
        kind, axes = kind_of(node), views.block_axes(labels)
        if node.op == "literal" and kind:
            return self._tiles.make("number", (), kind, node.params["value"])
        if node.op in VIEWS and (source_labels := views.labels_before(node, labels)) is not None:
            return self._tile_for(node.inputs[0], source_labels)
        if node.op == "iota" and kind and not self._is_right:
            axis = labels[node.params["dimension"]]
            if axis is not None and axis in axes:
                index = self._tiles.make("index", (), ValueKind.INT, axis, {axis})
                return index if kind is ValueKind.INT else self._tiles.make("convert", [index], kind)

        # Of the anchor and its descendants, only the anchor itself is made here, while nothing is fused yet.
        if self._abilities.holds(node) and (not self.fused or node not in self._descendants):
            tile = self._elementwise(node, labels)
            # Vectors are cheap, and are left to XLA unless they need no memory or no arithmetic at all.
            spans_whole_block = len(axes) > 1 or (len(axes) == 1 and self.sizes[ROWS] == ONE)
            if spans_whole_block or tile.is_of_indices or tile.op == "load":
                return tile
        return None

    def _elementwise(self, node: Node, labels: Labels) -> Tile:
        operands = [self._tile_for(source, views.fitted(labels, source)) for source in node.inputs]
        kind = _KINDS[node.dtype.name]
        if node.op != "convert_element_type":
            return self._tiles.make(node.op, operands, kind, node.params.get("y"))
        return operands[0] if operands[0].kind is kind else self._tiles.make("convert", operands, kind)

    # Forwards, through what uses the region

    def _fuse_consumers(self) -> None:
        for node in self._graph.nodes():
            input_labels = [self._known_labels(source) for source in node.inputs]
            uses_region = any(labels is not None for labels in input_labels)
            if uses_region and node not in self.fused and node.op not in VIEWS:
                with contextlib.suppress(DoesNotFit):
                    self.fused[node] = self._fuse(node, input_labels)

    def _fuse(self, node: Node, input_labels: list[Labels | None]) -> Fused:
        """Fuse a node. `input_labels` has None for each of its inputs that comes from outside the region."""
        if self._abilities.holds(node):
            labels = self._complete_labels(node, input_labels)
            return Fused(self._elementwise(node, labels), labels)
        if node.op in REDUCTIONS and kind_of(node) is ValueKind.FLOAT:
            return self._reduction(node, self._complete_labels(node.inputs[0], input_labels[:1]))
        if is_product(node) and self._whole_rows and WIDTH not in self.sizes:
            return self._second_product(node, input_labels)
        raise DoesNotFit

    def _known_labels(self, node: Node) -> Labels | None:
        """Return a node's labels, if it is fused or is a view of what is."""
        if node in self.fused:
            is_known = self.fused[node].tile.op != COLUMN_SUM  # That is complete only when the kernel ends.
            return self.fused[node].labels if is_known else None
        source_labels = self._known_labels(node.inputs[0]) if node.op in VIEWS else None
        return None if source_labels is None else views.labels_after(node, source_labels)

    def _complete_labels(self, node: Node, partial: list[Labels | None]) -> Labels:
        """Merge what several operands say about a node's axes.

        An axis that none of them has can only be the columns, along which something like a row's sum is spread.
        """
        merged: list[Axis | None] = [None] * len(node.shape)
        for labels in filter(None, partial):
            merged = [known or label for known, label in zip(merged, labels, strict=True)]
        for axis in node.long_axes:
            if merged[axis] is None:
                if node.shape[axis] != self.sizes[COLUMNS] or COLUMNS in merged or WIDTH in merged:
                    raise DoesNotFit
                merged[axis] = COLUMNS
        named = [label for label in merged if label]
        has_repeats = len(set(named)) < len(named)
        if has_repeats or (COLUMNS in named and WIDTH in named):
            raise DoesNotFit
        return tuple(merged)

    def _reduction(self, node: Node, labels: Labels) -> Fused:
        tile = self._tile_for(node.inputs[0], labels)
        axes = node.params["axes"]
        reduced = {label for axis, label in enumerate(labels) if label and axis in axes}
        is_column_sum = node.op == "reduce_sum" and reduced == {*self.batches, ROWS} and tile.axes == {ROWS, COLUMNS}
        if is_column_sum and self._whole_rows and self._abilities.sums_columns:
            tile = self._tiles.make(COLUMN_SUM, [tile], ValueKind.FLOAT, axes={COLUMNS})
        elif reduced:  # Otherwise it only drops axes of length 1.
            is_along_rows = reduced <= (tile.axes & {COLUMNS, WIDTH})
            if not self._whole_rows or not is_along_rows:
                raise DoesNotFit
            tile = self._tiles.make(node.op, [tile], ValueKind.FLOAT, axes=tile.axes - reduced)
        return Fused(tile, tuple(label for axis, label in enumerate(labels) if axis not in axes))

    def _second_product(self, node: Node, input_labels: list[Labels | None]) -> Fused:
        """Fuse a product of the region's rows with a matrix that stays in VMEM whole, such as attention's values."""
        rows_side = 0 if input_labels[0] is not None else 1
        matrix_side = 1 - rows_side
        rows, matrix = node.inputs[rows_side], node.inputs[matrix_side]
        row_labels = self._complete_labels(rows, [input_labels[rows_side]])
        contracted, batches = node.params["dimension_numbers"]
        batch_labels = tuple(row_labels[axis] for axis in batches[rows_side])
        matrix_axes = free_axes(node, matrix_side)
        contracts_columns = row_labels[contracted[rows_side][0]] == COLUMNS
        if not contracts_columns or ROWS in batch_labels or len(matrix_axes) != 1:
            raise DoesNotFit
        width = matrix.shape[matrix_axes[0]]
        if not 1 < width.full <= self._abilities.widest_second_product:
            raise DoesNotFit

        free_labels = tuple(row_labels[axis] for axis in free_axes(node, rows_side))
        labels = (*batch_labels, *free_labels, WIDTH) if rows_side == 0 else (*batch_labels, WIDTH, *free_labels)
        left = self._tile_for(rows, row_labels)
        right = self._factor(matrix, operand_labels(node, labels, COLUMNS)[matrix_side])
        if COLUMNS not in left.axes or right.op != "load":
            raise DoesNotFit
        self.sizes[WIDTH] = width
        detail = describe_product(node, left, right, right_is_transposed=False)
        return Fused(self._tiles.make("second product", (left, right), ValueKind.FLOAT, detail, {ROWS, WIDTH}), labels)

    # The outputs

    def _choose_outputs(self, products: list[Node]) -> list[Node]:
        """Return the fused nodes that the rest of the graph reads, once those that XLA does better are left to it."""
        inside = set(self.fused)
        while True:
            outputs = first_inside(self._graph.outputs, inside)
            optional = [node for node in reversed(outputs) if node not in products]
            worse = next((node for node in optional if self._is_better_outside(node, outputs, inside)), None)
            if worse is None:
                return outputs
            inside.remove(worse)

    def _is_better_outside(self, node: Node, outputs: list[Node], inside: set[Node]) -> bool:
        if node.dtype == bool:  # Mosaic writes no booleans.
            return True
        is_widening = node.op == "convert_element_type" and node.dtype.itemsize > node.inputs[0].dtype.itemsize
        needs_only_outputs = set(first_inside(node.inputs, inside)) <= set(outputs)
        follows_from_other_outputs = is_elementwise(node) and len(outputs) > 1 and needs_only_outputs
        is_broadcast = self.fused[node].tile.axes < views.block_axes(self.fused[node].labels)
        return is_widening or follows_from_other_outputs or is_broadcast


def first_inside(roots: list[Node], inside: set[Node]) -> list[Node]:
    """Return the nodes of `inside` that one meets first on going back from `roots`."""
    visited = ancestors(roots, lambda node: () if node in inside else node.inputs)
    return [node for node in visited if node in inside]


def _label_array(node: Node) -> Labels:
    """Label an anchor that is no product. Its last two long axes are the rows and the columns."""
    if not node.long_axes:
        raise DoesNotFit
    *others, columns = node.long_axes
    return _label_axes(node, others[-1] if others else None, columns)


def _label_axes(node: Node, rows: int | None, columns: int) -> Labels:
    """Label the given axes, and make every other long axis a batch."""
    labels = {rows: ROWS, columns: COLUMNS}
    batches = [axis for axis in node.long_axes if axis not in labels]
    for number, axis in enumerate(batches, 1):
        labels[axis] = Axis("b" if number == 1 else f"b{number}")
    return tuple(labels.get(axis) for axis in range(len(node.shape)))


def operand_labels(product: Node, labels: Labels, contracted_label: Axis) -> list[Labels]:
    """Label both operands from the result, whose axes are the batches, the left's free ones and the right's."""
    contracted, batches = product.params["dimension_numbers"]
    free_labels = iter(labels[len(batches[0]) :])
    both = []
    for side, operand in enumerate(product.inputs):
        by_axis = dict(zip(batches[side], labels, strict=False))
        by_axis |= dict.fromkeys(contracted[side], contracted_label)  # An outer product contracts none.
        by_axis |= {axis: next(free_labels) for axis in free_axes(product, side)}
        both.append(views.fitted(tuple(by_axis[axis] for axis in range(len(operand.shape))), operand))
    return both


def describe_product(node: Node, left: Tile, right: Tile, *, right_is_transposed: bool) -> Product:
    dtypes = []
    for tile, operand in zip((left, right), node.inputs, strict=True):
        # An array that the reference widens only for the product is multiplied as it is, which gives the same.
        stored = tile.detail.node.dtype if tile.op == "load" else operand.dtype
        dtypes.append(stored if stored.itemsize <= operand.dtype.itemsize else operand.dtype)
    dtype = np.dtype(jnp.promote_types(*dtypes))
    is_default_precision = node.params["precision"] in (None, (lax.Precision.DEFAULT,) * 2)
    is_exact = dtype == np.float32 and not is_default_precision
    return Product(dtype, is_exact, right_is_transposed)
