"""Moving a scale across a product, to whichever of its factors and its result has the fewest elements."""

import collections
from collections.abc import Iterator

import numpy as np

from maxagent.kernels.worker.drafter.fusion import is_product, local_sources
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors, depth_of
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.terms import Term, combine, multiply, new_label
from maxagent.kernels.worker.drafter.views import VIEWS

_LEAST_RATIO = 4  # Of the elements that are scaled before and after. Less is not worth another draft.


def move_scales(graph: Graph) -> bool:
    """Move each scale that would then touch far fewer elements. Return whether any was moved."""
    has_changed = False
    while replacement := next(_moves(graph), None):
        graph.replace(replacement)
        has_changed = True
    return has_changed


def _moves(graph: Graph) -> Iterator[dict[Node, Node]]:
    nodes = graph.nodes()
    uses = collections.Counter([*graph.outputs, *(source for node in nodes for source in node.inputs)])
    # Beside an exponential of each element, as in attention, a multiplication is too little to matter.
    exponents = set(ancestors([node for node in nodes if node.op == "exp"], local_sources))
    for node in nodes:
        term = Term.of(node)
        for moved in () if node in exponents else (*_off_factor(term, uses), *_off_result(term, uses)):
            yield {node: moved.converted(node.dtype).arranged(term.labels, node.shape)}


def _off_factor(product: Term, uses: collections.Counter[Node]) -> Iterator[Term]:
    """Yield the product with a factor's scale on its result, or on its other factor."""
    if not _can_be_crossed(product.node):
        return
    depth, precision = new_label(), product.node.params["precision"]
    left, right = product.factors(depth)
    for factor, other in ((left, right), (right, left)):
        scaled = factor.without_views()
        if not _is_used_once(factor.node, scaled.node, uses):
            continue
        for value, scale in _values_and_scales(scaled):
            bare, op = value.spread(factor.sizes), scaled.node.op
            places = [place for place in (product, other) if _is_better_place(place, scale, scaled)]
            place = min(places, key=lambda place: place.node.elements, default=None)
            if place is product:
                yield combine(op, multiply(bare, other, depth, precision), scale.converted(np.float32))
            elif place is other:
                yield multiply(bare, combine(op, other, scale), depth, precision)


def _off_result(scaled: Term, uses: collections.Counter[Node]) -> Iterator[Term]:
    """Yield a scaled product with the scale on its smaller factor."""
    for product, scale in _values_and_scales(scaled):
        node = product.node
        if not _can_be_crossed(node) or node.inputs[0].dtype != node.dtype:  # Or the scale would be rounded more.
            continue
        if not any(_is_used_once(operand, node, uses) for operand in scaled.node.inputs):
            continue
        depth = new_label()
        factors = product.factors(depth)
        for side in sorted((0, 1), key=lambda side: factors[side].node.elements):
            if _is_better_place(factors[side], scale, product):
                factors[side] = combine(scaled.node.op, factors[side], scale)
                yield multiply(factors[0], factors[1], depth, node.params["precision"])
                break


def _can_be_crossed(node: Node) -> bool:
    """Whether it is a product in one dtype. In float16, the place of a scale is often what prevents an overflow."""
    if not is_product(node):
        return False
    left, right = node.inputs
    return bool(left.dtype == right.dtype != np.float16 and depth_of(node) != ONE)


def _values_and_scales(term: Term) -> list[tuple[Term, Term]]:
    """Return the ways to read a term as a value that a scale multiplies or divides."""
    if term.node.op not in ("mul", "div") or not term.node.is_float:
        return []
    left, right = term.operands()
    pairs = [(left, right), (right, left)] if term.node.op == "mul" else [(left, right)]
    # A normalisation stays where it is, since a softmax is recognised by it.
    return [(value, scale) for value, scale in pairs if value.node not in ancestors([scale.node])]


def _is_better_place(place: Term, scale: Term, present: Term) -> bool:
    has_its_axes = scale.sizes.keys() <= place.sizes.keys()
    return has_its_axes and _LEAST_RATIO * place.node.elements <= present.node.elements


def _is_used_once(view: Node, source: Node, uses: collections.Counter[Node]) -> bool:
    """Whether `view` is `source` or a view of it, and nothing else needs either."""
    path = ancestors([view], lambda node: node.inputs if node.op in VIEWS and node is not source else ())
    return source in path and all(uses[node] == 1 for node in path)
