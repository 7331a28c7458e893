"""Runs of statements: dropping and unwrapping some, keeping every comment, and marking what was not translated."""

import re
from collections.abc import Sequence

import libcst as cst
import libcst.matchers as m

from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.handlers import gradients, training, writing_scopes
from maxagent.migration.rewrite.handlers.statements import parsed, rewrite_small
from maxagent.migration.rewrite.handlers.writing_calls import lift_writing_calls


def rewrite_indented(context: Context, node: cst.IndentedBlock) -> cst.IndentedBlock:
    statements, leftover = rewrite_statements(context, node.body)
    if isinstance(context.parent(node), cst.FunctionDef):
        statements = _without_unused_devices(statements)
    return node.with_changes(body=statements or [cst.parse_statement("pass")], footer=[*leftover, *node.footer])


def rewrite_suite(context: Context, node: cst.SimpleStatementSuite) -> cst.BaseSuite:
    """The statements after a colon on the same line, which get lines of their own if there come to be more."""
    body = [new for old in node.body for new in _rewrite_or_mark(context, old)] or [cst.Pass()]
    if len(body) <= len(node.body):
        return node.with_changes(body=body)
    return cst.IndentedBlock(_on_separate_lines(body), node.trailing_whitespace)


def _on_separate_lines(statements: Sequence[cst.BaseSmallStatement]) -> list[cst.SimpleStatementLine]:
    return [cst.SimpleStatementLine([part.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]) for part in statements]


def rewrite_statements(
    context: Context, statements: Sequence[cst.BaseStatement]
) -> tuple[list[cst.BaseStatement], list[cst.EmptyLine]]:
    """The new statements, and the comments of dropped ones that found no later statement to stand above."""
    if not any(step.anchor in statements or set(statements) & set(step.unbound.values()) for step in context.steps):
        return _rewrite_in_order(context, statements)
    moved = {one for step in context.steps for one in (*step.forward, *step.postponed)}
    result: list[cst.BaseStatement] = []
    waiting: list[cst.BaseStatement] = []
    for statement in statements:
        unbound = dict.fromkeys(
            name for step in context.steps for name, first in step.unbound.items() if first is statement
        )
        anchored = [step for step in context.steps if step.anchor is statement]
        stays = statement not in moved
        if stays and anchored and anchored[0].call not in m.findall(statement, m.Call()):  # It feeds the loss.
            waiting, stays = [*waiting, statement], False
        if unbound or anchored:
            result += [
                *_rewrite_in_order(context, waiting)[0],
                *(cst.parse_statement(f"{name} = None") for name in unbound),
            ]
            waiting = []
        for step in anchored:
            first_gap = len(context.gaps)
            function, call = training.differentiation(context, step, lambda part: _rewrite_in_order(context, part)[0])
            marks = [cst.EmptyLine(comment=cst.Comment(one)) for one in _marks(context, first_gap)]
            result += [function, call.with_changes(leading_lines=[*call.leading_lines, *marks])]  # type: ignore[attr-defined]
            waiting += step.postponed
        waiting += [statement] * stays
    rest, leftover = _rewrite_in_order(context, waiting)
    return [*result, *rest], leftover


def _rewrite_in_order(
    context: Context, statements: Sequence[cst.BaseStatement]
) -> tuple[list[cst.BaseStatement], list[cst.EmptyLine]]:
    result: list[cst.BaseStatement] = []
    carried: list[cst.EmptyLine] = []
    for statement in statements:
        first_gap = len(context.gaps)
        from_header = parsed(*lift_writing_calls(context, statement).lines)
        replacements = [*_on_separate_lines(from_header), *_replacements(context, statement)]
        own_lines: Sequence[cst.EmptyLine] = statement.leading_lines  # type: ignore[attr-defined]
        is_doubled_blank = carried and own_lines and not carried[-1].comment and not own_lines[0].comment
        carried += own_lines[1:] if is_doubled_blank else own_lines
        if replacements:
            comments = [*_lost_comments(statement, replacements), *_marks(context, first_gap)]
            inner = replacements[0].leading_lines  # type: ignore[attr-defined]
            lines = [*carried, *inner, *(cst.EmptyLine(comment=cst.Comment(comment)) for comment in comments)]
            result += [replacements[0].with_changes(leading_lines=lines), *replacements[1:]]
            carried = []
    return result, carried if any(one.comment for one in carried) else []


