"""Reading `SRC`, which is never written to."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.errors import InputError
from maxagent.source_files import describe_syntax_error, parse_source, read_source

MAX_PYTHON_FILES = 5000
MAX_NESTING = 200
MAX_COPIED_BYTES = 2**20
_MOST_FILES_IN_A_PLAIN_FOLDER = 200
_NEVER_ENTERED = frozenset({"__pycache__", "node_modules", "site-packages"})
_DATA_FOLDERS = frozenset({"data", "dataset", "datasets", "checkpoints", "logs", "runs", "wandb", "outputs"})


@dataclass(frozen=True)
class Included:
    """Excerpts of installed libraries, by their paths in `OUT`. `origins` maps installed files to those paths.

    `relinked` holds the project's files that import a library, changed to import its excerpt. `unreached` names
    what they import and that was left out. `checkpoints` are the folders of models that their strings name.
    """

    packages: tuple[str, ...] = ()
    checkpoints: dict[str, Path] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    relinked: dict[str, str] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    notices: dict[str, bytes] = field(default_factory=dict)


@dataclass
class SourceTree:
    """Paths are relative to `root`. `unreadable` and `left_alone` give a reason for each."""

    root: Path
    is_one_file: bool
    sources: dict[str, str] = field(default_factory=dict)
    other_files: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    included: Included = Included()

    @property
    def package(self) -> str | None:
        """The name under which the root itself is imported, if it is a package."""
        return self.root.name if "__init__.py" in self.sources else None


def scan(source: Path) -> SourceTree:
    """A folder with all that is in it, or one file with the neighbours that it imports."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give the folder or the Python file to migrate.")
    source = source.resolve()
    if source.is_dir():
        tree = SourceTree(source, is_one_file=False)
        python_files = _walk(tree)
    elif source.suffix == ".py":
        tree = SourceTree(source.parent, is_one_file=True)
        python_files = [source.name]
    else:
        raise InputError(f"{source} is not a Python file. Give a folder or a .py file.")
    for path in python_files:
        if (parsed := _read(tree, path)) and tree.is_one_file:
            python_files += [found for found in neighbours(tree.root, parsed) if found not in python_files]
    if not tree.sources:
        for path, reason in tree.unreadable.items():
            raise InputError(f"Cannot migrate {tree.root / path}: {reason}. Fix that and migrate again.")
        raise InputError(f"There is no Python file in {source}. Give the folder that holds the models.")
    return tree


def _walk(tree: SourceTree) -> list[str]:
    python_files: list[str] = []
    for parent, folders, names in os.walk(tree.root):
        here = Path(parent)
        entered = []
        for folder in sorted(name for name in folders if not name.startswith(".") and name not in _NEVER_ENTERED):
            if reason := _reason_to_pass_over(here / folder):
                tree.left_alone[(here / folder).relative_to(tree.root).as_posix()] = reason
            else:
                entered.append(folder)
        folders[:] = entered
        is_data = not any(name.endswith(".py") for name in names) and here != tree.root
        if is_data and (
            len(names) > _MOST_FILES_IN_A_PLAIN_FOLDER or _DATA_FOLDERS & set(here.relative_to(tree.root).parts)
        ):
            if names and not any(here.is_relative_to(tree.root / noted) for noted in tree.left_alone):
                tree.left_alone[here.relative_to(tree.root).as_posix()] = "a data folder"
            continue
        for file in sorted(here / name for name in names if not name.startswith(".")):
            path = file.relative_to(tree.root).as_posix()
            if not file.is_file() or not file.resolve().is_relative_to(tree.root):
                tree.left_alone[path] = "a link out of the tree, or no plain file"
            elif file.suffix == ".py":
                python_files.append(path)
            elif file.stat().st_size > MAX_COPIED_BYTES or not os.access(file, os.R_OK):
                tree.left_alone[path] = f"larger than {MAX_COPIED_BYTES >> 20} MiB, or unreadable"
            else:
                tree.other_files.append(path)
        if len(python_files) > MAX_PYTHON_FILES:
            raise InputError(f"{tree.root} has more than {MAX_PYTHON_FILES} Python files. Migrate a part of it.")
    return python_files


def _reason_to_pass_over(folder: Path) -> str | None:
    if folder.is_symlink():
        return "a link to a folder"
    if not os.access(folder, os.R_OK | os.X_OK):
        return "unreadable"
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return "a virtual environment"
    return "an earlier migration" if (folder / ".maxagent").exists() else None


def _read(tree: SourceTree, path: str) -> ast.Module | None:
    try:
        text = read_source(tree.root / path)
        parsed = parse_source(text)
    except InputError as error:
        tree.unreadable[path] = str(error).replace(f"The file {tree.root / path}", "it").rstrip(".")
    except SyntaxError as error:
        tree.unreadable[path] = describe_syntax_error(error)
    else:
        if _depth(parsed) <= MAX_NESTING:
            tree.sources[path] = text
            return parsed
        tree.unreadable[path] = f"its code is nested more than {MAX_NESTING} levels deep"
    return None


def _depth(tree: ast.AST) -> int:
    depth, level = 0, [tree]
    while level and depth <= MAX_NESTING:
        depth, level = depth + 1, [child for node in level for child in ast.iter_child_nodes(node)]
    return depth


def neighbours(root: Path, parsed: ast.Module) -> Iterator[str]:
    for node in ast.walk(parsed):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = (getattr(node, "module", None) or "").split(".")
            for alias in node.names:
                parts = [part for part in (*module, *alias.name.split(".")) if part]
                for end in range(1, len(parts) + 1):
                    stem = "/".join(parts[:end])
                    yield from (path for path in (f"{stem}.py", f"{stem}/__init__.py") if (root / path).is_file())
