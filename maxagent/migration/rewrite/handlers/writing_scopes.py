"""What a function or a loop needs around its body, for the in-place writes inside it."""

import libcst as cst

from maxagent.migration.rewrite.aliasing.flow import counter_of, index_name
from maxagent.migration.rewrite.aliasing.hand_back import Convention
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import code_of, statements_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.handlers.views import ViewWriter, argument_name


def opening_lines(context: Context, function: Scope) -> list[str]:
    """Return the lines that the function's writes need at its top. It must run after the body is rewritten."""
    lines = []
    for name in sorted(context.outer_names[function]):
        home = function.find(name)
        lines.append(f"{'nonlocal' if home and home.is_function else 'global'} {name}")
    for parameter in context.writes.kept_arguments(function):
        kept = argument_name(context, function, parameter)
        if parameter in context.writes.taken_as_variables(function):
            lines += [f"{kept} = {context.support}.as_variable({parameter})", f"{parameter} = {kept}.get_value()"]
            if not context.writes.callers[function] and parameter in context.writes.changes[function].arguments:
                advice = f"this changed the caller's {parameter} in place; to see that, pass it as an nnx.Variable"
                context.note_gap(cst.ensure_type(function.node, cst.FunctionDef).body, advice)
        elif kept != parameter:
            lines.append(f"{kept} = {parameter}")
    return lines + [f"{name} = None" for name in context.writes.unset_holders(function)]


def returned(context: Context, function: Scope, result: str | None) -> str | None:
    """Return what the function returns in place of `result`, if it hands back its arguments."""
    hand_back = context.writes.hand_backs.get(function)
    if hand_back is None or not hand_back.changes_result:
        return None
    own = [bracketed(result or "None", Precedence.LAMBDA)] if hand_back.convention is Convention.MORE_RESULTS else []
    return ", ".join([*own, *(argument_name(context, function, name) for name in hand_back.parameters(function))])


def closing_lines(context: Context, function: Scope) -> list[str]:
    """Return the `return` that hands back the arguments, for a function that may run off its end."""
    result = returned(context, function, None)
    return [f"return {result}"] if result and context.aliases.flow(function).may_run_off_the_end() else []


def return_annotation(context: Context, function: Scope, own: cst.Annotation | None) -> cst.Annotation | None:
    """Return the function's return annotation, with the arguments that it hands back."""
    hand_back = context.writes.hand_backs.get(function)
    if own is None or hand_back is None or not hand_back.changes_result:
        return own
    types = [code_of(own.annotation)] if hand_back.convention is Convention.MORE_RESULTS else []
    types += ["jax.Array" for _ in hand_back.positions]
    return own.with_changes(annotation=cst.parse_expression(f"tuple[{', '.join(types)}]" if types[1:] else types[0]))


def with_rows_followed(context: Context, loop: cst.For, rewritten: cst.For) -> cst.For:
    """Return the loop as writes to its rows need it. It counts its turns, and reads anew a row that is stale."""
    inside = context.writes.writes_under(context.file, loop)
    if not inside:
        return rewritten
    rereads = {}
    for row, link in context.aliases.flow(context.file.scope_of[loop]).rows_of(loop):
        for planned in inside:
            if link.parent in planned.write_back.changed and (row, link) not in planned.write_back.stores:
                rereads[row] = f"{row.code} = {ViewWriter(context, planned).take(link)}"
    is_indexed = any(
        step.node is loop for planned in inside for _, link in planned.write_back.views for step in link.steps
    )
    if rereads:
        body = rewritten.body
        block = body if isinstance(body, cst.IndentedBlock) else cst.IndentedBlock([])
        rewritten = rewritten.with_changes(
            body=block.with_changes(body=[*map(cst.parse_statement, rereads.values()), *statements_of(body)])
        )
    if counter_of(loop) or not (is_indexed or rereads):
        return rewritten
    return rewritten.with_changes(
        target=cst.parse_expression(f"{index_name(loop)}, {bracketed(code_of(rewritten.target), Precedence.LAMBDA)}"),
        iter=cst.parse_expression(f"enumerate({code_of(rewritten.iter)})"),
    )
