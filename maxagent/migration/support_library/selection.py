"""Choosing the definitions that a project needs: those that it names, and all that they mention in turn."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from maxagent.migration.support_library.definitions import Definition, read_library
from maxagent.migration.support_library.features import Feature, features_used

# The report tells every owner to load weights with these, whether or not the code names them.
_ALWAYS = ("Module", "load_state_dict")
# These run modules that come from files and configurations, so a project's code does not show what they need.
_OPEN_ENDED_MODULES = ("hf", "io")
_MARK = re.compile(r" +# Only with: (\w+)")
# The library casts for `autocast` in two ways: with a decorator, or with a line such as `x = autocast_low(x)`.
_AUTOCAST_LINE = re.compile(r"^(@_autocasts\(.*| +(?P<name>\w+) = _?autocast_\w+\((?P=name)\b.*)\n", re.MULTILINE)


def needed_definitions(used: Iterable[str], sources: Collection[str] | None = None) -> list[Definition]:
    """The definitions behind the names in `used`, in the library's order. Unknown names are passed over.

    They have the features that the code in `sources` may use, or all of them if that code is not known.
    """
    roots = {*_ALWAYS, *used}
    needed = _needed(roots, frozenset(Feature))
    if sources is None or any(definition.module in _OPEN_ENDED_MODULES for definition in needed):
        return needed
    return _needed(roots, features_used(sources))


def _needed(roots: set[str], features: frozenset[Feature]) -> list[Definition]:
    definitions = _library_with(features, has_autocast="autocast" in roots)
    reached = _reachable(roots, definitions)
    return [definition for name, definition in definitions.items() if name in reached]


def _reachable(roots: Iterable[str], definitions: Mapping[str, Definition]) -> set[str]:
    reached: set[str] = set()
    pending = list(roots)
    while pending:
        name = pending.pop()
        if name in definitions and name not in reached:
            reached.add(name)
            pending += definitions[name].mentions
    return reached


@functools.cache
def _library_with(features: frozenset[Feature], *, has_autocast: bool) -> dict[str, Definition]:
    """The library with only these features. The lines that cast for `autocast` do nothing unless it is entered."""
    definitions = dict(read_library().definitions)
    for name, definition in definitions.items():
        source = _with_features(definition.source, features)
        if not has_autocast:
            source = _AUTOCAST_LINE.sub("", source)
        if source != definition.source:
            definitions[name] = replace(definition, source=source, node=ast.parse(source).body[0])
    return definitions


def _with_features(source: str, features: frozenset[Feature]) -> str:
    """`source` without its marks, and without the statements that are marked with other features."""
    lines = dict(enumerate(source.splitlines(), start=1))
    marks = {number: Feature(mark[1]) for number, line in lines.items() if (mark := _MARK.fullmatch(line))}
    dropped = set(marks)
    for number, feature in marks.items():
        if feature not in features:
            first = number if lines[number - 1] else number - 1  # A method takes the blank line above it along.
            dropped.update(range(first, _end_of_statement_below(number, source) + 1))
    return "\n".join(line for number, line in lines.items() if number not in dropped)


def _end_of_statement_below(line_number: int, source: str) -> int:
    below = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt) and node.lineno > line_number)
    statement = min(below, key=lambda node: node.lineno)
    return statement.end_lineno or statement.lineno
