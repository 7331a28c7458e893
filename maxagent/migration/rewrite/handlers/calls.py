"""Calls: to PyTorch's functions, to methods of tensors and modules, and to the project's own code."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.members import UNTRANSLATED_MODULE_METHODS, is_tensor_method_name
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import keyword_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import bracketed
from maxagent.migration.rewrite.engine.whitespace import with_arguments
from maxagent.migration.rewrite.handlers import autocast, dispatch, gradients, in_place, one_rank, promotion, wide_calls
from maxagent.migration.rewrite.handlers.operators import operator_name, translate
from maxagent.migration.rewrite.handlers.views import ViewReader
from maxagent.migration.rewrite.tables import table
from maxagent.migration.rewrite.tables.constants import VALUES

_ARRAY_LIBRARIES = ("einops.", "numpy.", "opt_einsum.")
_OLD_TENSOR_CLASSES = frozenset(name for name in VALUES if name.endswith("Tensor")) - {"torch.Tensor"}


def rewrite_call(context: Context, call: cst.Call) -> cst.CSTNode | str | None:
    """Return a call's replacement, from the first of the cases below that applies to it."""
    if chosen := dispatch.by_argument(context, call) or wide_calls.search_of_unknown(context, call):
        return chosen
    if gradients.chosen_mode(context, call.func):
        return context.descend(call)
    if name := operator_name(context, call):
        if nothing := one_rank.collective(context, call, name):
            return nothing
        promotion.convert_numpy_scalars(context, call, name)
        if context.overflow.grows(call):
            wide_calls.widen_operands(context, call)
        code = _checked_copy(context, call, name) or in_place.as_expression(context, call)
        return code or wide_calls.translate_call(context, call, name)
    if plain := _built_in(context, call) or _aliased_constructor(context, call):
        return plain
    if special := _module_method(context, call) or _introspection(context, call) or dispatch.by_receiver(context, call):
        return special
    return _ordinary(context, call)


def _checked_copy(context: Context, call: cst.Call, name: str) -> str | None:
    """Return the call with a check that it copies, if a later write relies on that.

    In PyTorch it depends on a dtype or on sizes.
    """
    link = context.aliases.assumed_copy(context.file, call)
    if link is None:
        return None
    test = ViewReader(context, context.file.scope_of[call]).test_for_view(link)
    return f"{context.support}.unless_view({translate(context, call, name).code}, {test})"


def _built_in(context: Context, call: cst.Call) -> str | None:
    """Return the new code for `abs`, `int` or `float` of a tensor.

    JAX's `abs` has another gradient at zero, and JAX makes a number only of an array without axes.
    """
    match call:
        case cst.Call(func=cst.Name(value=name), args=[operand]) if not context.file.scope_of[call].find(name):
            tags = context.values.of(operand.value)
            if name == "abs" and tag.TENSOR in tags:
                return f"{context.support}.absolute({context.array(operand.value)})"
            may_have_axes = tag.tag_values(tags, tag.RANK) != {"0"} and not tags & {tag.INT, tag.FLOAT, tag.TEXT}
            if name in ("int", "float") and tag.TENSOR in tags and may_have_axes:
                return f"{name}({bracketed(context.array(operand.value))}.item())"
    return None


def _aliased_constructor(context: Context, call: cst.Call) -> str | None:
    """Return the code for `Tensor(2, 3)` or `Tensor(x.shape)`, after `Tensor = torch.FloatTensor if ... else ...`.

    The name then holds a dtype, whose call makes an array of the values that it is given.
    """
    if not call.args or any(argument.keyword or argument.star for argument in call.args):
        return None
    if len(call.args) == 1 and not context.values.of(call.args[0].value) & {tag.SIZES, tag.INT}:
        return None
    meanings = list(context.project.through_aliases(context.file, call.func))
    if not meanings or not _OLD_TENSOR_CLASSES.issuperset(meanings):
        return None
    sizes = ", ".join(context.code(argument.value) for argument in call.args)
    return f"jnp.zeros({f'({sizes})' if call.args[1:] else sizes}, {context.code(call.func)})"


