"""Which variables are computed from which, inside one loop or function. The order of the statements plays no part."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import libcst as cst

from maxagent.migration.rewrite.analysis.syntax import unpacked

_ADDING_METHODS = ("append", "extend")


class Assignment(NamedTuple):
    """`targets` get `value`, as a whole or as a part, as in `x[i] = v` and `x.append(v)`."""

    targets: frozenset[str]
    value: cst.CSTNode
    node: cst.CSTNode


def nodes_in(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the node and all below it, without the functions and classes that it defines."""
    yield node
    for child in node.children:
        if not isinstance(child, cst.FunctionDef | cst.Lambda | cst.ClassDef | cst.BaseParenthesizableWhitespace):
            yield from nodes_in(child)


def variables_in(node: cst.CSTNode) -> set[str]:
    """Return the variables that the node mentions. An attribute of `self` counts as one."""
    match node:
        case cst.Name(value=name):
            return {name}
        case cst.Attribute(value=cst.Name(value="self"), attr=cst.Name(value=name)):
            return {f"self.{name}"}
        case cst.Attribute(value=inner) | cst.Arg(value=inner):
            return variables_in(inner)
    return {name for child in node.children for name in variables_in(child)}


def _written(targets: Iterable[cst.BaseExpression]) -> frozenset[str]:
    names: set[str] = set()
    for target in (part for whole in targets for part in unpacked(whole)):
        while isinstance(target, cst.Subscript):
            target = target.value
        names |= variables_in(target)
    return frozenset(names)


def _assignment(node: cst.CSTNode) -> Assignment | None:
    match node:
        case cst.Assign(targets=targets, value=value):
            return Assignment(_written(target.target for target in targets), value, node)
        case cst.AnnAssign(target=target, value=cst.BaseExpression() as value) | cst.For(target=target, iter=value):
            return Assignment(_written([target]), value, node)
        case cst.NamedExpr(target=target, value=value) | cst.AugAssign(target=target, value=value):
            return Assignment(_written([target]), value, node)
        case cst.Call(func=cst.Attribute(value=target, attr=method), args=[added]) if method.value in _ADDING_METHODS:
            return Assignment(_written([target]), added.value, node)
    return None


class Flow:
    """The assignments in one block."""

    def __init__(self, block: cst.CSTNode) -> None:
        self.nodes = list(nodes_in(block))
        self.assignments = [assignment for node in self.nodes if (assignment := _assignment(node))]
        self._edges = [(variables_in(assignment.value), assignment.targets) for assignment in self.assignments]

    def downstream(self, variables: Iterable[str]) -> set[str]:
        """Return these variables, and all that are computed from them."""
        reached = set(variables)
        while new := {name for read, written in self._edges if read & reached for name in written} - reached:
            reached |= new
        return reached

    def receivers(self, node: cst.CSTNode) -> set[str]:
        """Return the variables that are assigned an expression with this node in it."""
        holders = (assignment for assignment in self.assignments if node in nodes_in(assignment.value))
        return {name for assignment in holders for name in assignment.targets}
