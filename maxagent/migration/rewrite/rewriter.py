"""A project's PyTorch source in, its Flax NNX source out."""

import ast
import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from maxagent.migration import support_library
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite.aliasing.planner import Planner
from maxagent.migration.rewrite.aliasing.sharing import Sharing
from maxagent.migration.rewrite.analysis.overflow import Overflow
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.randomness import Randomness
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values
from maxagent.migration.rewrite.engine.context import Context, Gap, Handler, code_of
from maxagent.migration.rewrite.handlers import binary, blocks, calls, definitions, imports, references, subscripts
from maxagent.migration.rewrite.tables import table
from maxagent.source_files import parse_source

_RECURSION_LIMIT = 20_000  # libcst takes about ten frames for each level of nesting.

_HANDLERS: dict[type, Handler] = {
    cst.Call: calls.rewrite_call,
    cst.Name: references.rewrite_name,
    cst.Attribute: references.rewrite_attribute,
    cst.Subscript: subscripts.rewrite_subscript,
    cst.BinaryOperation: binary.rewrite_binary,
    cst.UnaryOperation: binary.rewrite_unary,
    cst.Comparison: binary.rewrite_comparison,
    cst.ClassDef: definitions.rewrite_class,
    cst.FunctionDef: definitions.rewrite_function,
    cst.IndentedBlock: blocks.rewrite_indented,
    cst.SimpleStatementSuite: blocks.rewrite_suite,
}


@dataclass(frozen=True)
class ModuleClass:
    """A class of the project that derives from `nn.Module`. `first_lines` locates each method's first statement."""

    file: str
    name: str
    first_lines: dict[str, int]


@dataclass
class Rewritten:
    """`sources` are by path. A file in `failures` could not be rewritten at all, for the reason given."""

    sources: dict[str, str] = field(default_factory=dict)
    support_names: dict[str, set[str]] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    classes: list[ModuleClass] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def rewrite_project(
    sources: Mapping[str, str], observations: Mapping[str, FileObservations], package: str | None = None
) -> Rewritten:
    result, files = Rewritten(), []
    with _deep_recursion():
        for path, source in sources.items():
            try:
                files.append(SourceFile(path, source, observations.get(path, FileObservations())))
            except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
                result.failures[path] = f"libcst cannot parse it: {str(error).splitlines()[0]}"
        project = Project(files, package, table.is_known)
        values = {file: Values(project, file, table.result_of) for file in files}
        randomness = Randomness(project, values, table.draws)
        aliasing = Planner(Sharing(project, values, table.result_of))
        overflows: dict[SourceFile, Overflow] = {}
        for file in files:
            overflows[file] = Overflow(file, values[file], project.uses_torch(file), overflows.values())
        for file in files:
            result.classes += [_described(cls) for cls in file.scopes.values() if project.is_module_class(cls)]
            try:
                context = Context(project, file, values[file], randomness, aliasing, overflows[file], _HANDLERS)
                result.sources[file.path], result.support_names[file.path] = _rewrite_file(context)
                result.gaps += dict.fromkeys(context.gaps)
            except Exception as error:  # A fault in one rule must not cost the user the other files.
                result.failures[file.path] = f"a rule failed on it ({type(error).__name__}: {str(error)[:200]})"
    return result


def _described(cls: Scope) -> ModuleClass:
    first_lines = {}
    for name in cls.bindings.keys() - {"__init__", "extra_repr", "__repr__"}:
        method: Any = cls.method(name)
        if method and method.is_function and (body := method.node.body.body[method.node.get_docstring() is not None :]):
            first_lines[name] = cls.file.position(body[0])[0]
    if any("use_experts_implementation" in code_of(one) for one in getattr(cls.node, "decorators", ())):
        first_lines = {}  # Both sides run the library's own implementation in place of its methods.
    return ModuleClass(cls.file.path, cls.name, first_lines)


def _rewrite_file(context: Context) -> tuple[str, set[str]]:
    tree = context.file.tree
    place = imports.place_for_imports(context, tree.body)
    head, _ = blocks.rewrite_statements(context, tree.body[:place])
    rest, leftover = blocks.rewrite_statements(context, tree.body[place:])
    if context.randomness.is_used_in(context.file.top):
        rest = _with_stream(context, rest)
    tree = tree.with_changes(body=[*head, *rest], footer=[*leftover, *tree.footer])
    code = parse_source(tree.code)

    added = imports.import_lines(context, code)
    if added and place < len(context.file.tree.body):
        # The new imports take the place of the old, under the same blank lines and comments.
        above = context.file.tree.body[place].leading_lines
        if rest and code_of(context.file.tree.body[place]).strip().splitlines()[-1].startswith(("import ", "from ")):
            added[0] = added[0].with_changes(leading_lines=above)
            rest[0] = rest[0].with_changes(leading_lines=_remaining_lines(context, rest[0], len(above)))
    used = {
        node.attr
        for node in ast.walk(code)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == context.support
    }
    return tree.with_changes(body=[*head, *added, *rest]).code, used | (
        support_library.layer_names() if context.needs_all_layers else set()
    )


def _remaining_lines(context: Context, statement: cst.BaseStatement, taken: int) -> list[cst.EmptyLine]:
    lines = list(statement.leading_lines[taken:])  # type: ignore[attr-defined]
    is_import = isinstance(statement, cst.SimpleStatementLine) and isinstance(
        statement.body[0], cst.Import | cst.ImportFrom
    )
    if is_import or (lines and not lines[0].comment and (not taken or len(lines) > 1)):
        return lines
    return [cst.EmptyLine(), *lines]


def _with_stream(context: Context, statements: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
    """A script's top level makes its stream just before it first needs one."""
    for index, statement in enumerate(statements):
        if not isinstance(statement, cst.FunctionDef | cst.ClassDef) and "rngs" in (code := code_of(statement)):
            if "rngs = nnx.Rngs(" in code and isinstance(statement, cst.SimpleStatementLine):
                return statements
            made = cst.parse_statement(f"\nrngs = {context.support}.make_rngs()")
            return [*statements[:index], made, *statements[index:]]
    return statements


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(previous)
