"""Simple statements. Each function returns what replaces one, which may be nothing."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.torch_names import NAMESPACES
from maxagent.migration.rewrite.aliasing.scope_plan import PlannedWrite
from maxagent.migration.rewrite.aliasing.writes import Writer
from maxagent.migration.rewrite.analysis.syntax import called_name, code_of, is_call_of, unpacked
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import binary, gradients, imports, in_place, training, writing_scopes
from maxagent.migration.rewrite.handlers.writing_calls import lift_writing_calls

Replacement = list[cst.BaseSmallStatement]


def rewrite_simple_statement(context: Context, node: cst.BaseSmallStatement) -> Replacement:
    """Return what replaces a simple statement, starting with any in-place calls that move out of it."""
    lifted = lift_writing_calls(context, node)
    return parsed(*lifted.lines) + ([] if lifted.replaces_statement else _rewrite_itself(context, node))


def _rewrite_itself(context: Context, node: cst.BaseSmallStatement) -> Replacement:
    match node:
        case cst.Import() | cst.ImportFrom():
            return imports.without_torch(context, node)
        case cst.Expr(value=cst.Call() as call):
            return _call(context, node, call)
        case cst.Assign():
            return _assignment(context, node)
        case cst.AugAssign():
            return _augmented(context, node)
        case cst.Return():
            return _return(context, node)
        case cst.AnnAssign(value=cst.BaseExpression() as value):
            rewritten = context.rewrite(node)
            return [rewritten.with_changes(value=_stopped(context, value, rewritten.value or value))]
    return [context.rewrite(node)]


def parsed(*lines: str) -> Replacement:
    """Return the statements that these lines of code are."""
    statements: Replacement = []
    for code in lines:
        try:
            line = cst.parse_statement(code)
        except cst.ParserSyntaxError:  # The value spans lines, and has lost the brackets of the call that held it.
            target, _, value = code.partition("= ")
            line = cst.parse_statement(f"{target}= ({value})")
        statements += cst.ensure_type(line, cst.SimpleStatementLine).body
    return statements


def _return(context: Context, node: cst.Return) -> Replacement:
    function, result = context.file.scope_of[node], None
    if node.value:
        result = context.array_node(node.value) if function.name == "forward" else context.rewrite(node.value)
        result = _stopped(context, node.value, result)
    if handed_back := writing_scopes.returned(context, function, code_of(result) if result else None):
        return parsed(f"return {handed_back}")
    return [node.with_changes(value=result)]


def _call(context: Context, node: cst.Expr, call: cst.Call) -> Replacement:
    """Rewrite a call that is a statement of its own."""
    if code := training.accumulation(context, call):
        return parsed(code)
    if gradients.is_setting_for_a_script(context, call):
        return []
    result = context.rewrite(call)
    is_own = bool(context.aliases.callees.invocation(context.file, call).callees)
    if tag.MODULE in context.values.of(call.func) and call.args and not context.values.observed(call) and not is_own:
        context.note_gap(call, "this layer's result is dropped, so if it worked in place it must now be assigned")
    if isinstance(result, cst.NamedExpr):  # `torch.manual_seed`, whose row assigns the stream.
        scope = context.file.scope_of[call]
        others = (other for other in scope.calls if other is not call)
        if scope.is_function and not any(context.randomness.uses_stream(context.file, other) for other in others):
            context.note_gap(call, "JAX has no global generator; pass this stream to the code that should be seeded")
        return parsed(f"{code_of(result.target)} = {code_of(result.value)}")
    if isinstance(result, cst.Name | cst.Attribute):  # All that is left of `model.to(device)`.
        return []
    if isinstance(result, cst.Call) and called_name(call) == called_name(result) == "append" and len(call.args) == 1:
        added = _stopped(context, call.args[0].value, result.args[-1].value)
        result = result.with_changes(args=[*result.args[:-1], result.args[-1].with_changes(value=added)])
    match result:  # A row's `setattr`, such as that for `add_module`, reads better as an assignment.
        case cst.Call(func=cst.Name(value="setattr"), args=[holder, cst.Arg(value=cst.SimpleString() as name), value]):
            if str(name.evaluated_value).isidentifier() and code_of(call.func) != "setattr":
                return parsed(f"{code_of(holder.value)}.{name.evaluated_value!s} = {code_of(value.value)}")
    return [node.with_changes(value=result)]


def _assignment(context: Context, node: cst.Assign) -> Replacement:
    targets: list[cst.BaseExpression] = [target.target for target in node.targets]
    if (special := _special_assignment(context, targets[0], node.value)) is not None and len(targets) == 1:
        return special
    if any(_write_at(context, part) for target in targets for part in unpacked(target)):
        return _element_assignment(context, targets, node.value)
    rewritten = context.descend(node)
    if len(targets) == 1 and code_of(rewritten.value) == code_of(targets[0]) != code_of(node.value):
        return []  # All that is left of `x = x.contiguous()`.
    return [rewritten.with_changes(value=_stopped(context, node.value, rewritten.value))]


def _special_assignment(context: Context, target: cst.BaseExpression, value: cst.BaseExpression) -> Replacement | None:
    """Rewrite an assignment to an attribute that means something to PyTorch, or return None for any other."""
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
    if attribute == "grad" and tag.TENSOR in holder:
        return parsed(f"{context.support}.set_grad({context.code(target.value)}, {context.array(value)})")
    if attribute == "data" and context.values.is_variable(target.value):
        return parsed(f"{context.code(target.value)}.set_value({context.array(value)})")
    if planned := _write_at(context, target):
        return parsed(*in_place.stored(context, planned, context.array(value)))
    if attribute == "forward" and tag.MODULE in holder:
        return parsed(f"{context.untranslated(target, 'replacing forward on one module')}({context.code(value)})")
    if context.values.is_variable(target.value):  # A flag for an optimiser, such as `p._no_weight_decay`.
        return parsed(f"{context.code(target.value)}.set_metadata({attribute}={context.code(value)})")
    return None


def _write_at(context: Context, target: cst.BaseExpression) -> PlannedWrite | None:
    """Return the planned in-place write that assigning to this target makes, if it makes one."""
    plans = context.writes.writes_in(context.file, context.file.statement_of(target))
    return next(
        (planned for planned in plans if planned.write.node is target and planned.write.writer is Writer.STATEMENT),
        None,
    )


def _element_assignment(context: Context, targets: list[cst.BaseExpression], value: cst.BaseExpression) -> Replacement:
    """Rewrite an assignment of which at least one target is part of a tensor."""
    code = code_of(_stopped(context, value, context.array_node(value)))
    if len(targets) == 1 and (planned := _write_at(context, targets[0])):
        return parsed(*in_place.stored(context, planned, code, is_scalar=_is_scalar(context, value)))
    if (pairs := _views_in_turn(context, targets, value)) is not None:
        return parsed(*(line for target, view in pairs for line in _assigned_in_turn(context, target, view)))
    assigned = context.file.scope_of[value].unused_name("assigned")
    lines = [f"{assigned} = {code}"]
    for target in targets:
        lines += _assigned_in_turn(context, target, assigned)
    return parsed(*lines)


def _views_in_turn(
    context: Context, targets: list[cst.BaseExpression], value: cst.BaseExpression
) -> list[tuple[cst.BaseExpression, str]] | None:
    """Return each target with its value's code, if a tuple of views is assigned to views.

    `x[0], x[1] = x[1], x[0]` swaps nothing: the values are views, and the second sees the first write.
    """
    match targets, value:
        case [cst.Tuple(elements=parts)], cst.Tuple(elements=items) if len(parts) == len(items):
            plans = [planned for part in parts if (planned := _write_at(context, part.value))]
            if len(plans) < len(parts):
                return None
            aliases = context.aliases
            state = aliases.flow(context.file.scope_of[value]).before[plans[0].point]
            if all(aliases.origins[context.file].of(item.value, state).link for item in items):
                return [(part.value, context.array(item.value)) for part, item in zip(parts, items, strict=True)]
    return None


def _assigned_in_turn(context: Context, target: cst.BaseExpression, source: str) -> list[str]:
    """Return the lines that assign `source`, or its items, to a target or a tuple of targets."""
    if isinstance(target, cst.Tuple | cst.List):
        parts = enumerate(element.value for element in target.elements)
        return [line for index, part in parts for line in _assigned_in_turn(context, part, f"{source}[{index}]")]
    planned = _write_at(context, target)
    return in_place.stored(context, planned, source) if planned else [f"{context.code(target)} = {source}"]


def _is_scalar(context: Context, value: cst.BaseExpression) -> bool:
    tags = context.values.of(value)
    return tag.tag_values(tags, tag.RANK) == {"0"} or (bool(tags & {tag.INT, tag.FLOAT}) and tag.TENSOR not in tags)


def _augmented(context: Context, node: cst.AugAssign) -> Replacement:
    value = _stopped(context, node.value, binary.operand_for(context, node, node.value, node.target))
    planned = _write_at(context, node.target)
    if planned is None:
        return [context.descend(node).with_changes(value=value)]
    operator = code_of(type(node.operator)()).strip().removesuffix("=")
    return parsed(*in_place.stored(context, planned, code_of(value), operator, _is_scalar(context, node.value)))


def _stopped(context: Context, original: cst.BaseExpression, rewritten: cst.BaseExpression) -> cst.BaseExpression:
    """Return `rewritten` inside `stop_gradient`, if it is a tensor that is computed under `torch.no_grad()`."""
    tags, code = context.values.of(original), code_of(rewritten)
    may_carry_gradient = tags & {tag.PLAIN, tag.TENSORS} and not tags & {tag.INTEGRAL, tag.BOOLEAN}
    is_computed = not isinstance(original, cst.Name | cst.Attribute)  # Only naming a tensor leaves it attached.
    is_stopped = is_call_of(rewritten, "jax.lax.stop_gradient")
    if is_stopped or not is_computed or not (stopper := gradients.gradient_stopper(context, original)):
        return rewritten
    # The function for modes that are chosen at run time takes any value, so it also gets those of unknown kind.
    if not may_carry_gradient and (tags or stopper.startswith("jax.")):
        return rewritten
    if isinstance(rewritten, cst.Tuple) and not rewritten.lpar:
        code = f"({code})"
    return cst.parse_expression(f"{stopper}({code})")
