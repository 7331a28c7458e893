"""How much of the migrated code was compared with the original."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from maxagent.migration.verify.comparison import ParityStatus
from maxagent.source_files import parse_source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DECLARATIONS = (ast.Import, ast.ImportFrom, ast.Pass, ast.Global, ast.Nonlocal, ast.ClassDef, *_FUNCTIONS)

LinesByFile = Mapping[str, Iterable[int]]


@dataclass(frozen=True)
class FileCoverage:
    """Of a file's `statements`, those that ran in a run that was `compared`, and those that ran in one that matched."""

    file: str
    statements: int
    compared: int
    matched: int


def coverage_of(sources: Mapping[str, str], runs: Iterable[tuple[ParityStatus, LinesByFile]]) -> list[FileCoverage]:
    """For each of the `sources` that does anything. `runs` has the outcome of each comparison, and the lines in it."""
    compared: defaultdict[str, set[int]] = defaultdict(set)
    matched: defaultdict[str, set[int]] = defaultdict(set)
    for status, lines_by_file in runs:
        for file, lines in lines_by_file.items():
            compared[file].update(lines if status in ("verified", "mismatch") else ())
            matched[file].update(lines if status == "verified" else ())
    found = []
    for file, source in sorted(sources.items()):
        if lines := statement_lines(source):
            found.append(FileCoverage(file, len(lines), len(lines & compared[file]), len(lines & matched[file])))
    return found


def statement_lines(source: str) -> set[int]:
    """The first line of each statement, but for imports, definitions, docstrings and constants outside functions."""
    return set(_lines_in(parse_source(source), is_in_function=False))


def _lines_in(parent: ast.AST, is_in_function: bool) -> Iterator[int]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and _does_something(node, is_in_function):
            yield node.lineno
        if not isinstance(node, ast.expr):
            yield from _lines_in(node, is_in_function or isinstance(node, _FUNCTIONS))


def _does_something(statement: ast.stmt, is_in_function: bool) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    if is_docstring or isinstance(statement, _DECLARATIONS):
        return False
    return is_in_function or any(isinstance(node, ast.Call) for node in ast.walk(statement))
