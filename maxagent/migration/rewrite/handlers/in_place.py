"""In-place writes. A variable is written through; any other array is replaced under the names that hold it."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.scope_plan import PlannedWrite
from maxagent.migration.rewrite.aliasing.state import Link
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.handlers import promotion, subscripts, wide_calls
from maxagent.migration.rewrite.handlers.gradients import no_grad_blocks
from maxagent.migration.rewrite.handlers.operators import operator_name, receiver_of, translate
from maxagent.migration.rewrite.handlers.views import ViewWriter


def without_data(context: Context, node: cst.BaseExpression) -> cst.BaseExpression:
    """Return the `p` of `p.data` or `p.detach()`, which share their memory with it."""
    match node:
        case cst.Attribute(value=base, attr=cst.Name(value="data")) if context.values.is_tensor(base):
            return without_data(context, base)
        case cst.Call(func=cst.Attribute(value=base, attr=cst.Name(value="detach"))):
            return without_data(context, base)
    return node


def _subject(context: Context, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """Return the tensor that this call changes, if it is one of PyTorch's in-place operators."""
    is_operator = isinstance(node, cst.Call) and operator_name(context, node)
    return context.aliases.in_place[context.file].subject(node) if is_operator else None


def _root(context: Context, call: cst.Call) -> cst.BaseExpression | None:
    """Return the tensor that a chain such as `x.mul_(2).add_(1)` changes."""
    node: cst.BaseExpression = call
    while subject := _subject(context, node):
        node = without_data(context, subject)
    return None if node is call else node


def value_after(context: Context, node: cst.BaseExpression) -> str:
    """Return code that computes, without writing, the value that a chain of in-place calls leaves behind."""
    subject = _subject(context, node)
    if subject is None or not isinstance(node, cst.Call):
        return context.array(node)
    before = value_after(context, without_data(context, subject))
    is_wide = context.overflow.needs_64_bits(node)
    if context.overflow.grows(node):
        wide_calls.widen_operands(context, node)
    if is_wide:
        before = f"{context.support}.wide({before})"
    translation = translate(context, node, operator_name(context, node) or "", before)
    if is_wide or (translation.row and translation.row.keeps_dtype):
        return translation.code
    # In place, the tensor keeps its dtype, which another array among the operands could otherwise change.
    operands = [argument.value for argument in node.args if argument.value is not subject]
    if any(context.values.of(operand) & {tag.TENSOR, tag.NUMPY} for operand in operands):
        original = context.code(_root(context, node) or subject)
        return f"{bracketed(translation.code)}.astype({bracketed(original)}.dtype)"
    return translation.code


def filling_call(context: Context, call: cst.Call) -> str | None:
    """Return the code for an initialiser, `copy_` or `fill_` on a variable, which sets it by itself, or else None."""
    subject, root = _subject(context, call), _root(context, call)
    if subject is None or root is None or without_data(context, subject) is not root:
        return None
    name, tags = operator_name(context, call) or "", context.values.of(root)
    if name in ("Tensor.zero_", "Tensor.fill_") and context.values.is_variable(root):
        value = context.array(call.args[0].value) if call.args else "0"
        return f"{context.support}.assign({context.code(root)}, {value})"
    if tag.PLAIN in tags or (not name.startswith(("init.", "timm.")) and tag.VARIABLE not in tags):
        return None
    translation = translate(context, call, name, context.code(root))
    return translation.code if translation.row and translation.row.writes_variable else None


def as_expression(context: Context, call: cst.Call) -> str | None:
    """Return the code for an in-place call that has no statement of its own, or None for any other call.

    Such a write is to a variable, or nothing reads the tensor again.
    """
    match call.func:
        case cst.Attribute(value=base, attr=cst.Name(value="requires_grad_")):
            if not context.values.is_variable(base):
                return context.code(base)
            arguments = ", ".join(map(context.code, [base, *(argument.value for argument in call.args)]))
            return f"{context.support}.set_trainable({arguments})"
    if operator_name(context, call) in ("Tensor.clone", "torch.clone") and context.writes.compares_identity:
        subject = receiver_of(context, call) or call.args[0].value
        return f"{bracketed(context.array(subject))}.copy()"
    root = _root(context, call)
    if root is None:
        return None
    if context.values.is_variable(root):
        return (
            filling_call(context, call)
            or f"{context.support}.assign({context.code(root)}, {value_after(context, call)})"
        )
    if isinstance(context.file.scope_of[call].node, cst.Lambda) and not _is_own_value(context, root):
        return filling_call(context, call) or f"{context.untranslated(call, 'an in-place change inside a lambda')}()"
    return value_after(context, call)


