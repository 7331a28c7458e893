"""Integer arithmetic that is exact in PyTorch's int64, and that may overflow JAX's int32."""

import ast
import functools
import operator
from typing import Any

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.analysis.scopes import Scope, SourceFile, called_name
from maxagent.migration.analysis.values import Values

_INT32 = range(-(2**31), 2**31)
# Times this, the ids of any vocabulary and the pixels of any image still fit.
_LARGEST_SAFE_FACTOR = 256
_MOST_HOPS = 8
_GROWING: dict[type, str] = {cst.Multiply: "*", cst.MultiplyAssign: "*", cst.LeftShift: "<<", cst.LeftShiftAssign: "<<"}
_GROWING |= {cst.Power: "**", cst.PowerAssign: "**"}
_GROWING_CALLS = {"mul": "*", "multiply": "*", "pow": "**", "bitwise_left_shift": "<<"}
_MIXING = (cst.Modulo, cst.BitXor, cst.BitAnd, cst.RightShift, cst.BitXorAssign, cst.ModuloAssign)
_CONSTANT_OPERATORS: dict[type, Any] = {
    **{cst.Add: operator.add, cst.Subtract: operator.sub, cst.Multiply: operator.mul},
    **{cst.Power: operator.pow, cst.LeftShift: operator.lshift},
}
# What these give is bounded by the size of an array.
_BOUNDED_CALLS = frozenset("len size numel dim range arange argmax argmin argsort nonzero randperm".split())


