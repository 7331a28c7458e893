"""Runs inside the user's own command, and writes down how its models were built and called."""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import math
import os
import signal
import subprocess
import sys
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any

from maxagent.migration.protocol.found_examples import reference, write_found
from maxagent.sandbox.environment import IMPORT_THIS_MAXAGENT

_PATIENCE = 10  # Calls in a row that bring no new model, after which the command is only repeating itself.
_LARGEST_BATCH = 3
_IGNORED_LABEL = -100
_BUILT_WITH = "_maxagent_built_with"


def run_command(words: list[str], root: str, package: str | None, python: str, included: list[str]) -> None:
    hooks = Path("hooks").resolve()
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(
        f"{IMPORT_THIS_MAXAGENT}\nfrom maxagent.migration.worker.discovery.call_recorder import CallRecorder\n"
        f"CallRecorder({root!r}, {package!r}, {str(Path.cwd())!r}, {included!r}).install()\n"
    )
    environment = dict(os.environ)
    while "=" in words[0] and words[1:]:
        name, _, environment[name] = words.pop(0).partition("=")
    environment["PATH"] = os.pathsep.join([str(Path(python).parent), environment.get("PATH", "")])
    environment["PYTHONPATH"] = os.pathsep.join([str(hooks), root, str(Path.cwd()), environment["PYTHONPATH"]])
    subprocess.run(words, cwd=root, env=environment, check=False)


class _Unspellable(Exception):
    pass


