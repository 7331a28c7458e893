"""Proving that an array is zero but for a few elements of each line along one axis, as the weights of a routing are.

The proof holds for any indices, ties and repeats included. A mask such as `scores >= kth_score` has none, since ties
can let every element through.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.graph import Node, depth_of
from maxagent.kernels.worker.drafter.indexing import read_indexing
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term, new_label
from maxagent.kernels.worker.drafter.views import Axis

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs eq ne lt le gt ge".split()},
    "add_any": operator.add,
    "max": max,
    "min": min,
    "and": lambda left, right: left and right,
    "or": lambda left, right: left or right,
    "not": operator.not_,
    "exp": lambda exponent: 0 if exponent == -math.inf else None,
    "convert_element_type": lambda value: value,
}
_EXACT_NUMBERS = 0, 1, -math.inf  # Arithmetic on others would have to round as the array's dtype does.
_LONGEST_PATH = 24  # Of operations between the array and its cause.
_SUMS = "reduce_sum", "reduce_max", "reduce_or"  # Each is zero if all its terms are.


@dataclass(frozen=True)
class _Sparse:
    """Each line holds `usual`, apart from at most `count` elements."""

    usual: Any
    count: Size


def most_nonzeros(term: Term, axis: Axis) -> Size | None:
    """Return a bound on the elements that are not zero in a line along `axis`, if all arrays are finite."""
    sparse = _Prover().along(term, axis)
    return sparse.count if sparse and sparse.usual == 0 else None


class _Prover:
    """Follows an axis back through the graph, and visits no node twice."""

    def __init__(self) -> None:
        self._found: dict[tuple[Node, int], _Sparse | None] = {}
        self._depth = 0

    def along(self, term: Term, axis: Axis) -> _Sparse | None:
        term = term.without_views()
        if term.node.op == "literal":
            value = term.node.params["value"]
            return _Sparse(value.full, Size((0,))) if value.is_fixed and value.full in _EXACT_NUMBERS else None
        if axis not in term.labels or self._depth == _LONGEST_PATH:
            return None
        key = term.node, term.labels.index(axis)
        if key not in self._found:
            self._depth += 1
            self._found[key] = self._of_node(*key)
            self._depth -= 1
        return self._found[key]

    def _of_node(self, node: Node, position: int) -> _Sparse | None:
        term = Term.of(node)
        axis = term.labels[position]
        assert axis is not None
        if views.is_plain_reshape(node):
            source = Term.of(node.inputs[0])
            same_axis = source.axis_at(term.place_of(axis))
            return self.along(source, same_axis) if same_axis else None
        if node.op in _SUMS:
            terms = Size.product(node.inputs[0].shape[summed] for summed in node.params["axes"])
            return self._summed([term.before_reduction()], axis, terms)
        if node.op == "dot_general":
            contracted, _ = node.params["dimension_numbers"]
            if len(contracted[0]) == 1:
                return self._summed(term.factors(new_label()), axis, depth_of(node))
        if node.op in ("scatter", "scatter-add", "scatter-max"):
            return self._scattered(term, axis)
        if node.op == "select_n" and node.inputs[0].dtype == bool:
            return self._selected(term, axis)
        if node.op in _ON_NUMBERS or node.op == "div":
            return _comparison(term, axis) or self._elementwise(term, axis)
        return None

    def _sparsest_zero(self, terms: list[Term], axis: Axis) -> _Sparse | None:
        zeros = [sparse for term in terms if (sparse := self.along(term, axis)) and sparse.usual == 0]
        return min(zeros, key=lambda sparse: sparse.count.full, default=None)

    def _summed(self, factors: list[Term], axis: Axis, terms: Size) -> _Sparse | None:
        sparse = self._sparsest_zero(factors, axis)
        return _Sparse(0, Size.product([sparse.count, terms])) if sparse else None

    def _scattered(self, scatter: Term, axis: Axis) -> _Sparse | None:
        node = scatter.node
        target = self.along(Term(node.inputs[0], scatter.labels), axis)
        indexing = read_indexing(node)
        if not target or not indexing or indexing.chosen_axis != scatter.labels.index(axis):
            return None
        return _Sparse(target.usual, Size.sum([target.count, indexing.choices_per_line]))

    def _selected(self, term: Term, axis: Axis) -> _Sparse | None:
        mask, *cases = (self.along(operand, axis) for operand in term.operands())
        if mask and (case := cases[int(mask.usual)]):
            return _Sparse(case.usual, Size.sum([mask.count, case.count]))
        if_false, if_true = cases
        if if_false and if_true and if_false.usual == if_true.usual:
            return _Sparse(if_true.usual, Size.sum([if_false.count, if_true.count]))
        return None

    def _elementwise(self, term: Term, axis: Axis) -> _Sparse | None:
        node, operands = term.node, term.operands()
        if node.op in ("mul", "and") and (zero := self._sparsest_zero(operands, axis)):
            return zero
        if node.op == "div":
            return self._sparsest_zero(operands[:1], axis) if node.is_float else None
        known = [sparse for operand in operands if (sparse := self.along(operand, axis))]
        for addend in {"add": operands, "sub": operands[:1]}.get(node.op, []):
            if (masked := self.along(addend, axis)) and masked.usual == -math.inf:
                return masked  # As in a softmax of masked scores.
        if len(known) < len(operands) or (node.op == "not" and node.dtype != bool):
            return None
        usual = _ON_NUMBERS[node.op](*(sparse.usual for sparse in known))
        if usual not in _EXACT_NUMBERS or (usual == -math.inf and not node.is_float):
            return None
        return _Sparse(usual, Size.sum(sparse.count for sparse in known))


def _comparison(term: Term, axis: Axis) -> _Sparse | None:
    """Read `positions == index`, as in `one_hot`, or `ranks < k`, or the opposite of either."""
    node = term.node
    if node.op not in ("eq", "ne", "lt", "ge"):
        return None
    left, right = term.operands()
    if node.op in ("eq", "ne"):
        for distinct, other in ((left, right), (right, left)):
            if _is_permutation(distinct, axis) and axis not in other.labels:
                return _Sparse(node.op == "ne", ONE)
    elif _is_permutation(left, axis) and right.node.op == "literal" and right.node.params["value"].full > 0:
        return _Sparse(node.op == "ge", right.node.params["value"])
    return None


def _is_permutation(term: Term, axis: Axis) -> bool:
    """Whether each line along `axis` holds each of its positions once, as `arange` and `argsort` give them."""
    node = term.node
    if node.op == "result" and (sort := node.inputs[0]).op == "sort":
        unsorted = Term(sort.inputs[node.params["index"]], term.labels).without_views()
        return term.labels[sort.params["dimension"]] == axis and _is_permutation(unsorted, axis)
    return node.op == "iota" and node.dtype == "int32" and term.labels[node.params["dimension"]] == axis
