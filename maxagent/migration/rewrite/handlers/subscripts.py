"""Reading and replacing the elements of a tensor that an index picks."""

import enum

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.analysis.syntax import code_of, has_array_index, index_values
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.handlers.one_rank import rank_variable
from maxagent.migration.rewrite.handlers.references import indices_of_extreme, is_in_annotation


class _Part(enum.Enum):
    """What stands between two commas of an index."""

    IN_RANGE = enum.auto()  # A slice, `None`, `...`, or the first or last position.
    INTEGER = enum.auto()
    MASK = enum.auto()
    POSITIONS = enum.auto()  # A tensor of integers.
    OTHER = enum.auto()


def _part(context: Context, element: cst.SubscriptElement) -> _Part:
    """Classify one part of an index."""
    if not isinstance(element.slice, cst.Index):
        return _Part.IN_RANGE
    written, tags = code_of(element.slice.value), context.values.of(element.slice.value)
    if written in ("None", "...", "0", "-1"):
        return _Part.IN_RANGE
    if element.slice.star or written in ("True", "False"):
        return _Part.OTHER
    if tags and tags <= {tag.INT, tag.NONE}:
        return _Part.OTHER if _is_up_to_the_caller(context, element.slice.value) else _Part.INTEGER
    if tag.TENSOR not in tags or tags & {tag.INT, tag.SEQUENCE, tag.BYTES, f"{tag.RANK}0"}:
        return _Part.OTHER
    dtypes = tags & {tag.BOOLEAN, tag.INTEGRAL}
    if len(dtypes) != 1:
        return _Part.OTHER
    return _Part.MASK if tag.BOOLEAN in dtypes else _Part.POSITIONS


def _is_up_to_the_caller(context: Context, index: cst.BaseExpression) -> bool:
    """Return whether an index is an argument.

    Another caller may then pass a tensor or a list, and under jit even a number is traced.
    """
    if isinstance(index, cst.BinaryOperation):
        return _is_up_to_the_caller(context, index.left) or _is_up_to_the_caller(context, index.right)
    return _is_parameter(context, index) and context.file.scope_of[index].name != "__init__"


def _has_integer(context: Context, node: cst.Subscript) -> bool:
    indices = index_values(node)
    return any(tag.INT in context.values.of(index) for index in indices)


def _holds_floats(tags: Tags) -> bool:
    return tag.FLOATING in tags and tags.isdisjoint({tag.BOOLEAN, tag.INTEGRAL, tag.SEQUENCE, tag.NUMPY, tag.OTHER})


def _is_parameter(context: Context, node: cst.BaseExpression) -> bool:
    scope = context.file.scope_of[node]
    bindings = scope.bindings.get(node.value, ()) if isinstance(node, cst.Name) else ()
    return any(binding.how == "parameter" for binding in bindings)


def _may_index_tensor(context: Context, node: cst.Subscript) -> bool:
    """Return whether the subscript is, or may be, one of a tensor."""
    base = context.values.of(node.value) - {tag.NONE}
    indices = [context.values.of(index) for index in index_values(node)]
    if any(index == {tag.TEXT} for index in indices):
        return False
    if base or context.project.referent(context.file, node.value) or is_in_annotation(context, node):
        return tag.TENSOR in base
    # Nothing is known of what is indexed. A parameter may be anything, but `self.table[key]` is seldom a tensor.
    if _is_parameter(context, node.value) and context.project.uses_torch(context.file):
        is_key = any(index & {tag.OTHER, tag.SEQUENCE} and tag.LIST not in index for index in indices)
        return not is_key and context.file.scope_of[node].name != "__init__"  # Which is given settings.
    is_for_arrays = has_array_index(node) or any(index & {tag.TENSOR, tag.LIST} for index in indices)
    return (is_for_arrays or _gives_tensor_at_unknown_index(context, node)) and context.values.may_handle_tensors(node)


def _gives_tensor_at_unknown_index(context: Context, node: cst.Subscript) -> bool:
    """Return whether it is like `cache[layer][rows].detach()`, where the caller's `rows` may be a list."""
    member = context.parent(node)
    call = context.parent(member) if isinstance(member, cst.Attribute) else None
    gives_tensor = context.values.is_tensor(node) or (
        isinstance(call, cst.Call) and call.func is member and context.values.is_tensor_method(call)
    )
    indices = index_values(node)
    return gives_tensor and any(_is_parameter(context, index) and not context.values.of(index) for index in indices)


