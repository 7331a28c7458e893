"""Keeping 64 bits where the source depends on them. Elsewhere int64 becomes int32."""

import re
import struct
from collections.abc import Sequence
from typing import Any

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.scopes import Scope, called_name
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.handlers.operators import receiver_of, translate, translated_code
from maxagent.migration.rewrite.handlers.promotion import dtypes_of

_LONG = ("torch.long", "torch.int64")
_DOUBLE = m.Attribute(attr=m.Name("double") | m.Name("float64") | m.Name("DoubleTensor"))
_ACCUMULATES = m.Name("sum") | m.Name("cumsum") | m.Name("prod") | m.Name("cumprod")
_NARROW = {"uint8", "int8", "int16", "int32"}
_CONVERSIONS = frozenset("float half bfloat16 to type type_as long int".split())
_FROM_PYTHON_VALUES = frozenset(
    "tensor as_tensor asarray from_numpy scalar_tensor LongTensor DoubleTensor new_tensor arange linspace logspace "
    "full full_like new_full where pad rand randn rand_like randn_like".split()
)
_MAKE_FLOATS = frozenset(
    "div divide true_divide sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf".split()
)
_BY_VALUE: dict[type, Any] = {cst.Is: cst.Equal, cst.IsNot: cst.NotEqual}
# Outside its 64-bit mode, JAX rounds the constants in these to float32.
_HAVE_CONSTANTS = frozenset("gelu elu celu selu hardsigmoid hardswish log10".split())
# Outside its 64-bit mode, JAX refuses these for 64-bit arrays.
_SEARCHES = frozenset("argmax argmin max min amax amin aminmax median".split())


def long_dtype(context: Context, node: cst.CSTNode) -> str | None:
    if context.torch_name(node) not in _LONG:
        return None
    is_test = any(isinstance(ancestor, cst.Comparison) for ancestor in context.file.ancestors(node))
    call = next((ancestor for ancestor in context.file.ancestors(node) if isinstance(ancestor, cst.Call)), None)
    is_needed = context.overflow.is_beside_64_bits(node) or (call and _has_large_integers(context, call))
    is_needed = is_needed or (call and m.matches(call.func, m.Attribute(attr=_ACCUMULATES)))
    return f"{context.support}.int64" if is_needed and not is_test else None


def dtype_test(context: Context, node: cst.Comparison) -> cst.Comparison | None:
    """JAX's dtypes are equal without being the same object, and what was int64 may have either width."""
    if len(node.comparisons) != 1:
        return None
    (target,) = node.comparisons
    sides = node.left, target.comparator
    is_constant = [bool(context.torch_name(side)) or isinstance(side, cst.Tuple | cst.List | cst.Set) for side in sides]
    if not any(_is_dtype(context, side) for side in sides) or any(m.matches(side, m.Name("None")) for side in sides):
        return None
    names_long = any(context.torch_name(part) in _LONG for part in m.findall(node, m.Attribute() | m.Name()))
    compares_arrays = not any(is_constant) and any(
        isinstance(side, cst.Attribute) and context.overflow.may_be_wide(side.value) for side in sides
    )
    may_differ = compares_arrays or (names_long and context.overflow.is_in_project)
    left, right = (
        cst.parse_expression(f"{context.support}.usual_width({context.code(side)})")
        if may_differ and not constant
        else context.rewrite(side)
        for side, constant in zip(sides, is_constant, strict=True)
    )
    operator = _BY_VALUE.get(type(target.operator), lambda: target.operator)()
    return node.with_changes(left=left, comparisons=[target.with_changes(operator=operator, comparator=right)])


def _is_dtype(context: Context, node: cst.BaseExpression) -> bool:
    is_of_tensor = m.matches(node, m.Attribute(attr=m.Name("dtype"))) and tag.TENSOR in context.values.of(node.value)  # type: ignore[attr-defined]
    return is_of_tensor or tag.DTYPE in context.values.of(node) or context.torch_name(node) in _LONG


def _has_large_integers(context: Context, call: cst.Call) -> bool:
    is_large = any(map(context.overflow.is_large, [call, *(argument.value for argument in call.args)]))
    return is_large and not context.values.of(call) & {tag.FLOATING, tag.BOOLEAN, tag.INT, tag.OTHER}


def _is_double(context: Context, node: cst.CSTNode) -> bool:
    if observed := context.values.observed(node):
        return bool(dtypes_of(observed) & {"float64", "complex128"})
    definitions = context.overflow.definitions(node) or [node]
    return tag.TENSOR in context.values.of(node) and any(m.findall(found, _DOUBLE) for found in definitions)


