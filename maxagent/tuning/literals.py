"""Finding the block sizes that are written in some code, by the names under which they stand."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from maxagent.kernels.imports.record import Place
from maxagent.source_files import parse_source

_SIZE_WORD = re.compile(r"(block|blk|tile|chunk)(s|sizes?|[mnkq])?|tiling|unroll|stages|buffers|[bt][mnkq]|bkv")
_OTHER_WORD = re.compile(r"min|specs?|idx|index|ids?|offsets?|tables?|masks?")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class Literal:
    """A value that may be a knob. `label` is the name that it stands under, with its index if it is in a tuple."""

    label: str
    value: Any
    place: Place


def names_a_size(name: str) -> bool:
    """Whether a name is such as `block_q`, `BlockSizes`, `tiling`, `bm` or `pages_per_block`."""
    words = [word.lower() for word in _WORDS.findall(name)]
    return any(map(_SIZE_WORD.fullmatch, words)) and not any(map(_OTHER_WORD.fullmatch, words))


@dataclass(frozen=True)
class LiteralFinder:
    """Finds literals in the code of one `file`. The user has `named` some, in lower case, which may have any value."""

    file: str
    named: Collection[str] = ()

    def in_argument(self, keyword: str, code: str) -> list[Literal]:
        return self.under(keyword, ast.parse(code, mode="eval").body)

    def in_module(self, text: str, functions: Collection[str]) -> list[Literal]:
        """Those at the top level, in classes, and in the functions that have these names."""
        return list(self._within(parse_source(text), functions))

    def under(self, name: str, value: ast.expr) -> list[Literal]:
        """Those in a value that is given to a name."""
        return list(self._in_value(name, value, is_size=False))

    def _within(self, node: ast.AST, functions: Collection[str]) -> Iterator[Literal]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef) and child.name not in functions:
                continue
            bindings = _bindings(child)
            for name, value in bindings:
                yield from self.under(name, value)
            if isinstance(child, ast.Call):
                yield from self.under("", child)
            elif not bindings:
                yield from self._within(child, functions)

    def _in_value(self, name: str, value: ast.expr, *, is_size: bool) -> Iterator[Literal]:
        """`is_size` says that an outer name has made sizes of all the numbers in it."""
        is_named = name.lower() in self.named
        is_size = is_size or is_named or names_a_size(name)
        match value:
            case ast.Constant(constant):
                is_usual = type(constant) is int and constant > 0 and (constant % 8 == 0 or constant < 8)
                if (is_named or (is_size and is_usual)) and value.lineno == value.end_lineno:
                    yield Literal(name.lower(), constant, Place.of(self.file, value))
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    yield from self._in_value(f"{name}_{index}", part, is_size=is_size)
            case ast.IfExp(_, first, second) | ast.BoolOp(ast.Or(), [first, second]):
                for part in (first, second):
                    yield from self._in_value(name, part, is_size=is_size)
            case ast.Dict(keys, parts):
                for key, part in zip(keys, parts, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str) and key.value.isidentifier():
                        yield from self._in_value(key.value, part, is_size=is_size)
            case ast.Call():
                yield from self._in_call(name, value, is_size=is_size)
            case _:
                for call in _outermost_calls(value):
                    yield from self.under("", call)

    def _in_call(self, name: str, call: ast.Call, *, is_size: bool) -> Iterator[Literal]:
        callee = ast.unparse(call.func).rpartition(".")[2]
        if callee == "BlockSpec":  # Its numbers cannot change unless the grid does.
            return
        is_config = callee[:1].isupper() or callee == "dict"
        is_size = (is_size or names_a_size(callee)) if is_config else (is_size and callee in ("min", "field"))
        yield from self.under("", call.func)
        for index, argument in enumerate(call.args):
            label = name if callee == "min" else f"{name or callee}_{index}"
            yield from self._in_value(label if is_size else "", argument, is_size=is_size)
        for keyword in call.keywords:
            label = name if (callee, keyword.arg) == ("field", "default") else keyword.arg or ""
            yield from self._in_value(label, keyword.value, is_size=is_size)


def _bindings(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """The values that an assignment or a list of parameters gives to names."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [(_name_of(target), value) for target, value in zip(targets, values, strict=True)]
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(_name_of(target), value)]
        case ast.arguments(only_positional, positional, _, by_keyword, keyword_defaults, _, defaults):
            with_defaults = [*only_positional, *positional][-len(defaults) :] if defaults else []
            pairs = zip([*with_defaults, *by_keyword], [*defaults, *keyword_defaults], strict=True)
            return [(parameter.arg, default) for parameter, default in pairs if default]
    return []


def _name_of(target: ast.expr) -> str:
    if isinstance(target, ast.Tuple):
        return ""
    return target.attr if isinstance(target, ast.Attribute) else getattr(target, "id", "")


def _outermost_calls(node: ast.AST) -> Iterator[ast.Call]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.Call) else _outermost_calls(child)
