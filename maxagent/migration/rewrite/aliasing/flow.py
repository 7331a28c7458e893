"""What shares memory with what, before each statement of one scope."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.control_flow import ControlFlow, Point, unpacked
from maxagent.migration.rewrite.aliasing.in_place_calls import LAYOUT_CHANGES
from maxagent.migration.rewrite.aliasing.memory import (
    Link,
    Memory,
    Origin,
    Overlap,
    Place,
    Step,
    any_of,
    argument_place,
)
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.analysis.scopes import Scope, called_name
from maxagent.migration.rewrite.analysis.values import Values

_STORING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "setdefault", "update"})

Assignments = list[tuple[Place, Origin]]


def counter_of(loop: cst.For) -> str | None:
    """The `i` of `for i, row in enumerate(rows)`."""
    match loop:
        case cst.For(
            target=cst.Tuple(elements=[cst.Element(value=cst.Name(value=name)), _]),
            iter=cst.Call(func=cst.Name(value="enumerate"), args=[_]),
        ) if name != "_":
            return name
    return None


def index_name(loop: cst.For) -> str:
    """The name that counts the loop's turns, which it is given if it has none."""
    names = [target.value for target in unpacked(loop.target) if isinstance(target, cst.Name)]
    return counter_of(loop) or f"{''.join(names[-1:])}_index"


