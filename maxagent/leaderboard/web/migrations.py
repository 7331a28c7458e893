"""What a migration's page works out: whether its statuses still hold, and which of its lines to flag."""

import ast
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from maxagent.errors import InputError
from maxagent.runs import MigrationRun
from maxagent.source_files import read_source


def finished(run: MigrationRun) -> str:
    """When a migration ended, or when it began if that was not stored."""
    return run.settings.get("finished", run.created)


def out_folder(run: MigrationRun) -> str | None:
    """The folder that a migration wrote or verified, once it has ended."""
    return run.result.get("out") if run.result else None


def successors(runs: Iterable[MigrationRun]) -> dict[str, MigrationRun]:
    """By the id of each superseded migration, the latest run that wrote or verified the same folder."""
    ended = sorted(filter(out_folder, runs), key=finished)
    latest = {out_folder(run): run for run in ended}
    return {run.id: latest[out_folder(run)] for run in ended if latest[out_folder(run)] is not run}


def edited_since(run: MigrationRun, files: Mapping[str, tuple[str, str]]) -> list[str]:
    """The files of its folder that are no longer as they were checked."""
    out = out_folder(run)
    if not run.result or not out or not os.access(out, os.R_OK):  # A store may be read far from that folder.
        return []
    with_statuses = {module["file"] for module in run.result["modules"]}
    edited = []
    for path, (_, checked) in files.items():
        try:
            is_edited = read_source(Path(out, path)) != checked
        except InputError:  # It is gone, and its modules with it.
            is_edited = bool(checked) and path in with_statuses
        if is_edited:
            edited.append(path)
    return edited


def failing_files(run: MigrationRun) -> list[str]:
    modules = run.result["modules"] if run.result else []
    return [module["file"] for module in modules if module["status"] in ("mismatch", "unsupported")]


def unrun_lines(run: MigrationRun, path: str) -> set[int]:
    """The lines of an original file that no example reached."""
    return set(run.result.get("unrun_lines", {}).get(path, ())) if run.result else set()


def model_written_lines(run: MigrationRun, path: str, migrated: str) -> set[int]:
    """The lines of the functions that a model wrote in a file, whose source is `migrated`."""
    repairs = run.result.get("repairs", []) if run.result else []
    repaired = {repair["function"] for repair in repairs if repair["file"] == path}
    if not repaired:
        return set()
    try:
        tree = ast.parse(migrated)
    except (SyntaxError, ValueError):
        return set()
    lines: set[int] = set()
    for name, function in _functions(tree):
        if name in repaired:
            lines.update(range(function.lineno, (function.end_lineno or 0) + 1))
    return lines


def _functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """The functions within `node`, each with a name such as `Block.__call__`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from _functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.stmt):
            yield from _functions(child, prefix)
