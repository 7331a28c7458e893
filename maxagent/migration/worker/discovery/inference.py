"""The child that looks for a way to build and call each module class, by trying."""

import ast
import contextlib
import importlib
import itertools
import re
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from maxagent.migration import notebooks
from maxagent.migration.protocol.calls import InferExamplesRequest
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.found_examples import FoundExample, write_found, write_obstacle
from maxagent.migration.protocol.import_paths import module_name
from maxagent.migration.worker.discovery.attempts import FAILURES, LARGEST, SMALL, Attempt, attempt, evaluate
from maxagent.migration.worker.discovery.clues import Clues, gather
from maxagent.migration.worker.discovery.constructions import Arguments, Constructions, constructor_parameters
from maxagent.migration.worker.discovery.inner_models import inner_models, takes_a_model
from maxagent.migration.worker.discovery.shrinking import smaller_versions, with_large_defaults
from maxagent.migration.worker.discovery.snippets import Usage
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.torch.one_rank import run_as_one_rank
from maxagent.sandbox.child import announce
from maxagent.source_files import parse_source

_MOST_CONSTRUCTIONS = 10
_MOST_USAGES = 4  # Of one class.
_SECONDS_PER_CLASS, _SECONDS_PER_WRAPPER = 12, 30
_LONGEST_ERROR = 300

Choice = dict[str, int]  # For each of a constructor's parameters, the index of one of the guesses at it.


def infer_examples(request: InferExamplesRequest) -> None:
    """Write the examples that are found to the working folder. Each file is a stage, named by its path."""
    warnings.simplefilter("ignore")
    run_as_one_rank()
    importer = ProjectImporter(request.root, request.package)
    clues = gather(request)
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
            constructions = Constructions(module, parse_source(notebooks.read_code(request.root / path)), clues)
            search = _FileSearch(path, constructions, clues, covered)
            if request.found:
                search.wrap_models([name for file, name in request.unreached if file == path], request.found)
                continue
            for name, (step, failure) in search.run().items():
                error = _root_cause(RaisedError.of(failure, request.root, _LONGEST_ERROR), importer)
                write_obstacle(Path.cwd(), path, name, f"{step} raises {error}")
        except FAILURES as failure:
            write_obstacle(Path.cwd(), path, None, f"importing its file raises {RaisedError.of(failure, request.root)}")


def _root_cause(error: RaisedError, importer: ProjectImporter) -> RaisedError:
    """A name that cannot be imported from a file of the project is missing because that file's own import failed."""
    for path, cause in importer.skipped.items():
        if error.kind == "ImportError" and str(importer.root / path) in error.message and cause != error:
            return cause
    return error


