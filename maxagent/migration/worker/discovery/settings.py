"""The settings that a repository keeps for its models: in JSON and YAML files, and as its scripts' defaults."""

import ast
import contextlib
import json
import keyword
import math
from collections.abc import Iterator
from typing import Any

import yaml

Settings = dict[str, Any]  # Plain values, by names that are identifiers.

SUFFIXES = (".json", ".yaml", ".yml")
_MOST_DEPTH = 4
_MOST_ITEMS = 16  # A longer list is data.


def in_file(path: str, text: str) -> list[Settings]:
    """Each mapping in a configuration file, however it is nested."""
    try:
        content = json.loads(text) if path.endswith(".json") else yaml.safe_load(text)
    except (ValueError, RecursionError, yaml.YAMLError):
        return []
    return [settings for settings in _mappings(content, _MOST_DEPTH) if settings]


def in_script(tree: ast.Module) -> Settings:
    """The defaults of its `argparse` options."""
    settings: Settings = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            with contextlib.suppress(ValueError, TypeError, LookupError):
                flag = (
                    ast.literal_eval(keywords["dest"])
                    if "dest" in keywords
                    else max(map(ast.literal_eval, node.args), key=len)
                )
                is_switch = "action" in keywords and ast.literal_eval(keywords["action"]) == "store_true"
                settings[str(flag).lstrip("-").replace("-", "_")] = (
                    False if is_switch else ast.literal_eval(keywords["default"])
                )
    return _plain(settings)


def is_a_name(key: Any) -> bool:
    """Whether it can be written as a keyword argument."""
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


def _mappings(content: Any, depth: int) -> Iterator[Settings]:
    if isinstance(content, dict) and depth:
        yield _plain(content)
        for value in content.values():
            yield from _mappings(value, depth - 1)


def _plain(mapping: dict[Any, Any]) -> Settings:
    named = {name: value for name, value in mapping.items() if is_a_name(name)}
    return {name: value for name, value in named.items() if _is_plain(value, _MOST_DEPTH)}


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, list | tuple):
        return depth > 0 and len(value) <= _MOST_ITEMS and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
