"""Python's operators on tensors."""

import libcst as cst

from maxagent.migration.rewrite.analysis.integers.operations import constant_value
from maxagent.migration.rewrite.analysis.syntax import bare_code, code_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import autocast, floating, promotion, widths
from maxagent.migration.rewrite.tables import table

# The support library's functions for Python's operators, which choose PyTorch's dtype when they are traced.
_IN_SUPPORT: dict[type, str] = {
    **{cst.Add: "add", cst.Subtract: "subtract", cst.Multiply: "multiply"},
    **{cst.BitAnd: "bitwise_and", cst.BitOr: "bitwise_or", cst.BitXor: "bitwise_xor"},
    **{cst.Divide: "divide", cst.FloorDivide: "floor_divide", cst.Modulo: "remainder"},
}


def operand_for(
    context: Context,
    operation: cst.CSTNode,
    operand: cst.BaseExpression,
    other: cst.BaseExpression,
    promotes: bool = True,
) -> cst.BaseExpression:
    """Return `operand` rewritten so that the operation has PyTorch's width, and if `promotes` its dtype too."""
    rewritten = context.array_node(operand)
    if not (context.values.is_tensor(operand) or context.values.is_tensor(other)):
        may_be_array = context.values.is_unknown(operand) and constant_value(context.file, operand) is None
        if may_be_array and context.overflow.needs_64_bits(operation):
            return cst.parse_expression(widths.wrapped(context, operand, code_of(rewritten), "wide_if_array"))
        return rewritten
    code = code_of(rewritten) if isinstance(rewritten, cst.Tuple) else bare_code(rewritten)
    changed = widths.widened(context, operation, operand, other, code)
    if changed == code and promotes:
        changed = promotion.weakened(context, operand, other, code)
    return rewritten if changed == code else cst.parse_expression(changed)


def rewrite_binary(context: Context, node: cst.BinaryOperation) -> cst.CSTNode | str:
    """Rewrite `a + b` and the like. It stays an operator unless JAX's would give another dtype or value."""
    function = _IN_SUPPORT.get(type(node.operator))
    if function and (promotion.depends_on_ranks(context, node) or widths.divides_unseen_int64(context, node)):
        return _as_support_call(context, function, _with_operands(context, node, promotes=False))
    is_power = _has_exponent_with_edges(context, node)
    result = autocast.cast_operands(context, node, _with_operands(context, node, promotes=not is_power))
    if isinstance(result, cst.BinaryOperation) and is_power:
        return _as_support_call(context, "power", result)
    divides = isinstance(node.operator, cst.Divide)
    if divides and widths.gives_float64_by_accident(context, node, [node.left, node.right]):
        return f"{context.support}.single({bare_code(result)})"
    if promotion.gives_weak_float(context, node):
        return f"{context.support}.strong({bare_code(result)})"
    return result


def _with_operands(context: Context, node: cst.BinaryOperation, promotes: bool) -> cst.BinaryOperation:
    left = operand_for(context, node, node.left, node.right, promotes)
    right = operand_for(context, node, node.right, node.left, promotes)
    return node.with_changes(left=left, right=right)


def _as_support_call(context: Context, function: str, rewritten: cst.BinaryOperation) -> str:
    return f"{context.support}.{function}({bare_code(rewritten.left)}, {bare_code(rewritten.right)})"


def _has_exponent_with_edges(context: Context, node: cst.BinaryOperation) -> bool:
    """Return whether a power needs the support library.

    JAX differs at `0 ** 0` and for integers, but not in `theta ** (positions / size)`.
    """
    if not isinstance(node.operator, cst.Power) or not context.values.is_tensor(node.right):
        return False
    return context.values.is_tensor(node.left) or not floating.is_always_floating(context, node.right)


def rewrite_unary(context: Context, node: cst.UnaryOperation) -> cst.CSTNode:
    operand = context.array_node(node.expression)
    if context.overflow.grows(node) and not context.overflow.grows(node.expression):
        operand = cst.parse_expression(f"{context.support}.wide({bare_code(operand)})")
    return node.with_changes(expression=operand)


def rewrite_comparison(context: Context, node: cst.Comparison) -> cst.CSTNode | None:
    """Rewrite a comparison of tensors or of dtypes, or a test for one of PyTorch's names."""
    match node:  # `"silu" in dir(F)` is answered here.
        case cst.Comparison(
            left=cst.SimpleString() as member,
            comparisons=[cst.ComparisonTarget(cst.In(), cst.Call(func=cst.Name(value="dir"), args=[holder]))],
        ) if namespace := context.torch_name(holder.value):
            return cst.Name(str(table.is_known(f"{namespace}.{member.evaluated_value!s}")))
    if test := widths.dtype_test(context, node) or _device_test(context, node):
        return test
    if any(isinstance(target.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn) for target in node.comparisons):
        return None
    others = [
        target.with_changes(comparator=operand_for(context, node, target.comparator, node.left))
        for target in node.comparisons
    ]
    left = operand_for(context, node, node.left, node.comparisons[0].comparator)
    return node.with_changes(left=left, comparisons=others)


def _device_test(context: Context, node: cst.Comparison) -> cst.BaseExpression | None:
    """Rewrite `x.device == torch.device("cpu")`, whose two sides would both become the default device."""
    [target, *further] = node.comparisons
    if further or not isinstance(target.operator, cst.Equal | cst.NotEqual):
        return None
    for side in target.comparator, node.left:
        match side:
            case cst.Call(function, [cst.Arg(cst.SimpleString(name))]) if (
                context.torch_name(function) == "torch.device"
            ):
                test = f"{context.support}.is_device_type({name})"
                return cst.parse_expression(test if isinstance(target.operator, cst.Equal) else f"(not {test})")
    return None
