"""Writing the workload file or the kernel file that a function stands for."""

import ast
import builtins
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from maxagent.errors import InputError
from maxagent.kernels import emitted
from maxagent.kernels.functions.calls import EXAMPLE, Argument, FunctionCall
from maxagent.kernels.functions.examples import DTYPES, ArrayWriter, has_array, require_dtypes
from maxagent.kernels.imports.record import with_record, without_record
from maxagent.kernels.imports.search import ImportSearch
from maxagent.kernels.seeds import definitions
from maxagent.source_files import parse_source, read_source, variables_in

_LIBRARIES = {"jax": "import jax", "jnp": "import jax.numpy as jnp", "np": "import numpy as np", "math": "import math"}
_OWN_NAMES = {"workload", "create_inputs", "CONFIG", "KNOBS", *_LIBRARIES}
_ALL_INPUTS = "*inputs"
_LONGEST_ARGUMENT = 100


@dataclass(frozen=True)
class Passed:
    """An argument as code. The names in it are the workload's parameters, or belong to the module of `origin`."""

    keyword: str | None
    code: str
    origin: FunctionCall | None = None

    def __str__(self) -> str:
        return f"{self.keyword}={self.code}" if self.keyword else self.code


@dataclass(frozen=True)
class Invocation:
    """The `parameters` of a `workload`, and the `arguments` with which it calls a function."""

    parameters: list[str]
    arguments: list[Passed]

    @classmethod
    def of_example(cls, call: FunctionCall) -> "Invocation":
        """Arrays, positional scalars and whatever follows from a size are inputs. Other arguments are constants."""
        if not any(has_array(argument.value) for argument in _checked(call.arguments or [])):
            raise InputError(f"{call.name} needs example inputs, with at least one array. Write them as in {EXAMPLE}.")
        inputs = _inputs_of(call)
        arguments = [
            Passed(argument.keyword, inputs.get(number) or ast.unparse(argument.value), call)
            for number, argument in enumerate(call.arguments or ())
        ]
        return cls(list(inputs.values()), arguments)

    @classmethod
    def of_file(cls, workload_source: str) -> "Invocation":
        """All the inputs of a workload's file, in order."""
        parameters = [_ALL_INPUTS]
        for statement in parse_source(without_record(workload_source)).body:
            match statement:
                case ast.FunctionDef("workload", ast.arguments([], names, None, defaults=[]), decorator_list=[]):
                    parameters = [name.arg for name in names]
        return cls(parameters, [Passed(None, parameter) for parameter in parameters])

    def adapted_to(self, call: FunctionCall) -> "Invocation":
        """A second function gets the same arguments and its own keywords, unless it passes the inputs itself."""
        own = _checked(call.arguments or [])
        if any(has_array(argument.value) for argument in own):
            raise InputError(f"{call.name} gets the workload's inputs. Leave out its arrays, or name them: {self}.")
        passed = [Passed(argument.keyword, ast.unparse(argument.value), call) for argument in own]
        passes_inputs = any(not argument.keyword or argument.code in self.parameters for argument in passed)
        return replace(self, arguments=passed) if passes_inputs else self.with_keywords(passed)

    def with_keywords(self, passed: Sequence[Passed]) -> "Invocation":
        kept = self.without({argument.keyword for argument in passed}).arguments
        return replace(self, arguments=[*kept, *passed])

    def without(self, keywords: set[str | None]) -> "Invocation":
        return replace(self, arguments=[argument for argument in self.arguments if argument.keyword not in keywords])

    def __str__(self) -> str:
        return ", ".join(self.parameters)


def _checked(arguments: list[Argument]) -> list[Argument]:
    for argument in arguments:
        require_dtypes(argument.value)
    return arguments


def _inputs_of(call: FunctionCall) -> dict[int, str]:
    """The workload's parameter for each argument that is an input, by its position."""
    inputs = {}
    for number, argument in enumerate(call.arguments or ()):
        value = argument.value.operand if isinstance(argument.value, ast.UnaryOp) else argument.value
        is_positional_scalar = not argument.keyword and isinstance(value, ast.Constant)
        if is_positional_scalar or has_array(value) or variables_in(value) & call.sizes.keys():
            inputs[number] = argument.keyword or f"x{number}"
    return inputs


