"""Where PyTorch and JAX would give an operation's result different dtypes."""

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import operands

_SCALAR_RANK = f"{tag.RANK}0"
_SET_A_DTYPE = frozenset("float half bfloat16 zeros ones full eye rand randn tensor linspace".split())
_FULL_REDUCTIONS = frozenset("sum mean max min norm std var".split())
_INVERTED_MASK = m.BinaryOperation(left=m.Float("1.0") | m.Float("1."), operator=m.Subtract())
_CAST_TO_FLOAT = m.Call(func=m.Attribute(attr=m.Name("float")))


def dtypes_of(tags: Tags) -> set[str]:
    """Return PyTorch's names for the dtypes that were observed, such as "bfloat16"."""
    return tag.tag_values(tags, tag.ELEMENT_TYPE)


def may_widen(context: Context, tensor: cst.BaseExpression, operand: cst.BaseExpression) -> bool:
    """Return whether `tensor += operand` may give another dtype than that of `tensor`, which PyTorch keeps."""
    own, tags = context.values.of(tensor), context.values.of(operand)
    if tag.TENSOR not in own or own & {tag.INT, tag.FLOAT}:  # A sum that starts as a Python number.
        return False
    if not tags & {tag.TENSOR, tag.NUMPY} or tag.BOOLEAN in tags:
        return False
    if tag.FLOATING in own and tag.INTEGRAL in tags and tag.FLOATING not in tags:
        return False
    has_run = context.values.observed(operand) and context.values.observed(tensor)
    if not has_run or dtypes_of(tags) != dtypes_of(own) or context.autocast_devices:
        return True
    return _has_own_dtype(context, operand)


