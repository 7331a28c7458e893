"""Fitting a call to a rule's signature, and filling in its template."""

import ast
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.tables.rule import Rule

# These place or flag a PyTorch tensor, and have no counterpart.
IGNORED_KEYWORDS = frozenset(
    {"device", "requires_grad", "inplace", "non_blocking", "memory_format", "layout", "pin_memory", "generator", "copy"}
)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_ARRAY_METHODS = frozenset(("sum mean prod max min any all argmax argmin var std cumsum cumprod round conj").split())

_BINDING_POWER: dict[type, int] = {
    **{ast.NamedExpr: 0, ast.Yield: 0, ast.Lambda: 1, ast.IfExp: 2, ast.Or: 3, ast.And: 4, ast.Not: 5, ast.Compare: 6},
    **{ast.BitOr: 7, ast.BitXor: 8, ast.BitAnd: 9, ast.LShift: 10, ast.RShift: 10, ast.Add: 11, ast.Sub: 11},
    **{ast.Mult: 12, ast.MatMult: 12, ast.Div: 12, ast.FloorDiv: 12, ast.Mod: 12},
    **{ast.USub: 13, ast.UAdd: 13, ast.Invert: 13, ast.Pow: 14, ast.Await: 15},
}
ATOM = 16


@dataclass(frozen=True)
class Argument:
    """An argument's code, and what is known of it. It is the source's `node`, or the part that `trailer` picks."""

    code: str
    tags: Tags = frozenset()
    keyword: str | None = None
    star: str = ""
    node: Any = None
    trailer: str = ""


Bound = dict[str, Argument | list[Argument]]


def binding_power(code: str) -> int:
    """How tightly the expression holds together. Brackets around all of it make it an atom."""
    # A trailer attaches to the whole expression only if that is an atom.
    probe = ast.parse(f"({code}[0])", mode="eval").body
    if isinstance(probe, ast.Subscript):
        return ATOM - 1 if code.isdigit() else ATOM
    return _power_of(probe)


def _power_of(node: ast.AST) -> int:
    return _BINDING_POWER.get(type(getattr(node, "op", node)), 0 if isinstance(node, ast.Tuple) else ATOM)


def power_needed(parent: ast.AST, child: ast.AST) -> int:
    match parent:
        case ast.BinOp(op=ast.Pow()):
            return 15 if child is parent.left else 13
        case ast.BinOp():
            return _power_of(parent) + (child is parent.right)
        case ast.UnaryOp():
            return _power_of(parent)
        case ast.Compare() | ast.BoolOp() | ast.IfExp():
            return _power_of(parent) + 1
        case ast.Starred():
            return 7
        case ast.Attribute(value=base) | ast.Subscript(value=base) | ast.Call(func=base) if base is child:
            return ATOM
    return 1


def bracketed(code: str, needed: int = ATOM) -> str:
    return code if binding_power(code) >= needed else f"({code})"


def bind(rule: Rule, arguments: Sequence[Argument]) -> Bound | None:
    """The arguments by parameter name, or None if they do not fit."""
    signature = rule.parameters
    positional = [parameter.arg for parameter in signature.args]
    named = {*positional, *(parameter.arg for parameter in signature.kwonlyargs)}
    rest = signature.vararg.arg if signature.vararg else None
    bound: Bound = {}
    extra: list[Argument] = []
    for argument in arguments:
        free = [name for name in positional if name not in bound]
        if argument.star == "**":
            # Only in a constructor of arrays can it hold no more than a device and a dtype.
            if "dtype" not in named or "dim" in named:
                return None
            bound["dtype"] = Argument("dtype", node=argument.node, trailer=".get('dtype')")
        elif argument.keyword == "out" and argument.code == "None":
            continue
        elif argument.keyword:
            name = argument.keyword if argument.keyword in named else _SYNONYMS.get(argument.keyword, argument.keyword)
            if name in named and name not in bound:
                bound[name] = argument
            elif rest and name in (rest, "size", "shape"):
                extra.append(Argument(argument.code, argument.tags | {tag.SEQUENCE}, node=argument.node))
            elif name not in IGNORED_KEYWORDS:
                return None
        elif not free:
            extra.append(argument)
        elif argument.star:
            required = [name for name in free if name not in rule.defaults]
            if rest or len(required) < 2:
                return None
            bound.update(
                {name: Argument(name, node=argument.node, trailer=f"[{index}]") for index, name in enumerate(required)}
            )
        else:
            bound[free[0]] = argument
    if (extra and not rest) or named - bound.keys() - rule.defaults.keys():
        return None
    return {**bound, rest: extra} if rest else bound


@functools.cache
def _parsed(template: str) -> ast.expr:
    return ast.parse(template, mode="eval").body


def fill(rule: Rule, bound: Bound, names: Mapping[str, str], *, as_method: bool = False, dot_spacing: str = "") -> str:
    """`names` renames the template's own names, such as `support`. A method call stays one where JAX allows."""
    tree = copy.deepcopy(_parsed(rule.template))
    match tree:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="jnp"), attr=name), args=[ast.Name(id="input"), *others]):
            if as_method and name in _ARRAY_METHODS:
                tree = ast.Call(ast.Attribute(tree.args[0], name), others, tree.keywords)
    codes = {**names, **{name: code for name, code in rule.defaults.items() if code != "..."}}
    codes |= {name: _gathered(value, rule) if isinstance(value, list) else value.code for name, value in bound.items()}
    omitted = rule.defaults.keys() - codes.keys()
    root = ast.Expression(tree)
    for parent in list(ast.walk(root)):
        if isinstance(parent, ast.Call):
            parent.keywords = [one for one in parent.keywords if getattr(one.value, "id", None) not in omitted]
            parent.args = [spliced for one in parent.args for spliced in _spliced(one, bound, omitted)]
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.Name) and child.id in codes and not hasattr(child, "is_filled"):
                is_receiver = child.id == "input" and isinstance(parent, ast.Attribute)
                # `unparse` writes a name as it is, so a name can carry any code.
                child.id = bracketed(codes[child.id], power_needed(parent, child)) + dot_spacing * is_receiver
    return ast.unparse(root)


def _spliced(argument: ast.expr, bound: Bound, omitted: set[str]) -> list[ast.expr]:
    match argument:
        case ast.Name(id=name) if name in omitted:
            return []
        case ast.Starred(value=ast.Name(id=name)) if isinstance(values := bound.get(name), list):
            parts = [ast.Name(value.star + value.code) for value in values]
            for part in parts:
                part.is_filled = True  # type: ignore[attr-defined]
            return list(parts)
    return [argument]


def _gathered(values: list[Argument], rule: Rule) -> str:
    """Sizes, which PyTorch takes either one by one or as a sequence, as a sequence. `jnp` takes a lone one too."""
    if len(values) != 1:
        return f"({', '.join(value.star + value.code for value in values)})"
    (only,) = values
    is_number = not only.star and only.tags & {tag.INT, tag.TENSOR, tag.NUMPY} and tag.SEQUENCE not in only.tags
    return f"({only.code},)" if is_number and not rule.template.startswith("jnp.") else only.code
