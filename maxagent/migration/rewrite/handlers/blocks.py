"""Runs of statements: dropping and unwrapping some, keeping every comment, and marking what was not translated."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import plumbing
from maxagent.migration.rewrite.analysis.syntax import code_of, statements_of
from maxagent.migration.rewrite.analysis.training_steps import TrainingStep
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import decoding, gradients, training, writing_scopes
from maxagent.migration.rewrite.handlers.statements import parsed, rewrite_simple_statement
from maxagent.migration.rewrite.handlers.writing_calls import lift_writing_calls


class RewrittenBlock(NamedTuple):
    """New statements, and the comments of dropped ones that found no later statement to stand above."""

    statements: list[cst.BaseStatement]
    leftover_lines: list[cst.EmptyLine]


def rewrite_indented(context: Context, node: cst.IndentedBlock) -> cst.IndentedBlock:
    statements, leftover = rewrite_statements(context, node.body)
    if isinstance(context.parent(node), cst.FunctionDef):
        statements = _without_unused_devices(statements)
    return node.with_changes(body=statements or [cst.parse_statement("pass")], footer=[*leftover, *node.footer])


def rewrite_suite(context: Context, node: cst.SimpleStatementSuite) -> cst.BaseSuite:
    """Rewrite the statements after a colon on the same line. They get lines of their own if there come to be more."""
    body = [new for old in node.body for new in _rewrite_or_mark(context, old)] or [cst.Pass()]
    if len(body) <= len(node.body):
        return node.with_changes(body=body)
    return cst.IndentedBlock(_on_separate_lines(body), node.trailing_whitespace)


def _on_separate_lines(statements: Sequence[cst.BaseSmallStatement]) -> list[cst.SimpleStatementLine]:
    return [cst.SimpleStatementLine([part.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]) for part in statements]


def rewrite_statements(context: Context, statements: Sequence[cst.BaseStatement]) -> RewrittenBlock:
    """Rewrite the statements of one block, moving the forward pass of each training step into its function."""
    steps = context.training_steps
    if not any(step.anchor in statements or set(statements) & set(step.unbound.values()) for step in steps):
        return _rewrite_in_order(context, statements)
    moved = {statement for step in steps for statement in (*step.forward, *step.postponed)}
    result: list[cst.BaseStatement] = []
    waiting: list[cst.BaseStatement] = []  # Originals that come next, and are rewritten as one run.
    for statement in statements:
        unbound = dict.fromkeys(name for step in steps for name, first in step.unbound.items() if first is statement)
        anchored = [step for step in steps if step.anchor is statement]
        stays = statement not in moved
        feeds_loss = stays and bool(anchored) and anchored[0].call not in m.findall(statement, m.Call())
        if feeds_loss:
            waiting.append(statement)
        if unbound or anchored:
            result += _rewrite_in_order(context, waiting).statements
            result += [cst.parse_statement(f"{name} = None") for name in unbound]
            waiting = []
        for step in anchored:
            result += _training_step(context, step)
            waiting += step.postponed
        if stays and not feeds_loss:
            waiting.append(statement)
    rest = _rewrite_in_order(context, waiting)
    return RewrittenBlock([*result, *rest.statements], rest.leftover_lines)


def _training_step(context: Context, step: TrainingStep) -> list[cst.BaseStatement]:
    first_gap = len(context.gaps)
    for caveat in step.caveats:
        context.note_gap(step.call, caveat)
    function, call = training.differentiation(context, step, _rewrite_in_order(context, step.forward).statements)
    marks = _comment_lines(_marks(context, first_gap))
    return [function, call.with_changes(leading_lines=[*call.leading_lines, *marks])]


def _comment_lines(comments: Sequence[str]) -> list[cst.EmptyLine]:
    return [cst.EmptyLine(comment=cst.Comment(comment)) for comment in comments]


def _rewrite_in_order(context: Context, statements: Sequence[cst.BaseStatement]) -> RewrittenBlock:
    """Rewrite statements where they stand, keeping their comments and marking their gaps."""
    result: list[cst.BaseStatement] = []
    carried: list[cst.EmptyLine] = []  # Blank lines and comments that wait for a statement which is kept.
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
            lines = [*carried, *inner, *_comment_lines(comments)]
            result += [replacements[0].with_changes(leading_lines=lines), *replacements[1:]]
            carried = []
    has_comment = any(line.comment for line in carried)
    return RewrittenBlock(result, carried if has_comment else [])


def _replacements(context: Context, statement: cst.BaseStatement) -> list[cst.BaseStatement]:
    """Return the statements that replace this one, without its own leading lines."""
    if isinstance(statement, cst.SimpleStatementLine):
        return _rewrite_line(context, statement)
    if isinstance(statement, cst.With):
        return _rewrite_with(context, statement)
    rewritten = context.rewrite(statement).with_changes(leading_lines=())
    if isinstance(statement, cst.For):
        rewritten = writing_scopes.with_rows_followed(context, statement, cst.ensure_type(rewritten, cst.For))
    if isinstance(statement, cst.For | cst.While):
        return [*decoding.opening_lines(context, statement, rewritten), rewritten]
    if isinstance(rewritten, cst.If) and _is_librarys_check_of_data(context, cst.ensure_type(statement, cst.If)):
        test = cst.parse_expression(f"{context.support}.is_known_to_hold({code_of(rewritten.test)})")
        return [rewritten.with_changes(test=test, whitespace_before_test=cst.SimpleWhitespace(" "))]
    return [] if _is_emptied(rewritten) and not _is_emptied(statement) else [rewritten]


def _is_librarys_check_of_data(context: Context, statement: cst.If) -> bool:
    """Return whether transformers only raises here, on a tensor's value. Like its other checks, jit passes over it."""
    body = statements_of(statement.body)
    only_raises = len(body) == 1 and m.matches(body[0], m.SimpleStatementLine([m.Raise()])) and not statement.orelse
    if not only_raises or context.file.module_name.partition(".")[0] != plumbing.migrated_name("transformers"):
        return False
    test = statement.test
    return context.values.is_tensor(test.right if isinstance(test, cst.BooleanOperation) else test)


