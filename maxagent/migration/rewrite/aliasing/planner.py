"""Every in-place write of a project, with what must follow it."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from maxagent.migration.rewrite.aliasing.alias_analysis import AliasAnalysis
from maxagent.migration.rewrite.aliasing.callees import Invocation
from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.aliasing.hand_back import Convention, HandBack, choose_convention, family_of
from maxagent.migration.rewrite.aliasing.scope_plan import Changes, PlannedWrite, Purpose, ScopePlan
from maxagent.migration.rewrite.aliasing.writes import Write, Writer, write_by_call, writes_by_statement
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile


class WritePlanner:
    """Plans every in-place write of a project, when it is constructed.

    A scope is planned again whenever more is learned of its callees, or its callers come to need more of it, until
    nothing changes.
    """

    def __init__(self, aliases: AliasAnalysis) -> None:
        self.aliases = aliases
        self.changes: dict[Scope, Changes] = defaultdict(Changes)  # What each function changes for its callers.
        self.hand_backs: dict[Scope, HandBack] = {}
        self.plans: dict[Scope, list[PlannedWrite]] = {}
        self.callers: dict[Scope, list[Invocation]] = defaultdict(list)
        all_scopes = (scope for file in aliases.project.files for scope in file.scopes.values())
        self._pending = dict.fromkeys(scope for scope in all_scopes if not isinstance(scope.node, cst.Lambda))
        for scope in self._pending:
            for call in scope.calls:
                site = aliases.callees.invocation(scope.file, call)
                for callee in site.callees:
                    self.callers[callee].append(site)
        while self._pending:
            self._plan(self._pending.popitem()[0])

    @functools.cached_property
    def compares_identity(self) -> bool:
        """Whether any migrated code asks if two arrays are the same object."""
        return self.asks_layers or any(planned.write_back.rebinds for plans in self.plans.values() for planned in plans)

    @functools.cached_property
    def asks_layers(self) -> bool:
        """Whether any migrated code asks a layer if it was built with `inplace=True`."""
        all_planned = (planned for plans in self.plans.values() for planned in plans)
        return any(planned.write.writer is Writer.SOME_LAYER and planned.write_back.is_seen for planned in all_planned)

    def writes_in(self, file: SourceFile, statement: cst.CSTNode) -> list[PlannedWrite]:
        """Return the statement's writes in the order in which they happen.

        For a compound statement, those are only the writes in its header.
        """
        plans = self.plans.get(file.scope_of[statement], ())
        return [planned for planned in plans if planned.point.statement is statement]

    def writes_under(self, file: SourceFile, node: cst.CSTNode) -> list[PlannedWrite]:
        """Return the writes anywhere inside the node, other than in nested functions."""
        plans = self.plans.get(file.scope_of[node], ())
        return [planned for planned in plans if node in file.ancestors(planned.write.node)]

    def names_changed_under(self, file: SourceFile, node: cst.CSTNode) -> list[str]:
        """Return the names to which the writes inside the node give new values."""
        write_backs = [planned.write_back for planned in self.writes_under(file, node) if planned.write_back.is_seen]
        holders = {
            holder
            for write_back in write_backs
            for holder in (*write_back.rebinds, *(place.holder for place in write_back.changed))
        }
        return sorted(filter(str.isidentifier, holders))

    def hand_back_at(self, site: Invocation) -> HandBack | None:
        """Return how this call's callees hand back their arguments, if they do."""
        return self.hand_backs.get(site.callees[0]) if site.callees else None

    def taken_as_variables(self, function: Scope) -> list[str]:
        """Return the parameters for which the function accepts a variable, and sets it."""
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.convention is Convention.VARIABLES else []

    def kept_arguments(self, function: Scope) -> list[str]:
        """Return the parameters whose first value is needed throughout, whatever is assigned to their names."""
        changed = (place.parameter for planned in self.plans.get(function, ()) for place in planned.write_back.changed)
        return sorted({*self._handed_back(function), *filter(None, changed)})

    def unset_holders(self, function: Scope) -> list[str]:
        """Return the local names that are searched for an array although they may not have been assigned."""
        graph = self.aliases.graph(function)
        holders = {holder for planned in self.plans.get(function, ()) for holder in planned.write_back.rebinds}
        unset = (holders & graph.live_on_entry) - graph.outlive
        return sorted(name for name in unset if function.bindings[name][0].how != "parameter")

    def _handed_back(self, function: Scope) -> list[str]:
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.convention is not Convention.RESULT else []

    def _writes_at(self, file: SourceFile, point: Point) -> Iterator[Write]:
        """Yield a point's writes: those of its calls, and then those of its own assignment."""
        values = self.aliases.values[file]
        for call in point.calls:
            site = self.aliases.callees.invocation(file, call)
            positions = {
                callee.parameter_names.index(name) for callee in site.callees for name in self.changes[callee].arguments
            }
            if (hand_back := self.hand_back_at(site)) and hand_back.changes_result:
                positions.update(hand_back.positions)
            for position in sorted(positions):
                argument = site.argument(position)
                yield Write(call, argument.value if argument else call.func, Writer.CALLEE, position)
            if not positions and (write := write_by_call(call, file, values, self.aliases.in_place[file])):
                yield write
            changes = (self.changes[callee] for callee in site.callees)
            if any(change.containers or change.attributes or change.numpy_arrays for change in changes):
                yield Write(call, call.func, Writer.HOLDER)
        yield from writes_by_statement(point, values, self.aliases.origins[file].places)

    def _plan(self, scope: Scope) -> None:
        """Plan one scope, and queue the scopes that the result affects."""
        points = self.aliases.graph(scope).points
        writes = [(point, write) for point in points for write in self._writes_at(scope.file, point)]
        if not writes:
            return
        has_callers, reachable = bool(self.callers[scope]), self.aliases.flow(scope).before
        plan = ScopePlan(self.aliases, scope, self.changes, self._handed_back(scope), has_callers)
        self.plans[scope] = [plan.planned(point, write) for point, write in writes if point in reachable]
        if any(planned.write_back.undecided for planned in self.plans[scope]) and self.aliases.assume_copies(scope):
            return self._plan(scope)
        if plan.changes != self.changes[scope]:
            self.changes[scope] = plan.changes
            self._plan_again(*(site.scope for site in self.callers[scope]))
        for name, purpose in plan.changes.arguments.items():
            if purpose is Purpose.STATE or (purpose is Purpose.FOR_THE_CALLER and has_callers):
                self._require_hand_back(scope, scope.parameter_names.index(name))
        for planned in self.plans[scope]:
            if planned.write.position is not None and planned.write_back.is_seen:
                callee = self.aliases.callees.invocation(scope.file, planned.write.node).callees[0]
                self._require_hand_back(callee, planned.write.position)

    def _plan_again(self, *scopes: Scope) -> None:
        self._pending.update(dict.fromkeys(scopes))

    def _require_hand_back(self, function: Scope, position: int) -> None:
        """Make the function, with its whole family, hand back the argument at `position`."""
        known = self.hand_backs.get(function)
        if known and position in known.positions:
            return
        positions = tuple(sorted({position, *(known.positions if known else ())}))
        family = family_of(function, self.callers)
        sites = [site for member in family for site in self.callers[member]]
        hand_back = HandBack(choose_convention(self.aliases, family, positions, sites), positions)
        self.hand_backs.update(dict.fromkeys(family, hand_back))
        self._plan_again(*family, *(site.scope for site in sites))
