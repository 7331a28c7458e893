"""A kernel's tunable constants: reading them from its source, and writing new values into it."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxagent.source_files import parse_source

_EXAMPLE = 'KNOBS = {"BLOCK_M": [128, 256, 512]}'


class KnobError(ValueError):
    """`KNOBS` does not follow the convention."""


@dataclass(frozen=True)
class Knob:
    """A module constant of a kernel that a search may change.

    `choices` keeps the author's order, and holds `value` even where the author left it out.
    """

    name: str
    value: Any
    choices: tuple[Any, ...]

    @property
    def is_numeric(self) -> bool:
        """Whether all its choices are numbers. The other knobs are switches, which choose between structures."""
        return all(type(choice) in (int, float) for choice in self.choices)

    @property
    def position(self) -> int:
        """The index of its value among its choices."""
        return self.choices.index(self.value)


def read_knobs(source: str) -> list[Knob]:
    """Return a kernel's knobs, without running the file. Raises `SyntaxError` or `KnobError`."""
    constants = _constants(source)
    if "KNOBS" not in constants:
        return []
    table = _literal(constants["KNOBS"], f"KNOBS must be a literal, as in {_EXAMPLE}")
    if not isinstance(table, dict):
        raise KnobError(f"KNOBS must be a dict, as in {_EXAMPLE}")
    knobs = []
    for name, listed in table.items():
        if not isinstance(listed, list | tuple) or not listed:
            raise KnobError(f"KNOBS[{name!r}] must be a list of values, as in {_EXAMPLE}")
        if name not in constants:
            raise KnobError(f"KNOBS names {name!r}, which is not a module constant. Add `{name} = {listed[0]!r}`")
        value = _literal(constants[name], f"{name} is a knob, so it must be a literal such as {listed[0]!r}")
        choices = [choice for index, choice in enumerate(listed) if choice not in listed[:index]]
        if value not in choices:
            choices.insert(0, value)
        knobs.append(Knob(name, value, tuple(choices)))
    return knobs


def write_knobs(source: str, values: Mapping[str, Any]) -> str:
    """Return `source` with new values for some knobs, and every other byte as it was."""
    constants = _constants(source)
    lines = source.encode().splitlines(keepends=True)  # Python's columns count UTF-8 bytes.
    in_file_order = sorted(values, key=lambda name: (constants[name].lineno, constants[name].col_offset))
    for name in reversed(in_file_order):  # An edit then moves none that is still to come.
        node = constants[name]
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        edited = lines[first][: node.col_offset] + repr(values[name]).encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [edited]
    return b"".join(lines).decode()


def _constants(source: str) -> dict[str, ast.expr]:
    """Return the last value that the module's top level gives each name."""
    constants: dict[str, ast.expr] = {}
    for statement in parse_source(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=value):
                constants[name] = value
            case ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value):
                constants[name] = value
            case ast.Assign(targets=[ast.Tuple(names)], value=ast.Tuple(values)) if len(names) == len(values):
                pairs = zip(names, values, strict=True)
                constants.update({target.id: value for target, value in pairs if isinstance(target, ast.Name)})
    return constants


def _literal(node: ast.expr, complaint: str) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise KnobError(f"line {node.lineno}: {complaint}") from None
