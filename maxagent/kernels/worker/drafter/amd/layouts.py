"""The operations between kernels that move no data, as calls of `View`'s methods.

A kernel's result that is `part_of` a concatenation is a view too, since the kernel writes it in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maxagent.kernels.worker.drafter.amd.parts.view import View
from maxagent.kernels.worker.drafter.fusion import kind_of
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.sizes import Size
from maxagent.kernels.worker.drafter.tiles import ValueKind
from maxagent.kernels.worker.drafter.views import is_plain_reshape


def view_call(node: Node) -> tuple[str, tuple[Any, ...]] | None:
    """Return the method that makes the node from `viewed(node)`, and its arguments, or None if it is no view."""
    params = node.params
    # A kernel widens whatever it loads, so 8-bit weights need no pass of their own.
    if is_plain_reshape(node) or (node.op == "convert_element_type" and _is_widened_int8(node)):
        return "reshape", node.shape
    match node.op:
        case "transpose":
            return "transpose", params["permutation"]
        case "broadcast_in_dim":
            return "broadcast", (node.shape, params["broadcast_dimensions"])
        case "slice":
            return "slice", (params["start_indices"], node.shape, params["strides"] or (1,) * len(node.shape))
        case "result" if node.inputs[0].op == "split":
            split = node.inputs[0].params
            return _part_after(split["sizes"][: params["index"]], split["axis"], node)
        case "result" if "part_of" in params:
            whole, axis = params["part_of"], params["part_of"].params["dimension"]
            return _part_after([part.shape[axis] for part in whole.inputs[: whole.inputs.index(node)]], axis, node)
    return None


def viewed(view: Node) -> Node:
    """Return the array that a view is taken of."""
    if view.op != "result":
        return view.inputs[0]
    whole: Node = view.params.get("part_of") or view.inputs[0].inputs[0]
    return whole


def view_of(node: Node) -> View:
    """Return the node at the full shape, as a view whose `tensor` is a node. Raises `ValueError` if it takes a copy."""
    if (call := view_call(node)) is None:
        return View(node, _at_full_shape(node.shape))
    method, arguments = call
    view: View = getattr(view_of(viewed(node)), method)(*_at_full_shape(arguments))
    return view


def is_whole(view: View) -> bool:
    """Whether a view has all of its node's elements, in their order."""
    in_order = View(None, view.shape).strides
    is_contiguous = all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, in_order, strict=True))
    return is_contiguous and int(np.prod(view.shape)) == view.tensor.elements


def _at_full_shape(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_at_full_shape, value))
    return value.full if isinstance(value, Size) else value


def _is_widened_int8(conversion: Node) -> bool:
    return conversion.inputs[0].dtype == np.int8 and kind_of(conversion) in (ValueKind.FLOAT, ValueKind.INT)


def _part_after(lengths: Sequence[int | Size], axis: int, part: Node) -> tuple[str, tuple[Any, ...]]:
    """Return the slice for a part that follows others of these lengths."""
    arrays = (np.array(length.values if isinstance(length, Size) else [length]) for length in lengths)
    start, rank = Size.of(sum(arrays, np.zeros(1, int)).tolist()), len(part.shape)
    return "slice", (tuple(start if other == axis else 0 for other in range(rank)), part.shape, (1,) * rank)
