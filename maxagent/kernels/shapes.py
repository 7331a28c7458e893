"""Reading `--shape`: one shape, or a range of them."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from maxagent.errors import InputError
from maxagent.source_files import parse_source

_RANGE = re.compile(r"(?P<low>[0-9]{1,12})\s*\.\.\s*(?P<high>[0-9]{1,12})(?:\s*:\s*(?P<step>[0-9]{1,12}))?")

Shape = dict[str, int]  # Values for a workload's `CONFIG`.


class SizeRange(NamedTuple):
    """The multiples of `step` from `low` to `high`, both included."""

    low: int
    high: int
    step: int = 1

    def holds(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.step == 0

    def __str__(self) -> str:
        if self.low == self.high:
            return str(self.low)
        return f"{self.low}..{self.high}" + (f":{self.step}" if self.step > 1 else "")


ShapeRange = dict[str, SizeRange]  # Every combination of these sizes.


def lowest(ranges: ShapeRange) -> Shape:
    return {name: sizes.low for name, sizes in ranges.items()}


def highest(ranges: ShapeRange) -> Shape:
    return {name: sizes.high for name, sizes in ranges.items()}


def varying(ranges: ShapeRange) -> list[str]:
    """Return the names that have more than one size."""
    return [name for name, sizes in ranges.items() if sizes.low < sizes.high]


def only(shape: Mapping[str, int]) -> ShapeRange:
    """Return the range that holds one shape and no other."""
    return {name: SizeRange(size, size) for name, size in shape.items()}


def describe_shape(shape: Mapping[str, int | SizeRange]) -> str:
    """Return a shape or a range as `--shape` takes it."""
    return ",".join(f"{name}={size}" for name, size in shape.items())


def split_range(shape: str | Mapping[str, int | str]) -> Sequence[str | Shape]:
    """Write a range such as `heads=8,seq=512..8192:64` as three plain shapes: its two ends, and its steps."""
    if not isinstance(shape, str) and all(isinstance(size, int) for size in shape.values()):
        return [{name: int(size) for name, size in shape.items()}] * 3
    text = shape if isinstance(shape, str) else ",".join(f"{name}={size}" for name, size in shape.items())
    for found in _RANGE.finditer(text):
        low, high, step = int(found["low"]), int(found["high"]), int(found["step"] or 1)
        if not 0 < low <= high:
            raise InputError(f"Cannot read the range {found[0]}. Give two positive sizes, the smaller one first.")
        if not step or low % step or high % step:
            raise InputError(f"Cannot read the range {found[0]}. Give ends that are multiples of the step, {step}.")
    low_end, high_end = _RANGE.sub(r"\g<low>", text), _RANGE.sub(r"\g<high>", text)
    return [low_end, high_end, _RANGE.sub(lambda found: found["step"] or "1", text)]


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


def first_early_read(source: str, names: Collection[str]) -> int | None:
    """Return the first line that may read one of these sizes from `CONFIG` on import, before `--shape` has set it."""
    pending: list[ast.AST] = [parse_source(source)]
    lines = []
    for node in pending:
        match node:
            case ast.FunctionDef() | ast.Lambda():
                pending += [node.args, *getattr(node, "decorator_list", ())]
            case ast.If(ast.Compare(ast.Name("__name__"))) | ast.Assign([ast.Name()], ast.Name("CONFIG")):
                pass
            case ast.Attribute(ast.Name("CONFIG"), "update"):  # As an export's reference ends.
                pass
            case ast.Subscript(ast.Name("CONFIG"), ast.Constant(key)) | ast.Call(
                ast.Attribute(ast.Name("CONFIG"), "get"), [ast.Constant(key), *_]
            ):
                lines += [node.lineno] if key in names else []
            case ast.Name("CONFIG", ast.Load()):
                lines += [node.lineno] if names else []
            case _:
                pending += ast.iter_child_nodes(node)
    return min(lines, default=None)


def with_overrides(
    defaults: dict[str, int], shape: str | Mapping[str, int] | None, models: dict[str, dict[str, int]]
) -> dict[str, int]:
    """Apply `shape`, which names one of the `models`, or gives all sizes (`8x2048x64`), or some (`seq=4096`)."""
    if isinstance(shape, str) and shape in models:
        shape = models[shape]
    if isinstance(shape, str) and _RANGE.search(shape):
        raise InputError(f"--shape {shape!r} is a range, which only `maxagent evolve` takes. Give one shape.")
    given = _parse_shape(shape, list(defaults)) if isinstance(shape, str) else dict(shape or {})
    if given is None or not given.keys() <= defaults.keys() or any(size < 1 for size in given.values()):
        named, ordered = describe_shape(defaults), "x".join(map(str, defaults.values()))
        by_model = f", or one of {', '.join(models)}" if models else ""
        raise InputError(f"Cannot read --shape {shape!r}. Give positive sizes, as in {named} or {ordered}{by_model}.")
    return {**defaults, **given}


def _parse_shape(text: str, names: list[str]) -> dict[str, int] | None:
    """Read sizes that are given in the order of `names`, or by name. Return None if the text is neither."""
    text = "".join(text.split())
    if re.fullmatch(r"[0-9]{1,12}([xX×,][0-9]{1,12})*", text):
        sizes = [int(size) for size in re.split("[xX×,]", text)]
        return dict(zip(names, sizes, strict=True)) if len(sizes) == len(names) else None
    pairs = [re.fullmatch(r"(\w+)=([0-9]{1,12})", part) for part in text.split(",")]
    in_any_case = {name.lower(): name for name in names} | {name: name for name in names}
    sizes_by_name = {
        in_any_case.get(pair[1]) or in_any_case.get(pair[1].lower(), pair[1]): int(pair[2]) for pair in pairs if pair
    }
    return sizes_by_name if len(sizes_by_name) == len(pairs) else None
