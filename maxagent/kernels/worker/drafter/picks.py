"""Writing the pick of one element from each row as a masked sum, which a kernel can hold and a gather is not."""

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter.fusion import is_product, local_sources
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.terms import Term, combine


def picks_as_sums(graph: Graph) -> bool:
    """Rewrite each `take_along_axis` of one column from a product's rows, and its gradient. Say if any was."""
    has_changed = False
    for node in graph.nodes():
        if is_pick(node) and any(map(is_product, ancestors(node.inputs[:1], local_sources))):
            graph.replace({node: pick_as_sum(node)})
            has_changed = True
        elif _is_gradient_of_pick(node):
            graph.replace({node: _scatter_as_selection(node)})
            has_changed = True
    return has_changed


def is_pick(node: Node) -> bool:
    """Whether the node is a gather that takes one element from each row."""
    if node.op != "gather" or not node.is_float or node.inputs[1].dtype != np.int32:
        return False
    return _indexes_each_row_once(node)


def _is_gradient_of_pick(node: Node) -> bool:
    """Whether the node puts one element into each row of zeros, or none if its index is out of range."""
    if node.op != "scatter-add" or not node.is_float or node.inputs[1].dtype != np.int32:
        return False
    drops = node.params["mode"] != lax.GatherScatterMode.CLIP
    return drops and Term.of(node.inputs[0]).is_zero and _indexes_each_row_once(node)


def _indexes_each_row_once(node: Node) -> bool:
    rows, indices = node.inputs[:2]
    last = len(rows.shape) - 1
    # A gather's and a scatter's dimension numbers have the same meanings in the same order.
    _, dropped, indexed, row_batches, index_batches = node.params["dimension_numbers"]
    return (
        dropped == indexed == (last,)
        and row_batches == index_batches == tuple(range(last))
        and Size.product(indices.shape) == Size.product(rows.shape[:last])
        and rows.shape[last].full > 1
    )


def _scatter_as_selection(scatter: Node) -> Node:
    rows = Term.of(scatter)
    *row_shape, length = scatter.shape
    *row_labels, column_label = rows.labels
    assert column_label is not None
    index, update = (Term(node.reshaped(row_shape), tuple(row_labels)) for node in scatter.inputs[1:])
    is_picked = combine("eq", index, Term.positions(column_label, length), dtype=bool).spread(rows.sizes)
    selected = combine("select_n", is_picked, Term.number(0.0, scatter.dtype), update, dtype=scatter.dtype)
    return selected.arranged(rows.labels, scatter.shape)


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
