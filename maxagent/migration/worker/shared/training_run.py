"""What both sides of a training run share: running the script, finding its models, and giving it the same batches."""

import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import json
import os
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.import_paths import import_paths
from maxagent.migration.worker.shared.draws import seed_python
from maxagent.migration.worker.shared.importer import Transform, unchanged
from maxagent.migration.worker.shared.project_errors import project_error
from maxagent.source_files import parse_source, read_source


class EnoughSteps(BaseException):
    """Ends the script once enough of it has been seen. It is not an `Exception`, so the script does not catch it."""


def run_script(root: Path, arguments: list[str], transform: Transform = unchanged) -> RaisedError | None:
    """Do in this process what `python` with these `arguments` would do. Returns the error that ended the script."""
    os.chdir(root)
    seed_python()
    loader = _TransformingLoader(root, transform)
    sys.meta_path.insert(0, loader)
    try:
        if arguments[0] == "-m":
            sys.path[:0] = import_paths(root)
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            script = root / arguments[0]
            sys.path[:0] = [str(script.parent), *import_paths(root)]
            sys.argv = list(arguments)
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            main.__file__ = str(script)
            loader.exec_module(main)
    except EnoughSteps:
        pass
    except SystemExit as error:
        return project_error(error, root) if error.code else None
    except Exception as error:
        return project_error(error, root)
    return None


class _TransformingLoader(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that passes the files under `root` through `transform`. A failure ends the import, as usual."""

    def __init__(self, root: Path, transform: Transform) -> None:
        self._root, self._transform = root, transform

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return None
        if not spec.origin.endswith(".py") or not Path(spec.origin).is_relative_to(self._root):
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: types.ModuleType) -> None:
        exec(self._compiled(Path(module.__file__ or "")), vars(module))

    def get_code(self, name: str) -> types.CodeType:
        """`runpy` calls this for `python -m`."""
        spec: Any = importlib.util.find_spec(name)
        return self._compiled(Path(spec.origin))

    def _compiled(self, file: Path) -> types.CodeType:
        source = read_source(file)
        tree = self._transform(file.relative_to(self._root).as_posix(), source, parse_source(source))
        return compile(tree, file, "exec", dont_inherit=True)


def seed_data_loaders() -> None:
    """Seed each pass over one of PyTorch's loaders, and each split. The migrated script keeps using these too."""
    import torch

    seeds = itertools.count()

    def seeded(function: Callable[..., Any]) -> Callable[..., Any]:
        def seeded_function(*args: Any, **kwargs: Any) -> Any:
            torch.manual_seed(next(seeds))
            return function(*args, **kwargs)

        return seeded_function

    data: Any = torch.utils.data
    data.DataLoader.__iter__ = seeded(data.DataLoader.__iter__)
    data.random_split = seeded(data.random_split)


def is_building_a_module(module_class: type) -> bool:
    """Whether the constructor of a `module_class` is running. Its draws need not be shared, as weights are copied."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), module_class):
            return True
    return False


def signature_of(model: Any) -> str:
    """The model's class, and the names and shapes of its weights. A model and its migration have the same."""
    shapes = sorted((key, list(weight.shape)) for key, weight in model.state_dict().items())
    return json.dumps([type(model).__name__, shapes])


def outermost_models(modules: list[Any]) -> list[Any]:
    """Those modules with parameters that are part of no other. A data-parallel wrapper stands aside for its model."""
    unwrapped = [module for module in modules if "DataParallel" not in type(module).__name__]
    inner = {id(part) for module in unwrapped for part in module.modules() if part is not module}
    return [module for module in unwrapped if id(module) not in inner and list(module.parameters())]
