"""Calls: to PyTorch's functions, to methods of tensors and modules, and to the project's own code."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.members import UNTRANSLATED_MODULE_METHODS, is_tensor_method_name
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.templates import bracketed
from maxagent.migration.rewrite.engine.whitespace import with_arguments
from maxagent.migration.rewrite.handlers import autocast, dispatch, in_place, promotion, widths
from maxagent.migration.rewrite.handlers.operators import operator_name, translate, translated_code
from maxagent.migration.rewrite.handlers.views import ViewReader
from maxagent.migration.rewrite.tables import table

_ARRAY_LIBRARIES = ("einops.", "numpy.", "opt_einsum.")


def rewrite_call(context: Context, call: cst.Call) -> cst.CSTNode | str | None:
    if chosen := dispatch.by_argument(context, call) or widths.search_of_unknown(context, call):
        return chosen
    if name := operator_name(context, call):
        promotion.convert_numpy_scalars(context, call, name)
        if context.overflow.grows(call):
            widths.widen_operands(context, call)
        code = _checked_copy(context, call, name) or in_place.as_expression(context, call)
        return code or widths.translate_call(context, call, name)
    if builtin := _built_in(context, call):
        return builtin
    if special := _module_method(context, call) or _introspection(context, call) or dispatch.by_receiver(context, call):
        return special
    return _ordinary(context, call)


def _checked_copy(context: Context, call: cst.Call, name: str) -> str | None:
    """A later write relies on this call making a copy, which in PyTorch depends on a dtype or on sizes."""
    link = context.aliasing.sharing.assumed_copy(context.file, call)
    if link is None:
        return None
    test = ViewReader(context, context.file.scope_of[call]).test_for_view(link)
    return f"{context.support}.unless_view({translated_code(context, call, name)}, {test})"


def _built_in(context: Context, call: cst.Call) -> str | None:
    """`abs` has another gradient at zero, and JAX makes a number only of an array without axes."""
    match call:
        case cst.Call(func=cst.Name(value=name), args=[operand]) if not context.file.scope_of[call].find(name):
            tags = context.values.of(operand.value)
            if name == "abs" and tag.TENSOR in tags:
                return f"{context.support}.absolute({context.array(operand.value)})"
            may_have_axes = tag.tag_values(tags, tag.RANK) != {"0"} and not tags & {tag.INT, tag.FLOAT, tag.TEXT}
            if name in ("int", "float") and tag.TENSOR in tags and may_have_axes:
                return f"{name}({bracketed(context.array(operand.value))}.item())"
    return None


def _module_method(context: Context, call: cst.Call) -> cst.CSTNode | str | None:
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
        return translate(context, call, f"Module.{method}")
    return None


def _introspection(context: Context, call: cst.Call) -> str | None:
    """`hasattr`, `getattr` and `isinstance` with PyTorch as their subject."""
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
    if function == "getattr" and (is_tensor_method_name(str(literal)) if literal else _is_called(context, call)):
        return _method_by_name(context, call)
    is_tensor_test = function == "isinstance" and context.torch_name(second.value) == "torch.Tensor"
    if is_tensor_test and tag.VARIABLE in context.values.of(first.value):
        return f"isinstance({context.code(first.value)}, jax.Array | nnx.Variable)"
    return None


def _is_called(context: Context, node: cst.Call) -> bool:
    """At once, or through a name that it is assigned to."""
    match context.parent(node):
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            return any(isinstance(context.parent(read), cst.Call) for read in context.file.scope_of[node].reads[name])
    return isinstance(context.parent(node), cst.Call)


def _method_by_name(context: Context, call: cst.Call) -> str | None:
    holder, what = call.args[0].value, "a tensor's method that is looked up by name"
    tags, scope = context.values.of(holder), context.file.scope_of[call]
    if tag.TENSOR in tags:
        return context.untranslated(call, what)
    is_known = (
        tags or context.project.referent(context.file, holder) or context.code(holder) in (scope.self_name, "cls")
    )
    if is_known or not context.values.may_handle_tensors(call):
        return None
    context.note_gap(call, f"if {context.code(holder)} is an array, this raises, since its methods differ in JAX")
    others = ", ".join(context.code(argument.value) for argument in call.args[1:])
    return f"getattr({context.support}.unless_array({context.code(holder)}, {what!r}), {others})"


def _ordinary(context: Context, call: cst.Call) -> cst.CSTNode:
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
    kept = [one for one in arguments if not (is_torch_function and one.keyword and one.keyword.value == "inplace")]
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
