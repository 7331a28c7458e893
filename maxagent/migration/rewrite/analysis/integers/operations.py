"""What the source alone says of an arithmetic operation: its operands, its constants, and what its result is for."""

import ast
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

import libcst as cst

from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name

# The operators that make numbers grow quickly.
Growth = Literal["*", "<<", "**"]

MAX_HOPS = 8  # How many assignments a value is followed back through.
# These give int64 for integers of any width.
ACCUMULATING_CALLS = frozenset("sum nansum prod cumsum cumprod trace".split())

_GROWING: dict[type, Growth] = {
    cst.Multiply: "*",
    cst.MultiplyAssign: "*",
    cst.LeftShift: "<<",
    cst.LeftShiftAssign: "<<",
    cst.Power: "**",
    cst.PowerAssign: "**",
}
_GROWING_CALLS: dict[str, Growth] = {"mul": "*", "multiply": "*", "pow": "**", "bitwise_left_shift": "<<"}
_MIXING = (cst.Modulo, cst.BitXor, cst.BitAnd, cst.RightShift, cst.BitXorAssign, cst.ModuloAssign)
_MIXING_CALLS = frozenset("remainder fmod bitwise_xor bitwise_and".split())
_CONSTANT_OPERATORS: dict[type, Callable[[int, int], int]] = {
    cst.Add: operator.add,
    cst.Subtract: operator.sub,
    cst.Multiply: operator.mul,
    cst.Power: operator.pow,
    cst.LeftShift: operator.lshift,
}
_MAX_EXPONENT = 128


class Arithmetic(NamedTuple):
    """An operator, an augmented assignment or a call, with its `growth` if it is one that makes numbers grow."""

    growth: Growth | None
    operands: list[cst.BaseExpression]


def operation_of(node: cst.CSTNode) -> Arithmetic:
    """Return the node as an operation. It has no operands if it is none, or is a division, which gives floats."""
    match node:
        case cst.BinaryOperation(left=left, right=right) | cst.AugAssign(target=left, value=right):
            if not isinstance(node.operator, cst.Divide):
                return Arithmetic(_GROWING.get(type(node.operator)), [left, right])
        case cst.Call(func=cst.Attribute(value=receiver), args=arguments):
            operands = [argument.value for argument in arguments]
            growth = _GROWING_CALLS.get(called_name(node).removesuffix("_"))
            is_function = growth and len(operands) == 2  # As in `torch.mul(a, b)`, whose receiver is no operand.
            return Arithmetic(growth, operands if is_function else [receiver, *operands])
    return Arithmetic(None, [])


def sums_products(node: cst.CSTNode) -> bool:
    """Return whether the node is a matrix product, or a product along an axis."""
    if isinstance(node, cst.Call):
        return called_name(node) in ("prod", "cumprod", "matmul", "dot", "mv")
    return isinstance(getattr(node, "operator", None), cst.MatrixMultiply)


def constant_value(file: SourceFile, node: cst.CSTNode, hops: int = 0) -> int | None:
    """Return the integer that an expression of literals, and of names that are assigned once, always gives."""
    match node:
        case cst.Integer():
            return ast.literal_eval(node.value)
        case cst.UnaryOperation(operator=cst.Minus(), expression=operand):
            value = constant_value(file, operand, hops)
            return None if value is None else -value
        case cst.BinaryOperation(left=left, right=right) if type(node.operator) in _CONSTANT_OPERATORS:
            first, second = constant_value(file, left, hops), constant_value(file, right, hops)
            if first is None or second is None:
                return None
            if isinstance(node.operator, cst.Power | cst.LeftShift) and not 0 <= second <= _MAX_EXPONENT:
                return None
            return _CONSTANT_OPERATORS[type(node.operator)](first, second)
        case cst.Name() | cst.Attribute() if hops < MAX_HOPS:
            assigned = file.scope_of[node].assigned_values(node) or []
            return constant_value(file, assigned[0], hops + 1) if len(assigned) == 1 else None
    return None


def is_hashed(file: SourceFile, node: cst.CSTNode, hops: int = 0) -> bool:
    """Return whether the result goes into `%`, `^`, `&` or `>>`, as a hash does, where lost high bits would show."""
    for ancestor in file.ancestors(node):
        if isinstance(ancestor, cst.Comparison):
            return False
        is_mixing_call = isinstance(ancestor, cst.Call) and called_name(ancestor) in _MIXING_CALLS
        if is_mixing_call or isinstance(getattr(ancestor, "operator", None), _MIXING):
            return True
        if isinstance(ancestor, cst.BaseSmallStatement | cst.BaseStatement):
            return hops < 2 and any(is_hashed(file, read, hops + 1) for read in _reads_of_target(file, ancestor))
    return False


def _reads_of_target(file: SourceFile, statement: cst.CSTNode) -> list[cst.Name]:
    match statement:
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            return file.scope_of[statement].reads[name]
    return []


def compounds(file: SourceFile, node: cst.CSTNode, operand: cst.CSTNode) -> bool:
    """Return whether a loop feeds the operation's result back into `operand`, as in `code = code * 10 + digit`."""
    statement = node if isinstance(node, cst.AugAssign) else file.statement_of(node)
    if isinstance(statement, cst.Assign):
        targets = [target.target for target in statement.targets]
    else:
        targets = [statement.target] if hasattr(statement, "target") else []
    return file.is_in_loop(node) and any(target.deep_equals(operand) for target in targets)
