"""In-place writes. A variable is written through; any other array is replaced under the names that hold it."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.memory import Link
from maxagent.migration.rewrite.aliasing.scope_plan import Planned
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.templates import bracketed
from maxagent.migration.rewrite.handlers import promotion, subscripts, widths
from maxagent.migration.rewrite.handlers.gradients import no_grad_blocks
from maxagent.migration.rewrite.handlers.operators import operator_name, receiver_of, translated_code
from maxagent.migration.rewrite.handlers.views import Views


def without_data(context: Context, node: cst.BaseExpression) -> cst.BaseExpression:
    """`p.data` and `p.detach()` share their memory with `p`."""
    match node:
        case cst.Attribute(value=base, attr=cst.Name(value="data")) if tag.TENSOR in context.values.of(base):
            return without_data(context, base)
        case cst.Call(func=cst.Attribute(value=base, attr=cst.Name(value="detach"))):
            return without_data(context, base)
    return node


def _subject(context: Context, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The tensor that this call changes, if it is one of PyTorch's in-place operators."""
    is_operator = isinstance(node, cst.Call) and operator_name(context, node)
    return context.aliasing.sharing.in_place[context.file].subject(node) if is_operator else None


def _root(context: Context, call: cst.Call) -> cst.BaseExpression | None:
    """What a chain such as `x.mul_(2).add_(1)` changes."""
    node: cst.BaseExpression = call
    while subject := _subject(context, node):
        node = without_data(context, subject)
    return None if node is call else node


def result_of(context: Context, node: cst.BaseExpression) -> str:
    """The value that a chain leaves behind, computed without writing."""
    subject = _subject(context, node)
    if subject is None or not isinstance(node, cst.Call):
        return context.array(node)
    before = result_of(context, without_data(context, subject))
    is_wide = context.overflow.needs_64_bits(node)
    if context.overflow.grows(node):
        widths.widen_operands(context, node)
    if is_wide:
        before = f"{context.support}.wide({before})"
    code = translated_code(context, node, operator_name(context, node) or "", before)
    operands = [argument.value for argument in node.args if argument.value is not subject]
    keeps_dtype = is_wide or code.startswith((f"{context.support}.assign(", "jnp.full_like("))
    if not keeps_dtype and any(context.values.of(operand) & {tag.TENSOR, tag.NUMPY} for operand in operands):
        return f"{bracketed(code)}.astype({bracketed(context.code(_root(context, node) or subject))}.dtype)"
    return code


def filling(context: Context, call: cst.Call) -> str | None:
    """Initialisers and `copy_` write to a variable themselves."""
    subject, root = _subject(context, call), _root(context, call)
    if subject is None or root is None or without_data(context, subject) is not root:
        return None
    name, tags = operator_name(context, call) or "", context.values.of(root)
    if name in ("Tensor.zero_", "Tensor.fill_") and context.values.is_variable(root):
        value = context.array(call.args[0].value) if call.args else "0"
        return f"{context.support}.assign({context.code(root)}, {value})"
    if tag.PLAIN in tags or (not name.startswith(("init.", "timm.")) and tag.VARIABLE not in tags):
        return None
    code = translated_code(context, call, name, context.code(root))
    return code if code.startswith((f"{context.support}.init_", f"{context.support}.assign(")) else None


def as_expression(context: Context, call: cst.Call) -> str | None:
    """For a write that has not been given a statement: it is to a variable, or nothing reads the tensor again."""
    match call.func:
        case cst.Attribute(value=base, attr=cst.Name(value="requires_grad_")):
            if not context.values.is_variable(base):
                return context.code(base)
            arguments = ", ".join(map(context.code, [base, *(argument.value for argument in call.args)]))
            return f"{context.support}.set_trainable({arguments})"
    if operator_name(context, call) in ("Tensor.clone", "torch.clone") and context.aliasing.compares_identity:
        subject = receiver_of(context, call) or call.args[0].value
        return f"{bracketed(context.array(subject))}.copy()"
    root = _root(context, call)
    if root is None:
        return None
    if context.values.is_variable(root):
        return filling(context, call) or f"{context.support}.assign({context.code(root)}, {result_of(context, call)})"
    if isinstance(context.file.scope_of[call].node, cst.Lambda) and not _is_own_value(context, root):
        return filling(context, call) or f"{context.untranslated(call, 'an in-place change inside a lambda')}()"
    return result_of(context, call)


