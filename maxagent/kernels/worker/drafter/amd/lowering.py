"""Spelling some operations with others that kernels or views can hold."""

import numpy as np

from maxagent.kernels.worker.drafter.fusion import kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node, free_axes
from maxagent.kernels.worker.drafter.picks import is_pick, pick_as_sum
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.tiles import ValueKind


def lower(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op == "stack":
            graph.replace({node: _as_concatenation(node)})
        elif node.op == "result" and node.inputs[0].op == "unstack":
            graph.replace({node: _as_slice(node)})
        elif is_pick(node):
            graph.replace({node: pick_as_sum(node)})
        elif node.op == "dot_general" and kind_of(node) is ValueKind.FLOAT and not _is_matrix_product(node):
            graph.replace({node: _as_sum(node)})


def _as_concatenation(stack: Node) -> Node:
    axis = stack.params["axis"]
    parts = [part.reshaped([*part.shape[:axis], ONE, *part.shape[axis:]]) for part in stack.inputs]
    return Node("concatenate", parts, stack.shape, stack.dtype, {"dimension": axis})


def _as_slice(result: Node) -> Node:
    (whole,), axis = result.inputs[0].inputs, result.inputs[0].params["axis"]
    starts = tuple(result.params["index"] if other == axis else 0 for other in range(len(whole.shape)))
    shape = (*result.shape[:axis], ONE, *result.shape[axis:])
    return Node("slice", [whole], shape, whole.dtype, {"start_indices": starts, "strides": None}).reshaped(result.shape)


def _depth(product: Node) -> Size:
    (left_contracted, _), _ = product.params["dimension_numbers"]
    return Size.product([ONE, *(product.inputs[0].shape[axis] for axis in left_contracted)])


def _is_matrix_product(product: Node) -> bool:
    """Outer products and products of two vectors are not."""
    _, (batches, _) = product.params["dimension_numbers"]
    return _depth(product) != ONE and any(axis >= len(batches) for axis in product.long_axes)


def _as_sum(product: Node) -> Node:
    contracted, batches = product.params["dimension_numbers"]
    shape, float32 = (*product.shape, _depth(product)), np.dtype(np.float32)
    factors, first_free = [], len(batches[0])
    for side, operand in enumerate(product.inputs):
        free = free_axes(product, side)
        ordered = operand.converted(float32).transposed([*batches[side], *free, *contracted[side]])
        kept = [*range(len(batches[0])), *range(first_free, first_free + len(free))]
        kept += [len(product.shape)] if contracted[side] else []
        factors.append(Node("broadcast_in_dim", [ordered], shape, float32, {"broadcast_dimensions": tuple(kept)}))
        first_free += len(free)
    terms = Node("mul", factors, shape, float32)
    return Node("reduce_sum", [terms], product.shape, float32, {"axes": (len(product.shape),)}).converted(product.dtype)
