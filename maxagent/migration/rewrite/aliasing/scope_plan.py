"""The writes of one scope, given what is known so far of the functions that it calls."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing import evaluation_order
from maxagent.migration.rewrite.aliasing.callees import parameter_names
from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.aliasing.hand_back import returns_something
from maxagent.migration.rewrite.aliasing.memory import (
    ELSEWHERE,
    Memory,
    Origin,
    Overlap,
    any_of,
    argument_place,
    is_kept,
)
from maxagent.migration.rewrite.aliasing.origins import attribute_of, source_of
from maxagent.migration.rewrite.aliasing.sharing import Sharing
from maxagent.migration.rewrite.aliasing.write_back import WriteBack, plan_write_back
from maxagent.migration.rewrite.aliasing.writes import By, Write
from maxagent.migration.rewrite.analysis.scopes import Scope


class Purpose(enum.IntEnum):
    """Why a function writes to an argument."""

    SCRATCH = 1  # To compute its result. A caller may depend on it all the same.
    STATE = 2  # It sets elements of a tensor that it does not return, as when filling a cache.
    FOR_THE_CALLER = 3  # Nothing else can see it.


@dataclass
class Changes:
    """What a function changes that its callers may hold. `containers` are parameters whose elements it writes to."""

    arguments: dict[str, Purpose] = field(default_factory=dict)
    containers: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    numpy_arrays: set[str] = field(default_factory=set)  # Parameters that it writes to through `torch.from_numpy`.


@dataclass(frozen=True)
class Planned:
    write: Write
    point: Point
    back: WriteBack
    lost: str | None = None  # The tensor's name, if it is changed only for code that cannot be found.
    may_be_number: bool = False  # Then `+=` reaches nothing else, and needs no refusal.
    stale_if_arrays: tuple[str, ...] = ()  # Names of unknown type that would miss the write.


class ScopePlan:
    """`changes` grows with each write that is planned. `handed_back` are parameters whose callers get the new value."""

    def __init__(
        self,
        sharing: Sharing,
        scope: Scope,
        of_callees: Mapping[Scope, Changes],
        handed_back: Collection[str],
        has_callers: bool,
    ) -> None:
        self._sharing, self._scope, self._of_callees = sharing, scope, of_callees
        self._handed_back, self._has_callers = handed_back, has_callers
        self._file, self._flow = scope.file, sharing.flow(scope)
        self._values, self._origins = sharing.values[scope.file], sharing.origins[scope.file]
        self._named_parameters = parameter_names(scope) if scope.is_function else []
        self.changes = Changes()

    def planned(self, point: Point, write: Write) -> Planned:
        memory, live = self._flow.before[point], set(point.live_after)
        if isinstance(write.node, cst.Call):
            live = live - point.rebinds | evaluation_order.names_read_after(self._file, write.node, point)
            for comprehension in evaluation_order.comprehensions_around(self._file, write.node, point):
                memory = self._origins.inside(comprehension.for_in, memory)
        live |= self._flow.graph.outlive
        if write.by is By.CALLEE and write.tensor is write.node.func:  # The argument is left to its default.
            return Planned(write, point, WriteBack(None))
        if write.by is By.HOLDER:
            if stale := live & self._arrays_lost_by_callees(write, memory):
                return Planned(write, point, WriteBack(None, is_seen=True, undecided=min(stale)))
            changed = self._changed_by_callees(write, memory)
            unknown = self._unknown_among(live.intersection(changed), write)
            return Planned(write, point, self._missed(write, changed, live), stale_if_arrays=unknown)
        may_be_number = write.node is write.tensor and self._may_be_number(write.tensor, memory)
        if may_be_number:
            memory = Memory({}, memory.overlaps)  # Then `+=` changes nothing else, so the new code must look.

        origin = self._origins.of(write.tensor, memory)
        reached = memory.reached_from(origin)
        if self._origins.is_numpy(write.tensor):
            self.changes.containers |= self._parameters_in(reached)
            return Planned(write, point, self._missed(write, reached, live))
        self._note_attributes(reached)
        chain = memory.ancestors(origin.link.parent) if origin.link else []
        if variables := {place.holder for place in chain if place.is_variable}:
            # Whatever holds the variable sees the write. Only arrays that were read from it do not.
            stale = self._arrays_among(live & reached.keys(), write)
            stale |= {holder for holder, overlap in reached.items() if "." in holder and overlap is Overlap.PART}
            return Planned(write, point, plan_write_back(origin, memory, variables | stale, only_layout=False))

        parameters = [name for name in self._scope.bindings if argument_place(name).code in reached]
        tensors = [
            name
            for name in parameters
            if name in self._named_parameters and (self._holds(name, tag.TENSOR) or argument_place(name) in chain)
        ]
        containers = {
            name for name in parameters if name not in tensors and self._origins.is_container(self._scope, name)
        }
        self.changes.numpy_arrays |= {name for name in self._parameters_in(reached) if self._holds(name, tag.NUMPY)} - {
            *tensors
        }
        records = {holder.partition(".")[0] for holder in reached if "." in holder}
        is_counter = may_be_number and self._values.of(point.statement.value) == {tag.INT}
        if not is_counter:
            self.changes.containers |= (containers | records).intersection(self._named_parameters)
        read = {holder for holder in reached if holder in live or holder in containers or _is_state(holder)}
        needed = read | {argument_place(name).code for name in self._handed_back}
        back = plan_write_back(
            origin.perhaps() if self._is_passed_on(write) else origin, memory, needed, write.only_layout
        )

        lost = None
        for name in tensors:
            is_certain = not (origin.link and memory.may_be_copy(origin.link))
            purpose = self._purpose(point, write, name, is_unread=not read) if is_certain else Purpose.SCRATCH
            self.changes.arguments[name] = max(purpose, self.changes.arguments.get(name, purpose))
            if purpose is Purpose.FOR_THE_CALLER and not self._has_callers:
                lost = name
        if may_be_number:
            for name in self._parameters_in(reached) - containers - {*tensors}:
                self.changes.arguments.setdefault(name, Purpose.SCRATCH)
        if ELSEWHERE in reached and not back.is_seen and write.by is not By.CALLEE and _is_statement(point, write):
            lost = None if may_be_number else source_of(write.tensor)
        if may_be_number and not read and not tensors and not self._has_callers and self._parameters_in(reached):
            lost = source_of(write.tensor)
        return Planned(write, point, back, lost, may_be_number)

    def _is_passed_on(self, write: Write) -> bool:
        """The first layer of a `Sequential` returns the tensor that it changed, so later ones may change it again."""
        if write.by is not By.CALLEE:
            return False
        site = self._sharing.callees.site(self._file, write.node)
        return site.is_indirect and any(
            argument_place(name).code in self._sharing.with_result(callee)
            for callee in site.callees
            for name in parameter_names(callee)
        )

    def _purpose(self, point: Point, write: Write, parameter: str, is_unread: bool) -> Purpose:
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
        is_returned = argument_place(parameter).code in self._sharing.with_result(self._scope)
        return Purpose.STATE if is_deliberate and not is_input and not is_returned else Purpose.SCRATCH

    def _purpose_in_callees(self, call: cst.Call, position: int) -> Purpose:
        purposes = [
            self._of_callees[callee].arguments.get(name, Purpose.SCRATCH)
            for callee in self._sharing.callees.site(self._file, call).callees
            for name in parameter_names(callee)[position : position + 1]
        ]
        return max(purposes, default=Purpose.SCRATCH)

    def _changed_by_callees(self, write: Write, memory: Memory) -> dict[str, Overlap]:
        """Inside the containers that they are given, and in attributes of `self`."""
        site, owner, found = self._sharing.callees.site(self._file, write.node), self._scope.owner, []
        for callee in site.callees:
            changes = self._of_callees[callee]
            arguments = (site.argument(parameter_names(callee).index(name)) for name in changes.containers)
            found += [self._origins.of(argument.value, memory) for argument in arguments if argument]
            if owner and callee.owner in self._sharing.project.lineage(owner):
                found.append(Origin(None, dict.fromkeys(changes.attributes, Overlap.SAME)))
            elif changes.attributes and callee.name != "forward" and isinstance(write.tensor, cst.Attribute):
                receiver = write.tensor.value
                # Only its own attributes, or a method that recurses through one would lengthen the path without end.
                held = (attribute_of(receiver, holder) for holder in changes.attributes if holder.count(".") == 1)
                found += [self._origins.of(receiver, memory), Origin(None, dict.fromkeys(held, Overlap.SAME))]
        reached = memory.reached_from(any_of(found))
        self.changes.containers |= self._parameters_in(reached)
        self._note_attributes(reached)
        return reached

    def _arrays_lost_by_callees(self, write: Write, memory: Memory) -> set[str]:
        """NumPy arrays that they change through a tensor, which in JAX is a copy."""
        site = self._sharing.callees.site(self._file, write.node)
        arguments = (
            site.argument(parameter_names(callee).index(name))
            for callee in site.callees
            for name in self._of_callees[callee].numpy_arrays
        )
        reached = memory.reached_from(any_of(self._origins.of(each.value, memory) for each in arguments if each))
        self.changes.numpy_arrays |= self._parameters_in(reached)
        return set(reached)

    def _parameters_in(self, reached: Collection[str]) -> set[str]:
        return {name for name in self._named_parameters if argument_place(name).code in reached}

    def _note_attributes(self, reached: Collection[str]) -> None:
        self.changes.attributes |= {holder for holder in reached if holder.startswith(f"{self._scope.self_name}.")}

    def _missed(self, write: Write, reached: Collection[str], live: set[str]) -> WriteBack:
        """The write is made to a NumPy array, or inside a container or an object. Tensors taken from it miss it."""
        stale = self._arrays_among(live.intersection(reached), write)
        if write.by is By.OTHER_CODE:
            stale |= self._tensor_attributes().intersection(reached)
        missed = min(stale, default=None)
        return WriteBack(None, is_seen=missed is not None, undecided=missed)

    def _tensor_attributes(self) -> set[str]:
        attributes = self._scope.owner.attributes if self._scope.owner else {}
        names = (name for name, values in attributes.items() if any(map(self._origins.is_tensor, values)))
        return {f"{self._scope.self_name}.{name}" for name in names}

    def _arrays_among(self, names: set[str], write: Write) -> set[str]:
        """Those that are tensors, and no variables, where they are read other than by the write."""
        return {
            name
            for name in names
            for read in self._scope.reads[name]
            if self._origins.is_tensor(read)
            and not self._values.is_variable(read)
            and write.node not in self._file.ancestors(read)
        }

    def _unknown_among(self, names: set[str], write: Write) -> tuple[str, ...]:
        """Those that may be tensors, other than the holders that the call is given."""
        given = {source_of(argument.value) for argument in write.node.args}
        return tuple(
            name
            for name in sorted(names - given)
            if name in self._scope.bindings
            and all(map(self._origins.is_unknown, self._scope.reads[name]))
            and not self._origins.is_container(self._scope, name)
            and (name in self._named_parameters or name not in self._flow.graph.live_on_entry)
        )

    def _holds(self, name: str, kind: str) -> bool:
        return any(kind in self._values.of(read) for read in self._scope.reads[name])

    def _may_be_number(self, node: cst.BaseExpression, memory: Memory) -> bool:
        tags, place = self._values.of(node), self._origins.place(node)
        if place and memory.is_view(place):
            return False
        return tag.TENSOR not in tags or not tags.isdisjoint({tag.INT, tag.FLOAT})


def _is_statement(point: Point, write: Write) -> bool:
    """Its value, if it has one, is not used."""
    return write.by is By.STATEMENT or (isinstance(point.statement, cst.Expr) and point.statement.value is write.node)


def _is_state(holder: str) -> bool:
    """Whether it outlives the function, so that anything may read it."""
    return "." in holder or is_kept(holder)
