"""A function's first calls under PyTorch, which show what it changes and whether it can be compared at all."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.routes import follow
from maxagent.migration.worker.torch.attributes import fingerprints
from maxagent.migration.worker.torch.functions import FunctionModule
from maxagent.migration.worker.torch.runs import CallResults, TorchRunner
from maxagent.migration.worker.torch.state import StateCopy
from maxagent.migration.worker.torch.tensors import is_tensor


def why_incomparable(function: FunctionModule, runner: TorchRunner) -> str | None:
    """Call it, and add the arguments that it changes to its plan. Raises whatever it raises."""
    steps: list[Any] = []
    with (
        _noting_changed_arguments(function),
        _foreign_modules(function) as foreign,
        register_optimizer_step_pre_hook(lambda optimiser, args, kwargs: steps.append(optimiser)),
    ):
        _call(runner)
    if steps:
        return "it steps an optimiser; to compare training, give its script to --observe"
    if function.survey.obstacle:
        return function.survey.obstacle
    if foreign:
        return f"it runs a {foreign[0]} that is not among its arguments, and so cannot be given the same weights"
    if runner.last_call_drew_unshared:
        return "it draws from a distribution, such as a gamma, whose numbers cannot be shared"
    first, second = _call(runner), _call(runner)
    for label in sorted(first.arrays.keys() | second.arrays.keys()):
        left, right = first.arrays.get(label), second.arrays.get(label)
        is_same = left is not None and right is not None and np.array_equal(left, right, equal_nan=True)
        if not is_same and label.kind != "attribute":
            return f"under PyTorch, two identical calls differ in {label.text}, as with a clock or fresh weights"
    telling = (array for label, array in first.arrays.items() if label.kind != "buffer" and "=None" not in label.text)
    if not any(not array.size or np.isfinite(array).any() for array in telling):
        return "it returns, writes and changes nothing that can be compared"
    return None


def _call(runner: TorchRunner) -> CallResults:
    with StateCopy(runner.model).in_use():
        return runner.forward(runner.inputs)


@contextlib.contextmanager
def _noting_changed_arguments(function: FunctionModule) -> Iterator[None]:
    """A tensor that is changed and returned is compared as the result. Objects are compared as attributes."""
    before: dict[str, tuple[Any, dict[str, Any], list[Any]]] = {}

    def look_before(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        call = [None, *arguments[1:]]
        for name, route in function.survey.arguments.items():
            value = follow(call, route)
            if value is not follow(function.call, route):  # Each call gets its own copy of these.
                leaves = list(trees.leaves(value, is_tensor, ""))  # They are held, so that none is taken for another.
                before[name] = value, fingerprints(value), leaves

    def look_after(module: torch.nn.Module, arguments: tuple[Any, ...], results: Any) -> None:
        for name, (value, earlier, _) in before.items():
            is_returned = any(value is result for result in results.values())
            if not is_returned and fingerprints(value) != earlier:
                function.plan.changed[name] = function.survey.arguments[name]

    # These are registered for all modules, since a module's own hooks are part of the state that is copied.
    def only_for_the_function(hook: Any) -> Any:
        return lambda module, *rest: hook(module, *rest) if module is function else None

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(only_for_the_function(look_before)),
        torch.nn.modules.module.register_module_forward_hook(only_for_the_function(look_after)),
    ):
        yield


@contextlib.contextmanager
def _foreign_modules(function: FunctionModule) -> Iterator[list[str]]:
    """Gives the classes of the layers with weights that run inside, and that are neither held nor built there."""
    known = {id(module): module for module in function.modules()}
    foreign: list[str] = []

    def note_built(module: torch.nn.Module, name: str, parameter: Any) -> None:
        known[id(module)] = module

    def note_called(module: torch.nn.Module, arguments: Any) -> None:
        if id(module) not in known and any(True for _ in module.parameters(recurse=False)):
            foreign.append(type(module).__name__)

    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(note_built),
        torch.nn.modules.module.register_module_forward_pre_hook(note_called),
    ):
        yield foreign
