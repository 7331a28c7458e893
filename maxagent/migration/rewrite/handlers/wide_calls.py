"""Calls of PyTorch's operators that need 64 bits, or that JAX refuses for 64-bit arrays outside its 64-bit mode."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.integers.operations import ACCUMULATING_CALLS
from maxagent.migration.rewrite.analysis.syntax import bare_code, called_name
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import widths
from maxagent.migration.rewrite.handlers.operators import receiver_of, translate
from maxagent.migration.rewrite.handlers.promotion import dtypes_of

_CONVERSIONS = frozenset("float half bfloat16 to type type_as long int".split())
# Outside its 64-bit mode, JAX rounds the Python and NumPy values that these are given.
_FROM_PYTHON_VALUES = frozenset(
    "tensor as_tensor asarray from_numpy scalar_tensor LongTensor DoubleTensor new_tensor arange linspace logspace "
    "full full_like new_full where pad rand randn rand_like randn_like".split()
)
# Outside its 64-bit mode, JAX rounds the constants in these to float32.
_HAVE_CONSTANTS = frozenset("gelu elu celu selu hardsigmoid hardswish log10".split())
# Outside its 64-bit mode, JAX refuses these for 64-bit arrays.
_SEARCHES = frozenset("argmax argmin max min amax amin aminmax median".split())


def widen_operands(context: Context, call: cst.Call) -> None:
    """Make the operands of a call that `grows` int64. It must run before the call is translated."""
    tensors = list(filter(context.values.is_tensor, _operands(context, call)))
    if called_name(call).endswith("_"):
        tensors = tensors[1:]  # `in_place.py` widens the tensor that is written to.
    for tensor in tensors:
        if context.overflow.grows(tensor):
            continue
        code = bare_code(context.array_node(tensor))
        if widths.starts_with_widened(context, tensor):
            continue
        if called_name(call) in ACCUMULATING_CALLS:
            context.replace(tensor, widths.wrapped(context, tensor, code, "widest"))
        elif context.overflow.may_hold_int64(tensor):
            context.replace(tensor, widths.wrapped(context, tensor, code))


def translate_call(context: Context, call: cst.Call, name: str) -> cst.CSTNode | str:
    """Return the translation of a call to the operator `name`, in 64 bits where it needs them."""
    support, operator = context.support, name.rpartition(".")[2]
    subject = receiver_of(context, call) or (call.args[0].value if call.args else None)
    if subject and _needs_64_bit_mode(context, call, name, subject):
        return _in_64_bit_mode(context, call, name, subject)

    translation = translate(context, call, name)
    result, code = translation.result, translation.code
    is_large = widths.has_large_integers(context, call)
    if operator in ("long", "LongTensor") and (is_large or context.int64.is_in_wide_region(call)):
        result = code = f"{support}.int64".join(code.rsplit("jnp.int32", 1))
    if context.int64.starts_counter(call):
        return widths.wrapped(context, call, code)
    if operator in _FROM_PYTHON_VALUES and (is_large or _makes_doubles(context, call, code)):
        return f"{support}.x64(lambda: {code})()"
    if operator not in _CONVERSIONS and widths.gives_float64_by_accident(context, call, _operands(context, call)):
        return f"{support}.single({code})"
    return result


def _needs_64_bit_mode(context: Context, call: cst.Call, name: str, subject: cst.BaseExpression) -> bool:
    """Return whether JAX would refuse the call, or round a number in it, outside its 64-bit mode."""
    values, operator = context.values, name.rpartition(".")[2]
    if operator in _HAVE_CONSTANTS and widths.is_double(context, subject):
        return True
    if operator in _CONVERSIONS or name.startswith(("nn.", "F.", "Tensor.new")):
        return False
    if not (values.is_tensor(subject) or values.is_unknown(subject)):
        return False
    is_elementwise = sum(map(values.is_tensor, _operands(context, call))) > 1  # As `torch.max(x, y)` is.
    is_search = operator in _SEARCHES and not is_elementwise
    if is_search and (widths.is_double(context, subject) or context.int64.may_be_wide(subject)):
        return True
    takes_fraction = any(tag.FLOAT in values.of(argument.value) for argument in call.args)
    return _takes_wide_numbers(context, call) or (takes_fraction and widths.is_double(context, subject))


def _in_64_bit_mode(context: Context, call: cst.Call, name: str, subject: cst.BaseExpression) -> str:
    """Return the call's code as a function of its subject, which the support library runs in 64 bits."""
    operand, parameter = context.array(subject), context.file.scope_of[call].unused_name("array")
    translation = translate(context, call, name, parameter)
    function = f"lambda {parameter}: {translation.code}"
    gives_indices_too = translation.row is not None and translation.row.returns == tag.TENSORS
    if name.endswith(("argmax", "argmin")) or (name.endswith((".max", ".min")) and gives_indices_too):
        return f"{context.support}.by_rank({function}, {operand})"
    if context.overflow.needs_64_bits(call):
        operand = f"{context.support}.wide({operand})"
    return f"{context.support}.x64({function})({operand})"


def search_of_unknown(context: Context, call: cst.Call) -> str | None:
    """Return the code for `argmax`, `max` and the like on an unknown value that may be int64, or else None.

    These methods mean the same for any array, so no rule would otherwise touch them.
    """
    method, subject = called_name(call), receiver_of(context, call)
    if subject and (method in ("argmax", "argmin") or (method in ("max", "min") and not call.args)):
        is_own = context.project.referent(context.file, call.func)
        is_array = not is_own and context.values.is_unknown(subject)
        if is_array and context.int64.may_be_wide(subject):
            return _in_64_bit_mode(context, call, f"Tensor.{method}", subject)
        if is_array and method in ("max", "min") and context.int64.is_in_project:
            return f"{context.support}.x64({context.code(call.func)})()"
    return None


def _takes_wide_numbers(context: Context, call: cst.Call) -> bool:
    """Return whether the call needs the 64-bit mode for its numbers.

    If it `grows`, its tensors have been widened, and only a large Python number still does.
    """
    if context.overflow.grows(call):
        return any(
            context.overflow.is_large(argument.value) and not context.values.is_tensor(argument.value)
            for argument in call.args
        )
    return context.overflow.is_wide_by_design(call)


def _makes_doubles(context: Context, call: cst.Call, code: str) -> bool:
    """Return whether a call that makes a tensor, whose new code is `code`, must make it in float64.

    NumPy's doubles need not be kept if they are converted at once.
    """
    parent = context.parent(call)
    is_converted = isinstance(parent, cst.Attribute) and parent.attr.value in _CONVERSIONS
    was_double = bool(dtypes_of(context.values.observed(call)) & widths.DOUBLE_DTYPES)
    return f"{context.support}.float64" in code or (was_double and not is_converted)


def _operands(context: Context, call: cst.Call) -> list[cst.BaseExpression]:
    """Return the call's receiver, if it has one, and its arguments."""
    receiver = receiver_of(context, call)
    return [*([receiver] if receiver else []), *(argument.value for argument in call.args if not argument.star)]
