"""The child that looks for a way to build and call each module class, by trying."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from maxagent.migration import notebooks
from maxagent.migration.protocol.calls import InferExamplesRequest
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.found_examples import FoundExample, code_for_global, write_found, write_obstacle
from maxagent.migration.protocol.import_paths import module_name
from maxagent.migration.worker.discovery import guesses
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.results import output_arrays
from maxagent.migration.worker.shared.submodule_calls import watching
from maxagent.migration.worker.shared.time_limits import TookTooLong, time_limit
from maxagent.migration.worker.torch.one_rank import run_as_one_rank
from maxagent.migration.worker.torch.tensors import is_tensor
from maxagent.sandbox.child import announce
from maxagent.source_files import parse_source

_MOST_PARAMETERS = 150_000_000
_MOST_CONSTRUCTIONS = 10
_MOST_HINTED_SIZES = 4
_MOST_COMBINATIONS = 4  # Of the other inputs, for each guess at the first.
_SECONDS_PER_CALL, _SECONDS_PER_CLASS = 20, 12
_NAMESPACE = {"load": importlib.import_module, "torch": torch}  # What the examples file imports.
_FAILURES = (Exception, SystemExit, TookTooLong)
_LONGEST_ERROR = 300
_BUILDING, _CALLING = "building it from guessed arguments", "calling it on guessed inputs"

Failure = tuple[str, BaseException]  # The step that failed, and how.
Choice = dict[str, int]  # For each of a constructor's parameters, the index of one of the guesses at it.


def infer_examples(request: InferExamplesRequest) -> None:
    """Write the examples that are found to the working folder. Each file is a stage, named by its path."""
    warnings.simplefilter("ignore")
    run_as_one_rank()
    importer = ProjectImporter(request.root, request.package)
    covered: set[type] = set()
    for path in request.paths:
        announce(path)
        try:
            module = importlib.import_module(module_name(request.root, path, request.package))
            if importer.modules.get(path) is not module:
                write_obstacle(Path.cwd(), path, None, f"another module has its name, {module.__name__}")
                continue
            if error := importer.skipped.get(path):
                write_obstacle(Path.cwd(), path, None, f"importing its file raises {_root_cause(error, importer)}")
            search = _FileSearch(module, path, parse_source(notebooks.read_code(request.root / path)), covered)
            for name, (step, failure) in search.run().items():
                error = _root_cause(RaisedError.of(failure, request.root, _LONGEST_ERROR), importer)
                write_obstacle(Path.cwd(), path, name, f"{step} raises {error}")
        except _FAILURES as failure:
            write_obstacle(Path.cwd(), path, None, f"importing its file raises {RaisedError.of(failure, request.root)}")


def _root_cause(error: RaisedError, importer: ProjectImporter) -> RaisedError:
    """A name that cannot be imported from a file of the project is missing because that file's own import failed."""
    for path, cause in importer.skipped.items():
        if error.kind == "ImportError" and str(importer.root / path) in error.message and cause != error:
            return cause
    return error


