"""The child that watches one call of the user's function: what its parameters hold, and which functions it runs."""

import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from maxagent.kernels.imports.record import imports_of, module_of
from maxagent.tuning.protocol import ArgumentValue, Survey, SurveyRequest
from maxagent.tuning.worker.tracing import import_kernel, profiled, program_digest
from maxagent.tuning.worker.values import as_code, is_unset


def survey(request: SurveyRequest) -> Survey:
    kernel = import_kernel(request, request.source)
    first, _, attributes = request.function.partition(".")
    imported = getattr(importlib.import_module(request.module), first)
    function = operator.attrgetter(attributes)(imported) if attributes else imported
    call = _CallRecorder(function)
    alias = next(name for name, value in vars(kernel).items() if value is imported)
    setattr(kernel, alias, functools.reduce(_holding, reversed(request.function.split(".")[1:]), call))

    defaults = _keyword_defaults(function)
    own_modules = [module for module in map(module_of, imports_of(request.source).files) if module in sys.modules]
    tops = {name.partition(".")[0] for name in (request.module, *own_modules)}
    watcher = _Watcher(tops, {name for name, value in defaults.items() if is_unset(value)})
    with profiled(watcher.see):
        usual = program_digest(request, kernel)

    positional = list(_parameters(function))[: call.positional_count]
    given = dict(call.keywords)
    arguments = {}
    for name, value in (defaults | given).items():
        settled = watcher.settled.get(name) if is_unset(value) else None
        if name not in positional and (written := as_code(value if settled is None else settled)):
            call.overrides = {} if settled is None else {name: settled}
            if settled is None or _gives_program(usual, request, kernel):
                arguments[name] = ArgumentValue(code=written.code, modules=written.modules, is_given=name in given)
    modules = {*own_modules, *watcher.functions}
    return Survey(arguments=arguments, functions={name: sorted(watcher.functions.get(name, ())) for name in modules})


def _holding(value: Any, attribute: str) -> Any:
    return types.SimpleNamespace(**{attribute: value})


def _gives_program(digest: str, request: SurveyRequest, kernel: types.ModuleType) -> bool:
    """A variable that has a parameter's name may mean something else, so its value must give the same program."""
    try:
        return program_digest(request, kernel) == digest
    except Exception:
        return False


class _CallRecorder:
    """Stands for the user's function in the kernel file, and may pass it other keywords."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.positional_count = 0
        self.keywords: dict[str, Any] = {}
        self.overrides: dict[str, Any] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.positional_count, self.keywords = len(arguments), keywords
        return self._function(*arguments, **keywords | self.overrides)


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _keyword_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in _parameters(function).items()
        if parameter.default is not parameter.empty and parameter.kind != parameter.POSITIONAL_ONLY
    }


class _Watcher:
    """Records the functions of some packages that run, and what they put in the place of an unset default."""

    def __init__(self, packages: Collection[str], unset: Collection[str]) -> None:
        self._packages = packages
        self._unset = unset
        self._depths: dict[str, int] = {}
        self.functions: dict[str, set[str]] = {}
        self.settled: dict[str, Any] = {}

    def see(self, frame: types.FrameType, event: str, _: Any) -> None:
        module = frame.f_globals.get("__name__") if event == "return" else None
        if not module or module.partition(".")[0] not in self._packages or module.startswith("jax._src."):
            return
        self.functions.setdefault(module, set()).add(frame.f_code.co_name)
        for name in self._unset:
            if not is_unset(value := frame.f_locals.get(name)):
                depth = _depth(frame)
                if depth < self._depths.get(name, sys.maxsize):  # The outermost is nearest to the parameter.
                    self._depths[name], self.settled[name] = depth, value


def _depth(frame: types.FrameType) -> int:
    depth = 0
    while frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return depth
