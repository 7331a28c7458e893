"""The casts that autocast adds to the operators of a project that switches it on. `tables/autocast.py` lists them."""

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import code_of, has_keyword, keyword_of, without_brackets
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.tables.autocast import (
    CASTS,
    CPU,
    CUDA,
    FUNCTION_DECORATORS,
    ONE_DEVICE,
    OTHER_EINSUMS,
    REGIONS,
    TO_FLOAT32,
    WHEN_NEVER_ON,
    WITH_SEVERAL_OPERANDS,
    Cast,
)

_BOTH_DEVICES = frozenset({CPU, CUDA})


_NUMBER = m.Integer() | m.Float()
_LITERAL = _NUMBER | m.UnaryOperation(expression=_NUMBER) | m.SimpleString()


def _argument(call: cst.Call, keyword: str, position: int) -> cst.BaseExpression | None:
    """Return what a call passes for a parameter, by keyword or by position."""
    positional = [argument.value for argument in call.args if not argument.keyword and not argument.star]
    named = [argument.value for argument in call.args if keyword_of(argument) == keyword]
    return next(iter([*named, *positional[position:]]), None)


def _devices_switched_on(file: SourceFile, reference: cst.CSTNode, name: str) -> frozenset[str]:
    """Return the devices for which this one mention of autocast may switch it on."""
    call = file.parents[reference]
    devices = frozenset({ONE_DEVICE[name]}) if name in ONE_DEVICE else _BOTH_DEVICES
    if not isinstance(call, cst.Call) or call.func is not reference:
        return devices
    enabled = _argument(call, "enabled", 0 if name in ONE_DEVICE else 2)
    if enabled is not None and code_of(enabled) == "False":
        return frozenset()
    device = _argument(call, "device_type", 0)
    if isinstance(device, cst.SimpleString):
        return frozenset({CPU if device.evaluated_value == CPU else CUDA})
    return devices


def _possible_references(file: SourceFile) -> list[cst.CSTNode]:
    """Return the nodes that may refer to autocast. An import can give it any name."""
    is_imported = any(name.endswith("autocast") for name in file.imports)
    return [
        node
        for node in file.parents
        if (isinstance(node, cst.Attribute) and node.attr.value == "autocast")
        or (isinstance(node, cst.Name) and (is_imported or node.value == "autocast"))
    ]


def devices_of(project: Project) -> frozenset[str]:
    """Return the devices for which the project may switch autocast on. With none, it gets no casts."""
    devices: set[str] = set()
    for file in project.files:
        for node in _possible_references(file):
            if (name := project.torch_name(file, node) or "") in REGIONS:
                devices |= _devices_switched_on(file, node, name)
    return frozenset(devices)


def _switch_name(context: Context, node: cst.BaseExpression) -> str | None:
    function = node.func if isinstance(node, cst.Call) else node
    name = context.torch_name(function)
    if name == "plumbing.no_effect" and m.matches(function, m.Name("maybe_autocast")):
        return "torch.autocast"  # transformers' wrapper takes the same arguments.
    return name


def is_switch(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether this item of a `with`, or this decorator, is autocast's."""
    name = _switch_name(context, node)
    return name in REGIONS or name in FUNCTION_DECORATORS


def _may_run_inside(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the node may run under autocast.

    A function may be called from anywhere, but a script's top level is inside only the blocks around it.
    """
    return context.file.scope_of[node].is_function or any(
        isinstance(ancestor, cst.With) for ancestor in context.file.ancestors(node)
    )


def _may_hold_floats(context: Context, node: cst.BaseExpression) -> bool:
    tags = context.values.of(node)
    if m.matches(node, _LITERAL):
        return False
    is_integral = bool(tags & {tag.INTEGRAL, tag.BOOLEAN}) and tag.FLOATING not in tags
    return not is_integral and (not tags or bool(tags & {tag.TENSOR, tag.TENSORS, tag.VARIABLES}))


def _operator_of(context: Context, call: cst.Call) -> str:
    if context.project.referent(context.file, call.func) in OTHER_EINSUMS:
        return "einsum"
    method = call.func.attr.value if isinstance(call.func, cst.Attribute) else ""
    return (context.torch_name(call.func) or method).rpartition(".")[2]


def _is_cast_alike(context: Context, call: cst.Call, cast: Cast) -> bool:
    """Return whether `call` gets this cast itself, so that its result needs no second one."""
    if context.values.torch_callee(call) is None or has_keyword(call, "dtype"):
        return False
    return CASTS.get(_operator_of(context, call)) == cast


def _cast(context: Context, operator: str, node: cst.BaseExpression, code: cst.BaseExpression) -> cst.BaseExpression:
    """Return `code`, which replaces the operand `node`, with the operator's cast if it may need one."""
    cast, devices = CASTS.get(operator), context.autocast_devices
    if cast is None or not devices or (cast.device and cast.device not in devices):
        return code
    if not _may_run_inside(context, node) or not _may_hold_floats(context, node):
        return code
    if cast.function == TO_FLOAT32 and isinstance(node, cst.Call) and _is_cast_alike(context, node, cast):
        return code
    arguments = [cst.Arg(code if isinstance(code, cst.Tuple) else without_brackets(code))]
    if cast.device and len(devices) > 1:
        arguments.append(cst.Arg(cst.SimpleString(repr(cast.device))))
    return cst.Call(cst.Attribute(cst.Name(context.support), cst.Name(cast.function)), arguments)


def cast_argument(
    context: Context, call: cst.Call, argument: cst.BaseExpression, rewritten: cst.BaseExpression
) -> cst.BaseExpression:
    """Return `rewritten` with the cast that autocast would give this argument or receiver. In-place forms get none."""
    operator = _operator_of(context, call)
    is_method = isinstance(call.func, cst.Attribute) and not context.torch_name(call.func)
    first = call.func.value if is_method else call.args[0].value  # type: ignore[attr-defined]
    if argument is not first and operator not in WITH_SEVERAL_OPERANDS:
        return rewritten
    return _cast(context, operator, argument, rewritten)


def cast_operands(context: Context, node: cst.BinaryOperation, rewritten: cst.BinaryOperation) -> cst.BaseExpression:
    """Return `rewritten` as `@` and `**` run under autocast."""
    if isinstance(node.operator, cst.Power) and context.values.is_tensor(node.left):
        return rewritten.with_changes(left=_cast(context, "pow", node.left, rewritten.left))
    is_product = isinstance(node.operator, cst.MatrixMultiply) and _may_hold_floats(context, node.left)
    if not (is_product and context.autocast_devices and _may_run_inside(context, node)):
        return rewritten
    operands = [cst.Arg(without_brackets(operand)) for operand in (rewritten.left, rewritten.right)]
    return cst.Call(cst.Attribute(cst.Name(context.support), cst.Name("matmul")), operands)


def translate_setting(context: Context, call: cst.Call, name: str) -> cst.CSTNode | str | None:
    """Return the new code for a call that depends on whether the project switches autocast on, or else None."""
    if not context.autocast_devices:
        return WHEN_NEVER_ON.get(name)
    if name == "plumbing.no_effect" and is_switch(context, call):
        function = cst.Attribute(cst.Name(context.support), cst.Name("autocast"))
        return call.with_changes(func=function, args=[context.rewrite(argument) for argument in call.args])
    return None
