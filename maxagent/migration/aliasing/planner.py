"""Every in-place write of a project, with what must follow it."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.aliasing import evaluation_order
from maxagent.migration.aliasing.callees import Callees, CallSite, parameter_names
from maxagent.migration.aliasing.control_flow import ControlFlow, Point
from maxagent.migration.aliasing.flow import MemoryFlow
from maxagent.migration.aliasing.hand_back import HandBack, Way, choose_way, family_of, returns_something
from maxagent.migration.aliasing.in_place_calls import InPlaceCalls
from maxagent.migration.aliasing.memory import ELSEWHERE, Memory, Origin, Overlap, any_of, argument_place
from maxagent.migration.aliasing.origins import Origins, source_of
from maxagent.migration.aliasing.write_back import WriteBack, plan_write_back
from maxagent.migration.aliasing.writes import By, Write, write_by_call, writes_by_statement
from maxagent.migration.analysis.project import Project
from maxagent.migration.analysis.scopes import Scope, SourceFile
from maxagent.migration.analysis.values import Values


class Purpose(enum.IntEnum):
    """Why a function writes to an argument."""

    SCRATCH = 1  # To compute its result. A caller may depend on it all the same.
    STATE = 2  # It sets elements of a tensor that it does not return, as when filling a cache.
    FOR_THE_CALLER = 3  # Nothing else can see it.


@dataclass(frozen=True)
class Planned:
    write: Write
    point: Point
    back: WriteBack
    lost: str | None = None  # The tensor's name, if it is changed only for code that cannot be found.


@dataclass
class Effects:
    """What a function changes that its callers may hold. `containers` are parameters whose elements it writes to."""

    arguments: dict[str, Purpose] = field(default_factory=dict)
    containers: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


class Planner:
    """`result_of` gives the tag of what a PyTorch function or `Tensor.method` returns, or None if it has no rule."""

    def __init__(
        self, project: Project, values: Mapping[SourceFile, Values], result_of: Callable[[str], str | None]
    ) -> None:
        self._project, self._values, self.callees = project, values, Callees(project, values)
        self.in_place = {file: InPlaceCalls(project, file, values[file], result_of) for file in project.files}
        self.origins = {
            file: Origins(file, values[file], self.in_place[file], functools.partial(self._returned_by, file))
            for file in project.files
        }
        self.graph = functools.cache(ControlFlow)
        self.flow = functools.cache(self._flow)
        self._shared_attributes = functools.cache(self._find_shared_attributes)
        self._returned: dict[Scope, dict[str, Overlap]] = {}
        self.effects: dict[Scope, Effects] = defaultdict(Effects)
        self.hand_backs: dict[Scope, HandBack] = {}
        self.plans: dict[Scope, list[Planned]] = {}
        self.callers: dict[Scope, list[CallSite]] = defaultdict(list)
        scopes = [
            scope
            for file in project.files
            for scope in file.scopes.values()
            if isinstance(scope.node, cst.FunctionDef | cst.Module)
        ]
        for scope in scopes:
            for call in scope.calls:
                site = self.callees.site(scope.file, call)
                for callee in site.callees:
                    self.callers[callee].append(site)
        self._pending = dict.fromkeys(scopes)
        while self._pending:
            self._plan(self._pending.popitem()[0])

    @functools.cached_property
    def compares_identity(self) -> bool:
        """Whether any migrated code asks if two arrays are the same object."""
        return any(planned.back.rebinds for plans in self.plans.values() for planned in plans)

    def writes_in(self, file: SourceFile, statement: cst.CSTNode) -> list[Planned]:
        """In the order in which they happen. Of a compound statement, only those in its header."""
        return [
            planned for planned in self.plans.get(file.scope_of[statement], ()) if planned.point.statement is statement
        ]

    def taken_as_variables(self, function: Scope) -> list[str]:
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.way is Way.VARIABLES else []

    def kept_arguments(self, function: Scope) -> list[str]:
        """The parameters whose first value is needed throughout, whatever is assigned to their names."""
        changed = (place.parameter for planned in self.plans.get(function, ()) for place in planned.back.changed)
        return sorted({*self._handed_back(function), *filter(None, changed)})

    def _handed_back(self, function: Scope) -> list[str]:
        hand_back = self.hand_backs.get(function)
        return hand_back.parameters(function) if hand_back and hand_back.way is not Way.RESULT else []

    def unset_holders(self, function: Scope) -> list[str]:
        """Local names that are searched for an array although they may not have been assigned."""
        holders = {holder for planned in self.plans.get(function, ()) for holder in planned.back.rebinds}
        local = (holders & function.bindings.keys()) - set(_parameters(function)) - self.graph(function).outlive
        return sorted(local & self.graph(function).live_on_entry)

    def _flow(self, scope: Scope) -> MemoryFlow:
        attributes = self._shared_attributes(scope.owner) if scope.owner and scope.name != "__init__" else {}
        return MemoryFlow(scope, self.graph(scope), self._values[scope.file], self.origins[scope.file], attributes)

    def _find_shared_attributes(self, cls: Scope) -> dict[str, dict[str, Overlap]]:
        """Those that some method leaves sharing memory, as `self.keys = self.cache[0]` does."""
        values, shared = self._values[cls.file], Memory()
        tensors = {
            f"self.{name}": assigned
            for name, assigned in cls.attributes.items()
            if any(values.of(value) & {tag.TENSOR, tag.TENSORS} for value in assigned)
        }
        for method in {cls.file.scope_of[value] for assigned in tensors.values() for value in assigned}:
            if isinstance(method.node, cst.FunctionDef):
                flow = MemoryFlow(method, self.graph(method), values, self.origins[cls.file], {})
                for holder, others in flow.before.get(flow.graph.end, Memory()).overlaps.items():
                    if holder in tensors:
                        shared.add(holder, {name: one for name, one in others.items() if name.startswith("self.")})
        return shared.overlaps

    def _shared_with_result(self, function: Scope) -> dict[str, Overlap]:
        if function not in self._returned:
            self._returned[function] = {}  # Ends a recursion.
            origins = self.origins[function.file]
            flow = MemoryFlow(function, self.graph(function), self._values[function.file], origins, {})
            results = (memory.reached_from(origins.of(value, memory)) for value, memory in flow.returns() if value)
            self._returned[function] = dict(any_of(Origin(None, shares) for shares in results).shares)
        return self._returned[function]

    def _returned_by(
        self, file: SourceFile, call: cst.Call, origin_of: Callable[[cst.BaseExpression], Origin]
    ) -> Origin | None:
        site = self.callees.site(file, call)
        if not site.callees:
            return None
        is_module = tag.MODULE in self._values[file].of(call.func)
        receiver = call.func if is_module else getattr(call.func, "value", None)
        # Where it ran, what it shared with its arguments was seen.
        has_run = bool(self._values[file].observed(call))
        found = []
        for callee in site.callees:
            parameters = [argument_place(name).code for name in parameter_names(callee)]
            for holder, overlap in self._shared_with_result(callee).items():
                if holder in parameters and not has_run and (argument := site.argument(parameters.index(holder))):
                    origin = origin_of(argument.value)
                    found.append(origin if overlap is Overlap.SAME else origin.then(None))
                elif holder.startswith(f"{callee.self_name}.") and isinstance(receiver, cst.Name | cst.Attribute):
                    found.append(Origin(None, {f"{source_of(receiver)}.{holder.partition('.')[2]}": overlap}))
                elif holder == ELSEWHERE:
                    found.append(Origin(None, {ELSEWHERE: overlap}))
        return any_of(found)

    def _writes_at(self, scope: Scope, point: Point) -> Iterator[Write]:
        file, values = scope.file, self._values[scope.file]
        for call in point.calls:
            site = self.callees.site(file, call)
            positions = {
                parameter_names(callee).index(name)
                for callee in site.callees
                for name in self.effects[callee].arguments
            }
            if hand_back := self.hand_back_at(site):
                positions |= set(hand_back.positions) if hand_back.changes_result else set()
            for position in sorted(positions):
                if argument := site.argument(position):
                    yield Write(call, argument.value, By.CALLEE, position)
            if not positions and (write := write_by_call(call, file, values, self.in_place[file])):
                yield write
            if any(self.effects[callee].containers or self.effects[callee].attributes for callee in site.callees):
                yield Write(call, call.func, By.HOLDER)
        yield from writes_by_statement(point, values)

    def hand_back_at(self, site: CallSite) -> HandBack | None:
        return self.hand_backs.get(site.callees[0]) if site.callees else None

    def _plan(self, scope: Scope) -> None:
        """Plans the scope's writes, and queues whatever must be planned again for what that shows."""
        writes = [(point, write) for point in self.graph(scope).points for write in self._writes_at(scope, point)]
        if not writes:
            return
        effects, flow = Effects(), self.flow(scope)
        self.plans[scope] = [
            self._planned(flow, point, write, effects) for point, write in writes if point in flow.before
        ]
        if effects != self.effects[scope]:
            self.effects[scope] = effects
            self._plan_again(*(site.scope for site in self.callers[scope]))
        for name, purpose in effects.arguments.items():
            if purpose is Purpose.STATE or (purpose is Purpose.FOR_THE_CALLER and self.callers[scope]):
                self._require_hand_back(scope, parameter_names(scope).index(name))
        for planned in self.plans[scope]:
            if planned.write.position is not None and planned.back.is_seen:
                callee = self.callees.site(scope.file, planned.write.node).callees[0]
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
        way = choose_way(
            {member: (self.flow(member), self.origins[member.file]) for member in family}, positions, sites
        )
        if way is not Way.RESULT and self._is_passed_around(function, sites):
            way = Way.VARIABLES
        self.hand_backs.update(dict.fromkeys(family, HandBack(way, positions)))
        self._plan_again(*family, *(site.scope for site in sites))

    def _is_passed_around(self, function: Scope, sites: list[CallSite]) -> bool:
        """Whether anything but the calls that are known may run it."""
        known = {site.call for site in sites}
        for file in self._project.files:
            for node, parent in file.parents.items():
                is_method = isinstance(node, cst.Attribute) and node.attr.value == function.name
                is_name = isinstance(node, cst.Name) and node.value == function.name and node not in file.stores
                if not (is_method or is_name) or (
                    isinstance(parent, cst.Call) and parent.func is node and parent in known
                ):
                    continue
                is_called = isinstance(parent, cst.Call) and parent.func is node
                if not is_called or isinstance(file.scope_of[node].node, cst.Lambda | cst.ClassDef):
                    return True
        return False

    def _planned(self, flow: MemoryFlow, point: Point, write: Write, effects: Effects) -> Planned:
        scope, file, memory = flow.scope, flow.scope.file, flow.before[point]
        origins = self.origins[file]
        live = set(point.live_after)
        if isinstance(write.node, cst.Call):
            live = live - point.rebinds | evaluation_order.names_read_after(file, write.node, point)
            for comprehension in evaluation_order.comprehensions_around(file, write.node, point):
                memory = origins.inside(comprehension.for_in, memory)  # type: ignore[attr-defined]
        live |= flow.graph.outlive
        if write.by is By.HOLDER or origins.is_numpy(write.tensor):
            return Planned(write, point, self._out_of_reach(flow, write, memory, live, effects))

        if write.node is write.tensor and not _is_surely_tensor(self._values[file].of(write.tensor)):
            memory = Memory({}, memory.overlaps)  # If it is a number, `+=` changes nothing else.
        origin = origins.of(write.tensor, memory)
        reached = memory.reached_from(origin)
        chain = memory.ancestors(origin.link.parent) if origin.link else []
        effects.attributes |= {holder for holder in reached if holder.startswith(f"{scope.self_name}.")}
        if variables := {place.holder for place in chain if place.is_variable}:
            # Whatever holds the variable sees the write. Only arrays that were read from it do not.
            stale = self._arrays_among(scope, write, live & reached.keys())
            stale |= {holder for holder, overlap in reached.items() if "." in holder and overlap is Overlap.PART}
            return Planned(write, point, plan_write_back(origin, memory, (variables | stale).__contains__, False))

        parameters = [name for name in _parameters(scope) if argument_place(name).code in reached]
        tensors = [
            name
            for name in parameters
            if name in _named(scope) and (self._holds(scope, name, tag.TENSOR) or argument_place(name) in chain)
        ]
        containers = {name for name in parameters if name not in tensors and not self._holds(scope, name, tag.NUMPY)}
        effects.containers |= containers & _named(scope)
        read = {holder for holder in reached if holder in live or holder in containers or "." in holder}
        needed = read | {argument_place(name).code for name in self._handed_back(scope)}
        back = plan_write_back(origin, memory, needed.__contains__, write.only_layout)

        lost = None
        for name in tensors:
            purpose = self._purpose(flow, point, write, name, is_unread=not read)
            effects.arguments[name] = max(purpose, effects.arguments.get(name, purpose))
            if purpose is Purpose.FOR_THE_CALLER and not self.callers[scope]:
                lost = name
        if ELSEWHERE in reached and not back.is_seen and write.by is not By.CALLEE and _is_statement(point, write):
            lost = source_of(write.tensor)
        return Planned(write, point, back, lost)

    def _purpose(self, flow: MemoryFlow, point: Point, write: Write, parameter: str, is_unread: bool) -> Purpose:
        scope = flow.scope
        if write.position is not None:
            callees = self.callees.site(scope.file, write.node).callees
            names = ((callee, parameter_names(callee)[write.position :][:1]) for callee in callees)
            purposes = (self.effects[callee].arguments.get(name) for callee, found in names for name in found)
            inner = max(filter(None, purposes), default=Purpose.SCRATCH)
            is_deliberate, is_only_effect = inner >= Purpose.STATE, inner is Purpose.FOR_THE_CALLER
        else:
            is_deliberate, is_only_effect = write.sets_elements, _is_statement(point, write)
        is_procedure = not returns_something(flow) and scope.name != "__init__"
        if is_only_effect and (is_unread or is_procedure):
            return Purpose.FOR_THE_CALLER
        is_input = scope.name == "__init__" or (scope.name == "forward" and parameter == parameter_names(scope)[0])
        is_returned = argument_place(parameter).code in self._shared_with_result(scope)
        return Purpose.STATE if is_deliberate and not is_input and not is_returned else Purpose.SCRATCH

    def _out_of_reach(
        self, flow: MemoryFlow, write: Write, memory: Memory, live: set[str], effects: Effects
    ) -> WriteBack:
        """The write is made to a NumPy array, or inside a container or an object. Tensors taken from it miss it."""
        scope, origins = flow.scope, self.origins[flow.scope.file]
        found = [origins.of(write.tensor, memory)]
        if write.by is By.HOLDER:
            site, found = self.callees.site(scope.file, write.node), []
            for callee in site.callees:
                positions = map(parameter_names(callee).index, self.effects[callee].containers)
                found += [origins.of(argument.value, memory) for argument in map(site.argument, positions) if argument]
                if callee.owner and scope.owner and callee.owner in self._project.lineage(scope.owner):
                    found.append(Origin(None, dict.fromkeys(self.effects[callee].attributes, Overlap.SAME)))
        reached = memory.reached_from(any_of(found))
        if write.by is By.HOLDER:
            effects.containers |= {name for name in _named(scope) if argument_place(name).code in reached}
            effects.attributes |= {holder for holder in reached if holder.startswith(f"{scope.self_name}.")}
        missed = min(self._arrays_among(scope, write, live & reached.keys()), default=None)
        return WriteBack(None, is_seen=missed is not None, undecided=missed)

    def _arrays_among(self, scope: Scope, write: Write, names: set[str]) -> set[str]:
        """Those that are tensors, and no variables, where they are read other than by the write."""
        values, file = self._values[scope.file], scope.file
        return {
            name
            for name in names
            for read in scope.reads[name]
            if tag.TENSOR in values.of(read) and not values.is_variable(read) and write.node not in file.ancestors(read)
        }

    def _holds(self, scope: Scope, name: str, *tags: str) -> bool:
        values = self._values[scope.file]
        return any(not values.of(read).isdisjoint(tags) for read in scope.reads[name])


def _is_surely_tensor(tags: frozenset[str]) -> bool:
    return tag.TENSOR in tags and tags.isdisjoint({tag.INT, tag.FLOAT})


def _parameters(scope: Scope) -> list[str]:
    return [name for name, bindings in scope.bindings.items() if bindings and bindings[0].how == "parameter"]


def _named(scope: Scope) -> set[str]:
    """The parameters that a call passes one by one."""
    return set(parameter_names(scope)) if scope.is_function else set()


def _is_statement(point: Point, write: Write) -> bool:
    """Its value, if it has one, is not used."""
    return write.by is By.STATEMENT or (isinstance(point.statement, cst.Expr) and point.statement.value is write.node)