class _FileSearch:
    """The search in one file. `covered` holds the classes that some example calls, and grows with each new one."""

    def __init__(self, module: ModuleType, path: str, tree: ast.Module, covered: set[type]) -> None:
        self._module, self._path, self._tree, self._covered = module, path, tree, covered
        self._failures: dict[str, Failure] = {}
        self._definitions = {
            name: value for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
        }
        self._classes = {
            name: value
            for name, value in self._definitions.items()
            if inspect.isclass(value) and issubclass(value, torch.nn.Module)
        }
        self._last_error: BaseException | None = None  # The first that the last construction met.
        self._was_built = False  # Whether that came from calling the model.

    def run(self) -> dict[str, Failure]:
        """Try what the file itself says, and then guess for the classes that are left. Returns how guesses failed."""
        if {"Model", "get_inputs", "get_init_inputs"} <= self._definitions.keys():  # KernelBench's convention.
            construction = f"{self._global('Model')}(*{self._global('get_init_inputs')}())"
            self._try_example(construction, f"{self._global('get_inputs')}()")
        for construction in self._written_constructions():
            if not self._covered.issuperset(self._classes.values()):
                self._try_example(construction)
        for name, cls in reversed(self._classes.items()):  # Files end with their largest models, which hold the rest.
            if cls not in self._covered and cls.forward is not torch.nn.Module.forward:
                self._guess_construction(name, cls)
        return {name: failure for name, failure in self._failures.items() if self._classes[name] not in self._covered}

    def _global(self, name: str) -> str:
        return code_for_global(self._module.__name__, name)

    def _written_constructions(self) -> Iterator[str]:
        """Factories that need no arguments, and calls of the file's classes and factories with literal ones."""
        functions = [node for node in self._tree.body if isinstance(node, ast.FunctionDef)]
        factories = {function.name for function in functions if self._may_be_factory(function)}
        for name, function in self._definitions.items():
            if name in factories and not _required_parameters(function):
                yield f"{self._global(name)}()"
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in (*self._classes, *factories):
                arguments = [*node.args, *node.keywords]
                if arguments and not any(map(_names_in, arguments)):
                    yield f"{self._global(ast.unparse(node.func))}({', '.join(map(ast.unparse, arguments))})"

    def _may_be_factory(self, function: ast.FunctionDef) -> bool:
        """Whether it returns something, and uses one of the file's classes or a private helper."""
        returns_a_value = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
        return returns_a_value and any(name in self._classes or name.startswith("_") for name in _names_in(function))

    def _guess_construction(self, name: str, cls: Any) -> None:
        """Try guesses at the constructor's arguments. After a failure, a parameter that it names is changed first."""
        parameters = _required_parameters(cls.__init__)[1:]  # Without `self`.
        options = {parameter.name: self._guesses_for(parameter) for parameter in parameters}
        pending: list[Choice] = [dict.fromkeys(options, 0)]
        tried: list[Choice] = []
        deadline = time.monotonic() + _SECONDS_PER_CLASS
        while pending and len(tried) < _MOST_CONSTRUCTIONS and time.monotonic() < deadline:
            choice = pending.pop(0)
            tried.append(choice)
            arguments = ", ".join(f"{parameter}={options[parameter][index]}" for parameter, index in choice.items())
            if self._try_example(f"{self._global(name)}({arguments})") or self._last_error is None:
                return
            if name not in self._failures or (self._was_built and self._failures[name][0] == _BUILDING):
                self._failures[name] = _CALLING if self._was_built else _BUILDING, self._last_error
            suspects = _words_of(self._last_error)
            likely, unlikely = [], []
            for parameter, change in _next_choices(choice, options).items():
                if change in tried or change in pending:
                    continue
                if parameter in suspects:
                    likely.append(change)
                else:
                    unlikely.append(change)
            pending = [*likely, *pending, *unlikely]

    def _guesses_for(self, parameter: inspect.Parameter) -> list[str]:
        """The file's own configurations or classes if the parameter seems to take one, and else the usual guesses."""
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        is_dataclass = dataclasses.is_dataclass(self._definitions.get(annotation))
        takes_configuration = guesses.names_a_configuration(parameter.name) or is_dataclass
        if takes_configuration and (configurations := self._configurations(preferred=annotation)):
            return configurations
        if guesses.names_a_layer_class(parameter.name):
            return [self._global(name) for name in self._classes]
        return guesses.for_parameter(parameter)

    def _configurations(self, preferred: Any) -> list[str]:
        """An instance of each of the file's dataclasses, the `preferred` one first, and then its public dicts."""
        records = [name for name, value in self._definitions.items() if dataclasses.is_dataclass(value)]
        records.sort(key=lambda name: name != preferred)
        tables = [name for name, value in vars(self._module).items() if isinstance(value, dict) and name[0] != "_"]
        return [*map(self._small_instance, records), *map(self._global, tables)]

    def _small_instance(self, dataclass_name: str) -> str:
        """Its required fields are guessed, and sizes that default to a real model's are made small."""
        fields = {}
        for parameter in inspect.signature(self._definitions[dataclass_name]).parameters.values():
            guess = next(iter(guesses.for_name(parameter.name)), "")
            if parameter.default is parameter.empty:
                fields[parameter.name] = guesses.for_parameter(parameter)[0]
            elif type(parameter.default) is int and guess.isdigit() and parameter.default > int(guess):
                fields[parameter.name] = guess
        arguments = ", ".join(f"{field}={value}" for field, value in fields.items())
        return f"{self._global(dataclass_name)}({arguments})"

    def _try_example(self, construction: str, known_inputs: str | None = None) -> bool:
        """Write the example down if it runs and reaches a class that no earlier one did, and say whether it did."""
        self._last_error, self._was_built = None, False
        try:
            model = _evaluate(construction)
            if not isinstance(model, torch.nn.Module) or not self._holds_uncovered_class(model):
                return False
        except _FAILURES as error:
            self._last_error = error
            return False
        self._was_built = True
        hinted_sizes: list[int] = []
        for inputs in [known_inputs] if known_inputs else _input_lists(model, hinted_sizes):
            try:
                self._covered |= _classes_called(model.eval(), _evaluate(inputs))
            except _FAILURES as error:
                self._last_error = self._last_error or error
                if isinstance(error, TookTooLong):
                    break
                if (size := _size_that_torch_expected(error)) is not None:
                    hinted_sizes.append(size)
            else:
                write_found(Path.cwd(), FoundExample(self._path, f"{construction}, {inputs}, {{}}"))
                return True
        return False

    def _holds_uncovered_class(self, model: torch.nn.Module) -> bool:
        uncovered = set(self._classes.values()) - self._covered
        return any(type(module) in uncovered for module in model.modules())


