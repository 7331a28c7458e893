"""Choosing the definitions that a project needs: those that it names, and all that they mention in turn."""

import ast
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from maxagent.migration.support_library.definitions import Definition, read_library

# The report tells every owner to load weights with these, whether or not the code names them.
_ALWAYS = ("Module", "load_state_dict")
_SHARDING = ("make_mesh", "shard", "shard_batch", "logical_axes", "partition_specs")
# The library casts for `autocast` in two ways: with a decorator, or with a line such as `x = autocast_low(x)`.
_AUTOCAST_LINE = re.compile(r"^(@_autocasts\(.*| +(?P<name>\w+) = _?autocast_\w+\((?P=name)\b.*)\n", re.MULTILINE)


def needed_definitions(used: Iterable[str]) -> list[Definition]:
    """The definitions behind the names in `used`, in the library's order. Unknown names are passed over."""
    roots = {*_ALWAYS, *_SHARDING, *used}
    definitions = read_library().definitions if "autocast" in roots else _without_autocast()
    needed = _reachable(roots, definitions)
    return [definition for name, definition in definitions.items() if name in needed]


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
def _without_autocast() -> dict[str, Definition]:
    """The library without the lines that cast for `autocast`, which do nothing in a project that never enters it."""
    definitions = dict(read_library().definitions)
    for name, definition in definitions.items():
        source = _AUTOCAST_LINE.sub("", definition.source)
        if source != definition.source:
            definitions[name] = replace(definition, source=source, node=ast.parse(source).body[0])
    return definitions
