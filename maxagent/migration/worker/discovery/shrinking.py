"""Making a model of a real size small enough for an example, by the names of its arguments."""

import ast
import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from maxagent.migration.worker.discovery.snippets import Usage

# Tried in order, on the lower-case name. None is a size that others depend on too closely.
_KINDS = (
    (r"patch|kernel|stride|window|head|rate|ratio|factor|mult|scale", None),
    (r"depths?$|layers?$|blocks$|repeats$", "depth"),
    (r"(image|img|input)_?(size|res|resolution|height|width)$|resolution", "side"),
    (r"class|labels|vocab|tokens$", "count"),
    (r"dim|embd|emb|hid|width|channels?$|features|planes|mlp|ffn?\b|inner|intermediate|^d_|seq|len|context", "width"),
)
_PICKS_LAYERS = re.compile(r"indices|indexes|layer_id")  # With such an argument the depth must stay.
_MOST_DEPTH, _MOST_COUNT = 2, 50
_LEAST_WIDTH, _LEAST_SIDE = 16, 32
_LARGE_DEFAULT = 128

# How many times smaller widths and an image's sides become. The boldest comes first.
STRENGTHS = ((16, 4), (8, 2), (8, 1), (2, 1), (1, 1))


def smaller(name: str, value: Any, strength: tuple[int, int]) -> Any:
    """A setting's value in a small model. Sizes are divided, so that those which were multiples still are."""
    if isinstance(value, list | tuple):
        return type(value)(smaller(name, item, strength) for item in value)
    kind = _kind_of(name)
    if type(value) is not int or kind is None:
        return value
    if kind in ("depth", "count"):
        return min(value, _MOST_DEPTH if kind == "depth" else _MOST_COUNT)
    divisor, least = (strength[0], _LEAST_WIDTH) if kind == "width" else (strength[1], _LEAST_SIDE)
    while divisor > 1 and (value % divisor or value // divisor < least):
        divisor //= 2
    return value // divisor


def _kind_of(name: str) -> str | None:
    return next((kind for pattern, kind in _KINDS if re.search(pattern, name.lower())), None)


def smaller_settings(settings: Mapping[str, Any], strength: tuple[int, int]) -> dict[str, Any]:
    return {name: smaller(name, value, strength) for name, value in settings.items()}


def with_large_defaults(usage: Usage, parameters: Sequence[inspect.Parameter]) -> Usage | None:
    """The usage with the large sizes that it leaves to the defaults written out, so that they shrink too."""
    usage = copy.deepcopy(usage)  # Its construction is a part of its call.
    given = {keyword.arg for keyword in usage.construction.keywords}
    large = [
        ast.keyword(each.name, ast.Constant(each.default))
        for each in parameters[len(usage.construction.args) :]
        if each.name not in given and type(each.default) is int and each.default >= _LARGE_DEFAULT
    ]
    usage.construction.keywords += large
    return usage if large else None


def smaller_versions(code: ast.Call) -> Iterator[ast.Call]:
    """A construction or a call of one with smaller keyword arguments, from the smallest to the one that was given."""
    seen = set()
    for version in (*(_shrunk(code, strength) for strength in STRENGTHS), code):
        if (text := ast.unparse(version)) not in seen:
            seen.add(text)
            yield version


def _shrunk(code: ast.Call, strength: tuple[int, int]) -> ast.Call:
    code = copy.deepcopy(code)
    changed: dict[Any, Any] = {}
    keywords = [node for node in ast.walk(code) if isinstance(node, ast.keyword) and node.arg]
    if any(_PICKS_LAYERS.search(keyword.arg or "") for keyword in keywords):
        keywords = [keyword for keyword in keywords if _kind_of(keyword.arg or "") != "depth"]
    for keyword in keywords:
        for number in _numbers_in(keyword.value):
            if number.value <= _LEAST_SIDE and _kind_of(keyword.arg or "") == "width":
                continue  # So small a number may stand in an input's shape for something else.
            value = smaller(keyword.arg or "", number.value, strength)
            # An input's shape more often repeats an image's side than a width of the same size.
            if number.value > _LEAST_SIDE and (number.value not in changed or "size" in (keyword.arg or "")):
                changed[number.value] = value
            number.value = value
    for call in [node for node in ast.walk(code) if isinstance(node, ast.Call)]:
        if re.fullmatch(r"torch\.(rand[a-z]*|ones|zeros)", ast.unparse(call.func)):
            for number in (number for argument in call.args for number in _numbers_in(argument)):
                number.value = changed.get(number.value, number.value)
    return code


def _numbers_in(value: ast.expr) -> list[Any]:
    """The integer that an expression is, or those that it lists."""
    items = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
    return [item for item in items if isinstance(item, ast.Constant) and type(item.value) is int]
