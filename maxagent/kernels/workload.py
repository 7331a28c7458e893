"""Finding a workload: a folder under `workloads/`, or a user's file in JAXBench's convention."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

from maxagent.errors import InputError
from maxagent.kernels.dtypes import usual_dtype
from maxagent.kernels.seeds import seed_in
from maxagent.kernels.shapes import config_sizes, with_overrides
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
    """Load a built-in workload by its name, or a user's by its path. Raises `InputError` for what cannot be used."""
    dtype = usual_dtype(dtype)
    built_ins = built_in_workloads()
    if isinstance(name, str) and name in built_ins:
        shapes, named = built_ins[name]["shapes"], built_ins[name]["named"]
        sizes = with_overrides(shapes.get(backend) or shapes["tpu"], shape, named)
        folder = _BUILT_IN / name.replace("-", "_")
        return Workload(name, read_source(folder / "reference.py"), sizes, dtype, seed_in(folder, backend), grad)
    path = Path(name)
    if path.suffix != ".py" and not path.exists():
        raise InputError(f"There is no workload {str(name)!r}. Give a Python file, or one of {', '.join(built_ins)}.")
    source = read_source(path, "workload")
    try:
        config = config_sizes(source)
    except SyntaxError as error:
        raise InputError(f"The workload {path} has a {describe_syntax_error(error)}. Fix that line.") from None
    if shape and not config:
        raise InputError(f'--shape sets the sizes in a `CONFIG`, and {path} has none. Add CONFIG = {{"seq": 2048}}.')
    return Workload(str(path), source, with_overrides(config, shape, {}) if shape else {}, dtype, None, grad)
