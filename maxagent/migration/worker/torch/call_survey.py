"""Finding what the call of an example's function holds: modules, other objects, captured tensors and files."""

import argparse
import contextlib
import functools
import inspect
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.routes import Step
from maxagent.migration.protocol.cases import EXAMPLES_FILE, FunctionPlan, Route

_DEEPEST = 8  # Steps in a route.
_LONGEST_CONTAINER = 1000  # A longer one is data, such as a vocabulary.
_CAPTURING = (FunctionType, functools.partial, SimpleNamespace, argparse.Namespace)
_LONGEST_PATH = 255  # In bytes. Asking for a file with a longer name is an error.


class CallSurvey:
    """Walks `call`, which is `[function, args, kwargs]`, and fills `plan` in. Its names avoid the `taken_names`."""

    def __init__(self, call: list[Any], taken_names: Iterable[str]) -> None:
        self.plan = FunctionPlan(file=EXAMPLES_FILE)
        self.obstacle: str | None = None  # Why no comparison is possible.
        self._taken = set(taken_names)
        self._names: dict[int, str] = {}  # Of the modules and objects, by their identity.
        function, args, kwargs = call
        names = [*_parameter_names(function), *(f"argument_{index}" for index in range(len(args)))]
        self.arguments: dict[str, Route] = {name: [1, index] for index, name in enumerate(names[: len(args)])}
        self.arguments |= {name: [2, name] for name in kwargs}

        self._visit(function, [0], "self", is_captured=False)
        for name, (container, key) in self.arguments.items():
            self._visit_argument(call[int(container)][key], [container, key], name)

    def _visit_argument(self, value: Any, route: Route, name: str) -> None:
        if isinstance(value, io.BytesIO | io.StringIO):
            self.plan.streams[name] = route
        elif isinstance(value, io.IOBase):
            self.obstacle = f"its argument {name} is an open file; give it a path or an io.BytesIO"
        elif isinstance(value, str | os.PathLike):
            if 0 < len(str(value).encode(errors="replace")) <= _LONGEST_PATH and str(value).isprintable():
                self.plan.paths[name] = route
        else:
            self._visit(value, route, name, is_captured=False)

    def _visit(self, value: Any, route: Route, name: str, is_captured: bool) -> None:
        if isinstance(value, torch.nn.Module):
            self.plan.modules.setdefault(self._name_for(value, name), []).append(route)
        elif isinstance(value, torch.Tensor):
            if is_captured:
                self.plan.captured.append(route)
        elif len(route) < _DEEPEST and id(value) not in self._names:
            if _is_object(value):
                self.plan.objects[self._name_for(value, name)] = route
            # An object's own tensors are left alone, so that what its constructor computes is compared.
            captures = isinstance(value, _CAPTURING) or (is_captured and not _is_object(value))
            for step, part in _parts(value):
                is_transparent = step in ("__self__", "func", "args", "keywords")
                part_name = str(step) if isinstance(value, FunctionType) else f"{name}_{step}"
                self._visit(part, [*route, step], name if is_transparent else part_name, captures)

    def _name_for(self, value: Any, wanted: str) -> str:
        if id(value) not in self._names:
            name = re.sub(r"\W", "_", wanted).lstrip("_") or "part"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            self._names[id(value)] = name
        return self._names[id(value)]


def _parameter_names(function: Any) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # It is built in.
        parameters = inspect.signature(function).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return []


def _is_object(value: Any) -> bool:
    """Whether it is a record, or an instance of a class of the project's that can be called."""
    is_code = isinstance(value, type | FunctionType | MethodType | functools.partial)
    return not is_code and trees.is_plain_object(value, may_be_callable=True)


def _parts(value: Any) -> list[tuple[Step, Any]]:
    if isinstance(value, MethodType):
        return [("__self__", value.__self__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, FunctionType) and Path(value.__code__.co_filename).name == EXAMPLES_FILE:
        variables = inspect.getclosurevars(value)
        return list({**variables.globals, **variables.nonlocals}.items())
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_CONTAINER:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(step, part) for step, part in items if isinstance(step, int | str)]
    return list(vars(value).items()) if _is_object(value) else []
