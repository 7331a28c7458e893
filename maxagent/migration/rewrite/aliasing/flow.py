"""What shares memory with what, before each statement of one scope."""

import functools
from collections.abc import Callable, Iterator, Mapping

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.control_flow import ControlFlow, Point
from maxagent.migration.rewrite.aliasing.in_place_calls import LAYOUT_CHANGES
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.aliasing.state import (
    AliasState,
    Link,
    Origin,
    Overlap,
    Place,
    ViewStep,
    any_of,
    argument_place,
)
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import called_name, unpacked
from maxagent.migration.rewrite.analysis.values import Values

_STORING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "setdefault", "update"})

Assignments = list[tuple[Place, Origin]]


def counter_of(loop: cst.For) -> str | None:
    """Return the `i` of `for i, row in enumerate(rows)`, if the loop has such a name."""
    match loop:
        case cst.For(
            target=cst.Tuple(elements=[cst.Element(value=cst.Name(value=name)), _]),
            iter=cst.Call(func=cst.Name(value="enumerate"), args=[_]),
        ) if name != "_":
            return name
    return None


def index_name(loop: cst.For) -> str:
    """Return the name that counts the loop's turns. The new code gives it one if it has none."""
    names = [target.value for target in unpacked(loop.target) if isinstance(target, cst.Name)]
    return counter_of(loop) or f"{''.join(names[-1:])}_index"


