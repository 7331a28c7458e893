"""Which integers come from an input, and which are bounded by the source: sizes, positions and masks."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.integers.operations import MAX_HOPS, constant_value, operation_of
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name
from maxagent.migration.rewrite.analysis.values import Values

# What these give is bounded by the size of an array.
_BOUNDED_CALLS = frozenset(
    (
        "len size numel dim range arange argmax argmin argsort nonzero randperm count_nonzero one_hot bincount "
        "bucketize searchsorted multinomial zeros_like ones_like new_zeros new_ones"
    ).split()
)
_SELECTING_CALLS = frozenset("topk sort max min median kthvalue".split())  # Their integers, from floats, are positions.
_KEEP_VALUES = frozenset("long int to type type_as unsqueeze squeeze view reshape expand expand_as".split())


class InputDependence:
    """Traces the values in one file back to where they come from."""

    def __init__(self, file: SourceFile, values: Values) -> None:
        self._file, self._values = file, values
        self._known: dict[cst.CSTNode, bool] = {}

    def comes_from_input(self, node: cst.CSTNode) -> bool:
        """Return whether a tensor's values come from an input, and not only from sizes and positions."""
        pending, seen = [node], {node}
        while pending:
            sources = self._sources(pending.pop())
            if sources is None:
                self._known[node] = True
                return True
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
        self._known |= dict.fromkeys(seen, False)
        return False

    def _sources(self, node: cst.CSTNode) -> list[cst.CSTNode] | None:
        """Return the nodes that its values are computed from: none if they are bounded, and None for an input."""
        if node in self._known:
            return None if self._known[node] else []
        tags = self._values.of(node)
        if isinstance(node, cst.Comparison):
            return []
        if isinstance(node, cst.Call) and (called_name(node) in _BOUNDED_CALLS or self._selects_from_floats(node)):
            return []
        if _is_named_mask(node):
            return None if tag.COUNTS in tags else []
        if isinstance(node, cst.BaseExpression) and tags & {tag.BOOLEAN, tag.INT, tag.SIZES, tag.DEVICE}:
            return None if tag.INTEGRAL in tags else []
        is_part = isinstance(node, cst.Attribute) and self._values.of(node.value) & {tag.TENSOR, tag.TENSORS}
        if isinstance(node, cst.Name | cst.Attribute) and tags & {tag.TENSOR, tag.TENSORS} and not is_part:
            return self._file.scope_of[node].assigned_values(node)
        if isinstance(node, cst.Attribute | cst.Arg):
            return [node.value]
        return [child for child in node.children if child in self._file.parents]

    def _selects_from_floats(self, call: cst.Call) -> bool:
        operands = [self._values.of(operand) for operand in operation_of(call).operands]
        tensors = [tags for tags in operands if tag.TENSOR in tags]
        return called_name(call) in _SELECTING_CALLS and len(tensors) == 1 and tag.FLOATING in tensors[0]

    def is_mask(self, node: cst.CSTNode, hops: int = 0) -> bool:
        """Return whether the value holds only zeros, ones and signs, for every caller."""
        if tag.COUNTS in self._values.observed(node) or hops > MAX_HOPS:
            return False
        if constant_value(self._file, node) in (-1, 0, 1):
            return True
        if self._values.of(node) & {tag.BOOLEAN, tag.INTEGRAL} == {tag.BOOLEAN}:
            return True
        match node:
            case cst.Comparison():
                return True
            case cst.Call(func=cst.Attribute(value=base)) if called_name(node) in _KEEP_VALUES:
                return self.is_mask(base, hops + 1)
            case cst.Subscript(value=base) | cst.BinaryOperation(cst.Integer("1"), cst.Subtract(), base):
                return self.is_mask(base, hops + 1)
        if _is_named_mask(node):
            return True
        assigned = self._file.scope_of[node].assigned_values(node) or []
        return bool(assigned) and all(self.is_mask(value, hops + 1) for value in assigned)


def _is_named_mask(node: cst.CSTNode) -> bool:
    name = node.attr if isinstance(node, cst.Attribute) else node
    return isinstance(name, cst.Name) and name.value.lower().endswith(("mask", "masks"))
