"""Top-k routing: multiplying only the pairs of a token and an expert that are used, where a reference multiplies all.

The experts' results are either summed with weights that `sparsity` shows to be mostly zero, or picked by a gather. The
weights and the indices stay as the reference computes them. The pairs that they name are sorted by expert, and what led
to the results is rebuilt with one row for each pair, so that its products are grouped ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.algebra import multiplications
from maxagent.kernels.worker.drafter.fusion import is_elementwise, is_product
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.grouped import can_be_grouped, grouped_product
from maxagent.kernels.worker.drafter.indexing import read_indexing
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size, Unexplained
from maxagent.kernels.worker.drafter.sparsity import most_nonzeros
from maxagent.kernels.worker.drafter.terms import Term, combine, multiply, new_label
from maxagent.kernels.worker.drafter.views import Axis

_LEAST_SAVING = 0.1  # Of the graph's multiplications.
_LONGEST_PATH = 8  # Of operations between the sum over the experts and their weights.
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_PAIR, _SLOT = new_label(), new_label()  # The sorted pairs, and the choices of one token.


def route(graph: Graph) -> bool:
    """Rewrite each mixture of experts that has most of its products in vain. Return whether there was any."""
    has_changed = False
    for node in graph.nodes():
        for pairs, routed in _rewrites(node):
            if multiplications(graph, {node: routed}) < (1 - _LEAST_SAVING) * multiplications(graph, {}):
                pairs.require_fixed_counts()
                graph.replace({node: routed})
                graph.exact.append(pairs.sorting)
                has_changed = True
                break
    return has_changed


def _rewrites(node: Node) -> Iterator[tuple["_Pairs", Node]]:
    if not node.is_float:
        return
    if node.op == "gather":
        yield from _routed_gather(node)
    result = Term.of(node)
    for terms, expert in _as_sums(result):
        for gate in sorted(_gates(terms, expert, _LONGEST_PATH), key=lambda gate: gate.node.elements):
            pairs = _pairs_of_gate(gate, expert) if gate.sizes.keys() <= terms.sizes.keys() else None
            if pairs and (chosen := pairs.chosen(terms)):
                yield pairs, _summed(chosen).converted(node.dtype).arranged(result.labels, node.shape)


# Sums over the experts


def _as_sums(result: Term) -> Iterator[tuple[Term, Axis]]:
    """Yield the ways to read an array as a sum: its terms, and the axis that is summed."""
    node = result.node
    if node.op == "reduce_sum":
        terms = result.before_reduction()
        if len(reduced := terms.sizes.keys() - result.sizes.keys()) == 1:
            yield terms, reduced.pop()
    elif is_product(node):
        summed = new_label()
        factors = result.factors(summed)
        if not all(summed in factor.sizes for factor in factors):
            return
        yield combine("mul", *(factor.converted(node.dtype) for factor in factors)), summed
        # `einsum("tem,emd->td")` contracts the experts together with another axis, and is read with the two merged.
        halves = new_label(), new_label()
        left, right = (_with_last_axis_split(factor, summed, halves) for factor in factors)
        if left and right and left.node.shape[-2:] == right.node.shape[-2:]:
            for expert, depth in (halves, halves[::-1]):
                yield multiply(left, right, depth, node.params["precision"]).converted(node.dtype), expert


def _with_last_axis_split(factor: Term, merged: Axis, halves: tuple[Axis, Axis]) -> Term | None:
    if not views.is_plain_reshape(factor.node) or factor.labels[-1] != merged:
        return None
    source = factor.node.inputs[0]
    if len(source.shape) < 2 or source.shape[:-2] != factor.node.shape[:-1] or ONE in source.shape[-2:]:
        return None
    return Term(source, (*factor.labels[:-1], *halves))


def _gates(term: Term, expert: Axis, steps_left: int) -> Iterator[Term]:
    """Yield arrays that make `term` zero wherever they are zero."""
    term = term.without_views()
    node = term.node
    if expert not in term.sizes or not steps_left:
        return
    yield term
    sources = []
    if is_product(node):
        sources = term.factors(new_label())
    elif node.op in ("mul", "convert_element_type"):
        sources = term.operands()
    elif node.op == "div":
        sources = term.operands()[:1]
    elif node.op == "select_n" and is_elementwise(node):
        mask, if_false, if_true = term.operands()
        if if_false.is_zero:
            sources = [mask, if_true]
        elif if_true.is_zero:
            sources = [combine("not", mask), if_false]
    for source in sources:
        yield from _gates(source, expert, steps_left - 1)


def _pairs_of_gate(gate: Term, expert: Axis) -> "_Pairs | None":
    """Choose as many experts for each token as it can have weights. Those that it lacks have a weight of zero."""
    count = most_nonzeros(gate, expert)
    tokens = {label: size for label, size in gate.sizes.items() if label != expert}
    experts = gate.sizes[expert]
    if count is None or not tokens or not 0 < 2 * count.full <= experts.full:
        return None
    is_used = combine("ne", gate, Term.number(0, gate.node.dtype), dtype=bool).converted(_FLOAT32)
    scores = is_used.spread(tokens | {expert: experts}).node
    top = Node("top_k", [scores], params={"k": count, "axis": len(tokens), "results": 2})
    indices = Node("result", [top], (*tokens.values(), count), _INT32, {"index": 1})
    return _Pairs(Term(indices, views.fitted((*tokens, _SLOT), indices)), tokens, expert, experts)


def _summed(chosen: Term) -> Term:
    """Add up each token's results, in float32."""
    if _SLOT not in chosen.sizes:
        return chosen
    terms = chosen.node.converted(_FLOAT32)
    return Term(Node("reduce_sum", [terms], terms.shape[1:], _FLOAT32, {"axes": (0,)}), chosen.labels[1:])