def _wrapped(argument: Passed) -> str:
    """An argument as code. A long configuration gets a line for each of its fields."""
    value = ast.parse(argument.code, mode="eval").body if len(str(argument)) > _LONGEST_ARGUMENT else None
    if not isinstance(value, ast.Call):
        return str(argument)
    fields = "".join(f"    {ast.unparse(part)},\n" for part in (*value.args, *value.keywords))
    return str(replace(argument, code=f"{ast.unparse(value.func)}(\n{fields})"))


@dataclass
class FileWriter:
    """Collects the imports of a file while its parts are written. `defined` are the names that need none."""

    defined: set[str] = field(default_factory=set)
    _lines: list[str] = field(default_factory=list)
    _calls: list[FunctionCall] = field(default_factory=list)

    def calling(self, call: FunctionCall, invocation: Invocation, name: str = "workload") -> str:
        """A function of the invocation's parameters that calls the user's."""
        self.defined |= {parameter.lstrip("*") for parameter in invocation.parameters}
        first, dot, rest = call.function.partition(".")
        callee = f"{first}_" if first in _OWN_NAMES | self.defined else first
        self.add_import(call.module, first, callee, call)
        arguments = [replace(passed, code=self.resolved(passed.code, passed.origin)) for passed in invocation.arguments]
        lines = textwrap.indent("".join(f"{_wrapped(argument)},\n" for argument in arguments), " " * 8)
        return f"def {name}({invocation}):\n    return {callee}{dot}{rest}(\n{lines}    )\n"

    def resolved(self, code: str, origin: FunctionCall | None) -> str:
        """Import what some code names, and return it with its dtypes spelled as JAX's."""
        if origin is None:
            return code
        tree = ast.parse(code, mode="eval")
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        for node in names:
            if node.id in bound | self.defined:
                continue
            if node.id in DTYPES and node.id != "bool":
                node.id = f"jnp.{DTYPES[node.id]}"
            if library := _LIBRARIES.get(node.id.partition(".")[0]):
                self.add_line(library)
            elif not hasattr(builtins, node.id):
                self.add_import(origin.module, node.id, node.id, origin)
        return ast.unparse(tree)

    def add_import(self, module: str, name: str, alias: str, origin: FunctionCall) -> None:
        self.add_line(f"from {module} import {name}" + ("" if alias == name else f" as {alias}"))
        self._calls.append(origin)

    def add_line(self, line: str) -> None:
        if line not in self._lines:
            self._lines.append(line)

    def text(self, docstring: str, *parts: str) -> str:
        imports = "\n".join(sorted(self._lines, key=lambda line: (line.startswith("from"), line)))
        return "\n\n\n".join(part.strip("\n") for part in (f'"""{docstring}"""\n\n{imports}', *parts) if part) + "\n"

    def search(self) -> ImportSearch:
        search = ImportSearch([call.home for call in self._calls])
        for call in self._calls:
            if call.is_file:
                search.require(call.home)
        return search

    def source(self, docstring: str, *parts: str) -> str:
        """The file, with the record of what it imports."""
        text = self.text(docstring, *parts)
        return with_record(text, self.search().imports_of(text))


def workload_source(example: FunctionCall, reference: FunctionCall, invocation: Invocation) -> str:
    """A workload with the inputs in `example`, whose reference is this invocation of `reference`."""
    arrays = ArrayWriter(example)
    arguments = example.arguments or []
    inputs = [ast.unparse(arrays.code_for(arguments[number].value)) for number in _inputs_of(example)]
    writer = FileWriter({"CONFIG", *arrays.draws, *arrays.lengths.values()})
    for library in ("jax", "jnp", "np"):
        writer.add_line(_LIBRARIES[library])
    lines = "".join(f"        {writer.resolved(code, example)},\n" for code in inputs)
    sizes = [f"CONFIG = {example.sizes!r}"] if example.sizes else []
    sizes += [f"{name} = {length}" for length, name in arrays.lengths.items()]
    return writer.source(
        f"{reference.module}.{reference.function} as a workload.",
        "\n".join(sizes),
        f"def create_inputs():\n    return (\n{lines}    )",
        writer.calling(reference, invocation),
        definitions(read_source(Path(emitted.__file__).with_name("example_arrays.py")), arrays.draws),
    )


def kernel_source(kernel: FunctionCall, invocation: Invocation) -> str:
    """A kernel that is this invocation of a function."""
    writer = FileWriter()
    return writer.source(f"{kernel.module}.{kernel.function} as a kernel.", writer.calling(kernel, invocation))
