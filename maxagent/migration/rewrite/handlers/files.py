"""A whole file: its statements, the imports that the new code needs, and a script's random stream."""

import ast
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration import support_library
from maxagent.migration.rewrite.analysis.syntax import code_of, count_name, is_call_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import blocks, imports
from maxagent.source_files import parse_source


@dataclass(frozen=True)
class RewrittenFile:
    """A file's new source, and the names that it takes from the support library."""

    source: str
    support_names: set[str]


def rewrite_file(context: Context) -> RewrittenFile:
    """Rewrite the context's file. The new imports are added last, once it is known what the new code uses."""
    original = context.file.tree
    place = imports.place_for_imports(context, original.body)
    head = blocks.rewrite_statements(context, original.body[:place]).statements
    rest, leftover = blocks.rewrite_statements(context, original.body[place:])
    if context.randomness.is_used_in(context.file.top):
        rest = _with_stream(context, rest)
    tree = original.with_changes(body=[*head, *rest], footer=[*leftover, *original.footer])
    code = parse_source(tree.code)

    added = imports.import_lines(context, code)
    if added and rest and place < len(original.body) and _ends_with_import(original.body[place]):
        # The new imports take the place of the old, under the same blank lines and comments.
        above = original.body[place].leading_lines
        added[0] = added[0].with_changes(leading_lines=above)
        rest[0] = rest[0].with_changes(leading_lines=_remaining_lines(rest[0], len(above)))
    return RewrittenFile(tree.with_changes(body=[*head, *added, *rest]).code, _support_names(context, code))


def _ends_with_import(statement: cst.BaseStatement) -> bool:
    return code_of(statement).strip().splitlines()[-1].startswith(("import ", "from "))


def _support_names(context: Context, code: ast.Module) -> set[str]:
    used = {
        node.attr
        for node in ast.walk(code)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == context.support
    }
    return used | support_library.layer_names() if context.needs_all_layers else used


def _remaining_lines(statement: cst.BaseStatement, taken: int) -> list[cst.EmptyLine]:
    """Return the lines above the statement that follows the new imports, once those have `taken` the first ones."""
    lines = list(statement.leading_lines[taken:])  # type: ignore[attr-defined]
    is_import = m.matches(statement, m.SimpleStatementLine([m.Import() | m.ImportFrom(), m.ZeroOrMore()]))
    starts_blank = bool(lines) and not lines[0].comment
    is_set_apart = starts_blank and (not taken or len(lines) > 1)
    return lines if is_import or is_set_apart else [cst.EmptyLine(), *lines]


def _with_stream(context: Context, statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
    """Return a script's top-level statements, with a random stream made just before the first that needs one."""
    for index, statement in enumerate(statements):
        if not isinstance(statement, cst.FunctionDef | cst.ClassDef) and count_name(statement, "rngs"):
            if isinstance(statement, cst.SimpleStatementLine) and any(map(_makes_stream, statement.body)):
                return statements
            made = cst.parse_statement(f"\nrngs = {context.support}.make_rngs()")
            return [*statements[:index], made, *statements[index:]]
    return statements


def _makes_stream(statement: cst.BaseSmallStatement) -> bool:
    match statement:
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value="rngs"))], value=value):
            return is_call_of(value, "nnx.Rngs")
    return False