def _is_own_value(context: Context, node: cst.BaseExpression) -> bool:
    """A lambda's parameter, or something that it has computed."""
    if isinstance(node, cst.Name):
        return node.value in context.file.scope_of[node].bindings
    return not isinstance(node, cst.Attribute | cst.Subscript)


def refusal(context: Context, planned: Planned) -> str | None:
    """A stand-in that raises, if the write cannot be carried to everything that would see it."""
    if planned.lost:
        what = f"an in-place change to {planned.lost} that is meant for its aliases"
    elif planned.back.undecided:
        what = f"an in-place change that may also reach {planned.back.undecided.strip('<>')}"
    else:
        return None
    return f"{context.untranslated(planned.write.node, what.replace(chr(34), chr(39)))}()"


def written(context: Context, planned: Planned, value: str) -> list[str]:
    """The statements that give the tensor this value."""
    views, link = Views(context, planned), planned.back.link
    assert link is not None
    whole = value if planned.write.only_layout else views.put(link, value)
    if _hides_from_autograd(context, planned, link) and views.may_carry_gradient(link.parent):
        whole = f"{context.support}.with_values({views.read(link.parent)}, {whole})"
    return views.around([views.assign(link.parent, whole)])


def _hides_from_autograd(context: Context, planned: Planned, link: Link) -> bool:
    """A forward pass changes, under `no_grad`, a tensor that it made outside."""
    scope, blocks = context.file.scope_of[planned.write.node], no_grad_blocks(context, planned.write.node)
    if scope.name != "forward" or not blocks or any(step.kind == "detach" for step in link.steps):
        return False
    bindings = scope.bindings.get(link.parent.code, ())
    return not any(block in blocks for binding in bindings for block in context.file.ancestors(binding.node))


def stored(context: Context, planned: Planned, value: str, operator: str = "", is_scalar: bool = False) -> list[str]:
    """The statements for `target = value` or `target += value`, where the target is a tensor or elements of one."""
    target, link = planned.write.node, planned.back.link
    if refused := refusal(context, planned):
        if planned.may_be_number:
            name = context.code(target)
            return [f"{name} {operator}= {refused} if {context.support}.is_array({name}) else {bracketed(value, 3)}"]
        return [refused]
    if link is None:  # The tensor is a copy that nothing holds.
        return []
    views = Views(context, planned)
    array = views.take(Link(link.parent, tuple(step for step in link.steps if step.kind != "detach")))
    if operator and context.overflow.needs_64_bits(planned.point.statement):
        array = f"{context.support}.wide({array})"
        if target is planned.write.tensor:
            return written(context, planned, f"{array} {operator} {bracketed(value, 13)}")
    if target is not planned.write.tensor and isinstance(target, cst.Subscript):
        return written(context, planned, subscripts.updated(context, target, array, value, operator, is_scalar))
    if not operator:
        return written(context, planned, value)
    if promotion.may_widen(context, target, planned.point.statement.value):
        return written(
            context, planned, f"({array} {operator} {bracketed(value, 13)}).astype({bracketed(array)}.dtype)"
        )
    is_direct = not link.steps and tag.VARIABLE not in context.values.of(target) and views.is_plain_target(link.parent)
    if link.parent.is_variable and all(step.kind == "detach" for step in link.steps):
        is_direct = True
    if not context.values.of(target) and not isinstance(target, cst.Name):  # It may be any container's element.
        return views.around([f"{context.code(target)} {operator}= {value}"])
    if is_direct and not _hides_from_autograd(context, planned, link):
        changed = array if link.parent.is_variable else views.target(link.parent)
        return views.around([f"{changed} {operator}= {value}"])
    return written(context, planned, f"{array} {operator} {bracketed(value, 13)}")
