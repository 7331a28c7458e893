"""Covering a whole graph with kernels, so that only views remain between them."""

import contextlib
from dataclasses import dataclass

import numpy as np

from maxagent.kernels.worker.drafter.amd import layouts
from maxagent.kernels.worker.drafter.amd.lowering import lower
from maxagent.kernels.worker.drafter.amd.regions import StandaloneRegion
from maxagent.kernels.worker.drafter.attention import Attention, find_attention
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Region, is_elementwise, is_product, kind_of
from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph, Node
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import DEPTH, WIDTH

_MAX_KERNELS = 24
_DEEPEST_HEAD = 256  # A wave holds its queries and their sums in registers.
_LEAVES = ("literal", "iota")  # Kernels compute these where they need them.


@dataclass
class FlydslKernel:
    """A region's kernel. `call` takes an array for each of `loads`, and `stored` views each output in its tensor."""

    region: Region
    attention: Attention | None
    loads: list[Tile]
    call: Node
    stored: list[Node]

    @property
    def products(self) -> list[Tile]:
        return [tile for tile in self.region.tiles() if tile.op == "product"]

    @property
    def kind(self) -> str:
        if self.attention:
            return "attention"
        return "matmul" if self.products else "rowwise"


def cover(graph: Graph) -> list[FlydslKernel]:
    """Put kernels into `graph`, and return them in an order in which they can run. Raises `CannotDraft`."""
    lower(graph)
    for node in graph.nodes():
        _require_supported(node)
    kernels: dict[Node, FlydslKernel] = {}
    while target := _next_computation(graph) or _next_copy(graph):
        if len(kernels) == _MAX_KERNELS:
            raise CannotDraft(f"it would take more than {_MAX_KERNELS} FlyDSL kernels")
        try:
            kernel = _kernel_for(graph, target)
        except DoesNotFit:
            shape = tuple(size.full for size in target.shape)
            raise CannotDraft(f"no FlyDSL kernel fits its `{target.op}` with a result of shape {shape}") from None
        graph.replace(dict(zip(kernel.region.outputs, kernel.stored, strict=True)))
        kernels[kernel.call] = kernel
    return [kernels[node] for node in graph.nodes() if node in kernels]


def _require_supported(node: Node) -> None:
    if not node.elements:
        raise CannotDraft("it has an empty array")
    if node.op in ("input", "split", "concatenate", *_LEAVES) or layouts.view_call(node):
        return
    if is_elementwise(node) or is_product(node):
        return
    if node.op in REDUCTIONS and kind_of(node) is ValueKind.FLOAT:
        return
    if node.op == "constant":
        raise CannotDraft("it holds a constant array; pass that as an input")
    dtypes = sorted({array.dtype.name for array in node.inputs if array.dtype is not None})
    operands = f" on {' and '.join(dtypes)}" if dtypes else ""
    raise CannotDraft(f"it uses `{node.op}`{operands}, which no FlyDSL draft can hold")


def _next_computation(graph: Graph) -> Node | None:
    """Products go first, then reductions, and then the largest arrays, since each takes in what is around it."""
    nodes = graph.nodes()
    products = filter(is_product, nodes)
    reductions = (node for node in nodes if node.op in REDUCTIONS)
    largest = max(filter(is_elementwise, nodes), key=lambda node: node.elements, default=None)
    return next(products, None) or next(reductions, None) or largest


def _next_copy(graph: Graph) -> Node | None:
    """If some array has to be written out though it is only a view, put a copy in the graph and return that."""
    consumers = graph.consumers()
    for node in graph.nodes():
        if node.op == "kernel":
            for position, operand in enumerate(node.inputs):
                if layouts.view_of(operand).tensor.op in _LEAVES:
                    node.inputs[position] = _copy_of(operand)
                    return node.inputs[position]
        elif node.op == "concatenate":
            for position, part in enumerate(node.inputs):
                is_new = part.op == "result" and part.inputs[0].op == "kernel" and part not in graph.outputs
                if not is_new or consumers[part] != [node]:
                    node.inputs[position] = _copy_of(part)
                    return node.inputs[position]
                part.params["part_of"] = node
        elif layouts.view_call(node):
            try:
                layouts.view_of(node)
            except ValueError:
                node.inputs[0] = _copy_of(node.inputs[0])
                return node.inputs[0]
    returned: set[Node] = set()
    for position, output in enumerate(graph.outputs):
        view = layouts.view_of(output)
        if view.tensor.op not in ("result", "concatenate") or view.tensor in returned or not layouts.is_whole(view):
            graph.outputs[position] = _copy_of(output)
            return graph.outputs[position]
        returned.add(view.tensor)
    return None


def _copy_of(node: Node) -> Node:
    return Node("convert_element_type", [node], node.shape, node.dtype)


def _kernel_for(graph: Graph, target: Node) -> FlydslKernel:
    if kind_of(target) is None:
        raise DoesNotFit
    if is_product(target):
        region, attention = _product_region(graph, target)
    else:
        anchor = _rows_to_reduce(target) if target.op in REDUCTIONS else target
        region, attention = StandaloneRegion(graph, anchor, target, whole_rows=True), None
    if target not in region.fused:
        raise DoesNotFit
    loads = [tile for tile in region.tiles() if tile.op == "load"]
    call = Node("kernel", [load.detail.node for load in loads])
    consumers = graph.consumers()
    stored = [_stored(call, output, consumers) for output in region.outputs]
    return FlydslKernel(region, attention, loads, call, stored)


def _product_region(graph: Graph, product: Node) -> tuple[Region, Attention | None]:
    with contextlib.suppress(DoesNotFit):
        region = StandaloneRegion(graph, product, product, whole_rows=True)
        attention = find_attention(region)
        is_plain = attention and not attention.zeroes_empty_rows
        if is_plain and max(region.sizes[DEPTH].full, region.sizes[WIDTH].full) <= _DEEPEST_HEAD:
            return region, attention
    return StandaloneRegion(graph, product, product, whole_rows=False), None


def _rows_to_reduce(reduction: Node) -> Node:
    """Rewrite a reduction so that it runs along the last axis of an elementwise operation, and return that."""
    operand, axes = reduction.inputs[0], reduction.params["axes"]
    reduced = [axis for axis in operand.long_axes if axis in axes]
    if reduced and reduced != operand.long_axes[-1:]:
        kept = [axis for axis in range(len(operand.shape)) if axis not in axes]
        length = Size.product(operand.shape[axis] for axis in axes)
        operand = operand.transposed([*kept, *axes]).reshaped([*reduction.shape, length])
        reduction.params = {**reduction.params, "axes": (len(kept),)}
    reduction.inputs[0] = operand if is_elementwise(operand) else _copy_of(operand)
    return reduction.inputs[0]


def _stored(call: Node, output: Node, consumers: dict[Node, list[Node]]) -> Node:
    """Return an output as a view of a new tensor. If it is only ever transposed, it is stored that way."""
    order, last = list(range(len(output.shape))), output
    while [user.op for user in consumers[last]] == ["transpose"]:
        last = consumers[last][0]
        order = [order[axis] for axis in last.params["permutation"]]
    return Node("result", [call], last.shape, output.dtype).transposed(np.argsort(order).tolist())
