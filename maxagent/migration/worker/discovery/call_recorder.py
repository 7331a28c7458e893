"""Runs inside the user's own command, and writes down how its models were built, and they and its functions called."""

import functools
import importlib
import inspect
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from maxagent.migration.protocol.found_examples import FoundExample, write_found
from maxagent.migration.worker.discovery.function_recorder import FunctionRecorder
from maxagent.migration.worker.discovery.value_code import BUILT_WITH, ValueCoder, if_expressible
from maxagent.migration.worker.torch.one_rank import run_as_one_rank

_PATIENCE = 10  # Calls in a row that bring no new example, after which the command is only repeating itself.


class CallRecorder:
    """Writes an example to `folder` for each new way in which the process calls one of the project's models.

    The models of the `included` libraries count as the project's.
    """

    def __init__(self, root: str, package: str | None, folder: str, included: Collection[str] = ()) -> None:
        self._folder, self._included = Path(folder), included
        self._coder = ValueCoder(Path(root), package, included)
        self._seen: set[tuple[Any, ...]] = set()  # Each model's class and construction, and the form of its call.
        self._depth = 0  # How many recorded calls are running. What they call in turn is part of their example.
        self._repeats = 0
        self._functions = FunctionRecorder(Path(root), self._coder, self._keep, self._note_repeat)

    def install(self) -> None:
        """Patch PyTorch and the included libraries, for the rest of the process."""
        run_as_one_rank()
        call_module = torch.nn.Module.__call__

        def recorded_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._depth or not self._coder.is_ours(type(module)):
                return call_module(module, *args, **kwargs)
            # It is written first, since the call may change its arguments.
            example = if_expressible(self._coder.example, module, args, kwargs)
            self._depth += 1
            try:
                with self._functions.in_module():
                    result = call_module(module, *args, **kwargs)
            finally:
                self._depth -= 1
            self._note(module, (len(args), *kwargs), example)
            return result

        torch.nn.Module.__call__ = recorded_call  # type: ignore[method-assign]
        torch.nn.Module.__new__ = staticmethod(self._new_module)  # type: ignore[assignment]
        for library in self._included:
            self._watch_factories(library)
        self._functions.install()

    def _new_module(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = object.__new__(cls)
        # It is written now, since the constructor may change a configuration that it is given.
        vars(module)[BUILT_WITH] = if_expressible(self._coder.call, cls, args, kwargs)
        return module

    def _watch_factories(self, library: str) -> None:
        """A model from `create_model` is written down as that call, so that the example reaches the factory too."""
        importlib.import_module(library)
        for module_name in (library, f"{library}.models"):
            if module := sys.modules.get(module_name):
                for name, function in list(vars(module).items()):
                    if inspect.isfunction(function):
                        vars(module)[name] = self._as_factory(function, f"{module.__name__}.{name}")

    def _as_factory(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def factory(*args: Any, **kwargs: Any) -> Any:
            arguments = if_expressible(self._coder.arguments, args, kwargs)
            result = function(*args, **kwargs)
            if arguments is not None and isinstance(result, torch.nn.Module):
                vars(result)[BUILT_WITH] = f"{name}({arguments})"
            return result

        return factory

    def _note(self, module: Any, call_form: tuple[Any, ...], example: str | None) -> None:
        """Keep the example if it is new. A function's loop over a model counts as one repeat, once it has ended."""
        key = type(module), vars(module).get(BUILT_WITH), call_form
        if key not in self._seen:
            self._seen.add(key)
            self._keep(FoundExample(self._coder.path_of(type(module)) or "", example) if example else None)
        elif not self._functions.is_waiting:
            self._note_repeat()

    def _keep(self, example: FoundExample | None) -> None:
        self._repeats = 0
        if example:
            write_found(self._folder, example)

    def _note_repeat(self) -> None:
        """End a command that has stopped showing new examples."""
        self._repeats += 1
        if self._repeats >= _PATIENCE:
            os.kill(os.getpid(), signal.SIGKILL)
