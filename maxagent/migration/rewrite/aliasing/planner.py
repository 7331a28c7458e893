"""Every in-place write of a project, with what must follow it."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from maxagent.migration.rewrite.aliasing.callees import Invocation, parameter_names
from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.aliasing.hand_back import HandBack, Way, choose_way, family_of
from maxagent.migration.rewrite.aliasing.scope_plan import Changes, Planned, Purpose, ScopePlan
from maxagent.migration.rewrite.aliasing.sharing import Sharing
from maxagent.migration.rewrite.aliasing.writes import By, Write, write_by_call, writes_by_statement
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile


class Planner:
    """A scope is planned again whenever more is learned of its callees, or its callers come to need more of it."""

    def __init__(self, sharing: Sharing) -> None:
        self.sharing = sharing
        self.changes: dict[Scope, Changes] = defaultdict(Changes)
        self.hand_backs: dict[Scope, HandBack] = {}
        self.plans: dict[Scope, list[Planned]] = {}
        self.callers: dict[Scope, list[Invocation]] = defaultdict(list)
        all_scopes = (scope for file in sharing.project.files for scope in file.scopes.values())
        self._pending = dict.fromkeys(scope for scope in all_scopes if not isinstance(scope.node, cst.Lambda))
        for scope in self._pending:
            for call in scope.calls:
                site = sharing.callees.site(scope.file, call)
                for callee in site.callees:
                    self.callers[callee].append(site)
        while self._pending:
            self._plan(self._pending.popitem()[0])

    @functools.cached_property
    def compares_identity(self) -> bool:
        """Whether any migrated code asks if two arrays are the same object."""
        return self.asks_layers or any(planned.back.rebinds for plans in self.plans.values() for planned in plans)

    @functools.cached_property
    def asks_layers(self) -> bool:
        """Whether any migrated code asks a layer if it was built with `inplace=True`."""
        all_planned = (planned for plans in self.plans.values() for planned in plans)
        return any(planned.write.by is By.SOME_LAYER and planned.back.is_seen for planned in all_planned)

    def writes_in(self, file: SourceFile, statement: cst.CSTNode) -> list[Planned]:
        """In the order in which they happen. Of a compound statement, only those in its header."""
        plans = self.plans.get(file.scope_of[statement], ())
        return [planned for planned in plans if planned.point.statement is statement]

    def writes_under(self, file: SourceFile, node: cst.CSTNode) -> list[Planned]:
        plans = self.plans.get(file.scope_of[node], ())
        return [planned for planned in plans if node in file.ancestors(planned.write.node)]

    def names_changed_under(self, file: SourceFile, node: cst.CSTNode) -> list[str]:
        backs = [planned.back for planned in self.writes_under(file, node) if planned.back.is_seen]
        holders = {holder for back in backs for holder in (*back.rebinds, *(place.holder for place in back.changed))}
        return sorted(filter(str.isidentifier, holders))

    def hand_back_at(self, site: Invocation) -> HandBack | None:
        return self.hand_backs.get(site.callees[0]) if site.callees else None

    def taken_as_variables(self, function: Scope) -> list[str]:
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.way is Way.VARIABLES else []

    def kept_arguments(self, function: Scope) -> list[str]:
        """The parameters whose first value is needed throughout, whatever is assigned to their names."""
        changed = (place.parameter for planned in self.plans.get(function, ()) for place in planned.back.changed)
        return sorted({*self._handed_back(function), *filter(None, changed)})

    def unset_holders(self, function: Scope) -> list[str]:
        """Local names that are searched for an array although they may not have been assigned."""
        graph = self.sharing.graph(function)
        holders = {holder for planned in self.plans.get(function, ()) for holder in planned.back.rebinds}
        unset = (holders & graph.live_on_entry) - graph.outlive
        return sorted(name for name in unset if function.bindings[name][0].how != "parameter")

    def _handed_back(self, function: Scope) -> list[str]:
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.way is not Way.RESULT else []

    def _writes_at(self, file: SourceFile, point: Point) -> Iterator[Write]:
        values = self.sharing.values[file]
        for call in point.calls:
            site = self.sharing.callees.site(file, call)
            positions = {
                parameter_names(callee).index(name)
                for callee in site.callees
                for name in self.changes[callee].arguments
            }
            if (hand_back := self.hand_back_at(site)) and hand_back.changes_result:
                positions.update(hand_back.positions)
            for position in sorted(positions):
                argument = site.argument(position)
                yield Write(call, argument.value if argument else call.func, By.CALLEE, position)
            if not positions and (write := write_by_call(call, file, values, self.sharing.in_place[file])):
                yield write
            changes = (self.changes[callee] for callee in site.callees)
            if any(change.containers or change.attributes or change.numpy_arrays for change in changes):
                yield Write(call, call.func, By.HOLDER)
        yield from writes_by_statement(point, values, self.sharing.origins[file])

    def _plan(self, scope: Scope) -> None:
        points = self.sharing.graph(scope).points
        writes = [(point, write) for point in points for write in self._writes_at(scope.file, point)]
        if not writes:
            return
        has_callers, reachable = bool(self.callers[scope]), self.sharing.flow(scope).before
        plan = ScopePlan(self.sharing, scope, self.changes, self._handed_back(scope), has_callers)
        self.plans[scope] = [plan.planned(point, write) for point, write in writes if point in reachable]
        if any(planned.back.undecided for planned in self.plans[scope]) and self.sharing.assume_copies(scope):
            return self._plan(scope)
        if plan.changes != self.changes[scope]:
            self.changes[scope] = plan.changes
            self._plan_again(*(site.scope for site in self.callers[scope]))
        for name, purpose in plan.changes.arguments.items():
            if purpose is Purpose.STATE or (purpose is Purpose.FOR_THE_CALLER and has_callers):
                self._require_hand_back(scope, parameter_names(scope).index(name))
        for planned in self.plans[scope]:
            if planned.write.position is not None and planned.back.is_seen:
                callee = self.sharing.callees.site(scope.file, planned.write.node).callees[0]
                self._require_hand_back(callee, planned.write.position)

    def _plan_again(self, *scopes: Scope) -> None:
        self._pending.update(dict.fromkeys(scopes))

    def _require_hand_back(self, function: Scope, position: int) -> None:
        known = self.hand_backs.get(function)
        if known and position in known.positions:
            return
        positions = tuple(sorted({position, *(known.positions if known else ())}))
        family = family_of(function, self.callers)
        sites = [site for member in family for site in self.callers[member]]
        hand_back = HandBack(choose_way(self.sharing, family, positions, sites), positions)
        self.hand_backs.update(dict.fromkeys(family, hand_back))
        self._plan_again(*family, *(site.scope for site in sites))
