"""Operands and dtypes that keep their 64 bits, where the source depends on them. Elsewhere int64 becomes int32.

`analysis/integers/` finds those places, and `wide_calls.py` does for calls what this module does for operators.
"""

import struct
from collections.abc import Sequence
from typing import Any, Literal

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.integers.operations import ACCUMULATING_CALLS
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import called_name
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers.promotion import dtypes_of

DOUBLE_DTYPES = frozenset({"float64", "complex128"})
_LONG = ("torch.long", "torch.int64")
_DOUBLE = m.Attribute(attr=m.Name("double") | m.Name("float64") | m.Name("DoubleTensor"))
_NARROW = {"uint8", "int8", "int16", "int32"}
_MAKE_FLOATS = frozenset(
    "div divide true_divide sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf".split()
)
_BY_VALUE: dict[type, Any] = {cst.Is: cst.Equal, cst.IsNot: cst.NotEqual}


def long_dtype(context: Context, node: cst.CSTNode) -> str | None:
    """Return `support.int64` for a `torch.long` that must keep its 64 bits, and None for any other node."""
    if context.torch_name(node) not in _LONG:
        return None
    ancestors = list(context.file.ancestors(node))
    if any(isinstance(ancestor, cst.Comparison) for ancestor in ancestors):
        return None  # `dtype_test` compares dtypes at their usual width.
    call = next((ancestor for ancestor in ancestors if isinstance(ancestor, cst.Call)), None)
    is_needed = context.int64.is_in_wide_region(node)
    if call and not is_needed:
        accumulates = isinstance(call.func, cst.Attribute) and called_name(call) in ACCUMULATING_CALLS
        is_needed = accumulates or has_large_integers(context, call)
    return f"{context.support}.int64" if is_needed else None


def dtype_test(context: Context, node: cst.Comparison) -> cst.Comparison | None:
    """Return the new form of a comparison of dtypes, or None for any other comparison.

    JAX's dtypes are equal without being the same object, and what was int64 may have either width.
    """
    if len(node.comparisons) != 1:
        return None
    (target,) = node.comparisons
    sides = node.left, target.comparator
    is_constant = [bool(context.torch_name(side)) or isinstance(side, cst.Tuple | cst.List | cst.Set) for side in sides]
    if not any(_is_dtype(context, side) for side in sides) or any(m.matches(side, m.Name("None")) for side in sides):
        return None
    names_long = any(context.torch_name(part) in _LONG for part in m.findall(node, m.Attribute() | m.Name()))
    compares_arrays = not any(is_constant) and any(
        isinstance(side, cst.Attribute) and context.int64.may_be_wide(side.value) for side in sides
    )
    may_differ = compares_arrays or (names_long and context.int64.is_in_project)
    left, right = (
        cst.parse_expression(f"{context.support}.usual_width({context.code(side)})")
        if may_differ and not constant
        else context.rewrite(side)
        for side, constant in zip(sides, is_constant, strict=True)
    )
    operator = _BY_VALUE.get(type(target.operator), lambda: target.operator)()
    return node.with_changes(left=left, comparisons=[target.with_changes(operator=operator, comparator=right)])


def _is_dtype(context: Context, node: cst.BaseExpression) -> bool:
    if isinstance(node, cst.Attribute) and node.attr.value == "dtype" and context.values.is_tensor(node.value):
        return True
    return tag.DTYPE in context.values.of(node) or context.torch_name(node) in _LONG


def has_large_integers(context: Context, call: cst.Call) -> bool:
    """Return whether a call that may give integers takes or gives one past 32 bits."""
    is_large = any(map(context.overflow.is_large, [call, *(argument.value for argument in call.args)]))
    return is_large and not context.values.of(call) & {tag.FLOATING, tag.BOOLEAN, tag.INT, tag.OTHER}


