"""Choosing which pairs of products become kernels for linear attention."""

import contextlib
from collections.abc import Mapping

from maxagent.kernels.worker.drafter.fusion import Abilities, DoesNotFit, Region
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.linear_attention.chunks import find_chunks
from maxagent.kernels.worker.drafter.linear_attention.kernel import ChunkedKernel, StreamedKernel
from maxagent.kernels.worker.drafter.linear_attention.reading import LinearAttention, read_linear_attention
from maxagent.kernels.worker.drafter.planning import fuse_around, product_anchors

_OPERAND_SHARE = 0.5  # Of VMEM. The rest is for larger blocks of queries, and for their scores.


def fuse_linear_attention(graph: Graph, input_names: Mapping[Node, str], vmem_mib: int, *, bold: bool) -> list[Kernel]:
    """Put kernels into `graph`. The forms, boldest first, are chunks, a walk over the keys, and separate matmuls.

    An attention gets the first that it can have if `bold` is set, and otherwise the second.
    """

    def kernel_at(anchor: Node) -> Kernel:
        region, form = _read(graph, anchor)
        chunks = find_chunks(form, region)
        if chunks and bold:
            return ChunkedKernel(region, input_names, form, chunks)
        kernel = StreamedKernel(region, input_names, form)
        if not (bold or chunks) or kernel.least_vmem_bytes() > _OPERAND_SHARE * vmem_mib * 2**20:
            raise DoesNotFit
        return kernel

    return fuse_around(graph, product_anchors(graph), kernel_at)


def _read(graph: Graph, anchor: Node) -> tuple[Region, LinearAttention]:
    # A region takes in no second product whose values it would have to compute.
    for abilities in (Abilities(), Abilities(computes_factors=False)):
        with contextlib.suppress(DoesNotFit):
            region = Region(graph, anchor, whole_rows=True, abilities=abilities)
            return region, read_linear_attention(region)
    raise DoesNotFit