def _replacements(context: Context, statement: cst.BaseStatement) -> list[cst.BaseStatement]:
    """Without the statement's own leading lines."""
    if isinstance(statement, cst.SimpleStatementLine):
        parts = [new for old in statement.body for new in _rewrite_or_mark(context, old)]
        if len(parts) == len(statement.body) and not (parts[1:] and isinstance(parts[0], cst.Import | cst.ImportFrom)):
            return [statement.with_changes(body=parts, leading_lines=())]
        lines = _on_separate_lines(parts)
        return [
            *lines[:-1],
            *(last.with_changes(trailing_whitespace=statement.trailing_whitespace) for last in lines[-1:]),
        ]
    if isinstance(statement, cst.With):
        kept = [item for item in statement.items if item.asname or not gradients.is_dropped(context, item.item)]
        body = context.rewrite(statement.body)
        if not kept:
            return list(body.body) if isinstance(body, cst.IndentedBlock) else [cst.SimpleStatementLine(body.body)]  # type: ignore[arg-type]
        items = [context.rewrite(item) for item in kept]
        items[-1] = items[-1].with_changes(comma=statement.items[-1].comma)
        return [statement.with_changes(items=items, body=body, leading_lines=())]
    rewritten = context.rewrite(statement).with_changes(leading_lines=())
    if isinstance(statement, cst.For):
        return [writing_scopes.with_rows_followed(context, statement, cst.ensure_type(rewritten, cst.For))]
    return [] if _is_emptied(rewritten) and not _is_emptied(statement) else [rewritten]


def _rewrite_or_mark(context: Context, statement: cst.BaseSmallStatement) -> list[cst.BaseSmallStatement]:
    try:
        return rewrite_small(context, statement)
    except (SyntaxError, cst.ParserSyntaxError, cst.CSTValidationError):  # A rule met a form that it did not foresee.
        stand_in = context.untranslated(statement, " ".join(code_of(statement).split()))
        return [cst.Expr(cst.parse_expression(f"{stand_in}()"))]


def _is_emptied(statement: cst.BaseStatement) -> bool:
    """What is left of `if x.is_cuda: y = y.cuda()`, or of a `try` around an import of PyTorch."""
    if not isinstance(statement, cst.If | cst.Try) or statement.orelse or getattr(statement, "finalbody", None):
        return False
    return code_of(statement.body).strip() == "pass"


def _lost_comments(statement: cst.BaseStatement, replacements: list[cst.BaseStatement]) -> list[str]:
    """Comments between arguments that a template rearranged."""
    if isinstance(statement, cst.SimpleStatementLine):
        parts: Sequence[cst.CSTNode] = statement.body
    elif isinstance(statement, cst.With):
        parts = [getattr(statement.body, "header", statement.items[0]), *getattr(statement.body, "footer", ())]
    else:
        return []
    commented = [part for part in parts if "#" in code_of(part)]
    comments = [
        cst.ensure_type(found, cst.Comment).value for part in commented for found in m.findall(part, m.Comment())
    ]
    survivors = "".join(map(code_of, replacements)) if comments else ""
    return [comment for comment in comments if comment not in survivors]


def _marks(context: Context, first_gap: int) -> list[str]:
    """A comment for each new gap that no statement further in has marked."""
    unmarked = [gap for gap in context.gaps[first_gap:] if gap not in context.marked]
    context.marked.update(unmarked)
    return list(dict.fromkeys(f"# TODO(migration): {gap.reason}." for gap in unmarked))


def _without_unused_devices(statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
    """Drop `device = x.device` from a function's body once nothing reads it."""
    kept = list(statements)
    for statement in statements:
        match statement:
            case cst.SimpleStatementLine(
                body=[cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))], value=value)]
            ):
                if code_of(value) != "jax.devices()[0]" or any(line.comment for line in statement.leading_lines):
                    continue
                others = "".join(code_of(other) for other in statements if other is not statement)
                if not re.search(rf"\b{name}\b", others):
                    kept.remove(statement)
    return kept
