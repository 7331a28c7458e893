"""Lets an exported file import the copies of its neighbours, whatever else your program has under their names.

If Python finds the same files with the same text, those are imported as usual, so that your classes are the kernel's.
Otherwise the copies are imported under a private name, and neither they nor your own modules replace the other.
"""

import builtins
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def prepare(module: types.ModuleType, folder: Path, package: str) -> None:
    """Call this before a module is run. `folder` has the copies, and `package` is the one that its file lay in."""
    module.__spec__, module.__package__ = None, package
    files = [file.relative_to(folder) for file in folder.rglob("*.py")]
    if all(_is_on_the_path(file, folder) for file in files):
        return
    importer = _Importer(folder, files)
    if importer.prefix not in sys.modules:
        root = sys.modules[importer.prefix] = types.ModuleType(importer.prefix)
        root.__path__ = [str(folder)]
        sys.meta_path.insert(0, importer)
    module.__package__ = f"{importer.prefix}.{package}" if package else ""
    importer.redirect(module)


def _is_on_the_path(file: Path, folder: Path) -> bool:
    try:
        spec = importlib.util.find_spec(file.parts[0].removesuffix(".py"))
        if spec is None:
            return False
        root = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
        theirs, ours = (importlib.util.decode_source((place / file).read_bytes()) for place in (root, folder))
    except (OSError, SyntaxError, ValueError):
        return False
    return theirs == ours


class _Importer(importlib.abc.MetaPathFinder):
    """Imports the modules in a folder as parts of the package `prefix`, and sends their own imports there."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        # The texts count, since a program may load a folder again after another export has replaced it.
        contents = [bytes(folder.resolve()), *((folder / file).read_bytes() for file in sorted(files))]
        self.prefix = f"_exported_{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"
        self._top_names = {file.parts[0].removesuffix(".py") for file in files}

    def redirect(self, module: types.ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith(f"{self.prefix}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._top_names:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = importlib.import_module(f"{self.prefix}.{name}")
        if fromlist:  # It also imports those of the names that are modules.
            return builtins.__import__(module.__name__, globals, locals, fromlist)
        return sys.modules[f"{self.prefix}.{top}"]


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, importer: _Importer) -> None:
        super().__init__(name, path)
        self._importer = importer

    def exec_module(self, module: types.ModuleType) -> None:
        self._importer.redirect(module)
        super().exec_module(module)