class AliasFlow:
    """The data-flow analysis of one scope's aliases.

    `before` has the `AliasState` before each point that can be reached. `attributes` says which attributes of `self`
    may share memory when a method begins.
    """

    def __init__(
        self,
        scope: Scope,
        graph: ControlFlow,
        values: Values,
        origins: Origins,
        attributes: Mapping[str, Mapping[str, Overlap]],
    ) -> None:
        self.scope, self.graph, self._values = scope, graph, values
        self._origins, self._places = origins, origins.places
        self.before: dict[Point, AliasState] = {self.graph.entry: self._on_entry(attributes)}
        pending = [self.graph.entry]
        while pending:
            point = pending.pop()
            after = self.after(point)
            for successor in point.successors:
                known = self.before.get(successor)
                self.before[successor] = after if known is None else known.merged(after)
                if self.before[successor] != known:
                    pending.append(successor)

    def _on_entry(self, attributes: Mapping[str, Mapping[str, Overlap]]) -> AliasState:
        state = AliasState()
        for holder, others in attributes.items():
            state.add(holder, others)
        for name, bindings in self.scope.bindings.items():
            if bindings and bindings[0].how == "parameter" and name != self.scope.self_name:
                argument = argument_place(name)
                state.assign([(Place(name, name), Origin(Link(argument), {argument.holder: Overlap.SAME}))])
        return state

    def returns(self) -> Iterator[tuple[cst.BaseExpression | None, AliasState]]:
        """Yield each way out but an exception: what it returns, if anything, and the aliases there."""
        for point, state in self.before.items():
            if self.graph.end in point.successors and not isinstance(point.statement, cst.Raise):
                yield point.statement.value if isinstance(point.statement, cst.Return) else None, state

    def may_run_off_the_end(self) -> bool:
        last = (point for point in self.before if self.graph.end in point.successors)
        return any(not isinstance(point.statement, cst.Return | cst.Raise) for point in last)

    def rows_of(self, loop: cst.For) -> list[tuple[Place, Link]]:
        """Return those of the loop's variables that are views, each with its link."""
        turns = (point for point in self.before if point.statement is loop and point.takes_element)
        links = (view for point in turns for view in self.after(point).links.items())
        return [(place, link) for place, link in links if link.steps and link.steps[-1].node is loop]

    def after(self, point: Point) -> AliasState:
        """Return the aliases once the point has run."""
        state = self.before[point].copy()
        for call in point.calls:
            self._apply_call(call, state)
        statement = point.statement
        if point.takes_element:
            state.unlink(index_name(statement))
            self._assign(self._elements(statement, statement.target, statement.iter, state), state)
        elif isinstance(statement, cst.AugAssign):
            self._apply_augmented(statement, state)
        elif point.targets:
            pairs = [pair for target in point.targets for pair in self._assignments(target, statement.value, state)]
            self._assign(pairs, state)
            names = [place for place in map(self._places.of, point.targets) if place]
            if names[1:] and self._values.is_tensor(statement.value):  # `a = b = zeros()`
                first = Origin(Link(names[0]), {names[0].holder: Overlap.SAME})
                state.assign([(other, first) for other in names[1:]])
        return state

    def _assign(self, assignments: Assignments, state: AliasState) -> None:
        for place, _ in assignments:
            if place.code != place.holder:  # Under another key, it may be the same element.
                _unlink_if(state, functools.partial(_views_an_element_of, place.holder))
        state.assign(assignments)

    def _assignments(self, target: cst.BaseExpression, value: cst.BaseExpression, state: AliasState) -> Assignments:
        """Return the places that `target = value` assigns, each with its new origin."""
        if not isinstance(target, cst.Tuple | cst.List):
            origin = self._origins.of(value, state)
            may_be_number = self._values.of(value) & {tag.INT, tag.FLOAT}
            return self._with_origin(target, origin.uncertain() if may_be_number else origin)
        is_starred = any(isinstance(element, cst.StarredElement) for element in target.elements)
        if isinstance(value, cst.Tuple | cst.List) and len(value.elements) == len(target.elements) and not is_starred:
            pairs = zip(target.elements, value.elements, strict=True)
            return [found for part, item in pairs for found in self._assignments(part.value, item.value, state)]
        assignments = []
        for position, element in enumerate(target.elements):
            step = None if is_starred else ViewStep("element", position=str(position))
            assignments += self._with_origin(element.value, self._origins.element_of(value, state, step))
        return assignments

    def _elements(
        self, loop: cst.For, target: cst.BaseExpression, iterable: cst.BaseExpression, state: AliasState
    ) -> Assignments:
        """Return what one turn of the loop assigns, looking inside `enumerate` and `zip`."""
        match target, iterable:
            case cst.Tuple(elements=[count, item]), cst.Call(func=cst.Name(value="enumerate"), args=[inner, *_]):
                for place, _ in self._with_origin(count.value, Origin()):
                    state.forget(place.code)
                return self._elements(loop, item.value, inner.value, state)
            case cst.Tuple(elements=items), cst.Call(func=cst.Name(value="zip"), args=inners):
                if len(items) == len(inners) and not any(inner.star for inner in inners):
                    pairs = zip(items, inners, strict=True)
                    return [
                        new for item, inner in pairs for new in self._elements(loop, item.value, inner.value, state)
                    ]
        step = ViewStep("element", loop, frozenset({index_name(loop)}), index_name(loop))
        return self._with_origin(target, self._origins.element_of(iterable, state, step))

    def _with_origin(self, target: cst.BaseExpression, origin: Origin) -> Assignments:
        """Return the target's places with this origin, which is only possible for the parts of a tuple."""
        parts = unpacked(target)
        places = filter(None, map(self._places.of, parts))
        return [(place, origin if parts == [target] else origin.uncertain()) for place in places]

    def _apply_augmented(self, statement: cst.AugAssign, state: AliasState) -> None:
        """Update `state` for `x += y`, which changes a tensor in place but rebinds a number."""
        place, tags = self._places.of(statement.target), self._values.of(statement.target)
        if place is None:
            return
        if tag.TENSOR in tags:
            if f"{tag.RANK}0" in tags:  # It may be an index.
                _unlink_if(state, lambda link: place.code in link.mentions)
        elif self._values.may_be_unseen_tensor(statement.target):
            if not state.is_view(place):  # If it is a number, it no longer equals what it was assigned from.
                state.unlink(place.code)
                state.links.pop(place, None)
        elif tag.SEQUENCE in tags:
            state.add(place.holder, state.reached_from(self._origins.of(statement.value, state)))
        else:
            state.forget(place.code)

    def _apply_call(self, call: cst.Call, state: AliasState) -> None:
        """Update `state` for a method that changes a layout, stores a tensor, or may assign attributes."""
        if not isinstance(call.func, cst.Attribute):
            return
        name, receiver = called_name(call), call.func.value
        place = self._places.of(receiver)
        if place is None:
            return
        if self._values.is_tensor(receiver):
            if name in LAYOUT_CHANGES:
                root = state.ancestors(place)[-1]
                stale = [link for view, link in state.links.items() if state.ancestors(view)[-1] == root]
                _unlink_if(state, lambda link: bool(link.steps) and link in stale)
        elif name in _STORING_METHODS and not self._updates_a_metric(call):
            stored = any_of(self._origins.of(argument.value, state) for argument in call.args)
            state.add(place.holder, state.reached_from(stored))
        elif place.code == self.scope.self_name and self.scope.owner:
            for attribute in _reassigned_attributes(self.scope.owner):
                state.unlink(f"{place.code}.{attribute}")

    def _updates_a_metric(self, call: cst.Call) -> bool:
        """Return whether the call is an `update` that is given a tensor, which no dictionary's is."""
        return called_name(call) == "update" and bool(call.args) and self._values.is_tensor(call.args[0].value)


def _views_an_element_of(container: str, link: Link) -> bool:
    return link.parent.holder == container and link.parent.code != container


def _unlink_if(state: AliasState, is_stale: Callable[[Link], bool]) -> None:
    state.links = {place: link for place, link in state.links.items() if not is_stale(link)}


def _reassigned_attributes(cls: Scope) -> Iterator[str]:
    """Yield the attributes that are assigned outside the constructor."""
    for name, values in cls.attributes.items():
        if any(cls.file.scope_of[value].name != "__init__" for value in values):
            yield name