class CallRecorder:
    def __init__(self, root: str, package: str | None, folder: str, included: Collection[str] = ()) -> None:
        self._root, self._package, self._folder, self._included = Path(root), package, Path(folder), included
        self._seen: set[tuple[Any, ...]] = set()
        self._depth = self._repeats = 0

    def install(self) -> None:
        import torch

        self._torch, module = torch, torch.nn.Module
        call = module.__call__

        def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            instance: Any = object.__new__(cls)
            # Spelled now, since the constructor may change a configuration that it is given.
            vars(instance)[_BUILT_WITH] = self._try(lambda: self._call_of(cls, args, kwargs))
            return instance

        def watch(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._depth or not (self._path_of(type(instance)) or self._library_of(type(instance))):
                return call(instance, *args, **kwargs)
            example = self._try(lambda: self._example(instance, args, kwargs))
            self._depth += 1
            try:
                result = call(instance, *args, **kwargs)
            finally:
                self._depth -= 1
            self._note(instance, (len(args), *kwargs), example)
            return result

        module.__new__, module.__call__ = staticmethod(construct), watch  # type: ignore[assignment,method-assign]
        for library in self._included:
            importlib.import_module(library)
            for holder in filter(None, map(sys.modules.get, (library, f"{library}.models"))):
                functions = {name: one for name, one in vars(holder).items() if inspect.isfunction(one)}
                vars(holder).update(
                    {name: self._as_factory(one, f"{holder.__name__}.{name}") for name, one in functions.items()}
                )

    def _as_factory(self, function: Any, name: str) -> Any:
        """A model from `create_model` is written down as that call, so that the example reaches the factory too."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            spelled = self._try(lambda: f"{name}({self._arguments(args, kwargs)})")
            result = function(*args, **kwargs)
            if spelled and isinstance(result, self._torch.nn.Module):
                vars(result)[_BUILT_WITH] = spelled
            return result

        return call

    def _note(self, instance: Any, form: tuple[Any, ...], example: str | None) -> None:
        key = (type(instance), vars(instance).get(_BUILT_WITH), form)
        self._repeats = self._repeats + 1 if key in self._seen else 0
        if example and key not in self._seen:
            write_found(self._folder, self._path_of(type(instance)) or "", example)
        self._seen.add(key)
        if self._repeats >= _PATIENCE:
            os.kill(os.getpid(), signal.SIGKILL)

    def _try(self, spell: Any) -> str | None:
        try:
            return str(spell())
        except _Unspellable:
            return None

    def _example(self, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        arrays = [value for value in (*args, *kwargs.values()) if getattr(value, "ndim", 0)]
        batch = len(arrays[0]) if arrays and all(len(array) == len(arrays[0]) for array in arrays) else None
        is_flat = all(hasattr(value, "ndim") or not hasattr(value, "__iter__") for value in (*args, *kwargs.values()))
        cut = functools.partial(self._spell, batch=batch if is_flat else None)
        return f"{self._spell(instance)}, {cut(args)}, {cut(kwargs)}"

    def _path_of(self, thing: Any) -> str | None:
        file = Path(getattr(sys.modules.get(getattr(thing, "__module__", "")), "__file__", None) or "/").resolve()
        return file.relative_to(self._root).as_posix() if file.is_relative_to(self._root) else None

    def _library_of(self, thing: Any) -> str | None:
        library = (getattr(thing, "__module__", None) or "").partition(".")[0]
        return library if library in self._included else None

    def _call_of(self, function: Any, args: Any, kwargs: Any) -> str:
        return f"{self._spell(function)}({self._arguments(args, kwargs)})"

    def _arguments(self, args: Any, kwargs: Any) -> str:
        return ", ".join([*map(self._spell, args), *(f"{name}={self._spell(value)}" for name, value in kwargs.items())])

    def _spell(self, value: Any, batch: int | None = None) -> str:
        """Code that gives `value` again, or for a tensor one like it."""
        torch, spell = self._torch, functools.partial(self._spell, batch=batch)
        if isinstance(value, torch.Tensor):
            return self._tensor_like(value, batch)
        if isinstance(value, torch.nn.Module) and vars(value).get(_BUILT_WITH):
            return str(vars(value)[_BUILT_WITH])
        if isinstance(value, enum.Enum):
            return f"{spell(type(value))}.{value.name}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if isinstance(value, torch.device):
            return "'cpu'"
        if type(value) in (list, tuple, torch.Size):
            items = ", ".join(map(spell, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, functools.partial):
            return self._call_of(functools.partial, (value.func, *value.args), value.keywords)
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._name_of(value)
        if hasattr(type(value), "to_diff_dict"):  # A configuration of transformers'.
            settings = value.to_diff_dict() | {"attn_implementation": value._attn_implementation}
            return f"{spell(type(value))}(**{spell(settings)})"
        if dataclasses.is_dataclass(value):
            return self._call_of(
                type(value), (), {one.name: getattr(value, one.name) for one in dataclasses.fields(value) if one.init}
            )
        if type(value).__module__ == "numpy" and not value.shape:
            return spell(value.item())
        if isinstance(value, argparse.Namespace | types.SimpleNamespace) or (
            self._path_of(type(value)) and not callable(value)
        ):
            names = [
                name for name in dir(value) if not name.startswith("_") and not inspect.ismethod(getattr(value, name))
            ]
            settings = {name: getattr(value, name) for name in names}
            return self._call_of(
                argparse.Namespace,
                (),
                {name: one for name, one in settings.items() if self._try(functools.partial(spell, one))},
            )
        raise _Unspellable

    def _name_of(self, thing: Any) -> str:
        name, short_name = getattr(thing, "__qualname__", "<"), thing.__name__
        if "<" not in name and (path := self._path_of(thing)):
            return reference(path, self._package, name)
        if "<" not in name and (library := self._library_of(thing)):
            is_exported = getattr(sys.modules[library], name, None) is thing
            return f"{library if is_exported else thing.__module__}.{name}"
        for prefix, namespace in (
            ("torch.nn", self._torch.nn),
            ("torch.nn.functional", self._torch.nn.functional),
            ("torch", self._torch),
        ):
            if getattr(namespace, short_name, None) is thing:
                return f"{prefix}.{short_name}"
        if thing in (functools.partial, argparse.Namespace):
            return f'load("{thing.__module__}").{name}'
        raise _Unspellable

    def _tensor_like(self, tensor: Any, batch: int | None) -> str:
        shape = tuple(tensor.shape)
        shape = (min(batch, _LARGEST_BATCH), *shape[1:]) if batch and shape else shape
        if tensor.numel() <= 16 and shape == tuple(tensor.shape) and not tensor.is_floating_point():
            return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype})"
        if tensor.dtype == self._torch.bool:
            return f"torch.rand({shape}) < {tensor.float().mean():.2f}"
        if not tensor.is_floating_point():
            values = tensor.clamp(min=0) if tensor.min() == _IGNORED_LABEL else tensor
            return f"torch.randint({int(values.min())}, {int(values.max()) + 1}, {shape})"
        is_fraction = bool(((tensor >= 0) & (tensor <= 1)).all())
        return f"torch.{'rand' if is_fraction else 'randn'}({shape})"
