"""Python's operators on tensors."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.handlers import autocast, floating, promotion, widths
from maxagent.migration.rewrite.tables import table

# These choose the dtype when they are traced.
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
    """`operand` rewritten, so that the operation has the width that it has in PyTorch, and if `promotes` the dtype."""
    rewritten = context.array_node(operand)
    if not (tag.TENSOR in context.values.of(operand) or tag.TENSOR in context.values.of(other)):
        is_hashed = context.overflow.is_unknown(operand) and context.overflow.constant(operand) is None
        if is_hashed and context.overflow.needs_64_bits(operation):
            return cst.parse_expression(f"{context.support}.wide_if_array({code_of(rewritten)})")
        return rewritten
    code = code_of(rewritten if isinstance(rewritten, cst.Tuple) else rewritten.with_changes(lpar=(), rpar=()))
    changed = widths.widened(context, operation, operand, other, code)
    if changed == code and promotes:
        changed = promotion.weakened(context, operand, other, code)
    return rewritten if changed == code else cst.parse_expression(changed)


def rewrite_binary(context: Context, node: cst.BinaryOperation) -> cst.CSTNode | str:
    pairs = (node.left, node.right), (node.right, node.left)
    function = _IN_SUPPORT.get(type(node.operator))
    if function and (promotion.depends_on_ranks(context, node) or widths.divides_unseen_int64(context, node)):
        sides = (operand_for(context, node, *pair, promotes=False).with_changes(lpar=(), rpar=()) for pair in pairs)
        return f"{context.support}.{function}({', '.join(map(code_of, sides))})"
    is_power = _has_exponent_with_edges(context, node)
    left, right = (operand_for(context, node, *pair, promotes=not is_power) for pair in pairs)
    result = autocast.cast_operands(context, node, node.with_changes(left=left, right=right))
    if isinstance(result, cst.BinaryOperation) and is_power:
        operands = (code_of(operand.with_changes(lpar=(), rpar=())) for operand in (result.left, result.right))
        return f"{context.support}.power({', '.join(operands)})"
    divides = isinstance(node.operator, cst.Divide)
    if divides and widths.gives_float64_by_accident(context, node, [node.left, node.right]):
        return f"{context.support}.single({code_of(result.with_changes(lpar=(), rpar=()))})"
    if promotion.gives_weak_float(context, node):
        return f"{context.support}.strong({code_of(result.with_changes(lpar=(), rpar=()))})"
    return result


def _has_exponent_with_edges(context: Context, node: cst.BinaryOperation) -> bool:
    """JAX differs at `0 ** 0` and for integers, but not in `theta ** (positions / size)`."""
    if not isinstance(node.operator, cst.Power) or tag.TENSOR not in context.values.of(node.right):
        return False
    return tag.TENSOR in context.values.of(node.left) or not floating.is_always_floating(context, node.right)


def rewrite_unary(context: Context, node: cst.UnaryOperation) -> cst.CSTNode:
    operand = context.array_node(node.expression)
    if context.overflow.grows(node) and not context.overflow.grows(node.expression):
        operand = cst.parse_expression(f"{context.support}.wide({code_of(operand.with_changes(lpar=(), rpar=()))})")
    return node.with_changes(expression=operand)


def rewrite_comparison(context: Context, node: cst.Comparison) -> cst.CSTNode | None:
    match node:
        case cst.Comparison(
            left=cst.SimpleString() as member,
            comparisons=[cst.ComparisonTarget(cst.In(), cst.Call(func=cst.Name(value="dir"), args=[holder]))],
        ) if namespace := context.torch_name(holder.value):
            return cst.Name(str(table.is_known(f"{namespace}.{member.evaluated_value!s}")))
    if dtype_test := widths.dtype_test(context, node):
        return dtype_test
    if any(isinstance(target.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn) for target in node.comparisons):
        return None
    others = [
        target.with_changes(comparator=operand_for(context, node, target.comparator, node.left))
        for target in node.comparisons
    ]
    left = operand_for(context, node, node.left, node.comparisons[0].comparator)
    return node.with_changes(left=left, comparisons=others)
