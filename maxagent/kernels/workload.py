"""Finding a workload: a folder under `workloads/`, a user's file in JAXBench's convention, or a function."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

from maxagent.errors import InputError
from maxagent.kernels.dtypes import usual_dtype
from maxagent.kernels.functions.calls import EXAMPLE, FunctionCall, names_function, parse_call
from maxagent.kernels.functions.sources import Invocation, workload_source
from maxagent.kernels.imports.search import with_imports
from maxagent.kernels.seeds import seed_in
from maxagent.kernels.shapes import config_sizes, first_early_read, with_overrides
from maxagent.source_files import describe_syntax_error, read_source

_BUILT_IN = Path(__file__).with_name("workloads")


@dataclass(frozen=True)
class Workload:
    """The source that defines `create_inputs`, `workload` and perhaps `get_flops`, and how to call it.

    `shape` overrides its `CONFIG`. `dtype` is what the user asked for, if anything. With `grad`, gradients
    are checked and timed too.
    """

    name: str
    source: str
    shape: dict[str, int] = field(default_factory=dict)
    dtype: str | None = None
    seed_source: str | None = None
    grad: bool = False


class BuiltInWorkload(TypedDict):
    """What a built-in's `workload.toml` holds."""

    description: str
    shapes: dict[str, dict[str, int]]  # The default sizes for each back end.
    named: dict[str, dict[str, int]]  # The sizes in real models, by the model's name.


def built_in_workloads() -> dict[str, BuiltInWorkload]:
    """Return the built-in workloads by name."""
    workloads = {}
    for file in sorted(_BUILT_IN.glob("*/workload.toml")):
        name = file.parent.name.replace("_", "-")
        workloads[name] = cast(BuiltInWorkload, tomllib.loads(file.read_text(encoding="utf-8")))
    return workloads


def load_workload(
    name: str | Path,
    backend: str,
    shape: str | Mapping[str, int] | None = None,
    dtype: str | None = None,
    *,
    grad: bool = False,
) -> Workload:
    """Load a built-in workload by its name, a file by its path, or a function by a call of it. Raises `InputError`."""
    dtype = usual_dtype(dtype)
    built_ins = built_in_workloads()
    if isinstance(name, str) and name in built_ins:
        shapes, named = built_ins[name]["shapes"], built_ins[name]["named"]
        sizes = with_overrides(shapes.get(backend) or shapes["tpu"], shape, named)
        folder = _BUILT_IN / name.replace("-", "_")
        return Workload(name, read_source(folder / "reference.py"), sizes, dtype, seed_in(folder, backend), grad)
    if names_function(name):
        call = parse_call(name)
        return function_workload(call, call, Invocation.of_example(call), shape, dtype, grad=grad)
    path = Path(name)
    if path.suffix != ".py" and not os.path.lexists(path):
        raise InputError(
            f"There is no workload {str(name)!r}. Give a Python file, a function as in {EXAMPLE}, "
            f"or one of {', '.join(built_ins)}."
        )
    source = read_source(path, "workload")
    try:
        config = config_sizes(source)
    except SyntaxError as error:
        raise InputError(f"The workload {path} has a {describe_syntax_error(error)}. Fix that line.") from None
    if shape and not config:
        raise InputError(f'--shape sets the sizes in a `CONFIG`, and {path} has none. Add CONFIG = {{"seq": 2048}}.')
    sizes = with_overrides(config, shape, {}) if shape else {}
    if line := first_early_read(source, [name for name, size in sizes.items() if size != config[name]]):
        raise InputError(
            f"--shape would not reach line {line} of {path}, which reads CONFIG as the file is imported. "
            "Read it inside create_inputs() and workload(), or edit CONFIG itself."
        )
    return Workload(str(path), with_imports(source, path), sizes, dtype, None, grad)


def function_workload(
    example: FunctionCall,
    reference: FunctionCall,
    invocation: Invocation,
    shape: str | Mapping[str, int] | None,
    dtype: str | None,
    *,
    grad: bool,
) -> Workload:
    """The workload that has the inputs in `example`, and passes them to `reference`."""
    if dtype:
        raise InputError(f"The example inputs of {example.name} have their own dtypes. Leave out --dtype.")
    if shape and not example.sizes:
        raise InputError(
            f"--shape sets the sizes that the inputs name, and these name none. Write them as in {EXAMPLE}."
        )
    sizes = with_overrides(example.sizes, shape, {}) if shape else {}
    return Workload(reference.name, workload_source(example, reference, invocation), sizes, None, None, grad)
