"""Choosing which loops and cumulative sums become kernels."""

import contextlib
from collections.abc import Mapping

from maxagent.kernels.worker.drafter.fusion import DoesNotFit
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.planning import MAX_KERNELS, MIN_SHARE
from maxagent.kernels.worker.drafter.recurrence.axes import TIME
from maxagent.kernels.worker.drafter.recurrence.kernel import RecurrenceKernel
from maxagent.kernels.worker.drafter.recurrence.layout import LANES
from maxagent.kernels.worker.drafter.recurrence.region import LoopRegion
from maxagent.kernels.worker.drafter.terms import Term

_FEWEST_STEPS = 32
_STEPS_THAT_MUST_FIT = 64  # Twice the most that are unrolled, which leaves room for their intermediates.


def fuse_recurrences(graph: Graph, input_names: Mapping[Node, str], vmem_mib: int) -> list[RecurrenceKernel]:
    """Put a kernel into `graph` for each loop that one can hold."""
    kernels: list[RecurrenceKernel] = []

    def add_kernel(scan: Node) -> None:
        region = LoopRegion(graph, scan)
        if region.sizes[TIME].full < _FEWEST_STEPS or len(kernels) == MAX_KERNELS:
            raise DoesNotFit
        kernel = RecurrenceKernel(region, input_names)
        if _STEPS_THAT_MUST_FIT * kernel.bytes_per_step(LANES) > vmem_mib * 2**20:
            raise DoesNotFit
        graph.replace(kernel.replacements())
        kernels.append(kernel)

    exact = set(ancestors(graph.exact))
    nodes = [node for node in graph.nodes() if node not in exact]
    largest = max((node.elements for node in nodes), default=0)
    for node in nodes:
        if node.op == "scan":
            with contextlib.suppress(DoesNotFit):
                add_kernel(node)
        elif _is_sum_of_wide_slices(node) and node.elements >= MIN_SHARE * largest:
            scan, sums = _as_scan(node)
            graph.replace({node: sums})
            try:
                add_kernel(scan)
            except DoesNotFit:
                graph.replace({sums: node})
    return kernels


def _is_sum_of_wide_slices(node: Node) -> bool:
    """Whether it is a cumulative sum, each of whose steps fills a register's lanes."""
    if node.op != "cumsum" or not node.is_float or node.params["axis"] not in node.long_axes[:-1]:
        return False
    return bool(node.elements // node.shape[node.params["axis"]].full >= LANES)


def _as_scan(cumsum: Node) -> tuple[Node, Node]:
    """Return a loop that adds up the same slices, and its sums in the layout of `cumsum`."""
    axis, rank = cumsum.params["axis"], len(cumsum.shape)
    order = [axis, *(other for other in range(rank) if other != axis)]
    slices = cumsum.inputs[0].transposed(order)
    shape = slices.shape[1:]
    total, item = (Node("input", [], shape, cumsum.dtype) for _ in range(2))
    added = Node("add", [total, item], shape, cumsum.dtype)
    zeros = Term.number(0.0, cumsum.dtype).arranged(Term.of(total).labels, shape)
    body = Graph([total, item], [added, added])
    params = {"jaxpr": body, "num_consts": 0, "num_carry": 1, "reverse": cumsum.params["reverse"]}
    scan = Node("scan", [zeros, slices], params=params)
    sums = Node("result", [scan], slices.shape, cumsum.dtype, {"index": 1})
    return scan, sums.transposed([order.index(other) for other in range(rank)])
