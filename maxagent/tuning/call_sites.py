"""Finding the calls in a repository that pass a function the very block sizes from which its search started."""

import ast
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.judge.languages import imported_packages
from maxagent.kernels.imports.record import Place
from maxagent.source_files import parse_source, read_source
from maxagent.tuning.literals import LiteralFinder

Slot = tuple[str, str]  # A keyword, and the label of a literal in its value.


def python_files(root: Path, *, is_repository: bool) -> Iterator[Path]:
    """The files of a repository, but for hidden folders, environments and exports. Or else only the folder's own."""
    for folder, folders, files in os.walk(root):
        if {"pyvenv.cfg", "evolved.py"} & {*files} or any(name.endswith(".dist-info") for name in folders):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if is_repository and not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(files) if name.endswith(".py"))
        yield from (path for path in paths if not path.is_symlink())


def call_sites(path: Path, module: str, function: str, values: Mapping[Slot, Any]) -> list[dict[Slot, Place]]:
    """For each call in a file that has all these values written in it, their places. Their `file` is the path."""
    with contextlib.suppress(InputError, SyntaxError):
        text = read_source(path)
        if function in text:
            tree = parse_source(text)
            names = _local_names(tree, path, module, function)
            calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _callee(node) in names]
            return list(filter(None, (_places(call, path, values) for call in calls)))
    return []


def _local_names(tree: ast.Module, path: Path, module: str, function: str) -> set[str]:
    """What a file calls the function. It has none if it defines another of that name, or imports from elsewhere."""
    package, last = module.partition(".")[0], module.rpartition(".")[2]
    if any(isinstance(node, ast.FunctionDef) and node.name == function for node in tree.body):
        return {function} if last == (path.parent.name if path.stem == "__init__" else path.stem) else set()
    names = set()
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
        is_related = package in imported_packages(node) or (is_relative and package in path.parts)
        for alias in node.names:
            if is_related and alias.name == function:
                names.add(alias.asname or function)
            if is_related and alias.name.rpartition(".")[2] == last:
                names.add(f"{alias.asname or alias.name}.{function}")
    return names


def _callee(call: ast.Call) -> str:
    is_partial = ast.unparse(call.func).rpartition(".")[2] == "partial" and call.args
    return ast.unparse(call.args[0] if is_partial else call.func)


def _places(call: ast.Call, path: Path, values: Mapping[Slot, Any]) -> dict[Slot, Place] | None:
    finder = LiteralFinder(str(path), [label for _, label in values])
    places = {}
    for keyword in call.keywords:
        for literal in finder.under(keyword.arg or "", keyword.value):
            slot = (keyword.arg or "", literal.label)
            if slot in values and literal.value == values[slot]:
                places[slot] = literal.place
    return places if places.keys() == values.keys() else None
