"""Splitting a long contraction among multiprocessors, where a product's few blocks would leave most of them idle.

The parts become a batch of products in float32, which XLA adds up.
"""

import math

import numpy as np

from maxagent.kernels.worker.drafter.graph import Graph, Node, depth_of
from maxagent.kernels.worker.drafter.planning import product_anchors
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained
from maxagent.kernels.worker.drafter.terms import Term, multiply, new_label
from maxagent.kernels.worker.drafter.views import Axis

_MULTIPROCESSORS = 132  # Of an H100 or an H200.
_BLOCK_ELEMENTS = 128 * 128
_SHORTEST_PART = 1024
_FEWEST_PARTS = 4  # Less would hardly pay for the partial sums, and for the copy that brings the parts to the front.


def split_contractions(graph: Graph) -> bool:
    """Split each product that has few blocks and a long contraction. Return whether there was any."""
    has_changed = False
    for product in product_anchors(graph):
        if (parts := _parts_for(product)) >= _FEWEST_PARTS:
            graph.replace({product: _split(product, parts)})
            has_changed = True
    return has_changed


def _parts_for(product: Node) -> int:
    """Return the most equal parts whose blocks can all run at once."""
    depth = depth_of(product).full
    most = min(_MULTIPROCESSORS // math.ceil(product.elements / _BLOCK_ELEMENTS), depth // _SHORTEST_PART)
    return next((parts for parts in range(most, 1, -1) if depth % parts == 0), 1)


def _split(product: Node, parts: int) -> Node:
    depths = depth_of(product).values
    if any(depth % parts for depth in depths):
        raise Unexplained(depth % parts for depth in depths)
    whole, part, depth = new_label(), new_label(), new_label()
    halves = {part: Size((parts,)), depth: Size.of(length // parts for length in depths)}

    def cut(factor: Term) -> Term:
        sizes: dict[Axis, Size] = {}
        for label, size in factor.sizes.items():
            sizes |= halves if label == whole else {label: size}
        return Term(factor.node.reshaped(list(sizes.values())), tuple(sizes))

    result = Term.of(product)
    left, right = map(cut, result.factors(whole))
    partial = multiply(left, right, depth, product.params["precision"])
    others = {label: size for label, size in partial.sizes.items() if label != part}
    params = {"axes": (partial.labels.index(part),)}
    total = Node("reduce_sum", [partial.node], tuple(others.values()), np.dtype(np.float32), params)
    return Term(total, tuple(others)).converted(product.dtype).arranged(result.labels, product.shape)
