"""Wrapping an example's function in a module, so that it goes through the trials that a model does."""

import functools
import inspect
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from maxagent.migration.emitted.parity_kit.routes import follow
from maxagent.migration.protocol.cases import FunctionPlan
from maxagent.migration.worker.shared.function_calls import Framework, FunctionCaller, ObjectState
from maxagent.migration.worker.shared.results import FunctionResults
from maxagent.migration.worker.torch.call_survey import CallSurvey
from maxagent.migration.worker.torch.tensors import is_tensor


class FunctionModule(torch.nn.Module):
    """Its parts are the modules that the function's call holds, and its attributes the project's other objects there.

    It is called with `arguments`.
    """

    # Slots are neither copied with a module's state nor compared.
    __slots__ = ("_caller", "call", "survey")

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.call = [function, args, kwargs]
        self.survey = CallSurvey(self.call, taken_names=dir(self))
        self._caller = FunctionCaller(self.plan, self.call, Framework(is_tensor, torch.nn.Module, _load, _as_it_is))
        for name, routes in self.plan.modules.items():
            self.add_module(name, follow(self.call, routes[0]))
        for name, held in zip(self.plan.objects, self.objects, strict=True):
            setattr(self, name, ObjectState(held))

    def forward(self, captured: list[torch.Tensor], args: Any, kwargs: Any) -> FunctionResults:
        return self._caller.call(self, captured, args, kwargs)

    @property
    def plan(self) -> FunctionPlan:
        return self.survey.plan

    @property
    def arguments(self) -> tuple[Any, Any]:
        return ([follow(self.call, route) for route in self.plan.captured], *self.call[1:]), {}

    @property
    def objects(self) -> list[Any]:
        return [follow(self.call, route) for route in self.plan.objects.values()]

    @property
    def wrote_files(self) -> bool:
        return self._caller.wrote_files

    @property
    def only_returns(self) -> bool:
        """Whether its calls so far have used no file, changed no argument and returned no module or generator."""
        return not (
            self._caller.wrote_files or self._caller.files.given() or self.plan.changed or self._caller.unpacked
        )

    @property
    def definitions(self) -> list[Any]:
        """The function, and then the class whose instance it is or is bound to."""
        function = _without_partials(self.call[0])
        owner = getattr(function, "__self__", function)
        return [function, owner if isinstance(owner, type) else type(owner)]

    @property
    def qualified_name(self) -> str:
        """As in "GPT.generate". A lambda goes by its line."""
        function, cls = self.definitions
        if inspect.ismethod(function):
            return f"{cls.__name__}.{function.__name__}"
        if not hasattr(function, "__qualname__"):
            return f"{cls.__name__}.__call__"
        if function.__name__ == "<lambda>":
            return f"the lambda on line {function.__code__.co_firstlineno}"
        return str(function.__qualname__.rpartition("<locals>.")[2])

    def prepare_files(self, root: Path) -> dict[str, np.ndarray]:
        """Copy in the project's files that arguments name by a relative path. Returns all the files that they name."""
        for route in self.plan.paths.values():
            path = Path(follow(self.call, route))
            is_inside = not path.is_absolute() and ".." not in path.parts
            if is_inside and (root / path).is_file() and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / path, path)
        return self._caller.files.given()


def _without_partials(function: Any) -> Any:
    return _without_partials(function.func) if isinstance(function, functools.partial) else function


def _load(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safetensors.torch.load(file.read_bytes())
    return torch.load(file, weights_only=False)  # The code that wrote it runs in this process anyway.


def _as_it_is(argument: Any) -> Any:
    return argument
