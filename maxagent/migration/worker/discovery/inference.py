"""The child that looks for a way to build and call each module class, by trying."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import itertools
import re
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.found_examples import module_name, reference, write_found
from maxagent.migration.worker.discovery import guesses
from maxagent.migration.worker.shared import recording
from maxagent.migration.worker.shared.importer import ProjectImporter, TookTooLong, time_limit
from maxagent.migration.worker.torch.trials import is_tensor
from maxagent.sandbox.child import announce
from maxagent.source_files import parse_source, read_source

_MOST_PARAMETERS = 150_000_000
_MOST_CONSTRUCTIONS = 10
_SECONDS_PER_CALL, _SECONDS_PER_CLASS = 20, 12
_NAMESPACE = {"load": importlib.import_module, "torch": torch}
_FAILURES = (Exception, SystemExit, TookTooLong)


def search(root: str, package: str | None, paths: list[str]) -> None:
    warnings.simplefilter("ignore")
    importer = ProjectImporter(Path(root), package, lambda path, source, tree: tree, lambda path, error: True)
    covered: set[type] = set()
    for path in paths:
        announce(path)
        with contextlib.suppress(*_FAILURES):
            module = importlib.import_module(module_name(path, package))
            _FileSearch(module, path, package, parse_source(read_source(importer.root / path)), covered).run()


def _build(code: str) -> Any:
    """Stops at the first parameter past the limit, before its memory is touched."""
    total = 0

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        total += 0 if parameter is None else parameter.numel()
        if total > _MOST_PARAMETERS:
            raise MemoryError("the model is too large for an example")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count), time_limit(_SECONDS_PER_CALL):
        return eval(code, dict(_NAMESPACE))


def _required(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [
        one for one in parameters if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


class _FileSearch:
    def __init__(
        self, module: ModuleType, path: str, package: str | None, tree: ast.Module, covered: set[type]
    ) -> None:
        self._module, self._path, self._package, self._tree, self._covered = module, path, package, tree, covered
        self._own = {
            name: one for name, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__
        }
        self._classes = {
            name: one for name, one in self._own.items() if inspect.isclass(one) and issubclass(one, torch.nn.Module)
        }
        self._error: BaseException | None = None

    def _name(self, name: str) -> str:
        return reference(self._path, self._package, name)

    def run(self) -> None:
        if {"Model", "get_inputs", "get_init_inputs"} <= self._own.keys():
            self._accept(
                f"{self._name('Model')}(*{self._name('get_init_inputs')}())", [f"{self._name('get_inputs')}()"]
            )
        for code in self._written_constructions():
            if set(self._classes.values()) - self._covered:
                self._accept(code)
        for name, cls in reversed(self._classes.items()):  # Files end with their largest models, which hold the rest.
            if cls not in self._covered and cls.forward is not torch.nn.Module.forward:
                self._guess(name, cls)

    def _written_constructions(self) -> Iterator[str]:
        """Factories that need no arguments, and calls of the file's classes and factories with literal ones."""
        factories = {
            node.name
            for node in self._tree.body
            if isinstance(node, ast.FunctionDef)
            and any(isinstance(one, ast.Return) and one.value for one in ast.walk(node))
            and any(
                getattr(one, "id", None) in self._classes or getattr(one, "id", "").startswith("_")
                for one in ast.walk(node)
            )
        }
        for name, function in self._own.items():
            if name in factories and not _required(function):
                yield f"{self._name(name)}()"
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in (*self._classes, *factories):
                arguments = [*node.args, *node.keywords]
                if arguments and not any(isinstance(one, ast.Name) for part in arguments for one in ast.walk(part)):
                    yield f"{self._name(ast.unparse(node.func))}({', '.join(map(ast.unparse, arguments))})"

    def _guess(self, name: str, cls: type) -> None:
        """After a failure, the next guess changes a parameter that the failing line or message names."""
        options = {one.name: self._options(one) for one in _required(cls.__init__)[1:]}  # type: ignore[misc]
        pending = [dict.fromkeys(options, 0)]
        tried: list[dict[str, int]] = []
        deadline = time.monotonic() + _SECONDS_PER_CLASS
        while pending and len(tried) < _MOST_CONSTRUCTIONS and time.monotonic() < deadline:
            choice = pending.pop(0)
            tried.append(choice)
            arguments = ", ".join(f"{parameter}={options[parameter][index]}" for parameter, index in choice.items())
            if self._accept(f"{self._name(name)}({arguments})") or self._error is None:
                return
            frames = traceback.extract_tb(self._error.__traceback__)
            words = set(re.findall(r"\w+", " ".join([str(self._error), *(frame.line or "" for frame in frames[-2:])])))
            changes = [{**choice, one: choice[one] + 1} for one in options if choice[one] + 1 < len(options[one])]
            changes = [change for change in changes if change not in tried and change not in pending]
            named = [change for change in changes if any(change[one] != choice[one] for one in words & options.keys())]
            pending = [*named, *pending, *(change for change in changes if change not in named)]

    def _options(self, parameter: inspect.Parameter) -> list[str]:
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        if re.search("config|cfg|args|params|opt", parameter.name) or dataclasses.is_dataclass(
            self._own.get(annotation)
        ):
            records = [name for name, one in self._own.items() if dataclasses.is_dataclass(one)]
            tables = [name for name, one in vars(self._module).items() if isinstance(one, dict) and name[0] != "_"]
            if records or tables:
                return [
                    *map(self._configuration, sorted(records, key=lambda name: name != annotation)),
                    *map(self._name, tables),
                ]
        if re.search("block|layer_?(type|cls|class)", parameter.name) and not re.search(
            "size|num|blocks", parameter.name
        ):
            return [self._name(name) for name in self._classes]
        return guesses.for_parameter(parameter)

    def _configuration(self, name: str) -> str:
        """Its required fields are guessed, and sizes that default to a real model's are made small."""
        fields = {}
        for parameter in inspect.signature(self._own[name]).parameters.values():
            small = next(iter(guesses.by_name(parameter.name)), "")
            if parameter.default is parameter.empty:
                fields[parameter.name] = guesses.for_parameter(parameter)[0]
            elif type(parameter.default) is int and small.isdigit() and parameter.default > int(small):
                fields[parameter.name] = small
        return f"{self._name(name)}({', '.join(f'{field}={value}' for field, value in fields.items())})"

    def _accept(self, construction: str, given_inputs: list[str] | None = None) -> bool:
        """Write the example down if it runs and reaches a class that no earlier one did."""
        self._error = None
        try:
            model = _build(construction)
            if (
                not isinstance(model, torch.nn.Module)
                or {type(one) for one in model.modules()} & set(self._classes.values()) <= self._covered
            ):
                return False
        except _FAILURES as error:
            self._error = error
            return False
        hinted: list[int] = []
        for inputs in given_inputs or self._input_lists(model, hinted):
            try:
                self._covered |= _classes_called(model.eval(), _build(inputs))
            except _FAILURES as error:
                self._error = self._error or error
                hinted += [
                    int(size)
                    for size in re.findall(r"to have (\d+) channels|and (\d+)x\d+\)|\*, (\d+)\]", str(error))[:1]
                    for size in size
                    if size
                ]
                if isinstance(error, TookTooLong):
                    break
            else:
                write_found(Path.cwd(), self._path, f"{construction}, {inputs}, {{}}")
                return True
        return False

    def _input_lists(self, model: torch.nn.Module, hinted: list[int]) -> Iterator[str]:
        parameters, seen = _required(model.forward), set()
        first, again = (
            guesses.inputs_for(model.modules()),
            (one for _ in "1" for one in guesses.inputs_for((), hinted[:4])),
        )
        for main in itertools.chain(first, again):
            others = [_other_inputs(parameter, main) for parameter in parameters[1:]]
            for rest in itertools.islice(itertools.product(*others), 4):
                inputs = f"[{', '.join([main, *rest][: max(len(parameters), 1)])}]"
                if inputs not in seen:
                    seen.add(inputs)
                    yield inputs


def _other_inputs(parameter: inspect.Parameter, main: str) -> list[str]:
    if "mask" in parameter.name:
        return ["None"]
    if re.search("label|target|^y$", parameter.name):
        return [main, "torch.randint(0, 2, (2,))"]
    if parameter.annotation in (int, "int") or re.fullmatch("[hw]|height|width|size|start_pos|step", parameter.name):
        return ["2", "0"]
    return [main, "None"]


def _classes_called(model: torch.nn.Module, inputs: Any) -> set[type]:
    modules, called = dict(model.named_modules()), [model]

    def on_call(path: str, *_: Any) -> Callable[[Any], None]:
        called.append(modules[path])
        return lambda output: None

    with torch.no_grad(), time_limit(_SECONDS_PER_CALL), recording.watching(model, "forward", on_call):
        output = model(*inputs)
    if not any(is_tensor(leaf) and leaf.numel() for _, leaf in trees.leaves(output, is_tensor, "")):
        raise ValueError("it returns no tensor")
    return {type(module) for module in called}
