"""Reading `--shape`."""

import ast
import re
from collections.abc import Mapping

from maxagent.errors import InputError
from maxagent.source_files import parse_source


def config_sizes(source: str) -> dict[str, int]:
    """Return the whole numbers that a workload's `CONFIG = {...}` spells out, without running the file."""
    sizes = {}
    for statement in parse_source(source).body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name("CONFIG")], value=ast.Dict(keys, values))
                | ast.AnnAssign(target=ast.Name("CONFIG"), value=ast.Dict(keys, values))
            ):
                sizes = {
                    str(key.value): value.value
                    for key, value in zip(keys, values, strict=True)
                    if isinstance(key, ast.Constant) and isinstance(value, ast.Constant) and type(value.value) is int
                }
    return sizes


def with_overrides(
    defaults: dict[str, int], shape: str | Mapping[str, int] | None, models: dict[str, dict[str, int]]
) -> dict[str, int]:
    """Apply `shape`, which names one of the `models`, or gives all sizes (`8x2048x64`), or some (`seq=4096`)."""
    if isinstance(shape, str) and shape in models:
        shape = models[shape]
    given = _parse_shape(shape, list(defaults)) if isinstance(shape, str) else dict(shape or {})
    if given is None or not given.keys() <= defaults.keys() or any(size < 1 for size in given.values()):
        named = ",".join(f"{name}={size}" for name, size in defaults.items())
        ordered = "x".join(map(str, defaults.values()))
        by_model = f", or one of {', '.join(models)}" if models else ""
        raise InputError(f"Cannot read --shape {shape!r}. Give positive sizes, as in {named} or {ordered}{by_model}.")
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
