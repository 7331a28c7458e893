"""The layouts that XLA would choose: how much they pad an array, and the copies that change one into another."""

import math
from typing import NamedTuple

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Node, NodeKind


class Copy(NamedTuple):
    """A copy that XLA inserts for the sake of `node`. `moved_bytes` counts both reading and writing."""

    node: Node
    moved_bytes: float


def assign_layouts(graph: Graph) -> list[Copy]:
    """Set each node's padding, and return the copies that these layouts need."""
    copies: list[Copy] = []
    for node in graph.nodes:
        if node.name == "conv_general_dilated" and node.size:
            copies += _lay_out_convolution(node)
        elif node.size > SUBLANES * LANES:
            _lay_out_array(node)
        if node.name == "dot_general":
            copies += _move_batch_out_of_lanes(node)
    for node in graph.outputs:
        # An output must have its last axis in the lanes, so it is read with its padding and written without.
        if node.lane_axis_size and (node.lane_axis_size,) != node.shape[-1:]:
            copies.append(Copy(node, node.nbytes * (1 + 1 / node.padding)))
    return copies


def _lay_out_array(node: Node) -> None:
    """An array takes the layout of what it is computed from, or else has the axis in the lanes that wastes least."""
    models = [operand for operand in node.operands if operand.size == node.size and operand.lane_axis_size]
    keeps_layout = node.kind is NodeKind.ELEMENTWISE or node.name.startswith("reduce_window")
    if models and keeps_layout:
        node.padding, node.lane_axis_size = models[0].padding, models[0].lane_axis_size
    else:
        node.padding = min(_padding(size, LANES) for size in node.shape)


def _lay_out_convolution(node: Node) -> list[Copy]:
    """Put its batch and its features in the last two axes, in the order that wastes less."""
    numbers = node.equation.params["dimension_numbers"]
    batch, features = node.shape[numbers.out_spec[0]], node.shape[numbers.out_spec[1]]
    input_features = node.operand_shape(0)[numbers.lhs_spec[1]]
    input_padding = _padding(batch, LANES) * _padding(input_features, SUBLANES)
    if _padding(batch, LANES) < _padding(features, LANES) or batch % LANES == 0:
        node.padding, node.lane_axis_size = _padding(batch, LANES) * _padding(features, SUBLANES), batch
        input_lane_axis_size = batch
    else:
        node.padding, node.lane_axis_size = _padding(features, LANES), features
        input_lane_axis_size = input_features
        input_padding = min(_padding(input_features, LANES), input_padding)

    source = node.operands[0]
    while source.name == "transpose":
        source = source.operands[0]
    if source.lane_axis_size or source.shape[-1:] == (input_lane_axis_size,):
        return []
    # The copy is written and read again in bfloat16, which is what the matrix units take.
    return [Copy(node, 2 * source.size * input_padding * min(source.bits, 16) / 8)]


def _move_batch_out_of_lanes(dot: Node) -> list[Copy]:
    """A product cannot have a batch axis in the lanes. Such an operand is copied, and the result is copied back."""
    _, batch_axes = dot.equation.params["dimension_numbers"]
    copied = [
        operand
        for position, operand in enumerate(dot.operands)
        if len(dot.operand_shape(position)) - 1 in batch_axes[position]
    ]
    if not copied:
        return []
    return [Copy(dot, 2 * array.nbytes) for array in (*copied, dot)]


def _padding(size: int, multiple: int) -> float:
    """The factor by which an axis grows when it is padded to a multiple."""
    return multiple * math.ceil(size / multiple) / size if size else 1.0
