"""Rewrites that save multiplications, and for finite inputs are exact up to rounding.

A sum along an axis is a product with a vector of ones, and pooling is a product with a matrix of zeros and ones. So one
rule serves them and chains of products alike: `(x @ W * s + b) @ M` is `x @ (W @ (s * M)) + b @ M`. It is applied
wherever it makes the graph cheaper. All that it writes are products, which become kernels as any others do.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import is_product
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, depth_of
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term, combine, multiply, new_label
from maxagent.kernels.worker.drafter.views import Axis

_LEAST_SAVING = 0.02  # Of the graph's multiplications, for one rewrite.
_LONGEST_PATH = 12  # Of operations between a product and the map that moves across it. The paths may branch.
_HIGHEST = (lax.Precision.HIGHEST,) * 2


@dataclass(frozen=True)
class _LinearMap:
    """A product with `matrix` that contracts the axis `depth`."""

    matrix: Term
    depth: Axis


def reassociate(graph: Graph) -> bool:
    """Move sums, pooling and later products across products while that saves work. Return whether any was moved."""
    has_changed = False
    while replacement := _first_saving(graph):
        graph.replace(replacement)
        has_changed = True
    return has_changed


def _first_saving(graph: Graph) -> dict[Node, Node] | None:
    affordable = (1 - _LEAST_SAVING) * multiplications(graph, {})
    for node in graph.nodes():
        for rewritten in _rewrites(node):
            if multiplications(graph, {node: rewritten}) < affordable:
                return {node: rewritten}
    return None


def multiplications(graph: Graph, replacements: dict[Node, Node]) -> int:
    """Count those of the graph's products, as it would be with the replacements."""

    def replaced(nodes: list[Node]) -> list[Node]:
        return [replacements.get(node, node) for node in nodes]

    nodes = ancestors(replaced(graph.outputs), lambda node: replaced(node.inputs))
    return sum(node.elements * int(depth_of(node).full) for node in nodes if is_product(node))


# The operations that are linear maps


def _rewrites(node: Node) -> Iterator[Node]:
    """Yield other ways to compute a node, if it is a linear map of something that holds a product."""
    if not node.is_float or node.dtype.itemsize > 4:
        return
    if is_product(node):
        yield from _product_rewrites(node)
    elif node.op == "reduce_sum":
        for axis in node.params["axes"]:
            yield from _sum_rewrites(node, axis)
    elif node.op == "reduce_window_sum":
        yield from _window_rewrites(node)


def _product_rewrites(product: Node) -> Iterator[Node]:
    term, depth = Term.of(product), new_label()
    left, right = term.factors(depth)
    for operand, matrix in ((left, right), (right, left)):
        if depth in matrix.sizes and (moved := _moved(operand, _LinearMap(matrix, depth))):
            yield moved.converted(product.dtype).arranged(term.labels, product.shape)


def _sum_rewrites(total: Node, axis: int) -> Iterator[Node]:
    """Move the sum along one of its axes. What remains of it may be moved in turn."""
    operand = Term.of(total.inputs[0])
    depth = operand.labels[axis]
    if depth is None:
        return
    ones = Term.number(1.0, jnp.bfloat16).spread({depth: operand.sizes[depth]})
    moved = _moved(operand, _LinearMap(ones, depth)) or _moved_group_sum(operand, depth)
    if moved:
        shape = [
            ONE if label == depth else size for label, size in zip(operand.labels, operand.node.shape, strict=True)
        ]
        partial = moved.arranged(operand.labels, shape)
        if any(shape[other] != ONE for other in total.params["axes"]):
            partial = Node("reduce_sum", [partial], total.shape, partial.dtype, total.params)
        yield partial.reshaped(total.shape).converted(total.dtype)


def _moved_group_sum(operand: Term, summed: Axis) -> Term | None:
    """Move the sum along one of two axes into which a reshape has split another, as `x.reshape(m, -1, 4).sum(2)`."""
    operand = operand.without_views()
    while _is_float_conversion(operand.node):
        (operand,) = operand.operands()
    if not views.is_plain_reshape(operand.node):
        return None
    source, labels, sizes = Term.of(operand.node.inputs[0]), list(operand.sizes), list(operand.sizes.values())
    for axis, depth in enumerate(source.sizes):
        merged_sizes = [*sizes[:axis], Size.product(sizes[axis : axis + 2]), *sizes[axis + 2 :]]
        if merged_sizes != source.node.long_sizes or len(sizes) != len(merged_sizes) + 1:
            continue
        outer, inner = labels[axis : axis + 2]
        if summed not in (outer, inner):
            return None
        kept, op = (outer, "div") if summed == inner else (inner, "rem")
        group = combine(op, Term.positions(depth, source.sizes[depth]), Term.number(operand.sizes[inner], np.int32))
        is_member = combine("eq", group, Term.positions(kept, operand.sizes[kept]), dtype=bool)
        merged = source.spread(source.sizes).node
        relabelled = Term(merged, (*labels[:axis], depth, *labels[axis + 2 :]))
        return _moved(relabelled, _LinearMap(is_member.converted(jnp.bfloat16), depth))
    return None


