"""Choosing which pairs of products become kernels for linear attention."""

import contextlib
from collections.abc import Iterator, Mapping

from maxagent.kernels.worker.drafter.fusion import Abilities, DoesNotFit, Region, is_elementwise, is_product
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, depth_of
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.linear_attention.chunks import find_chunks
from maxagent.kernels.worker.drafter.linear_attention.kernel import ChunkedKernel, StreamedKernel
from maxagent.kernels.worker.drafter.linear_attention.reading import LinearAttention, read_linear_attention
from maxagent.kernels.worker.drafter.planning import fuse_around, product_anchors
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.terms import Term, multiply, new_label
from maxagent.kernels.worker.drafter.views import WIDTH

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

    def kernel_for_each_head(anchor: Node) -> Kernel:
        with _repeated_for_each_head(graph, anchor) as product:
            return kernel_at(product)

    # The second product must be worth a kernel. The first may be far smaller, if all heads share it.
    factors = [factor for product in product_anchors(graph) for factor in product.inputs]
    exact = set(ancestors(graph.exact))
    anchors = [node for node in ancestors(factors) if is_product(node) and node not in exact]
    return fuse_around(graph, anchors, kernel_for_each_head)


@contextlib.contextmanager
def _repeated_for_each_head(graph: Graph, product: Node) -> Iterator[Node]:
    """Give a product the axes along which its user repeats it, as Mamba-2's heads share their queries and keys.

    The graph is restored if the block raises `DoesNotFit`.
    """
    users = [Term.of(node) for node in graph.nodes() if is_elementwise(node) and node.elements > product.elements]
    uses = [(user, side, term) for user in users for side, term in enumerate(user.operands()) if term.node is product]
    if len(uses) != 1 or depth_of(product) == ONE:
        yield product
        return
    user, side, shared = uses[0]
    depth = new_label()
    left, right = shared.factors(depth)
    batches = {label: size for label, size in user.sizes.items() if (label in left.sizes) == (label in right.sizes)}
    left, right = (factor.spread(batches | factor.sizes) for factor in (left, right))
    repeated = multiply(left, right, depth, product.params["precision"])
    original = user.node.inputs[side]
    user.node.inputs[side] = repeated.converted(product.dtype).arranged(user.labels, user.node.shape)
    try:
        yield repeated.node
    except DoesNotFit:
        user.node.inputs[side] = original
        raise


def _read(graph: Graph, anchor: Node) -> tuple[Region, LinearAttention]:
    region = Region(graph, anchor, whole_rows=True)
    if WIDTH not in region.sizes:  # It takes in no second product whose values it would have to compute.
        region = Region(graph, anchor, whole_rows=True, abilities=Abilities(computes_factors=False))
    return region, read_linear_attention(region)