def _may_be_wide(context: Context, node: cst.CSTNode) -> bool:
    return _is_double(context, node) or context.overflow.may_be_wide(node)


def _fits_float32(code: str) -> bool:
    try:
        return struct.unpack("f", struct.pack("f", float(code)))[0] == float(code)
    except (ValueError, OverflowError):
        return False


def widened(context: Context, operation: cst.CSTNode, operand: cst.CSTNode, other: cst.CSTNode, code: str) -> str:
    """`code`, which is that of one operand of a binary operation, a comparison or an augmented assignment."""
    tags, overflow = context.values.of(operand), context.overflow
    wide = f"{context.support}.wide({code})"
    if tag.TENSOR in tags:
        is_first = context.file.position(operand) < context.file.position(other)
        takes_its_turn = is_first or not overflow.may_hold_int64(other)
        is_scalar_beside_bytes = "0" in tag.tag_values(tags, tag.RANK) and dtypes_of(context.values.of(other)) & _NARROW
        if is_scalar_beside_bytes:  # It takes their dtype.
            return code
        is_wide = overflow.grows(operand) or (
            isinstance(operand, cst.BinaryOperation) and overflow.needs_64_bits(operand)
        )
        return wide if takes_its_turn and not is_wide and overflow.needs_64_bits(operation) else code
    if tag.TENSOR not in context.values.of(other):
        return code
    is_rounded = overflow.is_large(operand) or (tag.FLOAT in tags and not _fits_float32(code))
    if is_rounded and _is_double(context, other):
        return f"{context.support}.double({code})"
    if not overflow.is_large(operand):
        return code
    divides = isinstance(getattr(operation, "operator", None), cst.Divide | cst.DivideAssign)
    return f"float({code})" if tag.FLOATING in context.values.of(other) or divides else wide


def gives_float64_by_accident(context: Context, node: cst.CSTNode, operands: Sequence[cst.BaseExpression]) -> bool:
    """From int64, PyTorch computes float32 and JAX float64."""
    wide = list(filter(context.overflow.may_be_wide, operands))
    if not wide or any(_is_double(context, operand) for operand in operands):
        return False
    if observed := dtypes_of(context.values.observed(node)):
        has_floats = any("int64" not in dtypes_of(context.values.observed(one)) for one in _tensors(context, operands))
        return "float32" in observed and not has_floats
    makes_floats = isinstance(node, cst.Call) and called_name(node) in _MAKE_FLOATS
    return makes_floats and any(context.overflow.is_surely_integral(operand) for operand in wide)


def _tensors(context: Context, operands: Sequence[cst.BaseExpression]) -> list[cst.BaseExpression]:
    return [operand for operand in operands if tag.TENSOR in context.values.of(operand)]


def _operands(context: Context, call: cst.Call) -> list[cst.BaseExpression]:
    receiver = receiver_of(context, call)
    return [*([receiver] if receiver else []), *(argument.value for argument in call.args if not argument.star)]


def divides_unseen_int64(context: Context, node: cst.BinaryOperation) -> bool:
    """In code that never ran, where only the dtype at trace time can tell."""
    if not isinstance(node.operator, cst.Divide) or context.values.observed(node):
        return False
    return any(map(context.overflow.may_be_wide, (node.left, node.right)))


def widen_operands(context: Context, call: cst.Call) -> None:
    """Call it before a call that `grows` is rewritten. What is written in place is left to `in_place`."""
    tensors = _tensors(context, _operands(context, call))
    for tensor in tensors[called_name(call).endswith("_") :]:
        if context.overflow.grows(tensor) or context.array(tensor).startswith(f"{context.support}.wide"):
            continue
        if context.overflow.accumulates(call):
            context.replace(tensor, f"{context.support}.widest({_bare(context, tensor)})")
        elif context.overflow.may_hold_int64(tensor):
            context.replace(tensor, f"{context.support}.wide({_bare(context, tensor)})")


def _bare(context: Context, node: cst.BaseExpression) -> str:
    return code_of(context.array_node(node).with_changes(lpar=(), rpar=()))