def _has_own_dtype(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether the value comes from a weight, a conversion or a new tensor, and so need not follow the dtype of
    the input.
    """
    for found in m.findall(node, m.Attribute()):
        part = cst.ensure_type(found, cst.Attribute)
        is_state = context.values.is_tensor(part) and tag.MODULE in context.values.of(part.value)
        if is_state or part.attr.value in _SET_A_DTYPE:
            return True
    return False


def _is_scalar_beside(context: Context, operand: cst.BaseExpression, other: cst.BaseExpression) -> bool:
    """Return whether `operand` is a 0-d tensor that must leave the result's dtype to `other`, as in PyTorch."""
    own, others = context.values.of(operand), context.values.of(other)
    if not _has_no_axes(context, operand) or tag.TENSOR not in others or _has_no_axes(context, other):
        return False
    if tag.BOOLEAN in own or (tag.FLOATING in own and others & {tag.INTEGRAL, tag.BOOLEAN}):
        return False
    if tag.INTEGRAL in own and others & {tag.FLOATING, tag.BOOLEAN}:
        return False
    if dtypes_of(others) & {"float64", "complex128"} or tag.PAST_32_BITS in own:
        return False
    if dtypes_of(own) != dtypes_of(others) or m.findall(operand, m.Attribute(attr=m.Name("float"))):
        return True
    # A float that is computed from the other operand has its dtype for every caller.
    return tag.INTEGRAL not in own and not _tensors_in(context, operand) <= _tensors_in(context, other)


def _has_no_axes(context: Context, node: cst.BaseExpression, visited: tuple[cst.CSTNode, ...] = ()) -> bool:
    """Return whether the tensor is 0-d: as observed, or else by how it is made, here or in the constructor."""
    if observed := context.values.observed(node):
        return _SCALAR_RANK in observed
    scope = context.file.scope_of[node]
    match node:
        case cst.Attribute(value=base, attr=attr) if scope.owner and scope.is_self(base):
            made = (value for value in scope.owner.attributes.get(attr.value, ()) if isinstance(value, cst.Call))
            return any(_has_no_axes(context, value, (*visited, value)) for value in made if value not in visited)
        case cst.Call(func=cst.Attribute(attr=cst.Name(value="register_buffer")), args=[_, data, *_]):
            return _has_no_axes(context, data.value, visited)
        case cst.Call(func=cst.Attribute(value=receiver, attr=method), args=[]) if context.values.is_tensor(node):
            return method.value in _FULL_REDUCTIONS or _has_no_axes(context, receiver, visited)
        case cst.Call(func=function, args=[data, *_]):
            if context.torch_name(function) == "nn.Parameter":
                return _has_no_axes(context, data.value, visited)
            is_number = bool(context.values.of(data.value) & {tag.INT, tag.FLOAT})
            return is_number and context.torch_name(function) in ("torch.tensor", "torch.scalar_tensor")
    return False


def _tensors_in(context: Context, node: cst.BaseExpression) -> set[str]:
    """Return the code of the tensors that the value is computed from. One made of none is a source of its own."""
    parts = (part for part in m.findall(node, m.Name() | m.Attribute()) if not _is_label(context, part))
    tensors = (part for part in parts if part not in context.file.stores and context.values.is_tensor(part))
    return {code_of(part) for part in tensors} or {str(id(node))}


def _is_label(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the node is the name after a dot, or that of a keyword."""
    parent = context.parent(node)
    return node is getattr(parent, "attr", None) or node is getattr(parent, "keyword", None)


def weakened(context: Context, operand: cst.BaseExpression, other: cst.BaseExpression, code: str) -> str:
    """Return `code`, which is that of `operand`, weakly typed if PyTorch takes the result's dtype from `other`."""
    tags = context.values.of(operand)
    if not context.values.is_tensor(other):
        return code
    is_numpy_scalar = tag.NUMPY_SCALAR in tags or (tags == {tag.NUMPY} and not context.values.observed(operand))
    if is_numpy_scalar and tags <= {tag.NUMPY_SCALAR, tag.FLOAT}:
        return f"float({code})"
    return f"{context.support}.weak({code})" if is_numpy_scalar or _is_scalar_beside(context, operand, other) else code


def convert_numpy_scalars(context: Context, call: cst.Call, name: str) -> None:
    """Pass NumPy's float scalars to an operator or a layer as Python's. It must run before the call is translated."""
    arguments = [argument.value for argument in call.args if not argument.star]
    for argument in arguments:
        if context.values.of(argument) == {tag.NUMPY_SCALAR, tag.FLOAT} and not name.endswith(("tensor", "Tensor")):
            context.replace(argument, f"float({context.code(argument)})")


def gives_weak_float(context: Context, node: cst.BinaryOperation) -> bool:
    """Return whether JAX would give a weakly typed float: for integers or bools with a Python float, or for bools
    divided by any number.
    """
    for tensor, number in ((node.left, node.right), (node.right, node.left)):
        tags, number_tags = context.values.of(tensor), context.values.of(number)
        if tag.TENSOR not in tags or tag.TENSOR in number_tags:
            continue
        if tag.BOOLEAN in tags and isinstance(node.operator, cst.Divide):
            return True
        if tag.FLOAT in number_tags and operands.may_hold_integers(context, tensor):
            return True
    return False


def depends_on_ranks(context: Context, node: cst.BinaryOperation) -> bool:
    """Return whether an operand may be a 0-d tensor of another dtype, so that the dtype must be chosen when the code is
    traced.
    """
    left, right = sides = node.left, node.right
    tags = context.values.of(left) | context.values.of(right)
    if tags & {tag.NUMPY, tag.NUMPY_SCALAR} or not all(_may_be_tensor(context, side) for side in sides):
        return False
    if tag.TENSOR not in tags:  # Only an idiom shows that these are tensors.
        is_masking = isinstance(node.operator, cst.Add) and m.findall(node, _INVERTED_MASK)
        return _is_in_module(context, node) and bool(is_masking or m.findall(node, _CAST_TO_FLOAT))
    if any(isinstance(side, cst.Comparison) for side in sides):
        return False
    if _is_scalar_beside(context, left, right) or _is_scalar_beside(context, right, left):
        return True
    has_one_source = _tensors_in(context, left) == _tensors_in(context, right)
    if has_one_source and not any(_has_own_dtype(context, side) for side in sides):
        return False
    if context.values.observed(node):
        return any(operands.is_external_argument(context, side) for side in sides)
    return not all(context.values.is_tensor(side) and operands.has_axes(context, side) for side in sides)


def _may_be_tensor(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether the operand may be a tensor. An attribute of unknown kind is taken for a setting."""
    if tags := context.values.of(node):
        return tag.TENSOR in tags
    match node:
        case cst.BinaryOperation(left=left, right=right):
            return _may_be_tensor(context, left) or _may_be_tensor(context, right)
        case cst.UnaryOperation(expression=base) | cst.Subscript(value=base):
            return _may_be_tensor(context, base)
    return isinstance(node, cst.Name | cst.Call)


def _is_in_module(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the node lies in a module's method, other than its constructor."""
    scope = context.file.scope_of[node]
    return scope.owner is not None and scope.name != "__init__" and context.project.is_module_class(scope.owner)
