"""Calls in code that never ran, whose meaning depends on a type that cannot be inferred. The new code asks."""

import re
from typing import NamedTuple

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis import members
from maxagent.migration.rewrite.analysis.syntax import called_name, code_of, is_call_of, keyword_of
from maxagent.migration.rewrite.analysis.uses import may_call_own
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.engine.templates import Argument, bind
from maxagent.migration.rewrite.handlers.operators import operator_name, receiver_of, translate
from maxagent.migration.rewrite.handlers.references import torch_value
from maxagent.migration.rewrite.tables import table
from maxagent.migration.rewrite.tables.constants import VALUES
from maxagent.migration.rewrite.tables.rule import Rename

_DEVICE_NAME = re.compile(r"device|\bdev\b|gpu|rank", re.IGNORECASE)
_SEPARATOR_NAME = re.compile(r"(\b|_)(sep|separator|delim|delimiter)$", re.IGNORECASE)
_OPTIMISER_NAME = re.compile(r"opt|solver", re.IGNORECASE)
_TAKE_TEXT = frozenset({"to", "type", "cuda", "norm"})
# Tensors have these, but other objects have them far more often.
_EVERYDAY_NAMES = frozenset("put resize index values indices storage compile solve adjoint fix char reinforce".split())


class _Branch(NamedTuple):
    """One arm of a conditional expression. The last arm's condition is not emitted."""

    code: str
    condition: str


def by_receiver(context: Context, call: cst.Call) -> str | None:
    """Return code that tests the receiver's type, for a method call that may be a tensor's or a module's.

    For example, `x.transpose(0, 1)` becomes `x.swapaxes(0, 1) if support.is_array(x) else x.transpose(0, 1)`.
    """
    if not isinstance(call.func, cst.Attribute) or context.project.referent(context.file, call.func):
        return None
    subject, method = call.func.value, call.func.attr.value
    tags = context.values.of_receiver(subject)
    if (tags and tag.TENSOR not in tags) or is_call_of(subject, "super"):
        return None
    if not tags and not context.values.may_handle_tensors(call):
        return None
    as_tensor = _may_be_tensor_method(context, call, method)
    as_module = (not tags or tag.MODULE in tags) and _may_be_module_method(call, method)
    if not (as_tensor or as_module):
        return None

    is_own = may_call_own(context.project, call) or method == "zero_grad"  # An optimiser has that too.
    code = context.code(subject)
    # A receiver that cannot be written twice becomes the parameter of a lambda.
    name = code if _is_cheap(subject) else context.file.scope_of[call].unused_name("value")
    arguments = "".join(code_of(context.rewrite(argument)) for argument in call.args).strip()
    as_written = f"{bracketed(name)}.{method}({arguments})"
    branches: list[_Branch] = []
    if as_tensor:
        branches.append(
            _Branch(_translated(context, call, f"Tensor.{method}", name), f"{context.support}.is_array({name})")
        )
    if is_own or not as_module:
        branches.append(_Branch(as_written, f"hasattr({name}, {method!r})"))
    if as_module:
        branches.append(_Branch(_translated(context, call, f"Module.{method}", name), ""))
    if as_tensor and branches[0].code == branches[-1].code:  # An array and a module are treated alike.
        del branches[0]

    *conditional, (result, _) = branches
    if not conditional and name != code:
        return _translated(context, call, f"Module.{method}", code) if as_module else None
    for branch, condition in reversed(conditional):
        result = f"{bracketed(branch, Precedence.OR)} if {condition} else {result}"
    return result if name == code else f"(lambda {name}: {result})({code})"


def _translated(context: Context, call: cst.Call, name: str, subject: str) -> str:
    """Return the code of the branch in which the call is the method `name` of `subject`."""
    if name == "Module.to" and (converted := _module_to(context, call, subject)):
        return converted
    if name in ("Tensor.max", "Tensor.min") and len(call.args) == 1 and _ends_with_unknown(context, call):
        return f"{context.support}.{called_name(call)}_of({subject}, {context.array(call.args[0].value)})"
    if name == "Tensor.clone" and context.writes.compares_identity:
        return f"{bracketed(subject)}.copy()"
    return translate(context, call, name, subject).code


def _is_cheap(node: cst.BaseExpression) -> bool:
    """Return whether the expression can be written twice."""
    return isinstance(node, cst.Name) or (isinstance(node, cst.Attribute) and _is_cheap(node.value))


