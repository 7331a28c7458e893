"""Fitting a call to a rule's signature, and filling in its template."""

import ast
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.engine.precedence import bracketed, precedence_needed
from maxagent.migration.rewrite.tables.rule import Rule

# These place or flag a PyTorch tensor, and have no counterpart.
IGNORED_KEYWORDS = frozenset(
    {"device", "requires_grad", "inplace", "non_blocking", "memory_format", "layout", "pin_memory", "generator", "copy"}
)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
# `x.sum()` stays a method call, although its template says `jnp.sum(input)`.
_ARRAY_METHODS = frozenset(("sum mean prod max min any all argmax argmin var std cumsum cumprod round conj").split())


@dataclass(frozen=True)
class Argument:
    """One argument of a call: its code, and what is known of it.

    It is the source's `node`, or else the part of it that `trailer` picks, such as `[0]` of a starred argument.
    """

    code: str
    tags: Tags = frozenset()
    keyword: str | None = None
    star: str = ""
    node: Any = None
    trailer: str = ""


# A call's arguments by the name of the rule's parameter. A `*sizes` parameter has a list of them.
BoundArguments = dict[str, Argument | list[Argument]]


def bind(rule: Rule, arguments: Sequence[Argument]) -> BoundArguments | None:
    """Return the arguments by the name of the rule's parameter, or None if they do not fit its signature."""
    signature = rule.parameters
    positional = [parameter.arg for parameter in signature.args]
    named = {*positional, *(parameter.arg for parameter in signature.kwonlyargs)}
    rest = signature.vararg.arg if signature.vararg else None
    bound: BoundArguments = {}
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
        elif argument.star:  # As in `x.transpose(*axes)`, where it holds all the remaining required arguments.
            required = [name for name in free if name not in rule.defaults]
            if rest or len(required) < 2:
                return None
            bound.update(
                {name: Argument(name, node=argument.node, trailer=f"[{index}]") for index, name in enumerate(required)}
            )
        else:
            bound[free[0]] = argument
    missing = named - bound.keys() - rule.defaults.keys()
    if missing or (extra and not rest):
        return None
    return {**bound, rest: extra} if rest else bound


@functools.cache
def _parsed(template: str) -> ast.expr:
    return ast.parse(template, mode="eval").body


def fill(
    rule: Rule, bound: BoundArguments, names: Mapping[str, str], *, as_method: bool = False, dot_spacing: str = ""
) -> str:
    """Return the rule's template with the arguments' code in the place of its parameters.

    `names` renames the template's own names, such as `support`. With `as_method`, a method call stays one where JAX
    allows. `dot_spacing` is the whitespace that the source has before the dot, in a chain over several lines.
    """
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
            parent.keywords = [keyword for keyword in parent.keywords if not _is_omitted(keyword.value, omitted)]
            parent.args = [part for argument in parent.args for part in _spliced(argument, bound, omitted)]
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, ast.Name) and child.id in codes and not hasattr(child, "is_filled"):
                is_receiver = child.id == "input" and isinstance(parent, ast.Attribute)
                # `unparse` writes a name as it is, so a name can carry any code.
                child.id = bracketed(codes[child.id], precedence_needed(parent, child))
                if is_receiver:
                    child.id += dot_spacing
    return ast.unparse(root)


def _is_omitted(argument: ast.expr, omitted: set[str]) -> bool:
    return isinstance(argument, ast.Name) and argument.id in omitted


def _spliced(argument: ast.expr, bound: BoundArguments, omitted: set[str]) -> list[ast.expr]:
    """Return what one argument of a template becomes: nothing if it is omitted, and several for `*sizes`."""
    if _is_omitted(argument, omitted):
        return []
    match argument:
        case ast.Starred(value=ast.Name(id=name)) if isinstance(values := bound.get(name), list):
            parts = [ast.Name(value.star + value.code) for value in values]
            for part in parts:  # The user's variable may be spelled as one of the rule's parameters is.
                part.is_filled = True  # type: ignore[attr-defined]
            return list(parts)
    return [argument]


def _gathered(values: list[Argument], rule: Rule) -> str:
    """Return sizes, which PyTorch takes either one by one or as a sequence, as a sequence.

    A lone number stays one for `jnp`, which accepts that.
    """
    if len(values) != 1:
        return f"({', '.join(value.star + value.code for value in values)})"
    (only,) = values
    is_number = not only.star and only.tags & {tag.INT, tag.TENSOR, tag.NUMPY} and tag.SEQUENCE not in only.tags
    return f"({only.code},)" if is_number and not rule.template.startswith("jnp.") else only.code