class Overflow:
    def __init__(self, file: SourceFile, values: Values, uses_torch: bool) -> None:
        self._uses_torch = uses_torch
        self._file, self._values = file, values
        self._depends_on_data: dict[cst.CSTNode, bool] = {}

    def is_large(self, node: cst.CSTNode) -> bool:
        """It was seen, or is written, past 32 bits."""
        if tag.PAST_32_BITS in self._values.observed(node):
            return True
        if isinstance(node, cst.List | cst.Tuple):
            return any(self.is_large(element.value) for element in node.elements)
        return (self.constant(node) or 0) not in _INT32

    def may_hold_int64(self, node: cst.CSTNode) -> bool:
        tags = self._values.of(node)
        dtypes = tag.tag_values(tags, tag.ELEMENT_TYPE)
        return tag.TENSOR in tags and ("int64" in dtypes if dtypes else not tags & {tag.FLOATING, tag.BOOLEAN})

    def needs_64_bits(self, node: cst.CSTNode) -> bool:
        """Of a binary operation, an augmented assignment, or a call to one of PyTorch's operators."""
        symbol, operands = _operation(node)
        tensors = list(filter(self.may_hold_int64, operands))
        if not tensors and symbol and isinstance(node, cst.BinaryOperation):
            return self._may_hash_unknown(node, symbol)
        if not tensors or any(self._values.of(operand) & {tag.FLOATING, tag.FLOAT} for operand in operands):
            return False
        if any(map(self.is_large, [node, *operands])):
            return True
        if _sums_products(node) and tag.INTEGRAL in self._values.of(tensors[0]):
            return self._is_hashed(node)
        return symbol is not None and len(operands) == 2 and self._may_overflow(node, symbol, tensors[0], operands)

    def is_unknown(self, node: cst.CSTNode) -> bool:
        return self._uses_torch and not self._values.of(node)

    def _may_hash_unknown(self, node: cst.BinaryOperation, symbol: str) -> bool:
        """In code that never ran, something that may be a tensor is scaled for a hash, or shifted far."""
        for operand, factor in ((node.left, node.right), (node.right, node.left)):
            constant = self.constant(factor)
            if constant is not None and self.is_unknown(operand) and symbol != "**":
                is_far = symbol == "<<" and operand is node.left and constant > 8
                return is_far or (symbol == "*" and abs(constant) > 2 and self._is_hashed(node))
        return False

    def _may_overflow(self, node: cst.CSTNode, symbol: str, tensor: cst.CSTNode, operands: list[Any]) -> bool:
        factor = operands[1] if tensor is operands[0] else operands[0]
        constant, is_surely_integral = self.constant(factor), tag.INTEGRAL in self._values.of(tensor)
        if symbol != "*" and tensor is operands[1]:  # As in `2 ** bits`.
            return is_surely_integral and self._is_data(tensor)
        if constant is not None:
            growth = {"*": abs(constant), "<<": 2 ** min(abs(constant), 64), "**": 2**16 if constant > 1 else 1}[symbol]
            if self._is_hashed(node) and (is_surely_integral or growth > _LARGEST_SAFE_FACTOR):
                return growth > 2 and (self._is_data(tensor) or growth > _LARGEST_SAFE_FACTOR)
            if not is_surely_integral or growth == 1:
                return False
            return self._compounds(node, tensor) or (growth > _LARGEST_SAFE_FACTOR and self._is_data(tensor))
        tags = self._values.of(factor)
        if not is_surely_integral or not tags & {tag.INT, tag.INTEGRAL}:
            return False
        if self._is_hashed(node):
            return True
        is_masked = any(
            self._values.observed(operand) & {tag.TENSOR, tag.COUNTS} == {tag.TENSOR} for operand in operands
        )
        return not is_masked and any(self._is_data(operand) for operand in operands if self.may_hold_int64(operand))

    def _is_hashed(self, node: cst.CSTNode, hops: int = 0) -> bool:
        """Its low bits are used, which are wrong once the high ones are lost."""
        for ancestor in self._file.ancestors(node):
            if isinstance(getattr(ancestor, "operator", None), _MIXING):
                return True
            if isinstance(ancestor, cst.BaseSmallStatement | cst.BaseStatement):
                return hops < 2 and any(self._is_hashed(read, hops + 1) for read in self._reads_of_target(ancestor))
        return False

    def _reads_of_target(self, statement: cst.CSTNode) -> list[cst.Name]:
        match statement:
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
                return self._file.scope_of[statement].reads[name]
        return []

    def _compounds(self, node: cst.CSTNode, tensor: cst.CSTNode) -> bool:
        """As `code = code * 10 + digit` does in a loop."""
        statement = node if isinstance(node, cst.AugAssign) else self._file.statement_of(node)
        targets = [target.target for target in getattr(statement, "targets", ())] or [
            getattr(statement, "target", None)
        ]
        in_loop = any(isinstance(ancestor, cst.For | cst.While) for ancestor in self._file.ancestors(node))
        return in_loop and any(target is not None and target.deep_equals(tensor) for target in targets)

    def definitions(self, node: cst.CSTNode) -> list[cst.CSTNode] | None:
        """What is assigned to a name or to an attribute of `self`, unless something else can give it a value."""
        scope = self._file.scope_of[node]
        match node:
            case cst.Name(value=name) if home := scope.find(name):
                bindings = home.bindings[name]
                if all(binding.how in ("value", "element") for binding in bindings):
                    return [binding.node for binding in bindings]
            case cst.Attribute(value=cst.Name(value=base), attr=attr) if scope.owner and base == scope.self_name:
                declared = [binding.node for binding in scope.owner.bindings.get(attr.value, ())]
                return [*declared, *scope.owner.attributes.get(attr.value, ())] or None
        return None

    def constant(self, node: cst.CSTNode, hops: int = 0) -> int | None:
        match node:
            case cst.Integer():
                return ast.literal_eval(node.value)
            case cst.UnaryOperation(operator=cst.Minus(), expression=operand):
                value = self.constant(operand, hops)
                return value and -value
            case cst.BinaryOperation(left=left, right=right) if type(node.operator) in _CONSTANT_OPERATORS:
                first, second = self.constant(left, hops), self.constant(right, hops)
                is_exponent = isinstance(node.operator, cst.Power | cst.LeftShift)
                if first is not None and second is not None and (not is_exponent or 0 <= second <= 128):
                    return _CONSTANT_OPERATORS[type(node.operator)](first, second)
            case cst.Name() | cst.Attribute() if hops < _MOST_HOPS:
                definitions = self.definitions(node) or []
                return self.constant(definitions[0], hops + 1) if len(definitions) == 1 else None
        return None

    def _is_data(self, node: cst.CSTNode) -> bool:
        """Whether a tensor's values come from an input, and not only from sizes and positions."""
        if node not in self._depends_on_data:
            self._depends_on_data[node] = False  # Ends the recursion of `x = x + 1`.
            self._depends_on_data[node] = self._find_data(node)
        return self._depends_on_data[node]

    def _find_data(self, node: cst.CSTNode) -> bool:
        tags = self._values.of(node)
        if isinstance(node, cst.Call) and called_name(node) in _BOUNDED_CALLS:
            return False
        if isinstance(node, cst.BaseExpression) and (tag.BOOLEAN in tags or tags & {tag.INT, tag.SIZES, tag.DEVICE}):
            return tag.INTEGRAL in tags
        if isinstance(node, cst.Name | cst.Attribute) and tags & {tag.TENSOR, tag.TENSORS}:
            definitions = self.definitions(node)
            return definitions is None or any(map(self._is_data, definitions))
        return any(self._is_data(child) for child in node.children if child in self._file.parents)

    @functools.cached_property
    def _wide_regions(self) -> frozenset[Scope]:
        kinds = (cst.BinaryOperation, cst.AugAssign, cst.Call)
        sites = (node for node in self._file.parents if isinstance(node, kinds) and self.needs_64_bits(node))
        return frozenset(map(self._region, sites))

    def _region(self, node: cst.CSTNode) -> Scope:
        scope = self._file.scope_of[node]
        return scope.owner or scope.outermost_function

    def is_beside_64_bits(self, node: cst.CSTNode) -> bool:
        """Whether its class, or else its function, computes in int64. There `torch.long` must mean that."""
        return self._region(node) in self._wide_regions

    @property
    def is_anywhere(self) -> bool:
        return bool(self._wide_regions)


def _sums_products(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Call):
        return called_name(node) in ("prod", "cumprod", "matmul", "dot", "mv")
    return isinstance(getattr(node, "operator", None), cst.MatrixMultiply)


def _operation(node: cst.CSTNode) -> tuple[str | None, list[Any]]:
    """The operator, if it is one that makes numbers grow quickly, and the operands."""
    match node:
        case cst.BinaryOperation(left=left, right=right) | cst.AugAssign(target=left, value=right):
            return (
                (_GROWING.get(type(node.operator)), [left, right])
                if not isinstance(node.operator, cst.Divide)
                else (None, [])
            )
        case cst.Call(func=cst.Attribute(value=receiver), args=arguments):
            operands = [argument.value for argument in arguments]
            symbol = _GROWING_CALLS.get(called_name(node).removesuffix("_"))
            return symbol, operands if symbol and len(operands) == 2 else [receiver, *operands]
    return None, []
