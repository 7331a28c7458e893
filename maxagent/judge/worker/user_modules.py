"""Importing a workload or a kernel in a child, with the files that its record holds."""

import importlib
import importlib.machinery
import shutil
import sys
import types
from pathlib import Path

from maxagent.errors import InputError
from maxagent.kernels.imports.record import IMPORTED_FOLDER, Imports, imported_files, imports_of, top_name
from maxagent.sandbox.child import load_module
from maxagent.source_files import encode_source, read_source


def module_name(role: str) -> str:
    """The name of a workload's or a kernel's own module. Its neighbours may well be called `kernel` or `workload`."""
    return f"__{role}__"


def import_source(role: str, source: str) -> types.ModuleType:
    """Import a source as the file `ROLE.py`."""
    provide_imports(source)
    return load_module(module_name(role), source, f"{role}.py", imports_of(source).package)


def provide_imports(source: str) -> None:
    """Make a source's imports find the files in its record. Files that an earlier source has provided stay."""
    imports = imports_of(source)
    if problem := imports.changed_installation():
        raise ImportError(problem)
    folder = Path(IMPORTED_FOLDER).resolve()
    files = imported_files(source)
    for top in imports.top_names:
        own_files = {path: text for path, text in files.items() if top_name(path) == top}
        if _are_on_the_path(top, own_files):
            continue
        if not (folder / top).exists() and not (folder / f"{top}.py").exists():
            _forget_modules(top)  # maxagent may have imported a library of that name.
        for path, text in own_files.items():
            if not (folder / path).exists():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(encode_source(text))
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def withdraw_imports(imports: Imports) -> None:
    """Undo `provide_imports`, so that the same files can be imported again with other texts."""
    shutil.rmtree(IMPORTED_FOLDER, ignore_errors=True)
    for top in imports.top_names:
        _forget_modules(top)
    importlib.invalidate_caches()


def _forget_modules(top: str) -> None:
    """Have the next import of a package, or of any of its modules, run its files again."""
    for name in [name for name in sys.modules if name.partition(".")[0] == top]:
        del sys.modules[name]


def _are_on_the_path(top: str, files: dict[str, str]) -> bool:
    """Whether Python would find these very files. They are then left in place, beside their data and extensions."""
    spec = importlib.machinery.PathFinder.find_spec(top)
    if spec is None:
        return False
    root = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
    try:
        return all(read_source(root / path) == text for path, text in files.items())
    except InputError:
        return False