def is_double(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the value is a tensor of doubles: as observed, or else since its source names that dtype."""
    if observed := context.values.observed(node):
        return bool(dtypes_of(observed) & DOUBLE_DTYPES)
    assigned = context.file.scope_of[node].assigned_values(node) or [node]
    return context.values.is_tensor(node) and any(m.findall(found, _DOUBLE) for found in assigned)


def _fits_float32(code: str) -> bool:
    try:
        return struct.unpack("f", struct.pack("f", float(code)))[0] == float(code)
    except (ValueError, OverflowError):
        return False


def wrapped(
    context: Context, operand: cst.CSTNode, code: str, function: Literal["wide", "widest", "wide_if_array"] = "wide"
) -> str:
    """Return `code`, which is that of `operand`, converted to int64, and record that it has been."""
    context.widened.add(operand)
    return f"{context.support}.{function}({code})"


def starts_with_widened(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether the rewritten node is a widened operand, or an unbracketed chain of operators that begins so."""
    while node not in context.widened and isinstance(node, cst.BinaryOperation) and not node.lpar:
        node = node.left
    return node in context.widened


def widened(context: Context, operation: cst.CSTNode, operand: cst.CSTNode, other: cst.CSTNode, code: str) -> str:
    """Return `code`, which is that of `operand`, in 64 bits if its operation with `other` needs that.

    The operation is a binary one, a comparison or an augmented assignment.
    """
    values, overflow = context.values, context.overflow
    if values.is_tensor(operand):
        return wrapped(context, operand, code) if _is_tensor_to_widen(context, operation, operand, other) else code
    if not values.is_tensor(other):
        return code
    is_large = overflow.is_large(operand)
    would_be_rounded = is_large or (tag.FLOAT in values.of(operand) and not _fits_float32(code))
    if would_be_rounded and is_double(context, other):
        return f"{context.support}.double({code})"
    if not is_large:
        return code
    divides = isinstance(getattr(operation, "operator", None), cst.Divide | cst.DivideAssign)
    return f"float({code})" if divides or tag.FLOATING in values.of(other) else wrapped(context, operand, code)


def _is_tensor_to_widen(context: Context, operation: cst.CSTNode, tensor: cst.CSTNode, other: cst.CSTNode) -> bool:
    """Return whether to widen this operand. One is enough, so it is the first that may hold int64."""
    overflow = context.overflow
    is_scalar = "0" in tag.tag_values(context.values.of(tensor), tag.RANK)
    if is_scalar and dtypes_of(context.values.of(other)) & _NARROW:
        return False  # It takes the other's dtype.
    is_second = context.file.position(tensor) >= context.file.position(other)
    if is_second and overflow.may_hold_int64(other):
        return False
    is_wide = overflow.grows(tensor) or (isinstance(tensor, cst.BinaryOperation) and overflow.needs_64_bits(tensor))
    return not is_wide and overflow.needs_64_bits(operation)


def gives_float64_by_accident(context: Context, node: cst.CSTNode, operands: Sequence[cst.BaseExpression]) -> bool:
    """Return whether the operation makes floats of int64, which gives float32 in PyTorch and float64 in JAX."""
    wide = list(filter(context.int64.may_be_wide, operands))
    if not wide or any(is_double(context, operand) for operand in operands):
        return False
    if observed := dtypes_of(context.values.observed(node)):
        tensors = filter(context.values.is_tensor, operands)
        has_floats = any("int64" not in dtypes_of(context.values.observed(tensor)) for tensor in tensors)
        return "float32" in observed and not has_floats
    makes_floats = isinstance(node, cst.Call) and called_name(node) in _MAKE_FLOATS
    return makes_floats and any(context.overflow.is_surely_integral(operand) for operand in wide)


def divides_unseen_int64(context: Context, node: cst.BinaryOperation) -> bool:
    """Return whether a division that never ran may be of int64, so that only tracing can tell its dtype."""
    if not isinstance(node.operator, cst.Divide) or context.values.observed(node):
        return False
    return any(map(context.int64.may_be_wide, (node.left, node.right)))


def opening_lines(context: Context, function: Scope) -> list[str]:
    """Return the lines that widen each input of a `forward` that was seen to hold integers past 32 bits."""
    if function.name != "forward":
        return []
    lines = []
    for name, bindings in function.bindings.items():
        first_read = min(function.reads[name], key=context.file.position, default=None)
        if first_read is None or not bindings or bindings[0].how != "parameter":
            continue
        seen = context.values.observed(first_read)
        if {tag.PAST_32_BITS, tag.TENSOR} <= seen and tag.NONE not in seen:
            lines.append(f"{name} = {context.support}.wide({name})")
            advice = f"{name} holds integers past 2**31, which jit and jnp.asarray cut short; pass support.wide({name})"
            context.note_gap(cst.ensure_type(function.node, cst.FunctionDef).body, advice)
    return lines