def _window_rewrites(pooled: Node) -> Iterator[Node]:
    """Move a sum over windows along one axis. They may overlap, and reach into padding."""
    params, operand = pooled.params, Term.of(pooled.inputs[0])
    windows = list(zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True))
    axes = [axis for axis, window in enumerate(windows) if window != (1, 1, (0, 0))]
    if len(axes) != 1 or {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return
    (axis,) = axes
    depth, kept = operand.labels[axis], new_label()
    if depth is None:
        return
    length, stride, (padding, _) = windows[axis]

    def integer(value: Size | int) -> Term:
        return Term.number(value, np.int32)

    starts = combine("mul", Term.positions(kept, pooled.shape[axis]), integer(stride))
    if padding != 0:
        starts = combine("sub", starts, integer(padding))
    offsets = combine("sub", Term.positions(depth, operand.sizes[depth]), starts)
    bounds = combine("ge", offsets, integer(0), dtype=bool), combine("lt", offsets, integer(length), dtype=bool)
    if moved := _moved(operand, _LinearMap(combine("and", *bounds).converted(jnp.bfloat16), depth)):
        labels = tuple(kept if label == depth else label for label in operand.labels)
        yield moved.converted(pooled.dtype).arranged(labels, pooled.shape)


# Moving a map back through what makes its operand


def _moved(term: Term, linear: _LinearMap, steps_left: int = _LONGEST_PATH) -> Term | None:
    """Return the map of `term` in float32, with the map moved across a product, or None if it reaches none."""
    term = term.without_views()
    node = term.node
    if linear.depth not in term.sizes or not node.is_float or not steps_left:
        return None
    if is_product(node):
        return _across_product(term, linear)
    if views.is_plain_reshape(node):
        return _across_reshape(term, linear, steps_left - 1)
    if _is_float_conversion(node):
        return _moved(term.operands()[0], linear, steps_left - 1)
    if node.op in ("mul", "div"):
        return _across_scale(term, linear, steps_left - 1)
    if node.op in ("add", "add_any", "sub", "neg"):
        operands = term.operands()
        moved = [_moved(operand, linear, steps_left - 1) for operand in operands]
        if any(moved):
            parts = [part or _applied(operand, linear) for part, operand in zip(moved, operands, strict=True)]
            return combine(node.op, *parts)
    return None


def _across_product(product: Term, linear: _LinearMap) -> Term | None:
    depth = new_label()
    mapped, other = sorted(product.factors(depth), key=lambda factor: linear.depth not in factor.sizes)
    if linear.depth in other.sizes or depth not in other.sizes:  # It is a batch axis, or this is an outer product.
        return None
    node = product.node
    multiplies_float32 = all(operand.dtype == np.float32 for operand in node.inputs)
    precision = node.params["precision"] if multiplies_float32 else _HIGHEST
    inner = _product(mapped, linear.matrix, linear.depth, precision)
    # Where the reference rounds its product to bfloat16, so may this. A sum could overflow float16.
    inner = inner.converted(node.dtype if node.dtype == jnp.bfloat16 else np.float32)
    return _product(other, inner, depth, precision)


def _across_scale(scaled: Term, linear: _LinearMap, steps_left: int) -> Term | None:
    op, dtype = scaled.node.op, scaled.node.dtype
    left, right = scaled.operands()
    for value, scale in [(left, right), (right, left)] if op == "mul" else [(left, right)]:
        if linear.depth not in scale.sizes:
            if moved := _moved(value, linear, steps_left):
                return combine(op, moved, scale.converted(np.float32))
        elif scale.sizes.keys() <= linear.matrix.sizes.keys():
            common = jnp.promote_types(dtype, linear.matrix.node.dtype)
            if common == np.float16:  # The matrix may overflow or vanish under a scale that suited the product.
                common = np.dtype(np.float32)
            matrix = combine(op, linear.matrix.converted(common), scale.converted(common))
            if moved := _moved(value, replace(linear, matrix=matrix), steps_left):
                return moved
    return None


def _across_reshape(reshaped: Term, linear: _LinearMap, steps_left: int) -> Term | None:
    """Cross a reshape that regroups only other axes than the map's, as from `[tokens, n]` to `[batch, seq, n]`."""
    if reshaped.sizes.keys() & linear.matrix.sizes.keys() != {linear.depth}:
        return None
    source = Term.of(reshaped.node.inputs[0])
    same_axis = source.axis_at(reshaped.place_of(linear.depth))
    if same_axis is None:
        return None
    source = Term(source.node, tuple(linear.depth if label == same_axis else label for label in source.labels))
    moved = _moved(source, linear, steps_left)
    if moved is None:
        return None

    def mapped_sizes(term: Term) -> dict[Axis, Size]:
        return {label: size for label, size in (term.sizes | linear.matrix.sizes).items() if label != linear.depth}

    # With the map's axis gone, the other axes still hold the same elements in the same order.
    sizes = mapped_sizes(reshaped)
    return Term(moved.spread(mapped_sizes(source)).node.reshaped(list(sizes.values())), tuple(sizes))


def _applied(term: Term, linear: _LinearMap) -> Term:
    """Return the map of `term` in float32, computed as it stands."""
    if linear.depth in term.sizes:
        return _product(term, linear.matrix, linear.depth, _HIGHEST)
    ones = Term.number(1.0, jnp.bfloat16).spread({linear.depth: linear.matrix.sizes[linear.depth]})
    return combine("mul", _applied(ones, linear), term.converted(np.float32))


def _product(left: Term, right: Term, depth: Axis, float32_precision: Any) -> Term:
    """Multiply in the factors' common dtype. Only float32 has a choice of precision."""
    dtype = jnp.promote_types(left.node.dtype, right.node.dtype)
    precision = float32_precision if dtype == np.float32 else None
    return multiply(left.converted(dtype), right.converted(dtype), depth, precision)


def _is_float_conversion(node: Node) -> bool:
    """Whether the node only widens or rounds. A conversion to 8 bits or fewer is a quantisation that is meant."""
    if node.op != "convert_element_type":
        return False
    return all(array.is_float and array.dtype.itemsize in (2, 4) for array in (node, *node.inputs))