def rewrite_subscript(context: Context, node: cst.Subscript) -> cst.CSTNode | str | None:
    """Rewrite a read by index. It stays a subscript where JAX's means the same, and else goes through `support.at`."""
    if variable := rank_variable(context, node):
        return variable
    indices = indices_of_extreme(context, node.value, "".join(map(code_of, node.slice)))
    if context.torch_name(node.value) and is_in_annotation(context, node) and context.code(node.value) == "object":
        return "object"  # An annotation with no counterpart, which takes no parameters.
    if _may_write_unknown_array(context, node):
        context.note_gap(
            node, f"if {code_of(node.value)} is an array, this raises; assign its .at[...].set(...) instead"
        )
    if indices:
        return indices
    if not _is_read(context, node) or not _may_index_tensor(context, node):
        return None
    parts = {_part(context, element) for element in node.slice} - {_Part.IN_RANGE}
    is_mixed = len(node.slice) > 2 and _has_integer(context, node)  # PyTorch may then order the axes differently.
    if _keeps_one_end(node) or parts <= {_Part.INTEGER} or (parts == {_Part.MASK} and not is_mixed):
        return context.descend(node).with_changes(slice=tensor_index(context, node))
    index = _as_written(context, node)
    if parts == {_Part.POSITIONS} and not _has_integer(context, node) and _holds_floats(context.values.of(node.value)):
        return f"{bracketed(context.array(node.value))}.at[{index}].get(mode='fill')"
    return f"{context.support}.at({context.code(node.value)})[{index}].get()"


def _keeps_one_end(node: cst.Subscript) -> bool:
    """Return whether the index is slices around one `[0]` or `[-1]`, as in `x[:, [-1], :]`, which JAX reads alike."""
    indices = [code_of(element.slice.value) for element in node.slice if isinstance(element.slice, cst.Index)]
    return len(node.slice) > 1 and indices in (["[0]"], ["[-1]"])


def _may_write_unknown_array(context: Context, node: cst.Subscript) -> bool:
    """Return whether it assigns to an unknown container that may be an array.

    Inference left that alone, since rebinding a dictionary's or a list's name would lose the write.
    """
    if _is_read(context, node) or isinstance(context.parent(node), cst.Del) or context.values.of(node.value):
        return False
    return context.values.may_write_array(node)


def _is_read(context: Context, node: cst.CSTNode) -> bool:
    parent = context.parent(node)
    if isinstance(parent, cst.Element | cst.Tuple):
        return node not in context.file.stores and _is_read(context, parent)
    return node not in context.file.stores and node is not getattr(parent, "target", None)


def needs_range_check(context: Context) -> bool:
    """Return whether the file reads a tensor at a Python integer that may be out of range, which JAX checks only on
    request.
    """
    return any(
        isinstance(node, cst.Subscript)
        and any(_part(context, element) is _Part.INTEGER for element in node.slice)
        and _is_read(context, node)
        and _may_index_tensor(context, node)
        for node in context.file.parents
    )


def _as_written(context: Context, node: cst.Subscript) -> str:
    """Return the code of the index as PyTorch reads it, for `support.at`."""
    elements = [
        element.with_changes(slice=element.slice.with_changes(value=context.array_node(element.slice.value)))
        if isinstance(element.slice, cst.Index)
        else context.rewrite(element)
        for element in node.slice
    ]
    return "".join(map(code_of, elements))


def tensor_index(context: Context, node: cst.Subscript) -> list[cst.SubscriptElement]:
    """Return the index in a form that a JAX array takes."""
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
    """Return the code for all of `array`, the tensor that `target` indexes, after `target = value` or `target +=
    value`.
    """
    index = _as_written(context, target)
    if is_scalar and not operator and _holds_floats(context.values.of(target.value)):
        if all(_part(context, element) is _Part.IN_RANGE for element in target.slice):
            return f"{bracketed(array)}.at[{index}].set({value})"
        if _is_masked_by_itself(context, target) and _is_literal(value):
            return f"jnp.where({index}, {value}, {array})"
    if is_scalar and not operator and _is_compared_in_its_index(target) and _is_literal(value):
        return f"{context.support}.set_where({array}, {index}, {value})"
    selection = f"{context.support}.at({array})[{index}]"
    value = bracketed(value, Precedence.LAMBDA)
    if operator:
        return f"{selection}.update('{operator}=', {value})"
    return f"{selection}.set({value})"


def _is_masked_by_itself(context: Context, target: cst.Subscript) -> bool:
    """Return whether it is like `x[x < 0]`, where the mask has the array's shape whatever that is."""
    match target.slice:
        case [cst.SubscriptElement(slice=cst.Index(value=cst.Comparison(left=left, comparisons=[other])))]:
            is_number = context.values.of(other.comparator) in ({tag.INT}, {tag.FLOAT})
            return is_number and left.deep_equals(target.value)
    return False


def _is_compared_in_its_index(target: cst.Subscript) -> bool:
    """Return whether the index compares the array itself, as in `x[x < limits]`, and so is a mask of all its axes."""
    match target.slice:
        case [cst.SubscriptElement(slice=cst.Index(value=cst.Comparison(left=left, comparisons=[other])))]:
            is_elementwise = not isinstance(other.operator, cst.In | cst.NotIn | cst.Is | cst.IsNot)
            return is_elementwise and left.deep_equals(target.value)
    return False


def _is_literal(code: str) -> bool:
    number = code.removeprefix("-")
    return number.startswith("float(") or isinstance(cst.parse_expression(f"({number})"), cst.Integer | cst.Float)