class _FileSearch:
    """The search in one file. `covered` holds the classes that some example calls, and grows with each new one."""

    def __init__(self, path: str, constructions: Constructions, clues: Clues, covered: set[type]) -> None:
        self._path, self._file, self._clues, self._covered = path, constructions, clues, covered

    def run(self) -> dict[str, tuple[str, BaseException]]:
        """Try what the repository says, and then guess. Returns the step and the error at which each class failed."""
        file = self._file
        if {"Model", "get_inputs", "get_init_inputs"} <= file.definitions.keys():  # KernelBench's convention.
            self._try(f"{file.name('Model')}(*{file.name('get_init_inputs')}())", f"{file.name('get_inputs')}(), {{}}")
        usages = list(self._usages())
        for usage in usages:
            self._try_usage(usage, SMALL)
        for usage in usages:
            cls = file.classes.get(usage.name)
            if cls and (spelled_out := with_large_defaults(usage, constructor_parameters(cls))):
                self._try_usage(spelled_out, SMALL)
        for construction in file.written():
            self._try(construction)
        failures = {}
        for name, cls in reversed(file.classes.items()):  # Files end with their largest models, which hold the rest.
            if cls in self._covered or cls.forward is torch.nn.Module.forward:
                continue
            failed = self._guess_construction(name, cls)
            for usage in usages:
                if usage.name == name and cls not in self._covered:
                    self._try_usage(usage, LARGEST)
            if failed.error:
                step = "calling it on guessed inputs" if failed.was_built else "building it from guessed arguments"
                failures[name] = step, failed.error
        return {name: failure for name, failure in failures.items() if file.classes[name] not in self._covered}

    def wrap_models(self, names: Sequence[str], examples: Sequence[FoundExample]) -> None:
        """Give each of the named classes that takes a model those of the `examples`, with their inputs."""
        self._covered.update(cls for name, cls in self._file.classes.items() if name not in names)
        for name in reversed(names):
            cls = self._file.classes[name]
            takers = [parameter.name for parameter in constructor_parameters(cls) if takes_a_model(parameter)]
            if not takers:
                continue
            options, deadline = self._file.options(cls), time.monotonic() + _SECONDS_PER_WRAPPER
            for inner in inner_models(examples, self._path):
                if cls in self._covered or time.monotonic() > deadline:
                    break
                self._try(self._file.call(name, inner.arguments_for(options, takers)), first_input=inner.first_input)

    def _usages(self) -> Iterator[Usage]:
        """The repository's own usages of the file's classes and factories, the last of these first."""
        for name, definition in reversed(self._file.definitions.items()):
            if name in self._file.classes or name in self._file.factories:
                own = (usage for usage in self._clues.usages.get(name, ()) if _refers_to(usage, definition))
                yield from itertools.islice(own, _MOST_USAGES)

    def _try_usage(self, usage: Usage, most_parameters: int) -> None:
        """Try it from small to large, on its own inputs and then on guessed ones."""
        for version in smaller_versions(usage.call) if usage.call else ():
            result = self._try(ast.unparse(version.func), _arguments_of(version), most_parameters)
            if not result.error or result.examples:
                return
            if result.was_too_large:
                break
        for version in smaller_versions(usage.construction):
            result = self._try(ast.unparse(version), None, most_parameters)
            if not result.error or result.examples or result.was_too_large:
                return

    def _guess_construction(self, name: str, cls: Any) -> Attempt:
        """Try guesses at the arguments, and then the repository's settings. Returns the attempt that got furthest."""
        options = self._file.options(cls)
        pending: list[Choice] = [dict.fromkeys(options, 0)]
        tried: list[Choice] = []
        attempts: list[Attempt] = []
        deadline = time.monotonic() + _SECONDS_PER_CLASS
        while pending and len(tried) < _MOST_CONSTRUCTIONS and time.monotonic() < deadline:
            tried.append(choice := pending.pop(0))
            result = self._try_small(name, cls, {key: options[key][index] for key, index in choice.items()})
            if result.examples or not result.error:
                return result
            attempts.append(result)
            # A parameter that the error names is changed first.
            suspects = _words_of(result.error)
            changes = {key: new for key, new in _next_choices(choice, options).items() if new not in (*tried, *pending)}
            likely = [change for parameter, change in changes.items() if parameter in suspects]
            pending = [*likely, *pending, *(change for change in changes.values() if change not in likely)]
        for arguments in self._file.from_settings(cls):
            result = self._try(self._file.call(name, arguments))
            if result.examples or result.was_too_large:
                break
        return max(attempts, key=lambda each: each.was_built)

    def _try_small(self, name: str, cls: type, arguments: Arguments) -> Attempt:
        """If its defaults make the model large, try smaller ones before those."""
        result = self._try(self._file.call(name, arguments), None, SMALL)
        if not result.was_too_large:
            return result
        for smaller in self._file.smaller_defaults(cls):
            if (result := self._try(self._file.call(name, arguments | smaller))).examples:
                return result
        return self._try(self._file.call(name, arguments))

    def _try(
        self, construction: str, call: str | None = None, most_parameters: int = LARGEST, first_input: str | None = None
    ) -> Attempt:
        """Write the examples down that run, if the model holds a class of the file that no earlier one reached."""
        wanted = set(self._file.classes.values()) - self._covered
        result = attempt(construction, call, wanted, most_parameters, first_input) if wanted else Attempt()
        if result.examples and wanted.isdisjoint(result.called):
            return Attempt(was_built=True)
        self._covered |= result.called
        for example in result.examples:
            write_found(Path.cwd(), FoundExample(self._path, example))
        return result


def _refers_to(usage: Usage, definition: Any) -> bool:
    """Other files may define the same name."""
    with contextlib.suppress(*FAILURES):
        return evaluate(ast.unparse(usage.construction.func)) is definition
    return False


def _arguments_of(call: ast.Call) -> str:
    """The code of its arguments and its keywords, as an example has them."""
    names: list[ast.expr | None] = [ast.Constant(keyword.arg) if keyword.arg else None for keyword in call.keywords]
    keywords = ast.Dict(names, [keyword.value for keyword in call.keywords])
    return f"{ast.unparse(ast.List(call.args))}, {ast.unparse(keywords)}"


def _next_choices(choice: Choice, options: Mapping[str, Sequence[str]]) -> dict[str, Choice]:
    """For each parameter that has another guess, the choice that takes that guess and keeps the others."""
    return {name: choice | {name: index + 1} for name, index in choice.items() if index + 1 < len(options[name])}


def _words_of(error: BaseException) -> set[str]:
    """The words in the error's message and in its two innermost lines of code. They only steer the guesses."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-2:]]
    return set(re.findall(r"\w+", " ".join([str(error), *lines])))
