"""Choosing which convolutions become kernels, and the further passes over their results."""

import contextlib
from collections.abc import Mapping

from maxagent.kernels.worker.drafter.convolution.kernel import SampleKernel
from maxagent.kernels.worker.drafter.convolution.reading import ConvolutionForm, multiplications, read_convolution
from maxagent.kernels.worker.drafter.convolution.region import AXES, Labelled, Labels, SampleRegion, is_banded
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, is_product
from maxagent.kernels.worker.drafter.graph import Graph, Node, depth_of
from maxagent.kernels.worker.drafter.planning import MAX_KERNELS, MIN_SHARE
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.views import Axis

_BUFFER_SHARE = 0.85  # Of VMEM. The rest is for the values of a band.


def fuse_convolutions(graph: Graph, input_names: Mapping[Node, str], vmem_mib: int) -> list[SampleKernel]:
    """Put kernels into `graph`, around those of its convolutions whose samples fit in VMEM."""
    planner = _Planner(graph, input_names, _BUFFER_SHARE * vmem_mib * 2**20)
    nodes = graph.nodes()
    costs = {node: multiplications(node) for node in nodes if node.op == "conv_general_dilated"}
    largest = max(
        [*costs.values(), *(node.elements * depth_of(node).full for node in nodes if is_product(node))] or [0]
    )
    for node, cost in costs.items():
        if cost >= MIN_SHARE * largest:
            with contextlib.suppress(DoesNotFit):
                planner.add_convolution(node)
    return planner.kernels


class _Planner:
    """Puts one kernel after another into a graph."""

    def __init__(self, graph: Graph, input_names: Mapping[Node, str], room_bytes: float) -> None:
        self._graph, self._input_names, self._room_bytes = graph, input_names, room_bytes
        self.kernels: list[SampleKernel] = []

    def add_convolution(self, node: Node) -> None:
        form, order = read_convolution(node), node.params["dimension_numbers"].out_spec
        axes = [*AXES[:2], *AXES[2 - len(order) :]]  # With fewer than three spatial axes, the first are missing.
        layout = [axes[order.index(axis)] for axis in range(len(order))]
        sizes = dict.fromkeys(AXES, ONE) | dict(zip(layout, node.shape, strict=True))
        kernel = self._add(Labelled(node, _labels(layout, sizes)), sizes, form)
        if not kernel.totals:
            return
        # A batch norm needs every sample's total before it can go on.
        for (tile, _), result in zip(kernel.outputs, kernel.results, strict=True):
            if is_banded(tile) and result.shape == tuple(sizes.values()):
                with contextlib.suppress(DoesNotFit):
                    while True:
                        self._add(Labelled(result, _labels(list(AXES), sizes)), sizes, form=None)

    def _add(self, anchor: Labelled, sizes: dict[Axis, Size], form: ConvolutionForm | None) -> SampleKernel:
        for many_passes in (True, False):
            region = SampleRegion(self._graph, anchor, sizes, many_passes=many_passes)
            if not region.outputs or len(self.kernels) == MAX_KERNELS:
                break
            kernel = SampleKernel(region, form, self._input_names)
            if kernel.vmem_bytes() <= self._room_bytes:
                self._graph.replace(kernel.replacements())
                self.kernels.append(kernel)
                return kernel
        raise DoesNotFit


def _labels(layout: list[Axis], sizes: dict[Axis, Size]) -> Labels:
    return tuple(() if sizes[axis] == ONE else (axis,) for axis in layout)
