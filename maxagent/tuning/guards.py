"""Rewriting one function so that it takes the tuned values only for the arguments at which they were checked.

A kernel may need its blocks to divide its axes, so a new default could break it at shapes where it is right today.
"""

import ast
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from maxagent.kernels.imports.record import Place, with_replacements
from maxagent.source_files import parse_source
from maxagent.tuning.protocol import Code

_MAKES_SETTINGS = re.compile("config|default|param|block|til|size", re.IGNORECASE)  # Other calls may have effects.
_COMMENT = "# The tuned blocks were checked only for these arguments."


@dataclass(frozen=True)
class Guard:
    """If all `tests` hold, some `parameters`, `outer_values` and `literals` of a function get other values."""

    tests: list[Code]
    parameters: Mapping[str, Code] = field(default_factory=dict)
    outer_values: Mapping[str, Code] = field(default_factory=dict)  # By the expressions that read them.
    literals: Mapping[Place, tuple[str, str]] = field(default_factory=dict)  # Each with its knob's name and new code.


def function_at(text: str, line: int) -> ast.FunctionDef | None:
    """The function whose definition starts on a line, with its decorators."""
    functions = (node for node in ast.walk(parse_source(text)) if isinstance(node, ast.FunctionDef))
    return next((node for node in functions if _first_line(node) == line), None)


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def outer_expressions(function: ast.FunctionDef) -> set[str]:
    """What a function reads from its module, as in `BLOCK`, `sizes.TILES["rows"]` or `Config()`."""
    nodes = list(ast.walk(function))
    local = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}

    def is_outer(node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name not in local
            case ast.Attribute(inner) | ast.Subscript(inner, ast.Constant()):
                return is_outer(inner)
            case ast.Call(inner, [], []):
                return is_outer(inner) and bool(_MAKES_SETTINGS.search(ast.unparse(inner)))
        return False

    return {ast.unparse(node) for statement in function.body for node in ast.walk(statement) if is_outer(node)}


def condition(tests: list[Code], indent: str) -> str:
    """An expression that is true if all the tests are, with a line for each."""
    lines = "\nand ".join(test.code for test in tests)
    return f"(\n{textwrap.indent(lines, indent)}\n)" if len(tests) > 1 else lines


def with_guard(file: str, text: str, function: ast.FunctionDef, guard: Guard) -> str | None:
    """The file's new text, or None if the guard changes nothing in this function."""
    taken = set(re.findall(r"\w+", text))
    flag = _unused("is_tuned", taken)
    variables: dict[str, str] = {}  # By their values.
    replacements = {}
    codes = [*guard.tests, *guard.parameters.values()]
    for node, label, tuned in (found for statement in function.body for found in _changed(file, statement, guard)):
        value = f"{tuned.code} if {flag} else {ast.unparse(node)}"
        if value not in variables:
            variables[value] = _unused(f"chosen_{label.lower().strip('_')}", taken)
        replacements[Place.of(file, node)] = variables[value]
        codes.append(tuned)
    lines = with_replacements({file: text}, replacements).get(file, text).split("\n")
    first = function.body[ast.get_docstring(function) is not None :][0]
    margin = lines[first.lineno - 1][: first.col_offset]
    if not (variables or guard.parameters) or margin.strip():  # Nothing can be put before a body on the `def` line.
        return None

    indent = margin[function.col_offset :]
    added = [*import_lines(codes), _COMMENT, f"{flag} = {condition(guard.tests, indent)}"]
    if guard.parameters:
        added += [f"if {flag}:", *(f"{indent}{name} = {value.code}" for name, value in guard.parameters.items())]
    added += [f"{variable} = {value}" for value, variable in variables.items()]
    start = _first_line(first) - 1
    while lines[start - 1].startswith(f"{margin}#"):  # A comment stays with its statement.
        start -= 1
    return "\n".join([*lines[:start], textwrap.indent("\n".join(added), margin), *lines[start:]])


def import_lines(codes: list[Code]) -> list[str]:
    modules = {name: module for code in codes for name, module in code.modules.items()}
    return [f"from {module} import {name}" if module else f"import {name}" for name, module in modules.items()]


def _changed(file: str, node: ast.AST, guard: Guard) -> Iterator[tuple[ast.expr, str, Code]]:
    """The outermost expressions that get another value, each with a label and that value."""
    if isinstance(node, ast.JoinedStr):  # Python 3.11 does not know the places in an f-string.
        return
    if isinstance(node, ast.expr) and node.lineno == node.end_lineno:
        if literal := guard.literals.get(Place.of(file, node)):
            yield node, literal[0], Code(code=literal[1], modules={})
            return
        if tuned := guard.outer_values.get(ast.unparse(node)):
            yield node, re.findall(r"\w+", ast.unparse(node))[-1], tuned
            return
    for child in ast.iter_child_nodes(node):
        yield from _changed(file, child, guard)


def _unused(name: str, taken: set[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    chosen = next(name for name in itertools.chain([name], numbered) if name not in taken)
    taken.add(chosen)
    return chosen