def _is_own_value(context: Context, node: cst.BaseExpression) -> bool:
    """Return whether the value is a lambda's parameter, or something that the lambda has computed."""
    if isinstance(node, cst.Name):
        return node.value in context.file.scope_of[node].bindings
    return not isinstance(node, cst.Attribute | cst.Subscript)


def refusal(context: Context, planned: PlannedWrite) -> str | None:
    """Return a stand-in that raises, if the write cannot be carried to everything that would see it."""
    if planned.lost:
        what = f"an in-place change to {planned.lost} that is meant for its aliases"
    elif planned.write_back.undecided:
        what = f"an in-place change that may also reach {planned.write_back.undecided.strip('<>')}"
    else:
        return None
    what = what.replace('"', "'")
    return f"{context.untranslated(planned.write.node, what)}()"


def written(context: Context, planned: PlannedWrite, value: str) -> list[str]:
    """Return the statements that give the written tensor this value, and carry that over to its aliases."""
    views, link = ViewWriter(context, planned), planned.write_back.link
    assert link is not None
    whole = value if planned.write.only_layout else views.put(link, value)
    if _hides_from_autograd(context, planned, link) and views.may_carry_gradient(link.parent):
        whole = f"{context.support}.with_values({views.read(link.parent)}, {whole})"
    return views.around([views.assign(link.parent, whole)])


def _hides_from_autograd(context: Context, planned: PlannedWrite, link: Link) -> bool:
    """Return whether a forward pass changes, under `no_grad`, a tensor that it made outside that block."""
    scope, blocks = context.file.scope_of[planned.write.node], no_grad_blocks(context, planned.write.node)
    if scope.name != "forward" or not blocks or any(step.kind == "detach" for step in link.steps):
        return False
    bindings = scope.bindings.get(link.parent.code, ())
    return not any(block in blocks for binding in bindings for block in context.file.ancestors(binding.node))


def stored(
    context: Context, planned: PlannedWrite, value: str, operator: str = "", is_scalar: bool = False
) -> list[str]:
    """Return the statements for `target = value`, where the target is a tensor or elements of one.

    With an `operator` such as "+", they are for `target += value`. `is_scalar` says that the value has no axes.
    """
    target, link = planned.write.node, planned.write_back.link
    if refused := refusal(context, planned):
        if not planned.may_be_number:
            return [refused]
        name, otherwise = context.code(target), bracketed(value, Precedence.OR)
        return [f"{name} {operator}= {refused} if {context.support}.is_array({name}) else {otherwise}"]
    if link is None:  # The tensor is a copy that nothing holds.
        return []
    views = ViewWriter(context, planned)
    array = views.take(Link(link.parent, tuple(step for step in link.steps if step.kind != "detach")))
    is_whole = target is planned.write.tensor
    is_wide = bool(operator) and context.overflow.needs_64_bits(planned.point.statement)
    if is_wide:
        array = f"{context.support}.wide({array})"
    if not is_whole and isinstance(target, cst.Subscript):
        return written(context, planned, subscripts.updated(context, target, array, value, operator, is_scalar))
    if not operator:
        return written(context, planned, value)

    if is_wide and is_whole:
        return written(context, planned, _combined(array, operator, value))
    if promotion.may_widen(context, target, planned.point.statement.value):
        return written(context, planned, f"({_combined(array, operator, value)}).astype({bracketed(array)}.dtype)")
    # What is left can stay an augmented assignment, if its target is the very place that must change.
    if not context.values.of(target) and not isinstance(target, cst.Name):  # It may be any container's element.
        return views.around([f"{context.code(target)} {operator}= {value}"])
    is_variable = link.parent.is_variable and all(step.kind == "detach" for step in link.steps)
    is_plain = not link.steps and tag.VARIABLE not in context.values.of(target) and views.is_plain_target(link.parent)
    if (is_variable or is_plain) and not _hides_from_autograd(context, planned, link):
        changed = array if link.parent.is_variable else views.target(link.parent)
        return views.around([f"{changed} {operator}= {value}"])
    return written(context, planned, _combined(array, operator, value))


def _combined(array: str, operator: str, value: str) -> str:
    return f"{array} {operator} {bracketed(value, Precedence.UNARY)}"