def _rewrite_line(context: Context, line: cst.SimpleStatementLine) -> list[cst.BaseStatement]:
    """Rewrite a line of simple statements. They stay on one line if each gives exactly one."""
    parts = [new for old in line.body for new in _rewrite_or_mark(context, old)]
    follows_import = len(parts) > 1 and isinstance(parts[0], cst.Import | cst.ImportFrom)
    if len(parts) == len(line.body) and not follows_import:
        return [line.with_changes(body=parts, leading_lines=())]
    lines: list[cst.BaseStatement] = [*_on_separate_lines(parts)]
    if lines:
        lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
    return lines


def _rewrite_with(context: Context, statement: cst.With) -> list[cst.BaseStatement]:
    """Rewrite a `with`. If JAX needs none of its items, its body takes its place."""
    kept = [item for item in statement.items if item.asname or not gradients.is_dropped(context, item.item)]
    body = context.rewrite(statement.body)
    if not kept:
        return statements_of(body)
    items = [context.rewrite(item) for item in kept]
    items[-1] = items[-1].with_changes(comma=statement.items[-1].comma)
    return [statement.with_changes(items=items, body=body, leading_lines=())]


def _rewrite_or_mark(context: Context, statement: cst.BaseSmallStatement) -> list[cst.BaseSmallStatement]:
    try:
        return rewrite_simple_statement(context, statement)
    except (SyntaxError, cst.ParserSyntaxError, cst.CSTValidationError):  # A rule met a form that it did not foresee.
        stand_in = context.untranslated(statement, " ".join(code_of(statement).split()))
        return [cst.Expr(cst.parse_expression(f"{stand_in}()"))]


def _is_emptied(statement: cst.BaseStatement) -> bool:
    """Return whether it is the empty remains of `if x.is_cuda: y = y.cuda()`, or of a `try` around an import."""
    if not isinstance(statement, cst.If | cst.Try) or statement.orelse or getattr(statement, "finalbody", None):
        return False
    return code_of(statement.body).strip() == "pass"


def _lost_comments(statement: cst.BaseStatement, replacements: list[cst.BaseStatement]) -> list[str]:
    """Return the statement's comments that its replacements lack, such as those between rearranged arguments."""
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
    """Return a comment for each gap from `first_gap` on that no statement further in has marked."""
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
