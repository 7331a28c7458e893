"""The writes of one scope, given what is known so far of the functions that it calls."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing import evaluation_order
from maxagent.migration.rewrite.aliasing.alias_analysis import AliasAnalysis
from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.aliasing.hand_back import returns_something
from maxagent.migration.rewrite.aliasing.places import attribute_of, compact_code
from maxagent.migration.rewrite.aliasing.state import (
    ELSEWHERE,
    AliasState,
    Origin,
    Overlap,
    Place,
    any_of,
    argument_place,
    is_kept,
)
from maxagent.migration.rewrite.aliasing.write_back import WriteBack, plan_write_back
from maxagent.migration.rewrite.aliasing.writes import Write, Writer
from maxagent.migration.rewrite.analysis.scopes import Scope


class Purpose(enum.IntEnum):
    """Why a function writes to an argument."""

    SCRATCH = 1  # To compute its result. A caller may depend on it all the same.
    STATE = 2  # It sets elements of a tensor that it does not return, as when filling a cache.
    FOR_THE_CALLER = 3  # Nothing else can see it.


@dataclass
class Changes:
    """What a function changes that its callers may hold."""

    arguments: dict[str, Purpose] = field(default_factory=dict)  # Parameters whose tensors it writes to.
    containers: set[str] = field(default_factory=set)  # Parameters whose elements or attributes it writes to.
    attributes: set[str] = field(default_factory=set)  # Holders such as `self.cache`.
    numpy_arrays: set[str] = field(default_factory=set)  # Parameters that it writes to through `torch.from_numpy`.


@dataclass(frozen=True)
class PlannedWrite:
    """One write, with the point where it happens and what must follow it."""

    write: Write
    point: Point
    write_back: WriteBack
    lost: str | None = None  # The tensor's name, if it is changed only for code that cannot be found.
    may_be_number: bool = False  # Then `+=` reaches nothing else, and needs no refusal.
    stale_if_arrays: tuple[str, ...] = ()  # Names of unknown type that would miss the write.


class ScopePlan:
    """Plans the writes of one scope, and collects in `changes` what they mean for its callers.

    `of_callees` has the changes of other functions so far. `handed_back` are the parameters whose callers get the new
    value.
    """

    def __init__(
        self,
        aliases: AliasAnalysis,
        scope: Scope,
        of_callees: Mapping[Scope, Changes],
        handed_back: Collection[str],
        has_callers: bool,
    ) -> None:
        self._aliases, self._scope, self._of_callees = aliases, scope, of_callees
        self._handed_back, self._has_callers = handed_back, has_callers
        self._file, self._flow = scope.file, aliases.flow(scope)
        self._values, self._origins = aliases.values[scope.file], aliases.origins[scope.file]
        self._places = self._origins.places
        self._named_parameters = scope.parameter_names if scope.is_function else []
        self.changes = Changes()

    def planned(self, point: Point, write: Write) -> PlannedWrite:
        """Return the plan for one write, and add its effects on callers to `changes`."""
        state, live = self._surroundings(point, write)
        if write.writer is Writer.CALLEE and write.tensor is write.node.func:  # The argument is left to its default.
            return PlannedWrite(write, point, WriteBack(None))
        if write.writer is Writer.HOLDER:
            return self._write_inside_holder(point, write, state, live)
        may_be_number = write.node is write.tensor and self._may_be_number(write.tensor, state)
        if may_be_number:
            state = AliasState({}, state.overlaps)  # Then `+=` changes nothing else, so the new code must look.

        origin = self._origins.of(write.tensor, state)
        reached = state.reached_from(origin)
        if self._values.is_numpy(write.tensor):
            self.changes.containers |= self._parameters_in(reached)
            return PlannedWrite(write, point, self._unfollowed(write, reached, live))
        self._note_attributes(reached)
        if variables := {place.holder for place in _chain_of(origin, state) if place.is_variable}:
            # Whatever holds the variable sees the write. Only arrays that were read from it do not.
            stale = self._arrays_among(live & reached.keys(), write)
            stale |= {holder for holder, overlap in reached.items() if "." in holder and overlap is Overlap.PART}
            return PlannedWrite(write, point, plan_write_back(origin, state, variables | stale, only_layout=False))
        return self._write_to_array(point, write, origin, state, live, may_be_number)

    def _surroundings(self, point: Point, write: Write) -> tuple[AliasState, set[str]]:
        """Return the aliases that hold at the write, and the names that may be read after it."""
        state, live = self._flow.before[point], set(point.live_after)
        if isinstance(write.node, cst.Call):
            live = (live - point.rebinds) | evaluation_order.names_read_after(self._file, write.node, point)
            for comprehension in evaluation_order.comprehensions_around(self._file, write.node, point):
                state = self._origins.inside(comprehension.for_in, state)
        return state, live | self._flow.graph.outlive

    def _write_inside_holder(self, point: Point, write: Write, state: AliasState, live: set[str]) -> PlannedWrite:
        """Plan a call that writes inside a container or an object. Tensors that were taken from there miss it."""
        if stale := live & self._arrays_lost_by_callees(write, state):
            return PlannedWrite(write, point, WriteBack(None, is_seen=True, undecided=min(stale)))
        changed = self._changed_by_callees(write, state)
        unknown = self._unknown_among(live.intersection(changed), write)
        return PlannedWrite(write, point, self._unfollowed(write, changed, live), stale_if_arrays=unknown)

    def _write_to_array(
        self, point: Point, write: Write, origin: Origin, state: AliasState, live: set[str], may_be_number: bool
    ) -> PlannedWrite:
        """Plan a write to a plain array, which must be replaced under every name that will be read."""
        reached = state.reached_from(origin)
        tensors, containers = self._arguments_in(reached, _chain_of(origin, state))
        other_parameters = self._parameters_in(reached).difference(tensors)
        self.changes.numpy_arrays |= {name for name in other_parameters if self._holds(name, tag.NUMPY)}
        is_counter = may_be_number and self._values.of(point.statement.value) == {tag.INT}
        if not is_counter:
            objects = {holder.partition(".")[0] for holder in reached if "." in holder}
            self.changes.containers |= (containers | objects).intersection(self._named_parameters)

        read = {holder for holder in reached if holder in live or holder in containers or _is_state(holder)}
        needed = read | {argument_place(name).code for name in self._handed_back}
        planned_origin = origin.uncertain() if self._is_passed_on(write) else origin
        write_back = plan_write_back(planned_origin, state, needed, write.only_layout)

        lost = None
        may_be_copy = origin.link is not None and state.may_be_copy(origin.link)
        for name in tensors:
            purpose = Purpose.SCRATCH if may_be_copy else self._purpose(point, write, name, is_unread=not read)
            self.changes.arguments[name] = max(purpose, self.changes.arguments.get(name, purpose))
            if purpose is Purpose.FOR_THE_CALLER and not self._has_callers:
                lost = name
        if may_be_number:
            for name in other_parameters - containers:
                self.changes.arguments.setdefault(name, Purpose.SCRATCH)

        # A write that nothing here reads can only be meant for code that the analysis cannot see.
        is_unread_statement = (
            not write_back.is_seen and write.writer is not Writer.CALLEE and _is_statement(point, write)
        )
        if is_unread_statement and ELSEWHERE in reached:
            lost = None if may_be_number else compact_code(write.tensor)
        if may_be_number and other_parameters and not (read or tensors or self._has_callers):
            lost = compact_code(write.tensor)
        return PlannedWrite(write, point, write_back, lost, may_be_number)

    def _arguments_in(self, reached: Collection[str], chain: list[Place]) -> tuple[list[str], set[str]]:
        """Return the parameters whose arguments a write reaches: those that are tensors, and those that hold some."""
        parameters = [name for name in self._scope.bindings if argument_place(name).code in reached]
        tensors = [
            name
            for name in parameters
            if name in self._named_parameters and (self._holds(name, tag.TENSOR) or argument_place(name) in chain)
        ]
        others = (name for name in parameters if name not in tensors)
        return tensors, {name for name in others if self._places.is_container(self._scope, name)}

    def _is_passed_on(self, write: Write) -> bool:
        """Return whether the first layer of a `Sequential` returns the tensor that it changed, so that later layers may
        change it again.
        """
        if write.writer is not Writer.CALLEE:
            return False
        site = self._aliases.callees.invocation(self._file, write.node)
        return site.is_indirect and any(
            argument_place(name).code in self._aliases.result_aliases(callee)
            for callee in site.callees
            for name in callee.parameter_names
        )

    def _purpose(self, point: Point, write: Write, parameter: str, is_unread: bool) -> Purpose:
        """Return why this write changes a parameter. `is_unread` says that the scope never reads the result."""
        name = self._scope.name
        if write.position is None:
            is_deliberate, is_only_effect = write.sets_elements, _is_statement(point, write)
        else:
            inner = self._purpose_in_callees(write.node, write.position)
            is_deliberate, is_only_effect = inner >= Purpose.STATE, inner is Purpose.FOR_THE_CALLER
        is_procedure = not returns_something(self._flow) and name != "__init__"
        if is_only_effect and (is_unread or is_procedure):
            return Purpose.FOR_THE_CALLER
        is_input = name == "__init__" or (name == "forward" and parameter == self._named_parameters[0])
        is_returned = argument_place(parameter).code in self._aliases.result_aliases(self._scope)
        return Purpose.STATE if is_deliberate and not is_input and not is_returned else Purpose.SCRATCH

    def _purpose_in_callees(self, call: cst.Call, position: int) -> Purpose:
        purposes = [
            self._of_callees[callee].arguments.get(name, Purpose.SCRATCH)
            for callee in self._aliases.callees.invocation(self._file, call).callees
            for name in callee.parameter_names[position : position + 1]
        ]
        return max(purposes, default=Purpose.SCRATCH)

    def _changed_by_callees(self, write: Write, state: AliasState) -> dict[str, Overlap]:
        """Return the holders that the callees change, inside their arguments and in attributes of `self`."""
        site, owner, found = self._aliases.callees.invocation(self._file, write.node), self._scope.owner, []
        for callee in site.callees:
            changes = self._of_callees[callee]
            arguments = (site.argument(callee.parameter_names.index(name)) for name in changes.containers)
            found += [self._origins.of(argument.value, state) for argument in arguments if argument]
            if owner and callee.owner in self._aliases.project.lineage(owner):
                found.append(Origin(None, dict.fromkeys(changes.attributes, Overlap.SAME)))
            elif changes.attributes and callee.name != "forward" and isinstance(write.tensor, cst.Attribute):
                receiver = write.tensor.value
                # Only its own attributes, or a method that recurses through one would lengthen the path without end.
                held = (attribute_of(receiver, holder) for holder in changes.attributes if holder.count(".") == 1)
                found += [self._origins.of(receiver, state), Origin(None, dict.fromkeys(held, Overlap.SAME))]
        reached = state.reached_from(any_of(found))
        self.changes.containers |= self._parameters_in(reached)
        self._note_attributes(reached)
        return reached

    def _arrays_lost_by_callees(self, write: Write, state: AliasState) -> set[str]:
        """Return the NumPy arrays that the callees change through a tensor, which in JAX is a copy."""
        site = self._aliases.callees.invocation(self._file, write.node)
        arguments = (
            site.argument(callee.parameter_names.index(name))
            for callee in site.callees
            for name in self._of_callees[callee].numpy_arrays
        )
        reached = state.reached_from(any_of(self._origins.of(given.value, state) for given in arguments if given))
        self.changes.numpy_arrays |= self._parameters_in(reached)
        return set(reached)

    def _parameters_in(self, reached: Collection[str]) -> set[str]:
        return {name for name in self._named_parameters if argument_place(name).code in reached}

    def _note_attributes(self, reached: Collection[str]) -> None:
        self.changes.attributes |= {holder for holder in reached if holder.startswith(f"{self._scope.self_name}.")}

    def _unfollowed(self, write: Write, reached: Collection[str], live: set[str]) -> WriteBack:
        """Return the plan for a write to a NumPy array, or inside a container or an object.

        It needs no further code, and cannot be translated if a tensor that was taken from there is still read.
        """
        stale = self._arrays_among(live.intersection(reached), write)
        if write.writer is Writer.OTHER_CODE:
            # An attribute may be a NumPy array here, and become a tensor only later.
            own = set() if self._values.is_tensor(write.tensor) else {compact_code(write.tensor)}
            stale |= self._tensor_attributes().intersection(reached) - own
        missed = min(stale, default=None)
        return WriteBack(None, is_seen=missed is not None, undecided=missed)

    def _tensor_attributes(self) -> set[str]:
        attributes = self._scope.owner.attributes if self._scope.owner else {}
        names = (name for name, values in attributes.items() if any(map(self._values.is_tensor, values)))
        return {f"{self._scope.self_name}.{name}" for name in names}

    def _arrays_among(self, names: set[str], write: Write) -> set[str]:
        """Return the names that are read as plain tensors somewhere other than in the write."""
        return {
            name
            for name in names
            for read in self._scope.reads[name]
            if self._values.is_tensor(read)
            and not self._values.is_variable(read)
            and write.node not in self._file.ancestors(read)
        }

    def _unknown_among(self, names: set[str], write: Write) -> tuple[str, ...]:
        """Return the names of unknown kind that may be tensors, other than the call's own arguments."""
        given = {compact_code(argument.value) for argument in write.node.args}
        return tuple(
            name
            for name in sorted(names - given)
            if name in self._scope.bindings
            and all(map(self._values.may_be_unseen_tensor, self._scope.reads[name]))
            and not self._places.is_container(self._scope, name)
            and (name in self._named_parameters or name not in self._flow.graph.live_on_entry)
        )

    def _holds(self, name: str, kind: str) -> bool:
        """Return whether any read of the name has this tag."""
        return any(kind in self._values.of(read) for read in self._scope.reads[name])

    def _may_be_number(self, node: cst.BaseExpression, state: AliasState) -> bool:
        tags, place = self._values.of(node), self._places.of(node)
        if place and state.is_view(place):
            return False
        return tag.TENSOR not in tags or not tags.isdisjoint({tag.INT, tag.FLOAT})


def _is_statement(point: Point, write: Write) -> bool:
    """Return whether the write is a statement of its own, so that its value, if it has one, is not used."""
    return write.writer is Writer.STATEMENT or (
        isinstance(point.statement, cst.Expr) and point.statement.value is write.node
    )


def _is_state(holder: str) -> bool:
    """Return whether the holder outlives the function, so that anything may read it."""
    return "." in holder or is_kept(holder)


def _chain_of(origin: Origin, state: AliasState) -> list[Place]:
    """Return the places that the value is certainly a view of, nearest first."""
    return state.ancestors(origin.link.parent) if origin.link else []
