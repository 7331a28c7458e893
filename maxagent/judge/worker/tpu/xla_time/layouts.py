"""The layouts that XLA would choose: how much they pad an array, and the copies that change one into another."""

import math

from maxagent.judge.worker.tpu.units import LANES, SUBLANES
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Kind, Node, shapes_of


def assign_layouts(graph: Graph) -> list[tuple[Node, float]]:
    """Sets each node's padding. Returns the bytes of the copies that are needed, each with the node that needs it."""
    copies: list[tuple[Node, float]] = []
    for node in graph.nodes:
        if node.name == "conv_general_dilated" and node.size:
            copies += _lay_out_convolution(node)
        elif node.size > SUBLANES * LANES:
            _inherit(node)
        if node.name == "dot_general":
            copies += _batch_out_of_lanes(node)
    for node in graph.outputs:
        if node.lanes and (node.lanes,) != node.shape[-1:]:
            copies.append((node, node.nbytes * (1 + 1 / node.padding)))
    return copies


def _inherit(node: Node) -> None:
    """An array takes the layout of what it is computed from, or else has the axis in the lanes that wastes least."""
    alike = [operand for operand in node.operands if operand.size == node.size and operand.lanes]
    if alike and (node.kind is Kind.ELEMENTWISE or node.name.startswith("reduce_window")):
        node.padding, node.lanes = alike[0].padding, alike[0].lanes
    else:
        node.padding = min(_waste(size, LANES) for size in node.shape)


def _lay_out_convolution(node: Node) -> list[tuple[Node, float]]:
    """Its batch and its features are in the last two axes, in the order that wastes less."""
    numbers, source = node.equation.params["dimension_numbers"], node.operands[0]
    shape = shapes_of(node.equation.invars)[0]
    batch, features, taken = (
        node.shape[numbers.out_spec[0]],
        node.shape[numbers.out_spec[1]],
        shape[numbers.lhs_spec[1]],
    )
    if _waste(batch, LANES) < _waste(features, LANES) or batch % LANES == 0:
        node.padding, node.lanes = _waste(batch, LANES) * _waste(features, SUBLANES), batch
        lanes, padding = batch, _waste(batch, LANES) * _waste(taken, SUBLANES)
    else:
        node.padding, node.lanes = _waste(features, LANES), features
        lanes, padding = taken, min(_waste(taken, LANES), _waste(batch, LANES) * _waste(taken, SUBLANES))
    while source.name == "transpose":
        source = source.operands[0]
    if source.lanes or source.shape[-1:] == (lanes,):
        return []
    # The copy is written and read again in bfloat16, which is what the matrix units take.
    return [(node, 2 * source.size * padding * min(source.bits, 16) / 8)]


def _batch_out_of_lanes(node: Node) -> list[tuple[Node, float]]:
    """A product cannot have a batch axis in the lanes. Such an operand is copied, and the result is copied back."""
    _, batches = node.equation.params["dimension_numbers"]
    shapes = shapes_of(node.equation.invars)
    copied = [
        operand for operand, shape, axes in zip(node.operands, shapes, batches, strict=True) if len(shape) - 1 in axes
    ]
    return [(node, 2 * array.nbytes) for array in ([*copied, node] if copied else [])]


def _waste(size: int, multiple: int) -> float:
    return multiple * math.ceil(size / multiple) / size if size else 1.0
