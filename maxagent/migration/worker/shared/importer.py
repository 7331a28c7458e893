"""Importing a project whose files may need what is not installed, or run a job at their top level."""

import __future__

import ast
import contextlib
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from maxagent.migration import notebooks
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.import_paths import import_paths
from maxagent.migration.worker.shared.project_errors import project_error
from maxagent.migration.worker.shared.time_limits import TookTooLong, time_limit
from maxagent.source_files import bound_name, encode_source, parse_source

_STATEMENT_SECONDS = 10

# Takes a file's path, source and syntax tree, and returns the tree to run.
Transform = Callable[[str, str, ast.Module], ast.Module]
# Takes a file's path and what one of its top-level statements raised, and says whether to go on.
Tolerates = Callable[[str, BaseException], bool]


def unchanged(path: str, source: str, tree: ast.Module) -> ast.Module:
    """The `Transform` that runs each file as it is."""
    return tree


def any_failure(path: str, error: BaseException) -> bool:
    """The `Tolerates` that always goes on."""
    return True


def project_path(file: Path, root: Path) -> str | None:
    """A file's path within a project, or None if it is not the project's. A virtual environment may lie in its root."""
    if not file.is_relative_to(root) or "site-packages" in file.relative_to(root).parts:
        return None
    return file.relative_to(root).as_posix()


class _FailedImport:
    """Takes the place of what an import should have given, and raises its error when it is called or subclassed."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __getattr__(self, name: str) -> "_FailedImport":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(str(self._error))

    __mro_entries__ = __call__


class ProjectImporter:
    """An import hook that runs the files under `root` statement by statement, and passes over those that fail.

    Making one installs it for the rest of the process. `library_files` are installed files to be transformed too,
    each with the path by which it is to be known.
    """

    def __init__(
        self,
        root: Path,
        package: str | None,
        transform: Transform = unchanged,
        tolerates: Tolerates = any_failure,
        library_files: Mapping[str, str] | None = None,
    ) -> None:
        self.root = root
        self.skipped: dict[str, RaisedError] = {}  # The first failure in each file.
        self.modules: dict[str, types.ModuleType] = {}  # By path.
        self._package, self._transform, self._tolerates = package, transform, tolerates
        self._library_files = library_files or {}
        sys.path[:0] = import_paths(root)
        sys.meta_path.insert(0, self)
        sys.argv = ["model.py"]  # A file that parses its arguments at import must not find the child's.

    def run_file(self, name: str, source: str) -> types.ModuleType:
        """Import a file from outside the project, such as the examples, under the path `name`."""
        file = Path(name).resolve()
        file.write_bytes(encode_source(source))
        module = sys.modules[file.stem] = types.ModuleType(file.stem)
        module.__file__ = str(file)
        tree = self._transform(name, source, parse_source(source))
        exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
        return module

    def path_of(self, definition: Any) -> str | None:
        """The project's file that defines the class or function, if any does."""
        file = getattr(sys.modules.get(getattr(definition, "__module__", "")), "__file__", None)
        return self._project_path(Path(file or ""))

    # The import system calls the next three methods.

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        is_under_root = bool(spec and spec.origin and Path(spec.origin).is_relative_to(self.root))
        if name == self._package and not is_under_root:  # The root's parent is not on `sys.path`.
            spec = importlib.util.spec_from_file_location(name, self.root / "__init__.py")
        elif spec is None and path is None:
            spec = importlib.machinery.PathFinder.find_spec(name, self._folders_of_importing_file())
        spec = spec or self._notebook_spec(name, path)
        if spec is None or spec.origin is None:
            return None
        if not spec.origin.endswith((".py", notebooks.SUFFIX)) or not self._project_path(Path(spec.origin)):
            return None
        spec.loader = self
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        file = Path(module.__file__ or "")
        path, source = self._project_path(file) or "", notebooks.read_code(file)
        self.modules[path] = module
        tree = self._transform(path, source, parse_source(source))
        if str(file) in self._library_files:  # A library counts on its failures, and on its docstring.
            exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
        else:
            self._run_each_statement(tree, file, path, vars(module))

    def _run_each_statement(self, tree: ast.Module, file: Path, path: str, namespace: dict[str, Any]) -> None:
        future_flags = 0
        for statement in tree.body:
            imported = statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else []
            try:
                code = compile(ast.Module([statement], []), file, "exec", future_flags, dont_inherit=True)
                future_flags |= code.co_flags & __future__.annotations.compiler_flag
                with contextlib.nullcontext() if imported else time_limit(_STATEMENT_SECONDS):
                    exec(code, namespace)
            except (Exception, SystemExit, TookTooLong) as error:
                if not self._tolerates(path, error):
                    raise
                self.skipped.setdefault(path, project_error(error, self.root))
                for alias in imported:
                    namespace.setdefault(bound_name(alias), _FailedImport(error))

    def _notebook_spec(self, name: str, folders: Sequence[str] | None) -> Any:
        for folder in folders or import_paths(self.root):
            if (file := Path(folder, name.rpartition(".")[2] + notebooks.SUFFIX)).is_file():
                return importlib.util.spec_from_file_location(name, file, loader=self)  # type: ignore[arg-type]
        return None

    def _folders_of_importing_file(self) -> list[str]:
        """Where else to look for a module, since a script imports its neighbours by their bare names."""
        frame: Any = sys._getframe()
        while frame and ("importlib" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
            frame = frame.f_back
        file = Path(frame.f_code.co_filename if frame else "")
        return [str(file.parent)] if file.is_relative_to(self.root) else []

    def _project_path(self, file: Path) -> str | None:
        if str(file) in self._library_files:
            return self._library_files[str(file)]
        return project_path(file, self.root)
