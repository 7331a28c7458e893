"""Writing a live value as Python code that gives it again, for an examples file."""

import argparse
import dataclasses
import enum
import functools
import inspect
import math
import os
import sys
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maxagent.migration.protocol.found_examples import code_for_global
from maxagent.migration.protocol.import_paths import module_name

BUILT_WITH = "_maxagent_built_with"  # The attribute in which a module keeps the code that built it.

_LARGEST_BATCH = 3
_LARGEST_LITERAL = 16  # In elements.
_IGNORED_LABEL = -100  # What cross-entropy passes over.
_TORCH_NAMESPACES = {"torch.nn": torch.nn, "torch.nn.functional": torch.nn.functional, "torch": torch}


class _Inexpressible(Exception):
    """No code is known that gives the value."""


def if_expressible(write: Callable[..., str], *arguments: Any) -> str | None:
    """Call one of `ValueCoder`'s methods. None if a value cannot be written as code."""
    try:
        return write(*arguments)
    except _Inexpressible:
        return None


def is_on_disk(text: str | Path) -> bool:
    """Whether the text, which may be any, is the path of a file or a folder."""
    try:
        return bool(text) and Path(text).exists()
    except OSError:
        return False


class ValueCoder:
    """Writes values as code, which may name what the project in `root` or an `included` library defines."""

    def __init__(self, root: Path, package: str | None, included: Collection[str]) -> None:
        self._root, self._package, self._included = root, package, included
        self._constructions: dict[int, str] = {}  # Of the project's objects that are no modules, by their identity.

    def is_ours(self, definition: Any) -> bool:
        """Whether the project or an included library defines this class or function."""
        return bool(self.path_of(definition) or self._library_of(definition))

    def path_of(self, definition: Any) -> str | None:
        """The project's file that defines this class or function, if any does."""
        module = sys.modules.get(getattr(definition, "__module__", ""))
        file = Path(getattr(module, "__file__", None) or "/").resolve()
        return file.relative_to(self._root).as_posix() if file.is_relative_to(self._root) else None

    def example(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """What `examples()` yields to repeat this call of `module`, with a smaller batch where that is safe."""
        batch_size = _common_batch_size([*args, *kwargs.values()])
        return f"{self.code(module)}, {self.code(args, batch_size)}, {self.code(kwargs, batch_size)}"

    def note_construction(self, built: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Remember how an object was built, unless that takes random tensors, in which the two sides would differ."""
        code = self._written_call(self.code(type(built)), args, kwargs)
        if "torch.rand" not in code:
            weakref.finalize(built, self._constructions.pop, id(built), None)
            self._constructions[id(built)] = code

    def _written_call(self, target: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        keywords = (f"{name}={self.argument(value)}" for name, value in kwargs.items())
        return f"{target}({', '.join([*map(self.argument, args), *keywords])})"

    def function(self, function: Any, receiver: Any) -> str:
        """Code for a function, or for the method of its name that is bound to `receiver`."""
        if receiver is None:
            return self._name_of(function)
        is_rebuilt = isinstance(receiver, type | torch.nn.Module) or dataclasses.is_dataclass(receiver)
        if not is_rebuilt and id(receiver) not in self._constructions:
            raise _Inexpressible
        return f"{self.argument(receiver)}.{function.__name__}"

    def argument(self, value: Any) -> str:
        """Code for an argument of a function, which may also be an array, a path or an object with methods."""
        if id(value) in self._constructions:
            return self._constructions[id(value)]
        if type(value) is np.ndarray and value.dtype.kind in "biuf":
            like = _tensor_like(torch.tensor(value.astype({"u": np.int64}.get(value.dtype.kind, value.dtype))), None)
            return f"({like}).numpy().astype({value.dtype.name!r})"
        if isinstance(value, Path):
            return f'load("pathlib").Path({self._portable(str(value))!r})'
        return self.code(self._portable(value) if isinstance(value, str) else value)

    def _portable(self, text: str) -> str:
        """The text, or if it is a path, one that means the same where the examples run."""
        if not is_on_disk(text.rpartition("/")[0]):
            return text
        path = Path(os.path.normpath(Path(text).absolute()))  # A data folder is a link, which must not be followed.
        if not is_on_disk(path):  # The call is going to write it.
            return path.name
        if not path.is_relative_to(self._root):
            raise _Inexpressible
        return path.relative_to(self._root).as_posix()

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        return f"{self.code(function)}({self.arguments(args, kwargs)})"

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        keywords = (f"{name}={self.code(value)}" for name, value in kwargs.items())
        return ", ".join([*map(self.code, args), *keywords])

    def code(self, value: Any, batch_size: int | None = None) -> str:
        """Code that gives `value` again, or for a tensor one like it. A batch of `batch_size` is made small."""
        if isinstance(value, torch.Tensor):
            return _tensor_like(value, batch_size)
        if isinstance(value, torch.nn.Module) and vars(value).get(BUILT_WITH):
            return str(vars(value)[BUILT_WITH])
        if isinstance(value, enum.Enum):
            return f"{self.code(type(value))}.{value.name}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if isinstance(value, torch.device):
            return "'cpu'"
        if type(value) in (list, tuple, torch.Size) or isinstance(value, dict):
            return self._container(value, batch_size)
        if isinstance(value, functools.partial):
            return self.call(functools.partial, (value.func, *value.args), value.keywords)
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._name_of(value)
        if type(value).__module__ == "numpy" and not value.shape:
            return self.code(value.item())
        return self._configuration(value)

    def _container(self, container: Any, batch_size: int | None) -> str:
        code = functools.partial(self.code, batch_size=batch_size)
        if isinstance(container, dict):
            return "{" + ", ".join(f"{code(key)}: {code(item)}" for key, item in container.items()) + "}"
        items = ", ".join(map(code, container))
        if isinstance(container, list):
            return f"[{items}]"
        return f"({items},)" if len(container) == 1 else f"({items})"

    def _configuration(self, value: Any) -> str:
        """Code for an object that only holds settings."""
        if hasattr(type(value), "to_diff_dict"):  # A configuration of transformers'.
            settings = value.to_diff_dict() | {"attn_implementation": value._attn_implementation}
            return f"{self.code(type(value))}(**{self.code(settings)})"
        if dataclasses.is_dataclass(value):
            settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self.call(type(value), (), settings)
        is_namespace = isinstance(value, argparse.Namespace | types.SimpleNamespace)
        is_project_record = self.path_of(type(value)) is not None and not callable(value)
        if not is_namespace and not is_project_record:
            raise _Inexpressible
        public = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        settings = {
            name: setting
            for name, setting in public.items()
            if not inspect.ismethod(setting) and if_expressible(self.code, setting)
        }
        return self.call(argparse.Namespace, (), settings)

    def _name_of(self, definition: Any) -> str:
        """Code that refers to a class or a function."""
        name, short_name = getattr(definition, "__qualname__", "<unknown>"), definition.__name__
        is_global = "<" not in name  # Unlike `<lambda>` or `f.<locals>.g`.
        if is_global and (path := self.path_of(definition)):
            return code_for_global(module_name(self._root, path, self._package), name)
        if is_global and (library := self._library_of(definition)):
            is_exported = getattr(sys.modules[library], name, None) is definition
            return f"{library if is_exported else definition.__module__}.{name}"
        for prefix, namespace in _TORCH_NAMESPACES.items():
            if getattr(namespace, short_name, None) is definition:
                return f"{prefix}.{short_name}"
        if definition in (functools.partial, argparse.Namespace):
            return f'load("{definition.__module__}").{name}'
        raise _Inexpressible

    def _library_of(self, definition: Any) -> str | None:
        library = (getattr(definition, "__module__", None) or "").partition(".")[0]
        return library if library in self._included else None


def _common_batch_size(arguments: Sequence[Any]) -> int | None:
    """The length that all arrays share. None if they differ, or if a container may hold more of the batch."""
    if any(hasattr(value, "__iter__") and not hasattr(value, "ndim") for value in arguments):
        return None
    lengths = {len(value) for value in arguments if getattr(value, "ndim", 0)}
    return lengths.pop() if len(lengths) == 1 else None


def _tensor_like(tensor: torch.Tensor, batch_size: int | None) -> str:
    """Code for a few integers as they are, and otherwise for random values in the tensor's range."""
    shape = tuple(tensor.shape)
    if batch_size and shape:
        shape = (min(batch_size, _LARGEST_BATCH), *shape[1:])
    if tensor.is_floating_point():
        is_fraction = bool(((tensor >= 0) & (tensor <= 1)).all())
        return f"torch.rand({shape})" if is_fraction else f"torch.randn({shape})"
    if tensor.is_complex():
        return f"torch.complex(torch.randn({shape}), torch.randn({shape}))"
    if tensor.numel() <= _LARGEST_LITERAL and shape == tuple(tensor.shape):
        return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
    if tensor.dtype == torch.bool:
        return f"torch.rand({shape}) < {tensor.float().mean():.2f}"
    values = tensor.clamp(min=0) if tensor.min() == _IGNORED_LABEL else tensor
    dtype = "" if tensor.dtype == torch.int64 else f", dtype={tensor.dtype}"
    return f"torch.randint({int(values.min())}, {int(values.max()) + 1}, {shape}{dtype})"
