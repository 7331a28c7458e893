"""The lines of a project that no example ran."""

import ast
from collections.abc import Mapping

from maxagent.migration.protocol.observation import FileObservations
from maxagent.source_files import parse_source


def unrun_lines(sources: Mapping[str, str], observations: Mapping[str, FileObservations]) -> dict[str, list[int]]:
    """By file, the first line of each statement that never ran. A file that was never imported has all its lines."""
    found = {}
    for path, source in sources.items():
        if path in observations:
            found[path] = observations[path].unrun_lines
        elif not all(map(_is_docstring, parse_source(source).body)):
            line_count = len(source.rstrip("\n").split("\n"))
            found[path] = list(range(1, line_count + 1))
    return found


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
