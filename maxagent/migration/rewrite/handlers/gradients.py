"""`with` blocks and decorators that switch PyTorch's modes."""

from collections.abc import Iterator

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import autocast
from maxagent.migration.rewrite.tables import libraries

_NO_GRAD = frozenset({"torch.no_grad", "torch.inference_mode", "torch.autograd.no_grad"})
# The support library's class for each mode, for where it is chosen at run time.
_MODES = {
    **dict.fromkeys(_NO_GRAD, "NoGrad"),
    "torch.inference_mode": "InferenceMode",
    "torch.enable_grad": "EnableGrad",
    "torch.set_grad_enabled": "SetGradEnabled",
}
# These change how PyTorch runs code, and not what it computes.
_WITHOUT_EFFECT = frozenset(
    (
        "torch.enable_grad torch.cuda.device torch.device torch.cuda.device_of torch.autograd.profiler.record_function "
        "torch.profiler.record_function torch.backends.cuda.sdp_kernel torch.backends.cudnn.flags "
        "nn.attention.sdpa_kernel torch.compile torch.jit.script torch.jit.script_method torch.jit.export "
        "torch.jit.ignore torch.jit.unused torch.fx.wrap torch.compiler.disable "
        "torch.autograd.once_differentiable plumbing.no_effect"
    ).split()
)


def _switch_name(context: Context, node: cst.BaseExpression) -> str | None:
    return context.torch_name(node.func if isinstance(node, cst.Call) else node)


def is_no_grad(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether this item of a `with`, or this decorator, switches gradients off."""
    name = _switch_name(context, node)
    if name == "torch.set_grad_enabled":
        return m.matches(node, m.Call(args=[m.Arg(m.Name("False"))]))
    if name == "torch.inference_mode" and isinstance(node, cst.Call):
        return all(m.matches(argument.value, m.Name("True")) for argument in node.args)
    return name in _NO_GRAD


def is_dropped(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether this item of a `with`, or this decorator, is left out of the new code."""
    if autocast.is_switch(context, node):
        return not context.autocast_devices
    return is_no_grad(context, node) or _switch_name(context, node) in _WITHOUT_EFFECT


def gradient_stopper(context: Context, node: cst.CSTNode) -> str | None:
    """Return the function that stops the gradient of `node`, if a `with` around it may switch one off."""
    scope = context.file.scope_of[node]
    if not scope.is_function or scope.name == "__init__":
        return None
    if no_grad_blocks(context, node):
        return "jax.lax.stop_gradient"
    if any(_may_be_mode(context, item) for _, item in _items_in_force(context, node)):
        return f"{context.support}.stop_gradient_if_disabled"
    return None


def chosen_mode(context: Context, node: cst.CSTNode) -> str | None:
    """Return the code for a name such as `torch.no_grad`, if it only ever reaches a `with` of its own function.

    Such a mode is chosen at run time, as in `context = torch.no_grad if frozen else nullcontext`.
    """
    mode = _MODES.get(context.torch_name(node) or "")
    return f"{context.support}.{mode}" if mode and _only_reaches_with(context, node, set()) else None


def _only_reaches_with(context: Context, node: cst.CSTNode, followed: set[str]) -> bool:
    match parent := context.parent(node):
        case cst.WithItem():
            return True
        case cst.Call() | cst.IfExp() if node is not getattr(parent, "test", None):
            return _only_reaches_with(context, parent, followed)
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            scope = context.file.scope_of[node]
            reads = () if name in followed else scope.reads[name]
            is_shared = any(
                other.reads.get(name) for other in context.file.scopes.values() if _sees(other, scope, name)
            )
            return not is_shared and all(_only_reaches_with(context, read, followed | {name}) for read in reads)
    return False


def _sees(other: Scope, home: Scope, name: str) -> bool:
    """Return whether `name` in another scope is the variable of `home`."""
    return other is not home and other.find(name) is home


def _may_be_mode(context: Context, node: cst.CSTNode, followed: frozenset[str] = frozenset()) -> bool:
    """Return whether this item of a `with` may be a mode that is chosen at run time."""
    if name := context.torch_name(node):
        return name in _MODES and not name.endswith("enable_grad")
    match node:
        case cst.Call(func=function):
            return _may_be_mode(context, function, followed)
        case cst.IfExp(body=first, orelse=second):
            return _may_be_mode(context, first, followed) or _may_be_mode(context, second, followed)
        case cst.Name(value=name) if name not in followed:
            bindings = context.file.scope_of[node].bindings.get(name, ())
            values = (binding.node for binding in bindings if binding.how == "value")
            return any(_may_be_mode(context, value, followed | {name}) for value in values)
    return False


def is_setting_for_a_script(context: Context, call: cst.Call) -> bool:
    """Return whether this statement is the only `torch.set_grad_enabled(...)` of a script or its `main`.

    JAX computes no gradient that is not asked for, so it needs no such setting.
    """
    scope = context.file.scope_of[call]
    settings = [other for other in scope.calls if context.torch_name(other.func) == "torch.set_grad_enabled"]
    return settings == [call] and (not scope.is_function or scope.name == "main")


def no_grad_blocks(context: Context, node: cst.CSTNode) -> list[cst.With]:
    """Return the `with torch.no_grad()` blocks that govern the node."""
    return [block for block, item in _items_in_force(context, node) if is_no_grad(context, item)]


def _items_in_force(context: Context, node: cst.CSTNode) -> Iterator[tuple[cst.With, cst.BaseExpression]]:
    """Yield each item of a `with` around the node, from the innermost to one that may switch gradients back on."""
    for block in context.file.ancestors(node):
        if isinstance(block, cst.With):
            for item in reversed(block.items):
                yield block, item.item
                if _switch_name(context, item.item) in _MODES and not is_no_grad(context, item.item):
                    return


def _caches_tensors(context: Context, function: cst.CSTNode, decorator: cst.BaseExpression) -> bool:
    """Return whether the decorator caches a function that returns tensors.

    Under jit such a cache would keep a tracer from one trace for the next, and jit makes it needless.
    """
    name = context.project.referent(context.file, decorator.func if isinstance(decorator, cst.Call) else decorator)
    if name not in ("functools.lru_cache", "functools.cache"):
        return False
    results = (cst.ensure_type(found, cst.Return).value for found in m.findall(function, m.Return()))
    return any({tag.TENSOR, tag.TENSORS} & context.values.of(result) for result in results if result)


def rewrite_decorators(context: Context, node: cst.FunctionDef | cst.ClassDef) -> list[cst.Decorator]:
    """Return the new decorators: without those that JAX does not need, and with stand-ins for unknown ones."""
    decorators = []
    for decorator in node.decorators:
        if is_no_grad(context, decorator.decorator):
            decorators.append(decorator.with_changes(decorator=cst.parse_expression(f"{context.support}.no_grad")))
        elif is_dropped(context, decorator.decorator) or _caches_tensors(context, node, decorator.decorator):
            continue
        elif autocast.is_switch(context, decorator.decorator):
            decorators.append(context.rewrite(decorator))
        elif (name := _switch_name(context, decorator.decorator)) and not libraries.is_in_support(name):
            stand_in = f"{context.untranslated(decorator.decorator, name)}.decorator"
            decorators.append(decorator.with_changes(decorator=cst.parse_expression(stand_in)))
        else:
            decorators.append(context.rewrite(decorator))
    return decorators
