"""Simple statements. Each function returns what replaces one, which may be nothing."""

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.analysis.torch_names import NAMESPACES
from maxagent.migration.rules import imports, in_place, training
from maxagent.migration.rules.context import Context, code_of
from maxagent.migration.rules.gradients import stops_gradient

Replacement = list[cst.BaseSmallStatement]


def rewrite_small(context: Context, node: cst.BaseSmallStatement) -> Replacement:
    match node:
        case cst.Import() | cst.ImportFrom():
            return imports.without_torch(context, node)
        case cst.Expr(value=cst.Call() as call):
            return _call(context, node, call)
        case cst.Assign():
            return _assignment(context, node)
        case cst.AugAssign():
            return _augmented(context, node)
        case cst.Return(value=cst.BaseExpression() as value):
            is_output = context.file.scope_of[node].name == "forward"
            result = context.array_node(value) if is_output else context.rewrite(value)
            return [node.with_changes(value=_stopped(context, value, result))]
    return [context.rewrite(node)]


def parsed(code: str) -> Replacement:
    try:
        line = cst.parse_statement(code)
    except cst.ParserSyntaxError:  # The value spans lines, and has lost the brackets of the call that held it.
        target, _, value = code.partition("= ")
        line = cst.parse_statement(f"{target}= ({value})")
    assert isinstance(line, cst.SimpleStatementLine)
    return list(line.body)


def _call(context: Context, node: cst.Expr, call: cst.Call) -> Replacement:
    if code := training.accumulation(context, call) or in_place.as_statement(context, call):
        return parsed(code)
    result = context.rewrite(call)
    if tag.MODULE in context.values.of(call.func) and call.args and not context.values.observed(call):
        context.note_gap(call, "this layer's result is dropped, so if it worked in place it must now be assigned")
    if isinstance(result, cst.NamedExpr):
        scope = context.file.scope_of[call]
        if scope.is_function and not any(
            context.randomness.uses_stream(context.file, one) for one in scope.calls if one is not call
        ):
            context.note_gap(call, "JAX has no global generator; pass this stream to the code that should be seeded")
        return parsed(f"{code_of(result.target)} = {code_of(result.value)}")
    if isinstance(result, cst.Name | cst.Attribute):  # All that is left of `model.to(device)`.
        return []
    match result:
        case cst.Call(func=cst.Name(value="setattr"), args=[holder, cst.Arg(value=cst.SimpleString() as name), value]):
            if str(name.evaluated_value).isidentifier() and code_of(call.func) != "setattr":
                return parsed(f"{code_of(holder.value)}.{name.evaluated_value!s} = {code_of(value.value)}")
    return [node.with_changes(value=result)]


def _assignment(context: Context, node: cst.Assign) -> Replacement:
    targets: list[cst.BaseExpression] = [one.target for one in node.targets]
    if (special := _special_assignment(context, targets[0], node.value)) is not None and len(targets) == 1:
        return special
    if any(_writes_element(context, target) for target in targets):
        return _element_assignment(context, targets, node.value)
    rewritten = context.descend(node)
    if len(targets) == 1 and code_of(rewritten.value) == code_of(targets[0]) != code_of(node.value):
        return []  # All that is left of `x = x.contiguous()`.
    return [rewritten.with_changes(value=_stopped(context, node.value, rewritten.value))]