def _evaluate(code: str) -> Any:
    """Run a guess. It stops at the first parameter past the limit, before that one's memory is touched."""
    total = 0

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        total += 0 if parameter is None else parameter.numel()
        if total > _MOST_PARAMETERS:
            raise MemoryError("the model is too large for an example")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count), time_limit(_SECONDS_PER_CALL):
        return eval(code, dict(_NAMESPACE))


def _classes_called(model: torch.nn.Module, inputs: Any) -> set[type]:
    """Call the model, and return the classes of all that ran. Raises unless it returns a tensor."""
    modules, called = dict(model.named_modules()), [model]
    watch = watching(model, "forward", lambda call: called.append(modules[call.path]))
    with torch.no_grad(), time_limit(_SECONDS_PER_CALL), watch:
        output = model(*inputs)
    if not any(is_tensor(leaf) and leaf.numel() for leaf in output_arrays(output, is_tensor).values()):
        raise ValueError("it returns no tensor")
    return {type(module) for module in called}


def _input_lists(model: torch.nn.Module, hinted_sizes: list[int]) -> Iterator[str]:
    """Guesses at the arguments of `forward`. The caller adds to `hinted_sizes` as the earlier ones fail."""
    other_parameters, seen = _required_parameters(model.forward)[1:], set()

    def first_inputs() -> Iterator[str]:
        yield from guesses.first_inputs(model.modules())
        yield from guesses.first_inputs((), hinted_sizes[:_MOST_HINTED_SIZES])

    for first in first_inputs():
        options = [guesses.for_other_input(parameter, first) for parameter in other_parameters]
        for others in itertools.islice(itertools.product(*options), _MOST_COMBINATIONS):
            inputs = f"[{', '.join([first, *others])}]"
            if inputs not in seen:
                seen.add(inputs)
                yield inputs


def _next_choices(choice: Choice, options: Mapping[str, Sequence[str]]) -> dict[str, Choice]:
    """For each parameter that has another guess, the choice that takes that guess and keeps the others."""
    return {name: choice | {name: index + 1} for name, index in choice.items() if index + 1 < len(options[name])}


def _required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter for parameter in parameters if parameter.default is parameter.empty and parameter.kind not in variadic
    ]


def _names_in(node: ast.AST) -> list[str]:
    return [inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)]


# The next two read the messages of the user's code and of PyTorch. They only steer which guess is tried next.


def _words_of(error: BaseException) -> set[str]:
    """The words in the error's message and in its two innermost lines of code."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-2:]]
    return set(re.findall(r"\w+", " ".join([str(error), *lines])))


def _size_that_torch_expected(error: BaseException) -> int | None:
    """The input size that a convolution, a matrix product or a layer norm says that it wanted."""
    match = re.search(r"to have (\d+) channels|and (\d+)x\d+\)|\*, (\d+)\]", str(error))
    return int(match[1] or match[2] or match[3]) if match else None
