"""What both sides of a training run share: the same draws and batches, a count of steps, and running the script."""

import ast
import collections
import importlib.abc
import importlib.util
import json
import os
import random
import runpy
import sys
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.source_files import parse_source, read_source

STEPS = 20
MOST_LOSSES = 2000  # With gradient accumulation, a step has many.
INITIAL, FINAL = "initial", "final"


class Finished(BaseException):
    """Not an `Exception`, so that the script does not catch it."""


class Draws:
    """The nth draw of a kind and a shape is the same on both sides."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Any] = collections.Counter()

    def __call__(self, kind: str, shape: tuple[int, ...]) -> np.ndarray:
        self._counts[kind, shape] += 1
        generator = np.random.default_rng([zlib.crc32(kind.encode()), self._counts[kind, shape], *shape])
        return (generator.standard_normal if kind == "normal" else generator.random)(shape, np.float32)


def is_building_a_module(base: type) -> bool:
    """Initial weights are copied, not drawn again."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), base):
            return True
    return False


def seed_each_pass() -> None:
    """Of PyTorch's loaders, on either side. A loader's own draws are PyTorch's on both."""
    import torch

    data, passes = torch.utils.data, iter(range(2**31))

    def seeded(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (torch.manual_seed(next(passes)), function(*args, **kwargs))[1]

    data.DataLoader.__iter__, data.random_split = seeded(data.DataLoader.__iter__), seeded(data.random_split)  # type: ignore[method-assign]


def signature(module: Any) -> str:
    return json.dumps(
        [type(module).__name__, sorted((key, list(one.shape)) for key, one in module.state_dict().items())]
    )


def outermost(modules: list[Any]) -> list[Any]:
    """Those with parameters that are part of no other. A wrapper that only holds a model stands aside for it."""
    built = [one for one in modules if "DataParallel" not in type(one).__name__]
    inner = {id(part) for one in built for part in one.modules() if part is not one}
    return [one for one in built if id(one) not in inner and any(True for _ in one.parameters())]


class _Loader(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root: Path, transform: Callable[[str, str, ast.Module], ast.Module]) -> None:
        self._root, self._transform = root, transform

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if (
            spec is None
            or not (spec.origin or "").endswith(".py")
            or not Path(spec.origin or "").is_relative_to(self._root)
        ):
            return None
        spec.loader = self
        return spec

    def get_code(self, name: str) -> types.CodeType:
        spec: Any = importlib.util.find_spec(name)
        return self.compiled(Path(spec.origin))

    def compiled(self, file: Path) -> types.CodeType:
        source = read_source(file)
        tree = self._transform(file.relative_to(self._root).as_posix(), source, parse_source(source))
        return compile(tree, file, "exec", dont_inherit=True)

    def exec_module(self, module: types.ModuleType) -> None:
        exec(self.compiled(Path(module.__file__ or "")), vars(module))


def run_script(root: Path, words: list[str], transform: Callable[[str, str, ast.Module], ast.Module]) -> str | None:
    """`words` follow `python`. Returns the error that ended the script, if one did."""
    os.chdir(root)
    random.seed(0)
    np.random.seed(0)
    loader, is_module = _Loader(root, transform), words[0] == "-m"
    sys.meta_path.insert(0, loader)
    sys.path[:0] = [str(root if is_module else (root / words[0]).parent), str(root)]
    sys.argv = words[is_module:]
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            main.__file__ = str(root / words[0])
            loader.exec_module(main)
    except Finished:
        pass
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            return str(RaisedError.of(error, root, library=SUPPORT_MODULE))
    return None