def _special_assignment(context: Context, target: cst.BaseExpression, value: cst.BaseExpression) -> Replacement | None:
    if context.torch_name(value) in NAMESPACES and isinstance(target, cst.Name):
        return []
    if not isinstance(target, cst.Attribute):
        return None
    attribute, holder = target.attr.value, context.values.of(target.value)
    if name := context.torch_name(target.value):
        is_tuning = name.startswith(("torch.backends", "torch._inductor", "torch._dynamo"))
        return [] if is_tuning else parsed(f"{context.untranslated(target, f'setting {name}.{attribute}')}()")
    if attribute == "requires_grad" and (tag.TENSOR in holder or not holder):
        if tag.PLAIN in holder and tag.VARIABLE not in holder:
            return []
        return parsed(f"{context.support}.set_trainable({context.code(target.value)}, {context.code(value)})")
    if in_place.gradient_owner(context, target):
        return parsed(in_place.write(context, target, context.array(value)))
    if attribute == "data" and context.values.is_variable(target.value):
        return parsed(f"{context.code(target.value)}.set_value({context.array(value)})")
    if attribute == "data" and tag.TENSOR in holder:
        return parsed(in_place.write(context, target.value, context.array(value)))
    if attribute == "forward" and tag.MODULE in holder:
        return parsed(f"{context.untranslated(target, 'replacing forward on one module')}({context.code(value)})")
    if context.values.is_variable(target.value):  # A flag for an optimiser, such as `p._no_weight_decay`.
        return parsed(f"{context.code(target.value)}.set_metadata({attribute}={context.code(value)})")
    return None


def _writes_element(context: Context, target: cst.BaseExpression) -> bool:
    parts = [one.value for one in target.elements] if isinstance(target, cst.Tuple | cst.List) else [target]
    return any(in_place.is_tensor_element(context, part) for part in parts)


def _element_assignment(context: Context, targets: list[cst.BaseExpression], value: cst.BaseExpression) -> Replacement:
    code = code_of(_stopped(context, value, context.array_node(value)))
    if len(targets) == 1 and isinstance(targets[0], cst.Subscript):
        lost = in_place.lost_write(context, targets[0], context.parent(value))
        return parsed(lost or in_place.write(context, targets[0], code, is_scalar=_is_scalar(context, value)))
    statements = parsed(f"assigned = {code}")
    for target in targets:
        is_unpacked = isinstance(target, cst.Tuple | cst.List)
        for index, part in enumerate([one.value for one in target.elements] if is_unpacked else [target]):  # type: ignore[attr-defined]
            source = f"assigned[{index}]" if is_unpacked else "assigned"
            is_element = in_place.is_tensor_element(context, part)
            statements += parsed(
                in_place.write(context, part, source) if is_element else f"{context.code(part)} = {source}"
            )
    return statements


def _is_scalar(context: Context, value: cst.BaseExpression) -> bool:
    tags = context.values.of(value)
    return tag.tag_values(tags, tag.RANK) == {"0"} or (bool(tags & {tag.INT, tag.FLOAT}) and tag.TENSOR not in tags)


def _augmented(context: Context, node: cst.AugAssign) -> Replacement:
    target = in_place.without_data(context, node.target)
    if (
        target is node.target
        and not in_place.gradient_owner(context, target)
        and not (in_place.is_tensor_element(context, target) or context.values.is_variable(target))
    ):
        return [context.descend(node).with_changes(value=_stopped(context, node.value, context.array_node(node.value)))]
    if lost := in_place.lost_write(context, target, node):
        return parsed(lost)
    operator = code_of(type(node.operator)()).strip().removesuffix("=")
    return parsed(in_place.write(context, target, context.array(node.value), operator, _is_scalar(context, node.value)))


def _stopped(context: Context, original: cst.BaseExpression, rewritten: cst.BaseExpression) -> cst.BaseExpression:
    tags, code = context.values.of(original), code_of(rewritten)
    may_carry_gradient = tags & {tag.PLAIN, tag.TENSORS} and not tags & {tag.INTEGRAL, tag.BOOLEAN}
    is_computed = not isinstance(original, cst.Name | cst.Attribute)  # Only naming a tensor leaves it attached.
    if (
        not (may_carry_gradient and is_computed)
        or not stops_gradient(context, original)
        or code.startswith("jax.lax.stop_gradient(")
    ):
        return rewritten
    is_bare_tuple = isinstance(rewritten, cst.Tuple) and not rewritten.lpar
    return cst.parse_expression(
        f"jax.lax.stop_gradient(({code}))" if is_bare_tuple else f"jax.lax.stop_gradient({code})"
    )
