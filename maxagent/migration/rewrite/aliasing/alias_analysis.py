"""What shares memory across a project: within each scope, between attributes, and between a call and its result."""

import functools
from collections.abc import Callable, Mapping

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.callees import Callees
from maxagent.migration.rewrite.aliasing.control_flow import ControlFlow
from maxagent.migration.rewrite.aliasing.flow import AliasFlow
from maxagent.migration.rewrite.aliasing.in_place_calls import InPlaceCalls
from maxagent.migration.rewrite.aliasing.layers import LayerFinder
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.aliasing.places import attribute_of, compact_code
from maxagent.migration.rewrite.aliasing.state import (
    ELSEWHERE,
    AliasState,
    Link,
    Origin,
    Overlap,
    Place,
    any_of,
    argument_place,
    is_kept,
    kept_by,
)
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.inference import ResultTagOf
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values

_CACHING_DECORATORS = frozenset({"cache", "lru_cache"})


class AliasAnalysis:
    """The alias analysis of a whole project.

    `graph(scope)` gives a scope's control flow, and `flow(scope)` the aliases before each of its statements. Everything
    is worked out when it is first asked for, since most functions write nothing in place.
    """

    def __init__(
        self, project: Project, values: Mapping[SourceFile, Values], calls: CallSites, result_tag_of: ResultTagOf
    ) -> None:
        layers = LayerFinder(project, calls)
        self.project, self.values = project, values
        self.callees = Callees(project, values, layers)
        self.in_place = {
            file: InPlaceCalls(project, file, values[file], layers, result_tag_of) for file in project.files
        }
        self.origins = {
            file: Origins(
                file,
                values[file],
                self.in_place[file],
                functools.partial(self._returned_by, file),
                functools.partial(self._through_getter, file),
            )
            for file in project.files
        }
        self.graph = functools.cache(ControlFlow)
        self.flow = functools.cache(self._flow)
        # A scope's flow on the assumption that no attributes share memory when it begins.
        self._flow_alone = functools.cache(functools.partial(self._flow_from, attributes={}))
        self._shared_attributes = functools.cache(self._find_shared_attributes)
        self._returned: dict[Scope, dict[str, Overlap]] = {}

    def assume_copies(self, scope: Scope) -> bool:
        """Stop following the scope's views that may be copies, and return whether that changes anything."""
        operators = self.origins[scope.file].operators
        if scope in operators.assuming_copies or operators.calls_that_may_copy.isdisjoint(scope.calls):
            return False
        operators.assuming_copies.add(scope)
        self.flow.cache_clear()
        self._flow_alone.cache_clear()
        return True

    def assumed_copy(self, file: SourceFile, call: cst.Call) -> Link | None:
        """Return what the call would be a view of, if it is only assumed to copy. The new code must check that."""
        scope, origins = file.scope_of[call], self.origins[file]
        if scope not in origins.operators.assuming_copies or call not in origins.operators.calls_that_may_copy:
            return None
        state = next((state for point, state in self.flow(scope).before.items() if call in point.calls), None)
        if state is None or origins.of(call, state).shares:
            return None
        conditional_view = origins.operators.view_or_copy(call, state)
        return conditional_view.link if conditional_view else None

    def _flow_from(self, scope: Scope, attributes: Mapping[str, Mapping[str, Overlap]]) -> AliasFlow:
        return AliasFlow(scope, self.graph(scope), self.values[scope.file], self.origins[scope.file], attributes)

    def _flow(self, scope: Scope) -> AliasFlow:
        attributes = self._shared_attributes(scope.owner) if scope.owner and scope.name != "__init__" else {}
        return self._flow_from(scope, attributes) if attributes else self._flow_alone(scope)

    def _find_shared_attributes(self, cls: Scope) -> dict[str, dict[str, Overlap]]:
        """Return the attributes that some method leaves sharing memory, as `self.keys = self.cache[0]` does."""
        values, shared = self.values[cls.file], AliasState()
        tensors = {
            f"self.{name}": assigned
            for name, assigned in cls.attributes.items()
            if any(values.of(value) & {tag.TENSOR, tag.TENSORS} for value in assigned)
        }
        for method in {cls.file.scope_of[value] for assigned in tensors.values() for value in assigned}:
            flow = self._flow_alone(method)
            for holder, others in flow.before.get(flow.graph.end, AliasState()).overlaps.items():
                if holder in tensors:
                    shared.add(holder, {name: overlap for name, overlap in others.items() if name.startswith("self.")})
        return shared.overlaps

    def result_aliases(self, function: Scope) -> dict[str, Overlap]:
        """Return the holders, in the function's own terms, that its result may share memory with."""
        if function not in self._returned:
            self._returned[function] = {}  # Ends a recursion.
            origins, flow = self.origins[function.file], self._flow_alone(function)
            results = (state.reached_from(origins.of(value, state)) for value, state in flow.returns() if value)
            self._returned[function] = dict(any_of(Origin(None, shares) for shares in results).shares)
        return self._returned[function]

    def _returned_by(
        self, file: SourceFile, call: cst.Call, origin_of: Callable[[cst.BaseExpression], Origin]
    ) -> Origin | None:
        """Return the origin of a call's result in the caller's terms, if it runs the project's own code."""
        site = self.callees.invocation(file, call)
        built = self.project.referent(file, call.func)
        if isinstance(built, Scope) and built.is_class and not self.project.is_module_class(built):
            return any_of(origin_of(argument.value) for argument in call.args)  # A record may keep them.
        if not site.callees or site.is_indirect:
            return None
        is_module = tag.MODULE in self.values[file].of(call.func)
        receiver = call.func if is_module else getattr(call.func, "value", None)
        has_run = bool(self.values[file].observed(call))  # Then what it shared with a tensor argument was seen.
        found = []
        for callee in site.callees:
            parameters = [argument_place(name).code for name in callee.parameter_names]
            for holder, overlap in self.result_aliases(callee).items():
                if holder in parameters and (argument := site.argument(parameters.index(holder))):
                    if not (has_run and self.values[file].is_tensor(argument.value)):
                        origin = origin_of(argument.value)
                        found.append(origin if overlap is Overlap.SAME else origin.then(None))
                elif holder.startswith(f"{callee.self_name}.") and isinstance(receiver, cst.Name | cst.Attribute):
                    found.append(Origin(None, {attribute_of(receiver, holder): overlap}))
                elif holder == ELSEWHERE or is_kept(holder):
                    found.append(Origin(None, {holder: overlap}))
                elif _outlives(callee, holder):
                    found.append(Origin(None, {kept_by(callee.name): Overlap.PART}))
            if callee.decorators & _CACHING_DECORATORS:
                found.append(Origin(None, {kept_by(callee.name): Overlap.PART}))
        return any_of(found)

    def _through_getter(self, file: SourceFile, node: cst.Attribute | cst.Subscript) -> Origin | None:
        """Return the origin of what a property or a `__getitem__` gives, if the node runs one that has no setter."""
        if isinstance(node, cst.Subscript):
            getters = self.callees.item_getters(file, node)
        else:
            getters = self.callees.getters(file, node)
        if not getters:
            return None
        found = []
        for getter in getters:
            for holder, overlap in self.result_aliases(getter).items():
                if holder.startswith(f"{getter.self_name}."):
                    found.append(Origin(None, {attribute_of(node.value, holder): overlap}))
                elif is_kept(holder) or _outlives(getter, holder):
                    found.append(Origin(None, {kept_by(getter.name): overlap}))
        return Origin(self._stored_attribute(node, getters), any_of(found).shares)

    def _stored_attribute(self, node: cst.Attribute | cst.Subscript, getters: list[Scope]) -> Link | None:
        """Return the link to the attribute, for a property that does no more than `return self._cache`."""
        results = [statement.value for getter in getters for statement in getter.returns]
        match results:
            case [cst.Attribute(value=cst.Name(value=base)) as result] if base == getters[0].self_name:
                if not self.callees.getters(getters[0].file, result):
                    code = attribute_of(node.value, compact_code(result))
                    return Link(Place(code, code, is_variable=self.values[getters[0].file].is_variable(result)))
        return None


def _outlives(function: Scope, holder: str) -> bool:
    """Return whether the holder is a global, or a variable of an enclosing function."""
    name = holder.partition(".")[0]
    return name in function.global_names or function.find(name) not in (None, function)
