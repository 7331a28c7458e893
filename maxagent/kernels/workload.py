"""Finding a workload: a folder under `workloads/`, or a user's file in JAXBench's convention."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

from maxagent.errors import InputError
from maxagent.kernels.dtypes import usual_dtype
from maxagent.kernels.seeds import seed_in
from maxagent.source_files import describe_syntax_error, parse_source, read_source

_BUILT_IN = Path(__file__).with_name("workloads")


@dataclass(frozen=True)
class Workload:
    """The source that defines `create_inputs`, `workload` and perhaps `get_flops`, and how to call it.

    `shape` overrides a built-in's `CONFIG`. `dtype` is what the user asked for, if anything. With `grad`, gradients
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
        sizes = _with_overrides(shapes.get(backend) or shapes["tpu"], shape, named)
        folder = _BUILT_IN / name.replace("-", "_")
        return Workload(name, read_source(folder / "reference.py"), sizes, dtype, seed_in(folder, backend), grad)
    path = Path(name)
    if path.suffix != ".py" and not path.exists():
        raise InputError(f"There is no workload {str(name)!r}. Give a Python file, or one of {', '.join(built_ins)}.")
    if shape:
        raise InputError(f"--shape is for built-in workloads. Change the sizes in create_inputs() of {path}.")
    source = read_source(path, "workload")
    try:
        parse_source(source)
    except SyntaxError as error:
        raise InputError(f"The workload {path} has a {describe_syntax_error(error)}. Fix that line.") from None
    return Workload(str(path), source, {}, dtype, None, grad)


def _with_overrides(
    defaults: dict[str, int], shape: str | Mapping[str, int] | None, models: dict[str, dict[str, int]]
) -> dict[str, int]:
    """Apply `shape`, which names one of the `models`, or gives all sizes (`8x2048x64`), or some (`seq=4096`)."""
    if isinstance(shape, str) and shape in models:
        shape = models[shape]
    given = _parse_shape(shape, list(defaults)) if isinstance(shape, str) else dict(shape or {})
    if given is None or not given.keys() <= defaults.keys() or any(size < 1 for size in given.values()):
        named = ",".join(f"{name}={size}" for name, size in defaults.items())
        ordered = "x".join(map(str, defaults.values()))
        raise InputError(
            f"Cannot read --shape {shape!r}. Give positive sizes, as in {named} or {ordered}, "
            f"or one of {', '.join(models)}."
        )
    return {**defaults, **given}


def _parse_shape(text: str, names: list[str]) -> dict[str, int] | None:
    """Read sizes that are given in the order of `names`, or by name. Return None if the text is neither."""
    text = "".join(text.lower().split())
    if re.fullmatch(r"[0-9]{1,12}([x×,][0-9]{1,12})*", text):
        sizes = [int(size) for size in re.split("[x×,]", text)]
        return dict(zip(names, sizes, strict=True)) if len(sizes) == len(names) else None
    pairs = [re.fullmatch(r"(\w+)=([0-9]{1,12})", part) for part in text.split(",")]
    sizes_by_name = {pair[1]: int(pair[2]) for pair in pairs if pair}
    return sizes_by_name if len(sizes_by_name) == len(pairs) else None
