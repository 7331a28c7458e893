"""`with` blocks and decorators that switch PyTorch's modes."""

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import autocast
from maxagent.migration.rewrite.tables import libraries

_NO_GRAD = frozenset({"torch.no_grad", "torch.inference_mode", "torch.autograd.no_grad"})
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
    return name in _NO_GRAD


def is_dropped(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether this item of a `with`, or this decorator, is left out of the new code."""
    if autocast.is_switch(context, node):
        return not context.autocast_devices
    return is_no_grad(context, node) or _switch_name(context, node) in _WITHOUT_EFFECT


def stops_gradient(context: Context, node: cst.CSTNode) -> bool:
    """Return whether `node` lies in a `with torch.no_grad()` that a gradient could otherwise flow through."""
    scope = context.file.scope_of[node]
    if not scope.is_function or scope.name == "__init__":
        return False
    return bool(no_grad_blocks(context, node))


def no_grad_blocks(context: Context, node: cst.CSTNode) -> list[cst.With]:
    """Return the `with torch.no_grad()` blocks around the node."""
    blocks = (ancestor for ancestor in context.file.ancestors(node) if isinstance(ancestor, cst.With))
    return [block for block in blocks if any(is_no_grad(context, item.item) for item in block.items)]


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
