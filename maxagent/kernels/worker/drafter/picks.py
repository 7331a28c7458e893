"""Writing the pick of one element from each row as a masked sum, which a kernel can hold and a gather is not."""

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter.fusion import is_product, local_sources
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.terms import Term, combine


def picks_as_sums(graph: Graph) -> bool:
    """Rewrite each `take_along_axis` of one column from a product's rows. Return whether there was any."""
    has_changed = False
    for node in graph.nodes():
        if is_pick(node) and any(map(is_product, ancestors(node.inputs[:1], local_sources))):
            graph.replace({node: pick_as_sum(node)})
            has_changed = True
    return has_changed


def is_pick(node: Node) -> bool:
    """Whether the node is a gather that takes one element from each row."""
    if node.op != "gather" or not node.is_float or node.inputs[1].dtype != np.int32:
        return False
    rows, indices = node.inputs
    last = len(rows.shape) - 1
    others, numbers = tuple(range(last)), node.params["dimension_numbers"]
    return (
        numbers.collapsed_slice_dims == numbers.start_index_map == (last,)
        and numbers.operand_batching_dims == numbers.start_indices_batching_dims == others
        and Size.product(indices.shape) == Size.product(rows.shape[:last])
        and rows.shape[last].full > 1
    )


def pick_as_sum(gather: Node) -> Node:
    rows = Term.of(gather.inputs[0])
    *row_shape, length = rows.node.shape
    *row_labels, column_label = rows.labels
    assert column_label is not None
    index = Term(gather.inputs[1].reshaped(row_shape), tuple(row_labels))
    first, last = Term.number(0, np.int32), Term.number(Size.of(value - 1 for value in length.values), np.int32)
    clamped = combine("min", combine("max", index, first), last)

    is_picked = combine("eq", clamped, Term.positions(column_label, length), dtype=bool).spread(rows.sizes)
    masked = combine("select_n", is_picked, Term.number(0.0, gather.dtype), rows, dtype=gather.dtype)
    terms = masked.arranged(rows.labels, rows.node.shape)
    picked = Term(
        Node("reduce_sum", [terms], tuple(row_shape), gather.dtype, {"axes": (len(row_shape),)}), index.labels
    )
    if gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = Term.number(float(gather.params["fill_value"]), gather.dtype)
        picked = combine("select_n", combine("eq", index, clamped, dtype=bool), fill, picked, dtype=gather.dtype)
    return picked.node.reshaped(gather.shape)
