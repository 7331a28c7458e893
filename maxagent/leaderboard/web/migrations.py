"""What a migration's page works out: whether its statuses still hold, and which lines a model wrote."""

import ast
import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from maxagent.errors import InputError
from maxagent.runs import MigrationRun
from maxagent.source_files import read_source


def finished(run: MigrationRun) -> str:
    return str(run.settings.get("finished", run.created))


def successors(runs: Iterable[MigrationRun]) -> dict[str, MigrationRun]:
    """By the id of each superseded migration, the latest run that wrote or verified the same folder."""
    outs = [(run, run.result["out"]) for run in runs if run.result and "out" in run.result]
    latest = {out: run for run, out in sorted(outs, key=lambda pair: finished(pair[0]))}
    return {run.id: latest[out] for run, out in outs if latest[out].id != run.id}


def edited_since(run: MigrationRun, files: Mapping[str, tuple[str, str]]) -> list[str]:
    """The files of its folder that are no longer as they were checked. A store may be read far from that folder."""
    result = run.result
    if not result or not (out := result.get("out")) or not os.access(out, os.R_OK):
        return []
    with_statuses = {module["file"] for module in result.get("modules", ())}
    edited = []
    for path, (_, checked) in files.items():
        try:
            is_edited = read_source(Path(out, path)) != checked
        except InputError:  # It is gone, and its modules with it.
            is_edited = bool(checked) and path in with_statuses
        if is_edited:
            edited.append(path)
    return edited


def lines_of(functions: list[str], source: str) -> set[int]:
    """`functions` have names such as `Block.__call__`."""
    lines: set[int] = set()

    def visit(node: ast.AST, prefix: str) -> None:
        for child in ast.iter_child_nodes(node):
            is_named = isinstance(child, ast.FunctionDef | ast.ClassDef)
            name = prefix + getattr(child, "name", "")
            if isinstance(child, ast.FunctionDef) and name in functions:
                lines.update(range(child.lineno, (child.end_lineno or 0) + 1))
            elif isinstance(child, ast.stmt):
                visit(child, f"{name}." if is_named else prefix)

    with contextlib.suppress(SyntaxError, ValueError):
        visit(ast.parse(source) if functions else ast.Pass(), "")
    return lines
