"""The new code for a decoding loop: its calls of the model, and its joins and slices of what grows."""

import re

import libcst as cst

from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.whitespace import realigned
from maxagent.migration.rewrite.handlers import calls, subscripts


def _loop_name(context: Context, call: cst.Call) -> str:
    """Return the variable that holds this call's `DecodingLoop`. Each call in a function has its own."""
    scope = context.file.scope_of[call]
    number = [other for other in scope.calls if other in context.decoding.loop_of].index(call) + 1
    return scope.unused_name("decoding" if number == 1 else f"decoding_{number}")


def opening_lines(context: Context, loop: cst.CSTNode, rewritten: cst.CSTNode) -> list[cst.BaseStatement]:
    """Return the lines that go before a loop, such as `decoding = support.DecodingLoop()`."""
    names = [_loop_name(context, call) for call in context.decoding.model_calls.get(loop, ())]
    used = [name for name in names if f"{name}.call(" in code_of(rewritten)]
    return [cst.parse_statement(f"{name} = {context.support}.DecodingLoop()") for name in used]


def rewrite_call(context: Context, call: cst.Call) -> cst.CSTNode | str | None:
    """Rewrite any call. In a decoding loop, a join and a call of the model then take their own forms."""
    rewritten = calls.rewrite_call(context, call)
    if call in context.decoding.growing and rewritten is not None:
        code = rewritten if isinstance(rewritten, str) else code_of(rewritten)
        return re.sub(rf"^(jnp|{context.support})\.concatenate\(", f"{context.support}.join_growing(", code)
    if call not in context.decoding.loop_of or not isinstance(rewritten, cst.Call):
        return rewritten
    if any(isinstance(argument.value, cst.GeneratorExp) for argument in call.args):
        return rewritten
    method = f"{_loop_name(context, call)}.call"
    gap = rewritten.whitespace_before_args
    comma = cst.Comma(
        whitespace_after=gap if isinstance(gap, cst.ParenthesizedWhitespace) else cst.SimpleWhitespace(" ")
    )
    arguments = realigned(rewritten.args, gap, len(f"{method}, "))
    return rewritten.with_changes(
        func=cst.parse_expression(method), args=[cst.Arg(rewritten.func, comma=comma), *arguments]
    )


def rewrite_subscript(context: Context, node: cst.Subscript) -> cst.CSTNode | str | None:
    """Rewrite any subscript. A read of what grows then goes through `support.growing`."""
    rewritten = subscripts.rewrite_subscript(context, node)
    if node not in context.decoding.growing or not isinstance(rewritten, cst.Subscript):
        return rewritten
    wrapped = cst.Call(cst.parse_expression(f"{context.support}.growing"), [cst.Arg(rewritten.value)])
    return rewritten.with_changes(value=wrapped)
