"""Reading and replacing the elements of a tensor that an index picks."""

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.rules.context import Context, code_of
from maxagent.migration.rules.references import is_in_annotation, part_of_ranked
from maxagent.migration.rules.templates import bracketed

_UPDATE_METHODS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "**": "power"}


def rewrite_subscript(context: Context, node: cst.Subscript) -> cst.CSTNode | str | None:
    part = part_of_ranked(context, node.value, "".join(map(code_of, node.slice)))
    if context.torch_name(node.value) and is_in_annotation(context, node) and context.code(node.value) == "object":
        return "object"  # An annotation with no counterpart, which takes no parameters.
    if part or tag.TENSOR not in context.values.of(node.value):
        return part
    return context.descend(node).with_changes(slice=tensor_index(context, node))


def tensor_index(context: Context, node: cst.Subscript) -> list[cst.SubscriptElement]:
    elements = []
    for element in node.slice:
        if not isinstance(element.slice, cst.Index):
            elements.append(context.rewrite(element))
            continue
        tags, value = context.values.of(element.slice.value), context.array_node(element.slice.value)
        if tag.BYTES in tags:
            value = cst.parse_expression(f"{bracketed(code_of(value))}.astype(bool)")
        elif code_of(value).startswith("range("):
            value = cst.parse_expression(f"jnp.a{code_of(value)}")
        elif len(node.slice) == 1 and tag.LIST in tags:
            # JAX refuses a bare list. PyTorch reads one of numbers as positions, and any other as a tuple.
            value = cst.parse_expression(f"{'jnp.array' if tag.NUMBERS in tags else 'tuple'}({code_of(value)})")
        elements.append(element.with_changes(slice=element.slice.with_changes(value=value)))
    return elements


def updated(
    context: Context, target: cst.Subscript, array: str, value: str, operator: str = "", is_scalar: bool = False
) -> str:
    """The code for all of `array`, the tensor that `target` indexes, after `target = value` or `target += value`."""
    array, index = bracketed(array), "".join(map(code_of, tensor_index(context, target)))
    first, base = target.slice[0].slice, context.values.of(target.value)
    mask = context.values.of(first.value) if len(target.slice) == 1 and isinstance(first, cst.Index) else frozenset()
    if is_scalar and mask & {tag.BOOLEAN, tag.BYTES}:
        # Indexing by a mask has a shape that depends on the data; choosing by it does not.
        chosen = f"{array} {operator} {bracketed(value, 13)}" if operator else value
        ranks = tag.tag_values(mask, tag.RANK), tag.tag_values(base, tag.RANK)
        if ranks[0] == ranks[1] and not base & {tag.BOOLEAN, tag.INTEGRAL}:
            return f"jnp.where({index}, {chosen}, {array})"
        return f"{context.support}.masked_fill({array}, {index}, {chosen})"
    if operator and operator not in _UPDATE_METHODS:
        value, operator = f"{array}[{index}] {operator} {bracketed(value)}", ""
    return f"{array}.at[{index}].{_UPDATE_METHODS.get(operator, 'set')}({value})"
