"""Splitting a function and its gradient into two passes, the first of which saves what is costly to compute again."""

from maxagent.kernels.worker.drafter.fusion import first_inside, local_sources
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors

_CHEAP = "input", "literal", "constant", "iota", "slice", "pad", "concatenate"


def split_passes(both: Graph, array_count: int, output_count: int) -> tuple[Graph, Graph]:
    """Split a graph from arrays and cotangents to outputs and gradients.

    The forward pass returns the outputs and then what it saves. The backward pass takes the arrays, what was saved and
    the cotangents. The two share no node, so that each can be changed alone.
    """
    arrays, cotangents = both.inputs[:array_count], both.inputs[array_count:]
    outputs, gradients = both.outputs[:output_count], both.outputs[output_count:]
    costly = {node for node in ancestors(outputs) if node.op not in _CHEAP and not local_sources(node)}
    costly |= {node for node in both.nodes() if node.op == "result" and node.inputs[0] in costly}
    saved = first_inside(gradients, costly)

    copies = {node: Node("input", [], node.shape, node.dtype) for node in (*arrays, *saved, *cotangents)}
    inputs = list(copies.values())
    for node in ancestors(gradients, lambda node: () if node in copies else node.inputs):
        if node not in copies:
            sources = [copies[source] for source in node.inputs]
            copies[node] = Node(node.op, sources, node.shape, node.dtype, dict(node.params))
    backward = Graph(inputs, [copies[gradient] for gradient in gradients])
    backward.cotangents = [copies[cotangent] for cotangent in cotangents]
    backward.left_to_xla = list(filter(_contracts_leading_axes, backward.nodes()))
    return Graph(arrays, [*outputs, *saved]), backward


def _contracts_leading_axes(node: Node) -> bool:
    """Whether it is a product such as a weight's gradient. A kernel would need a transposed copy of one factor."""
    if node.op != "dot_general":
        return False
    contracted, _ = node.params["dimension_numbers"]
    return all(len(factor.shape) - 1 not in axes for factor, axes in zip(node.inputs, contracted, strict=True))