# Picks among the experts


def _routed_gather(gather: Node) -> Iterator[tuple["_Pairs", Node]]:
    indexing = read_indexing(gather)
    if indexing is None:
        return
    results, choices = Term.of(gather.inputs[0]), indexing.choices
    expert, experts = results.labels[indexing.chosen_axis], results.node.shape[indexing.chosen_axis]
    counters = {counter: results.labels[axis] for axis, counter in indexing.counted.items()}
    index_labels = views.fitted(tuple(counters.get(axis, _SLOT) for axis in range(len(choices.shape))), choices)
    tokens = {label: results.sizes[label] for label in counters.values() if label}
    has_few_choices = index_labels.count(_SLOT) <= 1 and 2 * indexing.choices_per_line.full <= experts.full
    if expert is None or not tokens or not has_few_choices:
        return

    numbers = gather.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_labels = (label for axis, label in enumerate(results.labels) if axis not in dropped)
    batch_labels = iter(index_labels)
    labels = tuple(
        next(window_labels if axis in numbers.offset_dims else batch_labels) for axis in range(len(gather.shape))
    )
    taken = Term(gather, views.fitted(labels, gather))
    others = {label: size for label, size in results.sizes.items() if label != expert}
    if not others.items() <= taken.sizes.items():  # Its windows are not whole axes.
        return

    index = Term(choices, index_labels)
    first, last = Term.number(0, _INT32), Term.number(Size.of(value - 1 for value in experts.values), _INT32)
    clamped = combine("min", combine("max", index, first), last)
    pairs = _Pairs(clamped, tokens, expert, experts)
    if chosen := pairs.chosen(results):
        if gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = Term.number(float(gather.params["fill_value"]), gather.dtype)
            chosen = combine("select_n", combine("eq", index, clamped, dtype=bool), fill, chosen, dtype=gather.dtype)
        yield pairs, chosen.arranged(taken.labels, gather.shape)


# One row for each pair


