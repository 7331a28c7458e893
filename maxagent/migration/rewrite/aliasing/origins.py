"""Where an expression's memory comes from: a place, a view of one, or whatever a call may hand back."""

from collections.abc import Callable

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.in_place_calls import InPlaceCalls
from maxagent.migration.rewrite.aliasing.places import PASS_ELEMENTS_ON, Places, compact_code
from maxagent.migration.rewrite.aliasing.state import (
    ELSEWHERE,
    AliasState,
    Link,
    Origin,
    Overlap,
    ViewKind,
    ViewStep,
    any_of,
)
from maxagent.migration.rewrite.aliasing.view_operators import (
    ATTRIBUTE_VIEWS,
    CONVERSIONS,
    UNREPEATABLE_VIEWS,
    VIEWS,
    VIEWS_IF_CONTIGUOUS,
    ViewOperators,
    view_step,
)
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name
from maxagent.migration.rewrite.analysis.values import Values

_NUMPY_VIEWS = frozenset("reshape ravel transpose swapaxes squeeze view".split())
_HOLD_NO_TENSOR = frozenset({tag.INT, tag.FLOAT, tag.TEXT, tag.DTYPE, tag.DEVICE, tag.SIZES, tag.MODULE, tag.MODULES})


class Origins:
    """The origins of the expressions in one file.

    `returned_by` gives the origin of what a call returns, if it is a call of one of the project's own functions.
    `through_getter` does the same for a property or a `__getitem__`.
    """

    def __init__(
        self,
        file: SourceFile,
        values: Values,
        in_place: InPlaceCalls,
        returned_by: Callable[[cst.Call, Callable[[cst.BaseExpression], Origin]], Origin | None],
        through_getter: Callable[[cst.Attribute | cst.Subscript], Origin | None],
    ) -> None:
        self._file, self._values, self._in_place, self._returned_by = file, values, in_place, returned_by
        self._through_getter = through_getter
        self.places = Places(file, values)
        self.operators = ViewOperators(file, values, self.of)

    def of(self, node: cst.BaseExpression, state: AliasState) -> Origin:
        """Return the origin of the expression's value, given the aliases that hold where it is evaluated."""
        tags = self._values.of(node)
        if tags & _HOLD_NO_TENSOR and not tags & {tag.TENSOR, tag.TENSORS, tag.VARIABLES}:
            return Origin()
        if isinstance(node, cst.Attribute | cst.Subscript) and (origin := self._through_getter(node)):
            return origin
        match node:
            case cst.Subscript():
                return self._subscript(node, state)
            case cst.Attribute(value=base, attr=cst.Name(value=name)) if (
                self._values.is_tensor(base) and name != "grad"
            ):
                if name in ATTRIBUTE_VIEWS:
                    return self.of(base, state).then(ViewStep(ATTRIBUTE_VIEWS[name], node))
                return self.of(base, state).then(None) if name in UNREPEATABLE_VIEWS else Origin()
            case cst.Name() | cst.Attribute():
                return self._stored_at(node, state)
            case cst.Call():
                return self._stored_at(node, state) if self.places.of(node) else self._call(node, state)
            case cst.NamedExpr(value=value):
                return self.of(value, state)
            case cst.IfExp(body=first, orelse=second) | cst.BooleanOperation(left=first, right=second):
                return any_of([self.of(first, state), self.of(second, state)])
            case cst.BinaryOperation(left=first, right=second) if tag.SEQUENCE in tags and tag.TENSOR not in tags:
                return any_of([self.of(first, state), self.of(second, state)])
            case cst.List() | cst.Tuple() | cst.Dict():
                return any_of(self.of(element.value, state) for element in node.elements)
            case cst.ListComp(elt=element) | cst.GeneratorExp(elt=element) | cst.DictComp(value=element):
                inside = self.inside(node.for_in, state)
                shares = inside.reached_from(self.of(element, inside))
                own = {compact_code(target) for target in _comprehension_targets(node.for_in)}
                return Origin(None, {holder: overlap for holder, overlap in shares.items() if holder not in own})
        return Origin()

    def inside(self, loop: cst.CompFor | None, state: AliasState) -> AliasState:
        """Return the aliases that hold inside a comprehension, where its variables are bound."""
        state = state.copy()
        while loop:
            element = self.element_of(loop.iter, state, None)
            names = [cst.ensure_type(name, cst.Name) for name in m.findall(loop.target, m.Name())]
            state.assign([(place, element) for place in map(self.places.of, names) if place])
            loop = loop.inner_for_in
        return state

    def element_of(self, iterable: cst.BaseExpression, state: AliasState, step: ViewStep | None) -> Origin:
        """Return the origin of what a loop or an unpacking takes out of `iterable`. `step` says which element."""
        origin = self.of(iterable, state)
        if self._values.is_tensor(iterable) or origin.is_split:
            return origin.then(step)
        return origin.uncertain()

    def _stored_at(self, node: cst.BaseExpression, state: AliasState) -> Origin:
        """Return the origin of the value that is read from a place."""
        place = self.places.of(node)
        if place is None:
            return Origin()
        if (link := state.links.get(place)) and link.is_split:  # Its pieces are views of what was split.
            return Origin(link, {link.parent.holder: Overlap.PART})
        if self._values.is_numpy(node):  # NumPy goes on sharing memory by itself.
            return Origin(None, {place.holder: Overlap.PART})
        return Origin(Link(place), {place.holder: Overlap.SAME})

    def _subscript(self, node: cst.Subscript, state: AliasState) -> Origin:
        """Return the origin of `x[i]`: a piece of a split, a container's element, a view, or a copy."""
        base = self.of(node.value, state)
        if base.is_split:
            return base.then(view_step("element", node, *node.slice))
        if not self.places.indexes_array(node):
            return self._stored_at(node, state) if self.places.of(node) else base.uncertain()
        observed = self._values.observed(node)
        kinds = {self._index_kind(element.slice) for element in node.slice}
        if observed & {tag.VIEWS_OPERAND + tag.RECEIVER, tag.IS_OPERAND + tag.RECEIVER}:
            kinds = {"unknown index" if tag.OWN_MEMORY in observed else "index"}
        elif tag.OWN_MEMORY in observed or None in kinds:
            return Origin()
        return base.then(view_step("unknown index" if "unknown index" in kinds else "index", node, *node.slice))

    def _index_kind(self, index: cst.BaseSlice) -> ViewKind | None:
        """Return the kind of view that one part of an index gives, or None if it makes a copy."""
        if not isinstance(index, cst.Index) or isinstance(index.value, cst.Ellipsis):
            return "index"
        tags = self._values.of(index.value)
        if tags and tags <= {tag.INT, tag.NONE, tag.NUMPY_SCALAR}:
            return "index"
        if tags & {tag.LIST, tag.BOOLEAN} or (tag.TENSOR in tags and not self._may_be_one_element(index.value)):
            return None
        return "unknown index"

    def _may_be_one_element(self, tensor: cst.BaseExpression) -> bool:
        """Return whether an index may be a tensor without axes, which gives a view as a number does."""
        bindings = self._file.scope_of[tensor].bindings.get(tensor.value, []) if isinstance(tensor, cst.Name) else []
        return isinstance(tensor, cst.Subscript) or any(binding.path[:1] == ("each",) for binding in bindings)

    def _call(self, call: cst.Call, state: AliasState) -> Origin:
        """Return the origin of a call's result. One that the analysis cannot see into may come from anywhere."""
        if subject := self._in_place.subject(call):
            return self.of(subject, state)
        if self._in_place.is_operator(call) or called_name(call) == "rearrange":
            return self.operators.of(call, state)
        if isinstance(call.func, cst.Attribute) and self._values.is_numpy(call.func.value):
            return self.of(call.func.value, state) if called_name(call) in _NUMPY_VIEWS else Origin()
        if isinstance(call.func, cst.Attribute) and self._values.may_be_unseen_tensor(call.func.value):
            if called_name(call) in CONVERSIONS:
                return self.of(call.func.value, state).uncertain()
            if called_name(call) in (VIEWS.keys() | VIEWS_IF_CONTIGUOUS.keys()) - {"split"}:
                return self.of(call.func.value, state).then(None)
        origins = [self.operators.as_observed(call, state)]
        if call.args and self._in_place.may_return_input(call):
            origins.append(self.of(call.args[0].value, state).uncertain())
        if (returned := self._returned_by(call, lambda argument: self.of(argument, state))) is not None:
            return any_of([*origins, returned])
        if called_name(call) in PASS_ELEMENTS_ON:
            holders = [call.func.value] if isinstance(call.func, cst.Attribute) else [arg.value for arg in call.args]
            return any_of(self.element_of(holder, state, None) for holder in holders)
        if tag.MODULE not in self._values.of(call.func):
            origins.append(Origin(None, {ELSEWHERE: Overlap.PART}))
        return any_of(origins)


def _comprehension_targets(loop: cst.CompFor | None) -> list[cst.CSTNode]:
    return [*m.findall(loop.target, m.Name()), *_comprehension_targets(loop.inner_for_in)] if loop else []
