"""Finding the files that a source imports, and those that they import, without running any."""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.kernels.imports.homes import NEVER_COPIED, Home
from maxagent.kernels.imports.record import (
    MODULE_PATH,
    DamagedRecord,
    Imports,
    has_record,
    imports_of,
    packed,
    with_record,
)
from maxagent.source_files import parse_source, read_source

_NOT_RUN_ON_IMPORT = re.compile(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'")
_MOST_CHARACTERS = 32 * 2**20

_Import = ast.Import | ast.ImportFrom


def with_imports(source: str, path: Path) -> str:
    """The source of the file at `path`, with a record of what it imports. One that has a record keeps it."""
    if has_record(source):
        return _with_exported_files(source, path)
    home = home_of(path, source)
    return with_record(source, ImportSearch([home]).imports_of(source, home.package if home.levels else ""))


def _with_exported_files(source: str, path: Path) -> str:
    """The record of an exported file names the folder beside it that has what it imports."""
    try:
        imports = imports_of(source)
    except DamagedRecord as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if not imports.folder:
        return source
    folder = path.parent / imports.folder
    if not folder.is_dir():
        raise InputError(f"{path} imports the files in {folder}, which is missing. Keep the two together.")
    texts = {file.relative_to(folder).as_posix(): read_source(file) for file in sorted(folder.rglob("*.py"))}
    files = {name: packed(text) for name, text in texts.items() if re.fullmatch(MODULE_PATH, name)}
    return with_record(source, imports.model_copy(update={"files": files, "folder": ""}))


def home_of(path: Path, source: str) -> Home:
    levels = [statement.level for statement in _import_statements(source) if isinstance(statement, ast.ImportFrom)]
    return Home(path.resolve(), max(levels, default=0))


class ImportSearch:
    """Resolves imports as the files in `homes` would. `found` has the real path of each file that was taken."""

    def __init__(self, homes: Sequence[Home]) -> None:
        self._homes = homes
        # Where each top-level name leads. It is None for one that is installed or absent.
        self._tops: dict[str, Path | None] = {}
        self._texts: dict[str, str] = {}
        self._installed: dict[str, str] = {}
        self.found: dict[str, Path] = {}

    def require(self, home: Home) -> None:
        """Have the name of a file's module lead to that file, whatever else has the name."""
        if (other := self._tops.setdefault(home.top_name, home.top)) != home.top:
            raise InputError(f"{home.top} and {other} cannot both be imported as {home.top_name}. Rename one.")

    def can_import(self, top: str) -> bool:
        return top in NEVER_COPIED or any(_is_module(root / top) or (root / top).is_dir() for root in self._roots(top))

    def imports_of(self, source: str, package: str = "") -> Imports:
        """The record for a source, whose relative imports start from the `package` of the first home."""
        if package:
            self.require(self._homes[0])
        pending = [(list(_import_statements(source)), package)]
        while pending:
            for name in self._modules_named(*pending.pop()):
                pending += self._add(name)
        if sum(map(len, self._texts.values())) > _MOST_CHARACTERS:
            raise InputError(
                f"{self._homes[0].path.name} imports over {_MOST_CHARACTERS >> 20} MiB of your code, which would be "
                "stored with every candidate. Install the largest package with pip, and not as an editable one."
            )
        for home in self._homes:  # Without this file, an installed package of the folder's name would be imported.
            if home.levels and self._tops.get(home.top_name) == home.top:
                self._texts.setdefault(f"{home.top_name}/__init__.py", "")
        files = {path: packed(text) for path, text in sorted(self._texts.items())}
        return Imports(package=package, installed=self._installed, files=files)

    def _modules_named(self, statements: list[_Import], package: str) -> Iterator[str]:
        """All that some statements may import. A name after `from X import` may be a module, or may not."""
        for statement in statements:
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
                continue
            try:
                module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            except ImportError:  # The child reports it, if the statement is ever run.
                continue
            yield module
            for alias in statement.names:
                yield from self._children(module) if alias.name == "*" else [f"{module}.{alias.name}"]

    def _children(self, package: str) -> list[str]:
        """The modules of a package that its `__init__.py` may name as text, as `__all__` and lazy imports do."""
        folder = self._place(package)
        if folder is None or not (folder / "__init__.py").is_file():
            return []
        words = set(re.findall(r"""(?<=["'.])\w+(?=["'.])""", read_source(folder / "__init__.py", "imported file")))
        return [f"{package}.{word}" for word in sorted(words)]

    def _add(self, module: str) -> Iterator[tuple[list[_Import], str]]:
        """Take a module and the packages around it. Yield the statements of each new file, and its package."""
        parts = module.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            if (place := self._place(name)) is None:
                return
            is_package = (place / "__init__.py").is_file()
            file = place / "__init__.py" if is_package else place.with_name(f"{place.name}.py")
            path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            if path not in self._texts and file.is_file():
                self._texts[path], self.found[path] = read_source(file, "imported file"), file.resolve()
                yield list(_import_statements(self._texts[path])), name if is_package else name.rpartition(".")[0]

    def _place(self, module: str) -> Path | None:
        """Where one of the user's modules would lie: its folder, or its file without the suffix."""
        top, *rest = parts = module.split(".")
        if not all(re.fullmatch(r"\w{1,200}", part) for part in parts):
            return None
        if top not in self._tops:
            self._tops[top] = None if top in NEVER_COPIED else self._find(top)
        place = self._tops[top]
        return place and place.joinpath(*rest)

    def _find(self, top: str) -> Path | None:
        """Where a top-level name leads, if it is the user's. As in Python, a plain folder comes last."""
        places = [root / top for root in self._roots(top)]
        place = next(filter(_is_module, places), None) or next(filter(os.path.isdir, places), None)
        if place and place.parent in sandbox.import_roots():
            versions = _distributions_of(place.parent, top)
            self._installed |= versions
            if versions or place.parent.name.endswith("-packages"):
                return None
        return place

    def _roots(self, top: str) -> list[Path]:
        """The folders in which a top-level name is looked for, in order."""
        first = [root for home in self._homes for root in home.first_roots()]
        last = [root for home in self._homes for root in home.last_roots(top)]
        return [*first, *sandbox.import_roots(), *_editable_root(top), *last]


def _is_module(place: Path) -> bool:
    return os.path.isfile(place / "__init__.py") or os.path.isfile(f"{place}.py")  # noqa: PTH113 (it never raises)


def _import_statements(source: str) -> Iterator[_Import]:
    """A source's imports at any depth. A call of `import_module` counts as the statement that does the same."""
    try:
        pending: list[ast.AST] = [parse_source(source)]
    except SyntaxError:  # The lint or the child reports it.
        return
    for node in pending:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif isinstance(node, ast.If) and _NOT_RUN_ON_IMPORT.fullmatch(ast.unparse(node.test)):
            pending += node.orelse
        else:
            if isinstance(node, ast.Call) and node.args and _calls_import_module(node):
                yield _as_statement(node.args[0])
            pending += ast.iter_child_nodes(node)


def _calls_import_module(call: ast.Call) -> bool:
    return (getattr(call.func, "attr", None) or getattr(call.func, "id", None)) in ("import_module", "__import__")


def _as_statement(name: ast.expr) -> ast.ImportFrom:
    """A name that is computed is taken for one that the package's `__init__.py` mentions."""
    if isinstance(name, ast.Constant) and isinstance(name.value, str):
        module = name.value.lstrip(".")
        return ast.ImportFrom(module, [], len(name.value) - len(module))
    return ast.ImportFrom(None, [ast.alias("*")], 1)


def _editable_root(top: str) -> list[Path]:
    """The folder of a package that is on no path, since an editable install has a finder of its own for it."""
    try:
        spec = importlib.util.find_spec(top)  # It imports nothing for a name without dots.
    except (ImportError, ValueError):
        return []
    if spec is None or not spec.has_location or not spec.origin:
        return []
    return [Path(spec.origin).resolve().parents[1 if spec.submodule_search_locations else 0]]


@functools.cache
def _top_names_by_distribution(root: Path) -> dict[Path, set[str]]:
    return {
        record.parent: set(re.findall(r"^\w+(?=[/.])", record.read_text(errors="replace"), re.MULTILINE))
        for record in sorted(root.glob("*.dist-info/RECORD"))
    }


def _distributions_of(root: Path, top: str) -> dict[str, str]:
    """The version of each distribution that has installed files under this name in `root`."""
    folders = [folder for folder, names in _top_names_by_distribution(root).items() if top in names]
    return {found.name: found.version for found in map(importlib.metadata.PathDistribution, folders)}
