"""Importing a project whose files may need what is not installed, or run a job at their top level."""

import __future__

import ast
import contextlib
import importlib.machinery
import importlib.util
import signal
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.source_files import bound_name, encode_source, parse_source, read_source

_STATEMENT_SECONDS = 10

Transform = Callable[[str, str, ast.Module], ast.Module]


class TookTooLong(BaseException):
    """Not an `Exception`, so that the code being timed does not catch it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: Any) -> NoReturn:
        raise TookTooLong(f"it ran for more than {seconds:g} s")

    handler = signal.signal(signal.SIGALRM, expire)
    outer, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer)
        signal.signal(signal.SIGALRM, handler)


class _Missing:
    """Takes the place of a failed import, and raises its error when it is used."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __getattr__(self, name: str) -> "_Missing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(str(self._error))

    __mro_entries__ = __call__


class ProjectImporter:
    """Runs the files under `root` statement by statement, passing over those that fail where `tolerates` allows."""

    def __init__(
        self, root: Path, package: str | None, transform: Transform, tolerates: Callable[[str, BaseException], bool]
    ) -> None:
        self.root = root
        self.skipped: dict[str, RaisedError] = {}  # The first failure in each file.
        self.modules: dict[str, types.ModuleType] = {}  # By path.
        self.libraries: Mapping[str, str] = {}  # Installed files to be run in the same way, and their paths.
        self._package, self._transform, self._tolerates = package, transform, tolerates
        sys.path.insert(0, str(root))
        sys.meta_path.insert(0, self)
        sys.argv = ["model.py"]

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if name == self._package and not (spec and spec.origin and Path(spec.origin).is_relative_to(self.root)):
            spec = importlib.util.spec_from_file_location(name, self.root / "__init__.py")
        elif spec is None and path is None:
            spec = importlib.machinery.PathFinder.find_spec(name, self._folders_of_importer())
        if spec is None or not (spec.origin or "").endswith(".py") or not self._path(Path(spec.origin or "")):
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def _folders_of_importer(self) -> list[str]:
        """A script imports its neighbours by their bare names."""
        frame: Any = sys._getframe()
        while frame and ("importlib" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
            frame = frame.f_back
        file = Path(frame.f_code.co_filename if frame else "")
        return [str(file.parent)] if file.is_relative_to(self.root) else []

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        file = Path(module.__file__ or "")
        path, source = self._path(file) or "", read_source(file)
        self.modules[path] = module
        tree = self._transform(path, source, parse_source(source))
        if str(file) in self.libraries:  # It counts on failures, and on its docstring.
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
            return
        flags = 0
        for statement in tree.body:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            try:
                code = compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True)
                flags |= code.co_flags & __future__.annotations.compiler_flag
                with contextlib.nullcontext() if is_import else time_limit(_STATEMENT_SECONDS):
                    exec(code, vars(module))
            except (Exception, SystemExit, TookTooLong) as error:
                if not self._tolerates(path, error):
                    raise
                self.skipped.setdefault(path, RaisedError.of(error, self.root, library=SUPPORT_MODULE))
                for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
                    vars(module).setdefault(bound_name(alias), _Missing(error))

    def run_file(self, name: str, source: str) -> types.ModuleType:
        """Import a file from outside the project, such as the examples, under the path `name`."""
        file = Path(name).resolve()
        file.write_bytes(encode_source(source))
        module = sys.modules[file.stem] = types.ModuleType(file.stem)
        module.__file__ = str(file)
        exec(
            compile(self._transform(name, source, parse_source(source)), file, "exec", dont_inherit=True), vars(module)
        )
        return module

    def path_of(self, cls: type) -> str | None:
        """The project's file that defines the class, if any does."""
        return self._path(Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or ""))

    def _path(self, file: Path) -> str | None:
        if str(file) in self.libraries:
            return self.libraries[str(file)]
        return file.relative_to(self.root).as_posix() if file.is_relative_to(self.root) else None
