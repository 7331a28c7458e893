"""Candidates, as code, for the arguments of the constructors in one file."""

import ast
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from maxagent.migration.protocol.found_examples import code_for_global
from maxagent.migration.worker.discovery import guesses
from maxagent.migration.worker.discovery.attempts import required_parameters
from maxagent.migration.worker.discovery.clues import Clues
from maxagent.migration.worker.discovery.settings import is_a_name
from maxagent.migration.worker.discovery.shrinking import STRENGTHS, smaller_settings
from maxagent.source_files import variables_in

Arguments = dict[str, str]  # The code of each, by its parameter's name.

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Constructions:
    """`definitions` are what the file itself defines, and `classes` the modules among them."""

    def __init__(self, module: ModuleType, tree: ast.Module, clues: Clues) -> None:
        self._module, self._tree, self._clues = module, tree, clues
        self.definitions = {
            name: value for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
        }
        self.classes = {
            name: value
            for name, value in self.definitions.items()
            if inspect.isclass(value) and issubclass(value, torch.nn.Module)
        }
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        self.factories = {function.name for function in functions if self._may_be_factory(function)}

    def name(self, name: str) -> str:
        """Code for one of the file's globals."""
        return code_for_global(self._module.__name__, name)

    def call(self, name: str, arguments: Mapping[str, str]) -> str:
        return f"{self.name(name)}({_keywords(arguments)})"

    def written(self) -> Iterator[str]:
        """Factories that need no arguments, and calls of the file's classes and factories with literal ones."""
        for name, function in self.definitions.items():
            if name in self.factories and not required_parameters(function):
                yield f"{self.name(name)}()"
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in (*self.classes, *self.factories):
                arguments = [*node.args, *node.keywords]
                if arguments and not any(map(variables_in, arguments)):
                    yield f"{self.name(ast.unparse(node.func))}({', '.join(map(ast.unparse, arguments))})"

    def _may_be_factory(self, function: ast.FunctionDef) -> bool:
        """Whether it returns something, and uses one of the file's classes or a private helper."""
        returns_a_value = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
        return returns_a_value and any(name in self.classes or name.startswith("_") for name in variables_in(function))

    def options(self, cls: type) -> dict[str, list[str]]:
        """The guesses at each parameter that has no default."""
        required = (parameter for parameter in constructor_parameters(cls) if parameter.default is parameter.empty)
        return {parameter.name: self._guesses_for(parameter, cls.__name__) for parameter in required}

    def from_settings(self, cls: type) -> Iterator[Arguments]:
        """What the repository's configurations and scripts give the constructor, from small to as it is written."""
        names = {parameter.name for parameter in constructor_parameters(cls)}
        found = {name: value for name, value in self._clues.best_settings(names, cls.__name__).items() if name in names}
        guessed = {name: options[0] for name, options in self.options(cls).items()}
        yield from (guessed | arguments for arguments in _versions(found))

    def smaller_defaults(self, cls: type) -> Iterator[Arguments]:
        """Arguments that make the model smaller than its defaults do, the boldest first."""
        defaults = {
            each.name: each.default for each in constructor_parameters(cls) if type(each.default) in (int, tuple, list)
        }
        for arguments in _versions(defaults):
            if changed := {name: code for name, code in arguments.items() if code != repr(defaults[name])}:
                yield changed

    def _guesses_for(self, parameter: inspect.Parameter, owner: str) -> list[str]:
        """The file's own configurations or classes if the parameter seems to take one, and else the usual guesses."""
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        is_dataclass = dataclasses.is_dataclass(vars(self._module).get(annotation))
        namespaces = self._namespaces(parameter.name, owner)
        takes_configuration = guesses.names_a_configuration(parameter.name) or is_dataclass
        if takes_configuration and (configurations := self._configurations(annotation, namespaces)):
            return configurations
        if guesses.names_a_layer_class(parameter.name):
            return [self.name(name) for name in self.classes]
        return [*namespaces, *guesses.for_parameter(parameter)]

    def _namespaces(self, parameter: str, owner: str) -> list[str]:
        """Objects with the attributes or keys that the file reads from a parameter, if that seems to hold settings."""
        attributes, keys = set(), set()
        for node in ast.walk(self._tree):
            match node:
                case ast.Attribute(ast.Name(name) | ast.Attribute(attr=name), attribute) if name == parameter:
                    attributes.add(attribute)
                case ast.Subscript(ast.Name(name) | ast.Attribute(attr=name), ast.Constant(str(key))) if (
                    name == parameter
                ):
                    keys.add(key)
        names = sorted(filter(is_a_name, keys or attributes))
        found = self._clues.best_settings(names, owner)
        if len(found.keys() & names) < 2 and not (names and guesses.names_a_configuration(parameter)):
            return []
        # Other files may read the other numbers. Other texts may be paths or secrets.
        found = {name: value for name, value in found.items() if name in names or not _holds_text(value)}
        kind = "dict" if keys else 'load("argparse").Namespace'
        guessed = {name: next(iter(guesses.for_name(name)), "1") for name in names}
        return [f"{kind}({_keywords(guessed | arguments)})" for arguments in _versions(found) or [{}]]

    def _configurations(self, preferred: Any, namespaces: list[str]) -> list[str]:
        """An instance of each of the file's dataclasses, the `preferred` one first, and at last its public dicts."""
        records = [
            name
            for name, value in vars(self._module).items()
            if inspect.isclass(value) and dataclasses.is_dataclass(value)
        ]
        records.sort(key=lambda name: (name != preferred, name not in self.definitions))
        tables = [name for name, value in vars(self._module).items() if isinstance(value, dict) and name[0] != "_"]
        return [*map(self._small_instance, records), *namespaces, *map(self.name, tables)]

    def _small_instance(self, dataclass_name: str) -> str:
        """Its required fields are guessed, and sizes that default to a real model's are made small."""
        fields = {}
        for parameter in inspect.signature(vars(self._module)[dataclass_name]).parameters.values():
            guess = next(iter(guesses.for_name(parameter.name)), "")
            if parameter.default is parameter.empty:
                fields[parameter.name] = guesses.for_parameter(parameter)[0]
            elif type(parameter.default) is int and guess.isdigit() and parameter.default > int(guess):
                fields[parameter.name] = guess
        return self.call(dataclass_name, fields)


def constructor_parameters(cls: type) -> list[inspect.Parameter]:
    """The constructor's named parameters, with those of the bases to which it hands `*args` and `**kwargs`."""
    named: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[: cls.__mro__.index(torch.nn.Module)]:
        if "__init__" in vars(base):
            _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
            named = {each.name: each for each in own if each.kind not in _VARIADIC} | named
            if not {each.kind for each in own}.issuperset(_VARIADIC):
                break
    return list(named.values())


def _versions(settings: Mapping[str, Any]) -> list[Arguments]:
    """The settings as code at each strength of shrinking and then as they are, without repeats."""
    versions: list[Arguments] = []
    for values in (*(smaller_settings(settings, strength) for strength in STRENGTHS), settings):
        if (arguments := {name: repr(value) for name, value in values.items()}) and arguments not in versions:
            versions.append(arguments)
    return versions


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list | tuple) else isinstance(value, str)


def _keywords(arguments: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={code}" for name, code in arguments.items())
