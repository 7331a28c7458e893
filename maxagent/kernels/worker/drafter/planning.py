"""Choosing which parts of a graph become kernels."""

import contextlib
from collections.abc import Callable, Mapping

from maxagent.kernels.worker.drafter.chains import WIDEST_CHAIN, find_chain
from maxagent.kernels.worker.drafter.folding import fold_batches
from maxagent.kernels.worker.drafter.fusion import (
    Abilities,
    DoesNotFit,
    Region,
    is_elementwise,
    is_product,
    kind_of,
    local_sources,
)
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, depth_of
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.running import find_running
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.tiles import ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, WIDTH

# In elements, what leaves room in VMEM for a block of whole rows, and for the matrix that multiplies them.
_LONGEST_ROW = 2**15
_LARGEST_RESIDENT_MATRIX = 2**22
_LONGEST_ROW_IN_ONE_BLOCK = 2048  # Longer ones are reduced or multiplied block by block where they can be.
_LONGEST_BACKWARD_PROLOGUE = 10  # A longer one, such as the derivative of a GELU, is better computed once by XLA.
MIN_SHARE = 0.02  # Of the largest product or array. Anything smaller is not worth a kernel's knobs.
MAX_KERNELS = 12


def fuse(graph: Graph, input_names: Mapping[Node, str], *, whole_rows: bool) -> list[Kernel]:
    """Put kernels into `graph`: around its products, or if it has none, around its passes over memory.

    `whole_rows` allows a product's kernel to gather whole rows, so that it can take in what reduces them.
    """
    kernels = fuse_around(graph, product_anchors(graph), lambda node: _kernel_at(graph, node, input_names, whole_rows))
    if kernels or graph.left_to_xla:
        return kernels
    # All that a backward pass reduces follows from its cotangents, so a kernel that starts there takes it all in.
    cotangents = [node for node in graph.cotangents if len(node.long_axes) > 1 and kind_of(node) is ValueKind.FLOAT]
    kernels = fuse_around(graph, cotangents, lambda node: _kernel_at(graph, node, input_names, True))
    return kernels or fuse_around(
        graph, rowwise_anchors(graph), lambda node: _kernel_at(graph, node, input_names, True)
    )


def fuse_around(graph: Graph, anchors: list[Node], kernel_at: Callable[[Node], Kernel]) -> list[Kernel]:
    """Put a kernel into `graph` at each anchor for which `kernel_at` does not raise `DoesNotFit`."""
    kernels: list[Kernel] = []
    while anchors and len(kernels) < MAX_KERNELS:
        with contextlib.suppress(DoesNotFit):
            kernel = kernel_at(anchors[0])
            graph.replace(kernel.replacements())
            kernels.append(kernel)
        remaining = set(graph.nodes())  # The kernel may have taken in later anchors.
        anchors = [node for node in anchors[1:] if node in remaining]
    return kernels


def _kernel_at(graph: Graph, anchor: Node, input_names: Mapping[Node, str], whole_rows: bool) -> Kernel:
    is_costly = bool(graph.cotangents) and _prologue_length(anchor) > _LONGEST_BACKWARD_PROLOGUE
    usual = Abilities(computes_factors=not is_costly, sums_columns=anchor in graph.cotangents)

    def region(*, whole_rows: bool, abilities: Abilities = usual) -> Region:
        grown = Region(graph, anchor, whole_rows=whole_rows, abilities=abilities)
        fold_batches(grown)
        return grown

    kernel = Kernel(region(whole_rows=True), input_names)
    if whole_rows and kernel.region.sizes[COLUMNS].full > _LONGEST_ROW_IN_ONE_BLOCK:
        wide = region(whole_rows=True, abilities=Abilities(widest_second_product=WIDEST_CHAIN))
        if chain := find_chain(wide):
            return Kernel(wide, input_names, chain=chain)
        kernel = Kernel(kernel.region, input_names, find_running(kernel.region))
    holds_whole_rows = kernel.has_whole_rows and kernel.kind != "attention"  # Attention keeps a running softmax.
    if holds_whole_rows and not (whole_rows and _whole_rows_fit(kernel.region)):
        kernel = Kernel(region(whole_rows=False), input_names)
    computes_something = any(tile.op != "load" for tile in kernel.region.tiles())
    if not computes_something or not kernel.loads:
        raise DoesNotFit
    return kernel


def _prologue_length(anchor: Node) -> int:
    """Count the elementwise steps on a product's whole factors, which a kernel repeats for each block of the result."""
    factors = anchor.inputs if is_product(anchor) else []
    return sum(
        is_elementwise(node) and node.elements == factor.elements
        for factor in factors
        for node in ancestors([factor], local_sources)
    )


def _whole_rows_fit(region: Region) -> bool:
    columns, width = region.sizes[COLUMNS].full, region.sizes.get(WIDTH, ONE).full
    return bool(columns <= _LONGEST_ROW and columns * width <= _LARGEST_RESIDENT_MATRIX)


def product_anchors(graph: Graph) -> list[Node]:
    products = filter(is_product, graph.nodes())
    return _worthwhile(graph, {product: product.elements * int(depth_of(product).full) for product in products})


def rowwise_anchors(graph: Graph) -> list[Node]:
    """Return the arrays that are reduced along their last axis, and then the ends of elementwise chains."""
    nodes, consumers = graph.nodes(), graph.consumers()
    reduced = [node.inputs[0] for node in nodes if node.op in REDUCTIONS and _is_along_rows(node)]
    chain_ends = [node for node in nodes if is_elementwise(node) and not any(map(is_elementwise, consumers[node]))]
    return _worthwhile(
        graph, {node: node.elements for node in (*reduced, *chain_ends) if kind_of(node) is ValueKind.FLOAT}
    )


def _worthwhile(graph: Graph, costs: dict[Node, int]) -> list[Node]:
    excluded = {*ancestors(graph.exact), *graph.left_to_xla}
    costs = {node: cost for node, cost in costs.items() if node not in excluded}
    return [node for node, cost in costs.items() if cost >= MIN_SHARE * max(costs.values())]


def _is_along_rows(reduction: Node) -> bool:
    """Whether the last long axis is reduced, and no other."""
    long_axes = reduction.inputs[0].long_axes
    reduced = [axis for axis in long_axes if axis in reduction.params["axes"]]
    return bool(long_axes) and reduced == long_axes[-1:]
