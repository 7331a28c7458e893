"""What a function or a loop needs around its body, for the in-place writes inside it."""

import libcst as cst

from maxagent.migration.rewrite.aliasing.flow import counter_of, index_name
from maxagent.migration.rewrite.aliasing.hand_back import Way
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.engine.templates import bracketed
from maxagent.migration.rewrite.handlers.views import Views, argument_name


def opening_lines(context: Context, function: Scope) -> list[str]:
    """Call it once the body is rewritten."""
    lines = []
    for name in sorted(context.outer_names[function]):
        home = function.find(name)
        lines.append(f"{'nonlocal' if home and home.is_function else 'global'} {name}")
    for parameter in context.aliasing.kept_arguments(function):
        kept = argument_name(context, function, parameter)
        if parameter in context.aliasing.taken_as_variables(function):
            lines += [f"{kept} = {context.support}.as_variable({parameter})", f"{parameter} = {kept}.get_value()"]
            if not context.aliasing.callers[function] and parameter in context.aliasing.changes[function].arguments:
                advice = f"this changed the caller's {parameter} in place; to see that, pass it as an nnx.Variable"
                context.note_gap(cst.ensure_type(function.node, cst.FunctionDef).body, advice)
        elif kept != parameter:
            lines.append(f"{kept} = {parameter}")
    return lines + [f"{name} = None" for name in context.aliasing.unset_holders(function)]


def returned(context: Context, function: Scope, result: str | None) -> str | None:
    """What the function returns in place of `result`, if it hands back its arguments."""
    hand_back = context.aliasing.hand_backs.get(function)
    if hand_back is None or not hand_back.changes_result:
        return None
    own = [bracketed(result or "None", 1)] if hand_back.way is Way.MORE_RESULTS else []
    return ", ".join([*own, *(argument_name(context, function, name) for name in hand_back.parameters(function))])


def closing_lines(context: Context, function: Scope) -> list[str]:
    result = returned(context, function, None)
    return [f"return {result}"] if result and context.aliasing.sharing.flow(function).may_run_off_the_end() else []


def return_annotation(context: Context, function: Scope, own: cst.Annotation | None) -> cst.Annotation | None:
    hand_back = context.aliasing.hand_backs.get(function)
    if own is None or hand_back is None or not hand_back.changes_result:
        return own
    types = [code_of(own.annotation)] if hand_back.way is Way.MORE_RESULTS else []
    types += ["jax.Array" for _ in hand_back.positions]
    return own.with_changes(annotation=cst.parse_expression(f"tuple[{', '.join(types)}]" if types[1:] else types[0]))


def with_rows_followed(context: Context, loop: cst.For, rewritten: cst.For) -> cst.For:
    """A loop over the rows of a tensor counts its turns if it writes to them, and reads anew a row that is stale."""
    inside = context.aliasing.writes_under(context.file, loop)
    if not inside:
        return rewritten
    rereads = {}
    for row, link in context.aliasing.sharing.flow(context.file.scope_of[loop]).rows_of(loop):
        for planned in inside:
            if link.parent in planned.back.changed and (row, link) not in planned.back.stores:
                rereads[row] = f"{row.code} = {Views(context, planned).take(link)}"
    is_indexed = any(step.node is loop for planned in inside for _, link in planned.back.views for step in link.steps)
    if rereads:
        body = rewritten.body
        statements = body.body if isinstance(body, cst.IndentedBlock) else [cst.SimpleStatementLine(body.body)]  # type: ignore[arg-type]
        block = body if isinstance(body, cst.IndentedBlock) else cst.IndentedBlock([])
        rewritten = rewritten.with_changes(
            body=block.with_changes(body=[*map(cst.parse_statement, rereads.values()), *statements])
        )
    if counter_of(loop) or not (is_indexed or rereads):
        return rewritten
    return rewritten.with_changes(
        target=cst.parse_expression(f"{index_name(loop)}, {bracketed(code_of(rewritten.target), 1)}"),
        iter=cst.parse_expression(f"enumerate({code_of(rewritten.iter)})"),
    )