def translate_call(context: Context, call: cst.Call, name: str) -> cst.CSTNode | str:
    """`translate`, in 64 bits where the call needs them."""
    support, overflow, short = context.support, context.overflow, name.rpartition(".")[2]
    subject = receiver_of(context, call) or (call.args[0].value if call.args else None)
    operands = _operands(context, call)
    computes = short not in _CONVERSIONS and not name.startswith(("nn.", "F.", "Tensor.new"))
    if subject and computes and (tag.TENSOR in context.values.of(subject) or overflow.is_unknown(subject)):
        is_elementwise = len(_tensors(context, operands)) > 1
        is_search = short in _SEARCHES and not is_elementwise and _may_be_wide(context, subject)
        takes_fraction = any(tag.FLOAT in context.values.of(argument.value) for argument in call.args)
        if is_search or _takes_wide_numbers(context, call) or (takes_fraction and _is_double(context, subject)):
            return _in_64_bit_mode(context, call, name, subject)

    if subject and short in _HAVE_CONSTANTS and _is_double(context, subject):
        return _in_64_bit_mode(context, call, name, subject)

    result = translate(context, call, name)
    code = result if isinstance(result, str) else code_of(result)
    is_large = _has_large_integers(context, call)
    if short in ("long", "LongTensor") and (is_large or overflow.is_beside_64_bits(call)):
        result = code = f"{support}.int64".join(code.rsplit("jnp.int32", 1))
    if overflow.starts_counter(call):
        return f"{support}.wide({code})"
    if short in _FROM_PYTHON_VALUES and (is_large or _makes_doubles(context, call, code)):
        return f"{support}.x64(lambda: {code})()"
    if short not in _CONVERSIONS and gives_float64_by_accident(context, call, operands):
        return f"{support}.single({code})"
    return result


def search_of_unknown(context: Context, call: cst.Call) -> str | None:
    """These mean the same for any array, and are otherwise left as they are."""
    method, subject = called_name(call), receiver_of(context, call)
    if subject and (method in ("argmax", "argmin") or (method in ("max", "min") and not call.args)):
        is_own = context.project.referent(context.file, call.func)
        is_array = not is_own and context.overflow.is_unknown(subject)
        if is_array and context.overflow.may_be_wide(subject):
            return _in_64_bit_mode(context, call, f"Tensor.{method}", subject)
        if is_array and method in ("max", "min") and context.overflow.is_in_project:
            return f"{context.support}.x64({context.code(call.func)})()"
    return None


def _takes_wide_numbers(context: Context, call: cst.Call) -> bool:
    """Where the operands that grow have been widened, only a number in the call needs JAX's 64-bit mode."""
    if context.overflow.grows(call):
        return any(
            context.overflow.is_large(argument.value) and tag.TENSOR not in context.values.of(argument.value)
            for argument in call.args
        )
    return context.overflow.is_wide_by_design(call)


def _makes_doubles(context: Context, call: cst.Call, code: str) -> bool:
    """NumPy's doubles need not be kept if they are converted at once."""
    parent = context.parent(call)
    is_converted = isinstance(parent, cst.Attribute) and parent.attr.value in _CONVERSIONS
    was_double = bool(dtypes_of(context.values.observed(call)) & {"float64", "complex128"})
    return f"{context.support}.float64" in code or (was_double and not is_converted)


def _in_64_bit_mode(context: Context, call: cst.Call, name: str, subject: cst.BaseExpression) -> str:
    operand, parameter = context.array(subject), context.file.scope_of[call].unused_name("array")
    code = translated_code(context, call, name, parameter)
    if name.endswith(("argmax", "argmin")) or re.search(r"\b(max|min)_along\(", code):
        return f"{context.support}.by_rank(lambda {parameter}: {code}, {operand})"
    if context.overflow.needs_64_bits(call):
        operand = f"{context.support}.wide({operand})"
    return f"{context.support}.x64(lambda {parameter}: {code})({operand})"


def opening_lines(context: Context, function: Scope) -> list[str]:
    """Integers past 32 bits must come into a model as int64, which JAX makes only on request."""
    lines = []
    for name, bindings in function.bindings.items() if function.name == "forward" else ():
        reads = sorted(function.reads[name], key=context.file.position)
        seen = context.values.observed(reads[0]) if reads else frozenset()
        if (
            bindings
            and bindings[0].how == "parameter"
            and {tag.PAST_32_BITS, tag.TENSOR} <= seen
            and tag.NONE not in seen
        ):
            lines.append(f"{name} = {context.support}.wide({name})")
            advice = f"{name} holds integers past 2**31, which jit and jnp.asarray cut short; pass support.wide({name})"
            context.note_gap(cst.ensure_type(function.node, cst.FunctionDef).body, advice)
    return lines