def _fits(context: Context, call: cst.Call, name: str) -> bool:
    """Return whether the call's arguments fit the signature of any of the operator's rows."""
    arguments = [Argument("", node=call.func)]
    for given in call.args:
        arguments.append(Argument("", context.values.of(given.value), keyword_of(given), given.star, given.value))
    return any(isinstance(row, Rename) or bind(row, arguments) is not None for row in table.rows_for(name))


def _may_be_tensor_method(context: Context, call: cst.Call, method: str) -> bool:
    """Return whether the call may be one of a tensor's method that needs translating."""
    if not members.is_tensor_method_name(method) or method == "requires_grad_":
        return False
    receiver = cst.ensure_type(call.func, cst.Attribute).value
    if method in members.BUILT_IN_METHODS and not context.values.of_receiver(receiver):  # Such as `split`.
        names_separator = any(_SEPARATOR_NAME.search(code_of(argument.value)) for argument in call.args)
        has_number = any(tag.INT in context.values.of(argument.value) for argument in call.args[:1])
        if names_separator or not (has_number or context.project.uses_torch(context.file)):
            return False
    has_keywords = any(argument.keyword for argument in call.args)
    if members.is_neutral(method, len(call.args)) and not has_keywords:
        return False
    if isinstance(context.parent(call), cst.Expr) and not method.endswith("_") and method != "backward":
        return False  # The result is dropped, as that of `names.sort()` is.
    given = [context.values.of(argument.value) for argument in call.args if not argument.keyword]
    if method not in _TAKE_TEXT and any(tags and tags <= {tag.TEXT, tag.OTHER} for tags in given):
        return False
    if method in _EVERYDAY_NAMES:
        return False
    if table.rows_for(f"Tensor.{method}"):
        return _fits(context, call, f"Tensor.{method}") or any(argument.star for argument in call.args)
    return method not in context.project.member_names


def _may_be_module_method(call: cst.Call, method: str) -> bool:
    """Return whether the call may be one of a module's method that needs translating."""
    if method == "zero_grad" and _OPTIMISER_NAME.search(code_of(call.func)):
        return False
    if method in members.UNTRANSLATED_MODULE_METHODS:
        return method not in _EVERYDAY_NAMES and method != "type"
    return f"Module.{method}" in table.ROWS and (method not in ("float", "double", "half") or not call.args)


def _ends_with_unknown(context: Context, call: cst.Call) -> bool:
    """Return whether the arguments are all positional, and nothing is known of the last."""
    if not call.args or any(argument.keyword or argument.star for argument in call.args):
        return False
    return not context.values.of(call.args[-1].value) - {tag.NONE}


def by_argument(context: Context, call: cst.Call) -> str | None:
    """Return code that tests the last argument's type, for a call whose meaning depends on that.

    `torch.max(x, y)`, `torch.Tensor(y)` and `model.to(y)` each do one of several things, by what `y` is.
    """
    if not _ends_with_unknown(context, call):
        return None
    name, receiver = operator_name(context, call), receiver_of(context, call)
    operands = [*([receiver] if receiver else []), *(argument.value for argument in call.args)]
    if name in ("torch.max", "torch.min", "Tensor.max", "Tensor.min") and len(operands) == 2:
        extreme = "max" if name.endswith("max") else "min"
        return f"{context.support}.{extreme}_of({', '.join(map(context.array, operands))})"
    if name == "Tensor.new" and len(operands) == 2:
        return f"{context.support}.new_array({context.code(operands[1])}, {bracketed(context.code(operands[0]))}.dtype)"
    if name and name.endswith("Tensor") and name in VALUES and len(operands) == 1:
        dtype = "jnp.float32" if name == "torch.Tensor" else torch_value(context, call.func, name)
        return f"{context.support}.new_array({context.code(operands[0])}, {dtype})"
    match call.func:
        case cst.Attribute(value=model, attr=cst.Name(value="to")) if not name:
            if tag.MODULE in context.values.of(model) and not context.values.may_have_own(model, "to"):
                return _module_to(context, call, context.code(model))
    return None


def _module_to(context: Context, call: cst.Call, model: str) -> str | None:
    """Return the code for `model.to(target)`, if `target` is unknown and is not named like a device."""
    if len(call.args) != 1 or not _ends_with_unknown(context, call) or _DEVICE_NAME.search(code_of(call.args[0])):
        return None
    return f"{context.support}.module_to({model}, {context.code(call.args[0].value)})"
