"""One scope's statements as a graph, and the names that are still to be read after each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import libcst as cst

from maxagent.migration.rewrite.aliasing.in_place_calls import LAYOUT_CHANGES
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import unpacked

_MEASURES = frozenset("shape size ndim dim numel device dtype is_cuda new_zeros new_ones new_full new_tensor".split())
_TAKE_A_PATTERN = frozenset("view_as reshape_as expand_as type_as zeros_like ones_like empty_like".split())


@dataclass(eq=False)
class Point:
    """A node of the control-flow graph: a simple statement, or the header of a compound one.

    A `for` has two. One evaluates its iterable, and the other, which `takes_element`, binds its target on each turn. A
    point without a statement only joins or forks paths.
    """

    statement: Any
    takes_element: bool = False
    successors: list["Point"] = field(default_factory=list)
    reads: list[cst.Name] = field(default_factory=list)
    calls: list[cst.Call] = field(default_factory=list)  # In the order in which they finish.
    live_after: frozenset[str] = frozenset()  # The names whose values may still be read.

    @property
    def targets(self) -> list[cst.BaseExpression]:
        """What the point assigns to."""
        match self.statement:
            case cst.Assign(targets=targets):
                return [target.target for target in targets]
            case cst.AnnAssign(target=target, value=cst.BaseExpression()):
                return [target]
            case cst.For(target=target) if self.takes_element:
                return [target]
        return []

    @property
    def rebinds(self) -> set[str]:
        """The names to which the point gives a new value."""
        return {part.value for target in self.targets for part in unpacked(target) if isinstance(part, cst.Name)}


def _attribute_name(node: cst.CSTNode) -> str | None:
    return node.attr.value if isinstance(node, cst.Attribute) else None


def _is_only_measured(file: SourceFile, read: cst.Name) -> bool:
    """Return whether only the tensor's shape, dtype or device is read, and not its values."""
    parent = file.parents[read]
    if isinstance(parent, cst.Arg) and isinstance(call := file.parents[parent], cst.Call):
        return _attribute_name(call.func) in _TAKE_A_PATTERN
    return _attribute_name(parent) in _MEASURES


@dataclass(frozen=True)
class _Exits:
    """The points to which `break`, `continue` and an exception lead."""

    after_loop: tuple[Point, ...] = ()
    next_turn: tuple[Point, ...] = ()
    handlers: tuple[Point, ...] = ()


class ControlFlow:
    """The control-flow graph of one scope, with the names that are live at each point.

    `points` are in the order of the source. `outlive` has the names that other scopes can see. The graph is built
    backwards, so each method is given the point that follows, and returns the first point of what it adds.
    """

    def __init__(self, scope: Scope) -> None:
        self.points: list[Point] = []
        self.end = Point(None)
        self.entry = self._block(scope.node, self.end, _Exits())
        self.points.reverse()
        self.outlive: set[str] = set()
        self._attach_expressions(scope)
        self.live_on_entry = self._find_live_names()

    def _block(self, holder: Any, following: Point, exits: _Exits) -> Point:
        """Add the body of `holder`, which is None for a missing `else` or `finally`."""
        if holder is None:
            return following
        statements: Sequence[Any] = holder.body if isinstance(holder.body, Sequence) else holder.body.body
        for statement in reversed(statements):
            following = self._statement(statement, following, exits)
        return following

    def _point(self, statement: Any, successors: Sequence[Point], exits: _Exits) -> Point:
        self.points.append(Point(statement, successors=[*successors, *exits.handlers]))
        return self.points[-1]

    def _statement(self, statement: Any, following: Point, exits: _Exits) -> Point:
        """Add one statement, with any blocks inside it."""
        match statement:
            case cst.SimpleStatementLine() | cst.Else():
                return self._block(statement, following, exits)
            case cst.Return() | cst.Raise():
                return self._point(statement, [self.end], exits)
            case cst.Break():
                return self._point(statement, exits.after_loop, exits)
            case cst.Continue():
                return self._point(statement, exits.next_turn, exits)
            case cst.If(orelse=other):
                otherwise = self._statement(other, following, exits) if other else following
                return self._point(statement, [self._block(statement, following, exits), otherwise], exits)
            case cst.For() | cst.While():
                return self._loop(statement, following, exits)
            case cst.With():
                return self._point(statement, [self._block(statement, following, exits)], exits)
            case cst.Match(cases=cases):
                bodies = [self._block(case, following, exits) for case in reversed(cases)]
                return self._point(statement, [*bodies, following], exits)
            case cst.Try() | cst.TryStar():
                last = self._block(statement.finalbody, following, exits)
                handlers = [self._block(handler, last, exits) for handler in statement.handlers]
                if statement.finalbody:
                    handlers.append(last)
                inside = replace(exits, handlers=(*handlers, *exits.handlers))
                body = self._block(statement, self._block(statement.orelse, last, exits), inside)
                return self._point(statement, [body], inside)
        return self._point(statement, [following], exits)

    def _loop(self, statement: cst.For | cst.While, following: Point, exits: _Exits) -> Point:
        """Add a loop. Each turn begins at a fork, which leads into the body or out of the loop."""
        fork = Point(None, successors=[self._block(statement.orelse, following, exits)])
        turn = fork if isinstance(statement, cst.For) else Point(statement, successors=[fork])
        body = self._block(statement, turn, replace(exits, after_loop=(following,), next_turn=(turn,)))
        if isinstance(statement, cst.While):
            fork.successors.append(body)
            self.points += [fork, turn]
            return turn
        fork.successors.append(Point(statement, takes_element=True, successors=[body]))
        self.points += [fork.successors[-1], fork]
        return self._point(statement, [fork], exits)

    def _attach_expressions(self, scope: Scope) -> None:
        """Give each point its reads and calls, and fill in `outlive`."""
        file = scope.file
        by_statement = {point.statement: point for point in self.points if not point.takes_element}
        # A read of only the shape or the dtype sees no write, unless the scope has writes that change those.
        assigns_data = any(_attribute_name(target) == "data" for point in self.points for target in point.targets)
        changes_layout = assigns_data or any(_attribute_name(call.func) in LAYOUT_CHANGES for call in scope.calls)
        for name, reads in scope.reads.items():
            for read in reads:
                is_own = file.scope_of[read] is scope and not isinstance(file.parents[read], cst.NameItem)
                is_counted = is_own and (changes_layout or not _is_only_measured(file, read))
                if is_counted and (point := by_statement.get(file.statement_of(read))):
                    point.reads.append(read)
                if not is_own or name not in scope.bindings:
                    self.outlive.add(name)
        for call in sorted(scope.calls, key=lambda call: file.position(call)[2:]):  # As they finish.
            if point := by_statement.get(file.statement_of(call)):
                point.calls.append(call)
        for point in self.points:
            if point.targets and (scope.is_class or file.parents.get(file.parents[point.statement]) is file.tree):
                # Other files may read what a class or the top level of a file defines.
                self.outlive |= point.rebinds
            if point.takes_element:  # Each turn reads the iterable again.
                point.reads = by_statement[point.statement].reads

    def _find_live_names(self) -> frozenset[str]:
        """Fill in each point's `live_after`, and return the names that are live on entry."""
        live_before: dict[Point, frozenset[str]] = defaultdict(frozenset)
        changed = True
        while changed:
            changed = False
            for point in reversed(self.points):
                point.live_after = frozenset().union(*(live_before[successor] for successor in point.successors))
                live = (point.live_after - point.rebinds) | {read.value for read in point.reads}
                changed |= live != live_before[point]
                live_before[point] = live
        return live_before[self.entry]
