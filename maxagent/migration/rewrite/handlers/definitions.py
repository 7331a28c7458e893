"""Classes and functions: `forward` becomes `__call__`, and random streams are threaded through."""

import re
from collections.abc import Sequence
from typing import TypeVar

import libcst as cst

from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.engine.whitespace import realigned, with_rngs_parameter
from maxagent.migration.rewrite.handlers import widths, writing_scopes
from maxagent.migration.rewrite.handlers.gradients import rewrite_decorators

Definition = TypeVar("Definition", cst.FunctionDef, cst.ClassDef)

_SYNTHETIC_CONSTRUCTOR = """\
def __init__(self, *args, rngs=None, **kwargs):
    rngs = {support}.make_rngs(rngs)
    super().__init__(*args, rngs=rngs, **kwargs)
    self.rngs = rngs.fork()
"""


def rewrite_class(context: Context, node: cst.ClassDef) -> cst.ClassDef:
    scope = context.file.scopes[node]
    rewritten = node.with_changes(
        decorators=rewrite_decorators(context, node),
        bases=[context.rewrite(base) for base in node.bases],
        body=context.rewrite(node.body),
    )
    if context.randomness.is_stored_by(scope) and not scope.method("__init__"):
        constructor = cst.parse_statement(_SYNTHETIC_CONSTRUCTOR.format(support=context.support))
        statements = _statements(rewritten)
        place = _after_docstring(statements)
        blank = [cst.EmptyLine(indent=False)]
        following = statements[place].leading_lines  # type: ignore[attr-defined]
        statements[place] = statements[place].with_changes(leading_lines=following or blank)
        constructor = constructor.with_changes(leading_lines=blank if place else ())
        return rewritten.with_deep_changes(rewritten.body, body=[*statements[:place], constructor, *statements[place:]])
    return rewritten


def rewrite_function(context: Context, node: cst.FunctionDef) -> cst.FunctionDef:
    scope, randomness = context.file.scopes[node], context.randomness
    rewritten = node.with_changes(
        decorators=rewrite_decorators(context, node),
        params=context.rewrite(node.params),
        returns=writing_scopes.return_annotation(context, scope, node.returns and context.rewrite(node.returns)),
        body=context.rewrite(node.body),
    )
    if closing := writing_scopes.closing_lines(context, scope):
        rewritten = _with_statements(rewritten, list(map(cst.parse_statement, closing)), len(_statements(rewritten)))
    if opening_lines := writing_scopes.opening_lines(context, scope) + widths.opening_lines(context, scope):
        start = _after_docstring(_statements(rewritten))
        rewritten = _with_statements(rewritten, list(map(cst.parse_statement, opening_lines)), start)
    is_forward = randomness.is_stored_for(scope) and scope.outermost_function is scope
    if is_forward and scope.owner and not scope.owner.method("__call__"):
        parameters = realigned(rewritten.params.params, rewritten.whitespace_before_params, 1)
        return rewritten.with_changes(
            name=cst.Name("__call__"), params=rewritten.params.with_changes(params=parameters)
        )
    if not randomness.is_parameter_of(scope) or "rngs" in scope.bindings:
        return rewritten
    rewritten = rewritten.with_changes(params=with_rngs_parameter(rewritten.params, rewritten.whitespace_before_params))
    stores = scope.name == "__init__" and scope.owner is not None and randomness.is_stored_by(scope.owner)
    lines = [f"{scope.self_name}.rngs = rngs.fork()"] if stores else []
    if stores or _needs_own_stream(context, scope, rewritten):
        lines.insert(0, f"rngs = {context.support}.make_rngs(rngs)")
    statements = _statements(rewritten)
    place = _after_docstring(statements)
    opening = code_of(statements[place]) if place < len(statements) else ""
    place += "__init__(" in opening and "rngs" not in opening and isinstance(statements[place], cst.SimpleStatementLine)
    return _with_statements(rewritten, [cst.parse_statement(line) for line in lines], place) if lines else rewritten


def _needs_own_stream(context: Context, scope: Scope, rewritten: cst.FunctionDef) -> bool:
    """A function that only hands its argument on, once, can leave a missing stream to the callee."""
    if not context.randomness.is_used_in(scope):
        return False
    body = code_of(rewritten.body)
    return (
        len(re.findall(r"\brngs\b", body)) != 2 or "rngs=rngs" not in body or bool(re.search(r"\b(for|while)\b", body))
    )


def _statements(node: cst.FunctionDef | cst.ClassDef) -> list[cst.BaseStatement]:
    if isinstance(node.body, cst.SimpleStatementSuite):
        return [cst.SimpleStatementLine(node.body.body, trailing_whitespace=node.body.trailing_whitespace)]
    return list(cst.ensure_type(node.body, cst.IndentedBlock).body)


def _after_docstring(statements: Sequence[cst.BaseStatement]) -> int:
    match statements:
        case [cst.SimpleStatementLine(body=[cst.Expr(value=cst.BaseString())]), *_]:
            return 1
    return 0


def _with_statements(node: Definition, added: Sequence[cst.BaseStatement], place: int) -> Definition:
    statements = _statements(node)
    statements[place:place] = added
    block = node.body if isinstance(node.body, cst.IndentedBlock) else cst.IndentedBlock([])
    return node.with_changes(body=block.with_changes(body=statements))
