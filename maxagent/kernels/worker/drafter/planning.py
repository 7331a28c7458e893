"""Choosing which parts of a graph become kernels."""

import contextlib
from collections.abc import Callable, Mapping

from maxagent.kernels.worker.drafter.fusion import DoesNotFit, Region, is_elementwise, is_product, kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.views import COLUMNS, WIDTH

# In elements: what leaves room in VMEM for a block of such rows, and for the array that multiplies them.
_LONGEST_ROW, _LARGEST_RESIDENT = 2**15, 2**22
_LEAST_SHARE = 0.02  # Of the largest product or array. Anything smaller is not worth a kernel's knobs.
_MOST_KERNELS = 12


def fuse(graph: Graph, hints: Mapping[Node, str], *, whole_rows: bool) -> list[Kernel]:
    """Put kernels into `graph`: around its products, or if it has none, around its passes over memory."""
    return _around(graph, hints, _products, whole_rows) or _around(graph, hints, _passes, True)


def _around(
    graph: Graph, hints: Mapping[Node, str], anchors: Callable[[Graph], list[Node]], whole_rows: bool
) -> list[Kernel]:
    kernels: list[Kernel] = []
    pending = anchors(graph)
    while pending and len(kernels) < _MOST_KERNELS:
        with contextlib.suppress(DoesNotFit):
            kernel = _kernel_at(graph, pending[0], hints, whole_rows)
            graph.replace(kernel.replacements())
            kernels.append(kernel)
        remaining = set(graph.nodes())
        pending = [node for node in pending[1:] if node in remaining]
    return kernels


def _kernel_at(graph: Graph, anchor: Node, hints: Mapping[Node, str], whole_rows: bool) -> Kernel:
    region = Region(graph, anchor, whole_rows=True)
    kernel, columns = Kernel(region, hints), region.sizes[COLUMNS].full
    fits = columns <= _LONGEST_ROW and columns * region.sizes.get(WIDTH, ONE).full <= _LARGEST_RESIDENT
    if kernel.has_whole_rows and kernel.kind != "attention" and not (whole_rows and fits):
        region = Region(graph, anchor, whole_rows=False)
        kernel = Kernel(region, hints)
    if not region.outputs or all(tile.op == "load" for tile in region.tiles()) or not kernel.call.inputs:
        raise DoesNotFit
    return kernel


def _worthwhile(weights: dict[Node, int]) -> list[Node]:
    return [node for node, weight in weights.items() if weight >= _LEAST_SHARE * max(weights.values())]


def _products(graph: Graph) -> list[Node]:
    def flops(product: Node) -> int:
        return product.elements * int(product.inputs[0].shape[product.params["dimension_numbers"][0][0][0]].full)

    return _worthwhile({node: flops(node) for node in graph.nodes() if is_product(node)})


def _passes(graph: Graph) -> list[Node]:
    """What is reduced along its last axis, and then the ends of elementwise chains."""
    nodes, consumers = graph.nodes(), graph.consumers()
    reduced = [node.inputs[0] for node in nodes if node.op in REDUCTIONS and _is_along_rows(node)]
    ends = [node for node in nodes if is_elementwise(node) and not any(map(is_elementwise, consumers[node]))]
    return _worthwhile({node: node.elements for node in (*reduced, *ends) if kind_of(node) == "f"})


def _is_along_rows(reduction: Node) -> bool:
    long = [axis for axis, size in enumerate(reduction.inputs[0].shape) if size != ONE]
    return bool(long) and set(reduction.params["axes"]) & set(long) == {long[-1]}