def _module_method(context: Context, call: cst.Call) -> cst.CSTNode | str | None:
    """Return the translation of a call to one of `nn.Module`'s methods, or to `numel` of a shape."""
    if not isinstance(call.func, cst.Attribute) or context.project.referent(context.file, call.func):
        return None
    method, receiver = call.func.attr.value, context.values.of(call.func.value)
    if method == "numel" and tag.SEQUENCE in receiver:
        return f"math.prod({context.code(call.func.value)})"
    if tag.MODULE not in receiver or tag.TENSOR in receiver:
        return None
    if method in context.project.member_names and context.values.may_have_own(call.func.value, method):
        return None
    if method in UNTRANSLATED_MODULE_METHODS or f"Module.{method}" in table.ROWS:
        return translate(context, call, f"Module.{method}").result
    return None


def _introspection(context: Context, call: cst.Call) -> str | None:
    """Return the new code for a `hasattr`, `getattr` or `isinstance` that asks about PyTorch."""
    match call:
        case cst.Call(func=cst.Name(value=function), args=[first, second, *others]):
            namespace = context.torch_name(first.value)
        case _:
            return None
    literal = second.value.evaluated_value if isinstance(second.value, cst.SimpleString) else None
    if function == "hasattr" and namespace and literal:
        return str(table.is_known(f"{namespace}.{literal!s}"))
    if function == "getattr" and namespace in ("F", "torch") and not others:
        return f"{context.support}.activation({context.code(second.value)})"
    if function == "getattr":
        may_name_method = is_tensor_method_name(str(literal)) if literal else _is_called(context, call)
        return _method_by_name(context, call) if may_name_method else None
    is_tensor_test = function == "isinstance" and context.torch_name(second.value) == "torch.Tensor"
    if is_tensor_test and tag.VARIABLE in context.values.of(first.value):
        return f"isinstance({context.code(first.value)}, jax.Array | nnx.Variable)"
    return None


def _is_called(context: Context, node: cst.Call) -> bool:
    """Return whether this call's result is called in turn: at once, or through a name that it is assigned to."""
    match context.parent(node):
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            return any(isinstance(context.parent(read), cst.Call) for read in context.file.scope_of[node].reads[name])
    return isinstance(context.parent(node), cst.Call)


def _method_by_name(context: Context, call: cst.Call) -> str | None:
    """Return code that raises for `getattr(x, name)` if `x` is an array, whose methods differ in JAX."""
    holder, what = call.args[0].value, "a tensor's method that is looked up by name"
    tags, scope = context.values.of(holder), context.file.scope_of[call]
    if tag.TENSOR in tags:
        return context.untranslated(call, what)
    if tags or context.project.referent(context.file, holder):
        return None
    if context.code(holder) in (scope.self_name, "cls") or not context.values.may_handle_tensors(call):
        return None
    context.note_gap(call, f"if {context.code(holder)} is an array, this raises, since its methods differ in JAX")
    others = ", ".join(context.code(argument.value) for argument in call.args[1:])
    return f"getattr({context.support}.unless_array({context.code(holder)}, {what!r}), {others})"


def _ordinary(context: Context, call: cst.Call) -> cst.CSTNode:
    """Rewrite a call that no row translates: read its variables, pass the random stream, and drop `.forward`."""
    callee, referent = context.values.of(call.func), context.project.referent(context.file, call.func)
    is_torch_function = any(not name.startswith("nn.") for name in tag.tag_values(callee, tag.TORCH_NAME))
    is_array_library = isinstance(referent, str) and referent.startswith(_ARRAY_LIBRARIES)
    takes_arrays = tag.MODULE in callee or is_torch_function or is_array_library
    rewritten = context.descend(call)
    arguments = [
        new.with_changes(value=context.array_node(old.value)) if takes_arrays else new
        for old, new in zip(call.args, rewritten.args, strict=True)
    ]
    if referent in autocast.OTHER_EINSUMS:
        arguments = [
            new.with_changes(value=autocast.cast_argument(context, call, old.value, new.value))
            for old, new in zip(call.args, arguments, strict=True)
        ]
    kept = [argument for argument in arguments if not (is_torch_function and keyword_of(argument) == "inplace")]
    passed = [f"rngs={context.stream(call)}"] if context.randomness.is_passed_to(context.file, call) else []
    rewritten = with_arguments(rewritten.with_changes(args=arguments), kept, passed)
    match call.func:
        case cst.Attribute(value=base, attr=cst.Name(value="forward")) if _is_module_instance(context, base):
            return rewritten.with_changes(func=cst.parse_expression(bracketed(context.code(base))))
    return rewritten


def _is_module_instance(context: Context, node: cst.BaseExpression) -> bool:
    owner = context.file.scope_of[node].owner
    if isinstance(owner, Scope) and owner.method("__call__"):
        return False
    return tag.MODULE in context.values.of(node)
