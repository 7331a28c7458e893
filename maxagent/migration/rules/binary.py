"""Python's operators on tensors."""

import libcst as cst

from maxagent.migration.rules import autocast, table
from maxagent.migration.rules.context import Context


def rewrite_binary(context: Context, node: cst.BinaryOperation) -> cst.CSTNode:
    left, right = context.array_node(node.left), context.array_node(node.right)
    return autocast.cast_operands(context, node, node.with_changes(left=left, right=right))


def rewrite_unary(context: Context, node: cst.UnaryOperation) -> cst.CSTNode:
    return node.with_changes(expression=context.array_node(node.expression))


def rewrite_comparison(context: Context, node: cst.Comparison) -> cst.CSTNode | None:
    match node:
        case cst.Comparison(
            left=cst.SimpleString() as member,
            comparisons=[cst.ComparisonTarget(cst.In(), cst.Call(func=cst.Name(value="dir"), args=[holder]))],
        ) if namespace := context.torch_name(holder.value):
            return cst.Name(str(table.is_known(f"{namespace}.{member.evaluated_value!s}")))
    if any(isinstance(one.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn) for one in node.comparisons):
        return None
    others = [one.with_changes(comparator=context.array_node(one.comparator)) for one in node.comparisons]
    return node.with_changes(left=context.array_node(node.left), comparisons=others)