class _Pairs:
    """The pairs that `choices` names, sorted by expert. `tokens` are the axes that together count the tokens."""

    def __init__(self, choices: Term, tokens: dict[Axis, Size], expert: Axis, experts: Size) -> None:
        self._tokens, self._expert, self._experts = tokens, expert, experts
        self._slots = choices.sizes.get(_SLOT, ONE)
        token_count = Size.product(tokens.values())
        by_slot = choices.arranged((_SLOT, *tokens), [self._slots, *tokens.values()])
        operands = [by_slot.reshaped([self._slots, token_count]), Term.positions(expert, experts).node]
        self.sorting = _helper("sort_pairs", "pairs", operands, results=4)

        pairs = (Size.product([self._slots, token_count]),)
        self._token_of_pair, self._expert_of_pair, self._place_of_choice = (
            Node("result", [self.sorting], pairs, _INT32, {"index": index}) for index in range(3)
        )
        self._sizes = Node("result", [self.sorting], (experts,), _INT32, {"index": 3, "is_routed": True})
        # Each is keyed by a node and by which of its axes are the tokens' and the experts'.
        self._rebuilt: dict[Any, Node | None] = {}
        self._taken: dict[Any, Node] = {}

    def require_fixed_counts(self) -> None:
        """Hold the draft to one share of the experts. With fewer of them, a check would hardly test the routing."""
        for count in (self._experts, self._slots):
            if not count.is_fixed:
                raise Unexplained(count.values)

    def chosen(self, term: Term) -> Term | None:
        """Return `term` at each token's choices, which are its first axis, or None if no product would be saved."""
        by_pair = self._from_products(term)
        if by_pair is None:
            return None
        others = self._others(term)
        rows = by_pair.spread({_PAIR: by_pair.sizes[_PAIR]} | others).node
        sizes = ({} if self._slots == ONE else {_SLOT: self._slots}) | self._tokens | others
        return Term(_take_rows(rows, self._place_of_choice).reshaped(list(sizes.values())), tuple(sizes))

    def _others(self, term: Term) -> dict[Axis, Size]:
        return {label: size for label, size in term.sizes.items() if not self._is_paired(label)}

    def _is_paired(self, label: Axis | None) -> bool:
        return label == self._expert or label in self._tokens

    def _key(self, term: Term) -> Any:
        return term.node, tuple(label if self._is_paired(label) else None for label in term.labels)

    def _from_products(self, term: Term) -> Term | None:
        """Compute an array for the pairs alone, if it comes from the experts' products."""
        term = term.without_views()
        if not {self._expert, *self._tokens} <= term.sizes.keys():
            return None
        key, sizes = self._key(term), {_PAIR: self._token_of_pair.shape[0]} | self._others(term)
        if key not in self._rebuilt:
            rebuilt = self._rebuild(term)
            self._rebuilt[key] = rebuilt.spread(sizes).node if rebuilt else None
        node = self._rebuilt[key]
        return Term(node, tuple(sizes)) if node else None

    def _by_pair(self, term: Term) -> Term:
        return self._from_products(term) or self._take(term)

    def _take(self, term: Term) -> Term:
        """Gather the pairs' rows from an array that is computed as in the reference."""
        term = term.without_views()
        has_tokens, has_experts = bool(term.sizes.keys() & self._tokens), self._expert in term.sizes
        if not has_tokens and not has_experts:
            return term
        key, others = self._key(term), self._others(term)
        if key not in self._taken:
            leading = (self._tokens if has_tokens else {}) | ({self._expert: self._experts} if has_experts else {})
            table = term.spread(leading | others).node.reshaped([Size.product(leading.values()), *others.values()])
            tokens, experts = Term(self._token_of_pair, (_PAIR,)), Term(self._expert_of_pair, (_PAIR,))
            if has_tokens and has_experts:
                rows = combine("add", combine("mul", tokens, Term.number(self._experts, _INT32)), experts)
            else:
                rows = tokens if has_tokens else experts
            self._taken[key] = _take_rows(table, rows.node)
            if not has_tokens:
                self._taken[key].params["by_groups_of"] = self.sorting
        return Term(self._taken[key], (_PAIR, *others))

    def _rebuild(self, term: Term) -> Term | None:
        node = term.node
        if is_product(node):
            return self._product(term)
        if is_elementwise(node):
            operands = term.operands()
            if not any(map(self._from_products, operands)):
                return None
            result = combine(node.op, *map(self._by_pair, operands), dtype=node.dtype)
            result.node.params = node.params
            return result
        if node.op in REDUCTIONS:
            return self._reduction(term)
        return self._part(term)

    def _product(self, product: Term) -> Term | None:
        node, depth = product.node, new_label()
        weights, rows = sorted(product.factors(depth), key=lambda factor: bool(factor.sizes.keys() & self._tokens))
        others = self._others(product)
        is_stack_of_matrices = len(others) == 1 and weights.sizes.keys() == {self._expert, depth, *others}
        if not is_stack_of_matrices or others.keys() & rows.sizes.keys():
            return None
        depths = {depth: weights.sizes[depth]}
        left = self._by_pair(rows).spread({_PAIR: self._token_of_pair.shape[0]} | depths).node
        stack = weights.without_views().spread({self._expert: self._experts} | depths | others).node
        if not can_be_grouped(left, stack):
            return None
        return Term(grouped_product(left, stack, self._sizes, node.dtype, node.params["precision"]), (_PAIR, *others))

    def _reduction(self, result: Term) -> Term | None:
        """Rebuild a reduction within each expert, as in a norm."""
        node, whole = result.node, result.before_reduction()
        operand = self._from_products(whole)
        if operand is None:
            return None
        sizes = {_PAIR: operand.sizes[_PAIR]} | self._others(result)
        reduced = {label: size for label, size in whole.sizes.items() if label not in result.sizes}
        params = node.params | {"axes": tuple(range(len(sizes), len(sizes) + len(reduced)))}
        inputs = [operand.spread(sizes | reduced).node]
        return Term(replace(node, inputs=inputs, shape=tuple(sizes.values()), params=params), tuple(sizes))

    def _part(self, part: Term) -> Term | None:
        """Rebuild a slice or a part of a `split` along the experts' features, as where gate and up are one matrix."""
        cut = part.node.inputs[0] if part.node.op == "result" else part.node
        if cut.op not in ("slice", "split") or len(self._others(part)) != 1:
            return None
        ((feature, length),) = self._others(part).items()
        source, axis = cut.inputs[0], part.labels.index(feature)
        is_cut_elsewhere = any(size != part.node.shape[at] for at, size in enumerate(source.shape) if at != axis)
        operand = None if is_cut_elsewhere else self._from_products(Term(source, part.labels))
        if operand is None or feature not in operand.sizes:
            return None
        shape = operand.node.shape[0], length
        if cut.op == "split":
            split = replace(cut, inputs=[operand.node], params=cut.params | {"axis": 1})
            is_along_features = cut.params["axis"] == axis
            return Term(replace(part.node, inputs=[split], shape=shape), operand.labels) if is_along_features else None
        strides = cut.params["strides"]
        params = {
            "start_indices": (0, cut.params["start_indices"][axis]),
            "limit_indices": (shape[0], cut.params["limit_indices"][axis]),
            "strides": strides and (1, strides[axis]),
        }
        return Term(Node("slice", [operand.node], shape, cut.dtype, params), operand.labels)


def _helper(name: str, noun: str, operands: Sequence[Node], results: int) -> Node:
    """Return a call of one of the functions in `helpers`."""
    return Node("kernel", list(operands), params={"name": name, "noun": noun, "results": results})


def _take_rows(table: Node, indices: Node) -> Node:
    call = _helper("take_rows", "taken", [table, indices], results=1)
    return Node("result", [call], (*indices.shape, *table.shape[1:]), table.dtype, {"index": 0})
