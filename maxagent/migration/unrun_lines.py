"""The lines of a project that no example ran."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from maxagent.migration.observation import FileObservations
from maxagent.source_files import parse_source

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef
_OBSERVED = ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.BinOp | ast.UnaryOp | ast.Compare | ast.IfExp


def unrun_lines(
    sources: Mapping[str, str], observations: Mapping[str, FileObservations], examples: str
) -> dict[str, list[int]]:
    """Every line of a file that was never imported, and in the others the first line of each statement."""
    trees = {path: parse_source(source) for path, source in sources.items()}
    found = {
        path: _unrun_in(sources[path], trees[path], seen) for path, seen in observations.items() if path in sources
    }
    # A file of nothing but imports and constants leaves no observation, so it is known by what imports it.
    quiet = {path for path, tree in trees.items() if path not in found and not _leaves_observations(tree)}
    names = _imported_names(parse_source(examples), []) | set(re.findall(r"\w+", " ".join(_loaded(examples))))
    pending = list(found)
    while True:
        for path in pending:
            names |= {*Path(path).parent.parts, *_imported_names(trees[path], found[path])}
        if not (pending := [path for path in quiet - found.keys() if _is_named(path, names, bool(found))]):
            break
        found |= {path: _unrun_in(sources[path], trees[path], FileObservations()) for path in pending}
    for path, tree in trees.items():
        if path not in found and not all(map(_is_docstring, tree.body)):
            found[path] = list(range(1, len(sources[path].rstrip("\n").split("\n")) + 1))
    return found


def _loaded(examples: str) -> list[str]:
    """The modules that found examples import by name."""
    return re.findall(r"""\bload\(["']([\w.]+)""", examples)


def _is_named(path: str, names: set[str], is_any_imported: bool) -> bool:
    if path == "__init__.py":
        return is_any_imported
    return Path(path.removesuffix("/__init__.py")).stem in names


def _imported_names(tree: ast.Module, unrun: Sequence[int]) -> set[str]:
    skipped = set(unrun)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    dotted = [
        f"{getattr(node, 'module', None) or ''}.{alias.name}"
        for node in imports
        if node.lineno not in skipped
        for alias in node.names
    ]
    return {part for name in dotted for part in name.split(".")}


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _leaves_observations(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.FunctionDef) for node in ast.walk(tree)) or any(map(_witness, tree.body))


def _witness(statement: ast.stmt) -> ast.expr | None:
    """An expression of the statement itself that is observed whenever it runs to its end."""
    candidates = [getattr(statement, field, None) for field in ("value", "test", "iter", "subject")]
    candidates += [item.context_expr for item in getattr(statement, "items", ())]
    candidates += getattr(statement, "bases", ())
    return next((node for node in candidates if isinstance(node, _OBSERVED)), None)


def _unrun_in(source: str, tree: ast.Module, seen: FileObservations) -> list[int]:
    """The observer counts statements inside functions. Outside them, one ran if its expression got a value."""
    lines = source.split("\n")

    def column(line: int, byte_offset: int) -> int:
        return len(lines[line - 1].encode()[:byte_offset].decode(errors="ignore"))

    def has_value(node: ast.expr) -> bool:
        last = node.end_lineno or node.lineno
        start, end = column(node.lineno, node.col_offset), column(last, node.end_col_offset or 0)
        return (node.lineno, start, last, end) in seen.tags

    def shows_a_run(block: Sequence[ast.stmt]) -> bool:
        statements = [inner for statement in block for inner in _outside_functions(statement)]
        return any(has_value(witness) for witness in map(_witness, statements) if witness)

    def unrun(block: Sequence[ast.stmt], is_entered: bool) -> Iterator[int]:
        for statement in block:
            witness = _witness(statement)
            has_run = is_entered and (witness is None or has_value(witness))
            if isinstance(statement, ast.ClassDef) and any(map(_witness, statement.body)):
                has_run = has_run and shows_a_run(statement.body)  # A base may stand for an import that failed.
            if not has_run and not _is_docstring(statement):
                yield statement.lineno
            if isinstance(statement, ast.AsyncFunctionDef):
                yield from unrun(statement.body, shows_a_run(statement.body))
            for inner, is_certain in _blocks(statement):
                yield from unrun(inner, has_run and (is_certain or shows_a_run(inner)))

    return sorted({*seen.unrun_lines, *unrun(tree.body, True)})


def _outside_functions(statement: ast.stmt) -> Iterator[ast.stmt]:
    yield statement
    for block, _ in _blocks(statement):
        for inner in block:
            yield from _outside_functions(inner)


def _blocks(statement: ast.stmt) -> Iterator[tuple[list[ast.stmt], bool]]:
    """Those directly inside it, but for a function's, each with whether it runs whenever the statement does."""
    if isinstance(statement, _DEFINITIONS):
        return
    yield getattr(statement, "body", []), isinstance(statement, ast.ClassDef | ast.With | ast.Try)
    yield getattr(statement, "orelse", []), False
    yield getattr(statement, "finalbody", []), True
    for branch in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield branch.body, False
