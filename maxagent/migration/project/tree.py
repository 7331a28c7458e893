"""Reading `SRC`, which is never written to."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration import notebooks
from maxagent.source_files import describe_syntax_error, parse_source

MAX_PYTHON_FILES = 5000
MAX_NESTING = 200
MAX_COPIED_BYTES = 2**20
_MOST_FILES_IN_A_PLAIN_FOLDER = 200
_IMPORTS_TORCH = re.compile(r"^\s*(import|from) [\w, ]*torch", re.MULTILINE)
_NEVER_ENTERED = frozenset({"__pycache__", "node_modules", "site-packages"})
_DATA_FOLDERS = frozenset({"data", "dataset", "datasets", "checkpoints", "logs", "runs", "wandb", "outputs"})


@dataclass(frozen=True)
class Included:
    """What `--include` adds to a project: excerpts of the installed `packages`."""

    packages: tuple[str, ...] = ()
    checkpoints: dict[str, Path] = field(default_factory=dict)  # Saved models, by the strings that name them.
    sources: dict[str, str] = field(default_factory=dict)  # The excerpts, by their paths in `OUT`.
    origins: dict[str, str] = field(default_factory=dict)  # For each installed file, the path of its excerpt.
    relinked: dict[str, str] = field(default_factory=dict)  # The project's files, changed to import the excerpts.
    unreached: list[str] = field(default_factory=list)  # What the project imports, and the excerpts leave out.
    notices: dict[str, bytes] = field(default_factory=dict)  # Licence files, by their paths in `OUT`.


@dataclass
class SourceTree:
    """The project that is to be migrated. Paths are relative to `root`.

    `sources` are its Python files, and `other_files` are copied as they are. The Python files in `unreadable` are
    copied too, and what is `left_alone` is not. Both give a reason for each path.
    """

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
    """Read a folder with all that is in it, or one file with the neighbours that it imports."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give the folder or the Python file to migrate.")
    source = source.resolve()
    if source.is_dir():
        tree = _scan_folder(source)
    elif source.suffix in (".py", notebooks.SUFFIX):
        tree = _scan_file(source)
    else:
        raise InputError(f"{source} is not a Python file. Give a folder, a .py file or a notebook.")

    if tree.sources:
        return tree
    if tree.unreadable:
        path, reason = next(iter(tree.unreadable.items()))
        raise InputError(f"Cannot migrate {tree.root / path}: {reason}. Fix that and migrate again.")
    raise InputError(f"There is no Python file in {source}. Give the folder that holds the models.")


def neighbours(root: Path, parsed: ast.Module) -> Iterator[str]:
    """The files under `root` that a module's imports may load, the packages on the way included."""
    for node in ast.walk(parsed):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        origin = getattr(node, "module", None) or ""
        for alias in node.names:
            parts = [part for part in f"{origin}.{alias.name}".split(".") if part]
            for length in range(1, len(parts) + 1):
                stem = "/".join(parts[:length])
                yield from (path for path in (f"{stem}.py", f"{stem}/__init__.py") if (root / path).is_file())


def _scan_file(file: Path) -> SourceTree:
    tree = SourceTree(file.parent, is_one_file=True)
    paths = [file.name]
    for path in paths:  # The list grows as it is walked.
        if parsed := _add_python_file(tree, path):
            paths += [imported for imported in neighbours(tree.root, parsed) if imported not in paths]
    return tree


def _scan_folder(root: Path) -> SourceTree:
    tree = SourceTree(root, is_one_file=False)
    python_files: list[str] = []
    for parent, subfolders, names in os.walk(root):
        folder = Path(parent)
        subfolders[:] = _subfolders_to_enter(tree, folder, subfolders)
        if _is_data_folder(folder, names, root):
            is_noted_already = any(folder.is_relative_to(root / noted) for noted in tree.left_alone)
            if names and not is_noted_already:
                tree.left_alone[folder.relative_to(root).as_posix()] = "a data folder"
            continue
        python_files += _sort_files(tree, folder, names)
        if len(python_files) > MAX_PYTHON_FILES:
            raise InputError(f"{root} has more than {MAX_PYTHON_FILES} Python files. Migrate a part of it.")
    for path in python_files:
        _add_python_file(tree, path)
    return tree


def _subfolders_to_enter(tree: SourceTree, folder: Path, names: list[str]) -> list[str]:
    """Choose the subfolders to read, and note in the tree why others that the user might miss are passed over."""
    entered = []
    for name in sorted(names):
        if name.startswith(".") or name in _NEVER_ENTERED:
            continue
        if reason := _reason_to_pass_over(folder / name):
            tree.left_alone[(folder / name).relative_to(tree.root).as_posix()] = reason
        else:
            entered.append(name)
    return entered


def _is_data_folder(folder: Path, names: list[str], root: Path) -> bool:
    if folder == root or any(name.endswith(".py") for name in names):
        return False
    is_named_for_data = not _DATA_FOLDERS.isdisjoint(folder.relative_to(root).parts)
    return is_named_for_data or len(names) > _MOST_FILES_IN_A_PLAIN_FOLDER


def _sort_files(tree: SourceTree, folder: Path, names: list[str]) -> list[str]:
    """Return the paths of a folder's Python files, and enter the others in the tree as copied or left alone."""
    python_files = []
    for file in sorted(folder / name for name in names if not name.startswith(".")):
        path = file.relative_to(tree.root).as_posix()
        if not file.is_file() or not file.resolve().is_relative_to(tree.root):
            tree.left_alone[path] = "a link out of the tree, or no plain file"
        elif file.suffix == ".py" or _is_pytorch_notebook(file):
            python_files.append(path)
        elif file.stat().st_size > MAX_COPIED_BYTES or not os.access(file, os.R_OK):
            tree.left_alone[path] = f"larger than {MAX_COPIED_BYTES >> 20} MiB, or unreadable"
        else:
            tree.other_files.append(path)
    return python_files


def _is_pytorch_notebook(file: Path) -> bool:
    """Any other notebook is copied like any other file."""
    try:
        return file.suffix == notebooks.SUFFIX and bool(_IMPORTS_TORCH.search(notebooks.read_code(file)))
    except InputError:
        return False


def _reason_to_pass_over(folder: Path) -> str | None:
    if folder.is_symlink():
        return "a link to a folder"
    if not os.access(folder, os.R_OK | os.X_OK):
        return "unreadable"
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return "a virtual environment"
    return "an earlier migration" if (folder / STATE_FOLDER).exists() else None


def _add_python_file(tree: SourceTree, path: str) -> ast.Module | None:
    """Enter a file in the tree as a source, or else as unreadable. Returns the syntax tree of a source."""
    try:
        text = notebooks.read_code(tree.root / path)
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
    """How deeply the tree is nested, counted no further than just past the limit."""
    depth, level = 0, [tree]
    while level and depth <= MAX_NESTING:
        depth += 1
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return depth
