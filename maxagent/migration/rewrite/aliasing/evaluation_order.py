"""What a statement evaluates before and after one call in it, for moving that call to a line of its own."""

from collections.abc import Iterator

import libcst as cst

from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.analysis.scopes import SourceFile

_ONLY_REFER = (cst.Name, cst.Attribute, cst.Subscript, cst.Tuple, cst.List, cst.StarredElement)


def _path_up(file: SourceFile, node: cst.CSTNode, point: Point) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """Yield each node from this one up to the point's statement, with its parent."""
    while node is not point.statement:
        yield node, file.parents[node]
        node = file.parents[node]


def comprehensions_around(file: SourceFile, node: cst.CSTNode, point: Point) -> list[cst.BaseComp]:
    """Return the comprehensions that the node lies in, outermost first."""
    return [parent for _, parent in _path_up(file, node, point) if isinstance(parent, cst.BaseComp)][::-1]


def runs_once(file: SourceFile, node: cst.CSTNode, point: Point) -> bool:
    """Return whether the node is evaluated exactly once whenever the line above its statement is."""
    if isinstance(point.statement, cst.While) or isinstance(file.parents[point.statement], cst.If):
        return False
    return not any(
        isinstance(parent, cst.BaseComp)
        or (isinstance(parent, cst.IfExp) and child is not parent.test)
        or (isinstance(parent, cst.BooleanOperation) and child is parent.right)
        for child, parent in _path_up(file, node, point)
    )


def computation_before(file: SourceFile, read: cst.Name, call: cst.Call, point: Point) -> cst.BaseExpression | None:
    """Return the largest expression around `read` that has made a new value by the time `call` begins."""
    found = None
    for node, _ in _path_up(file, read, point):
        if isinstance(node, cst.AssignTarget):
            return None
        is_finished = file.position(node)[2:] <= file.position(call)[:2]
        if is_finished and isinstance(node, cst.BaseExpression) and not isinstance(node, _ONLY_REFER):
            found = node
    return found


def names_read_after(file: SourceFile, call: cst.Call, point: Point) -> set[str]:
    """Return the names that the statement reads once the call has returned.

    In `x + f(x)`, the sum reads `x` after the call, though `x` stands before it.
    """
    not_after: set[cst.CSTNode] = {call}
    for child, parent in _path_up(file, call, point):
        if isinstance(parent, cst.IfExp) and child is not parent.test:
            not_after |= {parent.test, parent.body, parent.orelse} - {child}
        elif isinstance(parent, cst.BaseComp):
            not_after.add(parent.for_in)
    return {
        read.value
        for read in point.reads
        if not any(node in not_after for node, _ in _path_up(file, read, point))
        and not computation_before(file, read, call, point)
    }