class MemoryFlow:
    """`attributes` says which attributes of `self` may share memory when a method begins."""

    def __init__(
        self,
        scope: Scope,
        graph: ControlFlow,
        values: Values,
        origins: Origins,
        attributes: Mapping[str, Mapping[str, Overlap]],
    ) -> None:
        self.scope, self.graph, self._values, self._origins = scope, graph, values, origins
        self.before: dict[Point, Memory] = {self.graph.entry: self._on_entry(attributes)}
        pending = [self.graph.entry]
        while pending:
            point = pending.pop()
            after = self.after(point)
            for successor in point.successors:
                known = self.before.get(successor)
                self.before[successor] = after if known is None else known.merged(after)
                if self.before[successor] != known:
                    pending.append(successor)

    def _on_entry(self, attributes: Mapping[str, Mapping[str, Overlap]]) -> Memory:
        memory = Memory()
        for holder, others in attributes.items():
            memory.add(holder, others)
        for name, bindings in self.scope.bindings.items():
            if bindings and bindings[0].how == "parameter" and name != self.scope.self_name:
                argument = argument_place(name)
                memory.assign([(Place(name, name), Origin(Link(argument), {argument.holder: Overlap.SAME}))])
        return memory

    def returns(self) -> Iterator[tuple[cst.BaseExpression | None, Memory]]:
        """Each way out but an exception, with what it returns."""
        for point, memory in self.before.items():
            if self.graph.end in point.successors and not isinstance(point.statement, cst.Raise):
                yield point.statement.value if isinstance(point.statement, cst.Return) else None, memory

    def may_run_off_the_end(self) -> bool:
        last = (point for point in self.before if self.graph.end in point.successors)
        return any(not isinstance(point.statement, cst.Return | cst.Raise) for point in last)

    def rows_of(self, loop: cst.For) -> list[tuple[Place, Link]]:
        """The loop's variables that are views."""
        turns = (point for point in self.before if point.statement is loop and point.takes_element)
        links = (view for point in turns for view in self.after(point).links.items())
        return [(place, link) for place, link in links if link.steps and link.steps[-1].node is loop]

    def after(self, point: Point) -> Memory:
        memory = self.before[point].copy()
        for call in point.calls:
            self._apply_call(call, memory)
        statement = point.statement
        if point.takes_element:
            memory.unlink(index_name(statement))
            self._assign(self._elements(statement, statement.target, statement.iter, memory), memory)
        elif isinstance(statement, cst.AugAssign):
            self._apply_augmented(statement, memory)
        elif point.targets:
            pairs = [pair for target in point.targets for pair in self._assignments(target, statement.value, memory)]
            self._assign(pairs, memory)
            names = [place for place in map(self._origins.place, point.targets) if place]
            if names[1:] and self._origins.is_tensor(statement.value):  # `a = b = zeros()`
                first = Origin(Link(names[0]), {names[0].holder: Overlap.SAME})
                memory.assign([(other, first) for other in names[1:]])
        return memory

    def _assign(self, assignments: Assignments, memory: Memory) -> None:
        for place, _ in assignments:
            if place.code != place.holder:  # Under another key, it may be the same element.
                _unlink_if(memory, lambda link, holder=place.holder: link.parent.holder == holder != link.parent.code)
        memory.assign(assignments)

    def _assignments(self, target: cst.BaseExpression, value: cst.BaseExpression, memory: Memory) -> Assignments:
        if not isinstance(target, cst.Tuple | cst.List):
            origin = self._origins.of(value, memory)
            may_be_number = self._values.of(value) & {tag.INT, tag.FLOAT}
            return self._with_origin(target, origin.perhaps() if may_be_number else origin)
        is_starred = any(isinstance(element, cst.StarredElement) for element in target.elements)
        if isinstance(value, cst.Tuple | cst.List) and len(value.elements) == len(target.elements) and not is_starred:
            pairs = zip(target.elements, value.elements, strict=True)
            return [found for part, item in pairs for found in self._assignments(part.value, item.value, memory)]
        assignments = []
        for position, element in enumerate(target.elements):
            step = None if is_starred else Step("element", position=str(position))
            assignments += self._with_origin(element.value, self._origins.element_of(value, memory, step))
        return assignments

    def _elements(
        self, loop: cst.For, target: cst.BaseExpression, iterable: cst.BaseExpression, memory: Memory
    ) -> Assignments:
        """What one turn of the loop assigns."""
        match target, iterable:
            case cst.Tuple(elements=[count, item]), cst.Call(func=cst.Name(value="enumerate"), args=[inner, *_]):
                for place, _ in self._with_origin(count.value, Origin()):
                    memory.forget(place.code)
                return self._elements(loop, item.value, inner.value, memory)
            case cst.Tuple(elements=items), cst.Call(func=cst.Name(value="zip"), args=inners):
                if len(items) == len(inners) and not any(inner.star for inner in inners):
                    pairs = zip(items, inners, strict=True)
                    return [
                        new for item, inner in pairs for new in self._elements(loop, item.value, inner.value, memory)
                    ]
        step = Step("element", loop, frozenset({index_name(loop)}), index_name(loop))
        return self._with_origin(target, self._origins.element_of(iterable, memory, step))

    def _with_origin(self, target: cst.BaseExpression, origin: Origin) -> Assignments:
        parts = unpacked(target)
        places = filter(None, map(self._origins.place, parts))
        return [(place, origin if parts == [target] else origin.perhaps()) for place in places]

    def _apply_augmented(self, statement: cst.AugAssign, memory: Memory) -> None:
        place, tags = self._origins.place(statement.target), self._values.of(statement.target)
        if place is None:
            return
        if tag.TENSOR in tags:
            if f"{tag.RANK}0" in tags:  # It may be an index.
                _unlink_if(memory, lambda link: place.code in link.mentions)
        elif self._origins.is_unknown(statement.target):
            if not memory.is_view(place):  # If it is a number, it no longer equals what it was assigned from.
                memory.unlink(place.code)
                memory.links.pop(place, None)
        elif tag.SEQUENCE in tags:
            memory.add(place.holder, memory.reached_from(self._origins.of(statement.value, memory)))
        else:
            memory.forget(place.code)

    def _apply_call(self, call: cst.Call, memory: Memory) -> None:
        if not isinstance(call.func, cst.Attribute):
            return
        name, receiver = called_name(call), call.func.value
        place = self._origins.place(receiver)
        if place is None:
            return
        if self._origins.is_tensor(receiver):
            if name in LAYOUT_CHANGES:
                root = memory.ancestors(place)[-1]
                stale = [link for view, link in memory.links.items() if memory.ancestors(view)[-1] == root]
                _unlink_if(memory, lambda link: bool(link.steps) and link in stale)
        elif name in _STORING_METHODS and not self._feeds_a_meter(call):
            stored = any_of(self._origins.of(argument.value, memory) for argument in call.args)
            memory.add(place.holder, memory.reached_from(stored))
        elif place.code == self.scope.self_name and self.scope.owner:
            for attribute in _reassigned_attributes(self.scope.owner):
                memory.unlink(f"{place.code}.{attribute}")

    def _feeds_a_meter(self, call: cst.Call) -> bool:
        """No dictionary's `update` takes a tensor."""
        return called_name(call) == "update" and bool(call.args) and self._origins.is_tensor(call.args[0].value)


def _unlink_if(memory: Memory, is_stale: Callable[..., Any]) -> None:
    memory.links = {place: link for place, link in memory.links.items() if not is_stale(link)}


def _reassigned_attributes(cls: Scope) -> Iterator[str]:
    for name, values in cls.attributes.items():
        if any(cls.file.scope_of[value].name != "__init__" for value in values):
            yield name
