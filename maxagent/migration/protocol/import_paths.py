"""Where a project's files are imported from, and under which names."""

import functools
import re
from pathlib import Path, PurePosixPath

SOURCE_FOLDER = "src"
_IMPORTS_THE_FOLDER = re.compile(rb"^\s*(from|import) +src\b", re.MULTILINE)


def import_paths(root: Path) -> list[str]:
    """The entries that `sys.path` needs for the project in `root`."""
    return [str(root), str(root / SOURCE_FOLDER)] if _holds_top_level_modules(root) else [str(root)]


def module_name(root: Path, path: str, package: str | None) -> str:
    """The name under which the project's file at `path` is imported."""
    parts = [part for part in PurePosixPath(path).with_suffix("").parts if part != "__init__"]
    if path.startswith(f"{SOURCE_FOLDER}/") and _holds_top_level_modules(root) and not _imports_the_folder(root):
        return ".".join(parts[1:])
    return ".".join([package, *parts] if package else parts)


def _holds_top_level_modules(root: Path) -> bool:
    return (root / SOURCE_FOLDER).is_dir() and not (root / SOURCE_FOLDER / "__init__.py").exists()


@functools.lru_cache(maxsize=1)  # It is asked for each name in each example.
def _imports_the_folder(root: Path) -> bool:
    """Whether the project says `from src.model import ...`, which works without an `__init__.py` too."""
    files = [*root.glob("*.py"), *(root / SOURCE_FOLDER).rglob("*.py")]
    return any(file.is_file() and _IMPORTS_THE_FOLDER.search(file.read_bytes()) for file in files)
