"""The project's own functions that a call may run.

`analysis/call_sites.py` lists only the calls that names alone resolve. A missed callee would lose a write, so this
module also uses observed and inferred kinds, and lists every function that is possible.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.aliasing.layers import LayerFinder
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values

_CONTAINER_METHODS = frozenset(name for kind in (list, dict, set) for name in dir(kind))
_LAYER_STATE = frozenset({"weight", "bias", "running_mean", "running_var", "data", "grad"})


@dataclass(frozen=True)
class Invocation:
    """One call in `scope`, with the project's functions that it may run.

    `passes_self_explicitly` is true of `Base.method(self, x)`. If the call `is_indirect`, the callee is only the first
    layer of a `Sequential` or the like, so the call's result need not be the callee's.
    """

    call: cst.Call
    scope: Scope
    callees: tuple[Scope, ...]
    passes_self_explicitly: bool = False
    is_indirect: bool = False

    def argument(self, position: int) -> cst.Arg | None:
        """Return what is passed for the parameter at this position, unless it is left out or lies behind a star."""
        names = {name for callee in self.callees for name in callee.parameter_names[position : position + 1]}
        wanted_index = position + 1 if self.passes_self_explicitly else position
        for index, argument in enumerate(self.call.args):
            if argument.keyword:
                if argument.keyword.value in names:
                    return argument
            elif index == wanted_index and not any(earlier.star for earlier in self.call.args[: index + 1]):
                return argument
        return None


class Callees:
    """Resolves the calls of a project. `invocation(file, call)` gives the `Invocation` of one."""

    def __init__(self, project: Project, values: Mapping[SourceFile, Values], layers: LayerFinder) -> None:
        self._project, self._values, self._layers = project, values, layers
        self._by_name: dict[str, list[Scope]] = defaultdict(list)
        for file in project.files:
            for scope in file.scopes.values():
                if isinstance(scope.node, cst.FunctionDef):
                    self._by_name[scope.name].append(scope)
        self.invocation = functools.cache(self._invocation)

    def _invocation(self, file: SourceFile, call: cst.Call) -> Invocation:
        referent, scope = self._project.referent(file, call.func), file.scope_of[call]
        if isinstance(referent, Scope) and referent.is_class:
            return Invocation(call, scope, tuple(self._methods([referent], "__init__")))
        if isinstance(referent, Scope) and referent.is_function:
            is_method = referent.self_name is not None and referent.parent is referent.owner
            return Invocation(call, scope, (referent,), passes_self_explicitly=is_method)
        found = [] if referent else self._dispatched(file, call)
        is_indirect = not found and tag.MODULE in self._values[file].of(call.func)
        if is_indirect:
            found = self._methods(self._layers.first_classes(file, call.func), "forward")
        callees = tuple(dict.fromkeys(callee for callee in found if _fits(call, callee)))
        return Invocation(call, scope, callees, is_indirect=is_indirect)

    def _dispatched(self, file: SourceFile, call: cst.Call) -> list[Scope]:
        """Return what a call may run whose callee is a value: a module, a closure, or a method of some object."""
        values, scope = self._values[file], file.scope_of[call]
        observed = values.observed(call.func)
        seen = self._seen_to_run(observed)
        if tag.MODULE in values.of(call.func):
            classes = [] if observed else list(self._layers.classes_behind(file, call.func))
            return seen + self._methods(classes, "forward")
        if isinstance(call.func, cst.Name) and not observed:
            return list(self._closures_behind(scope, call.func.value))
        if not isinstance(call.func, cst.Attribute) or (observed and not seen) or values.is_tensor_method(call):
            return seen
        name, receiver = call.func.attr.value, call.func.value
        if scope.owner and m.matches(receiver, m.Call(m.Name("super"))):
            return self._methods([scope.owner], name, skip_own=True)
        namesakes = [function for function in self._by_name.get(name, ()) if function.parent is function.owner]
        if scope.owner and scope.is_self(receiver):
            overrides = (method for method in namesakes if scope.owner in self._project.lineage(method.owner))
            return [*self._methods([scope.owner], name), *overrides, *seen]
        if name == "forward" or name.startswith("__"):
            return seen
        takes_tensor = any(values.is_tensor(argument.value) for argument in call.args)
        return [*seen, *namesakes] if observed or takes_tensor or name not in _CONTAINER_METHODS else []

    def _seen_to_run(self, observed: Tags) -> list[Scope]:
        """Return the functions that the observer's qualified names, such as `layers:Block.forward`, stand for."""
        found = []
        for module, _, qualified_name in (text.rpartition(":") for text in tag.tag_values(observed, tag.RUNS)):
            *owners, name = qualified_name.split(".")
            namesakes = [
                function
                for function in self._by_name.get(name, ())
                if not owners or owners[-1] in ("<locals>", function.parent and function.parent.name)
            ]
            # A file may be imported from several roots, so only the ends of the two names are compared.
            stem = module.rpartition(".")[2]
            found += [each for each in namesakes if each.file.module_name.rpartition(".")[2] == stem] or namesakes
        return found

    def item_getters(self, file: SourceFile, node: cst.Subscript) -> list[Scope]:
        """Return the `__getitem__` methods that a subscript may run, in classes that have no `__setitem__`."""
        if "__getitem__" not in self._project.methods or node in file.stores:
            return []
        classes = (cls for cls in self._values[file].classes_of(node.value) if not self._methods([cls], "__setitem__"))
        return self._methods(classes, "__getitem__")

    def getters(self, file: SourceFile, node: cst.Attribute) -> list[Scope]:
        """Return the properties without a setter that this attribute may be. One with a setter counts as stored."""
        name, scope = node.attr.value, file.scope_of[node]
        methods = self._project.methods.get(name, [])
        if node in file.stores or not any("property" in method.decorators for method in methods):
            return []
        if scope.owner and scope.is_self(node.value):
            methods = self._methods([scope.owner], name)
        elif classes := self._values[file].classes_of(node.value):
            methods = self._methods(classes, name)
        elif any(name in cls.attributes for cls in self._project.classes()) or name in _LAYER_STATE:
            return []
        return [method for method in methods if "property" in method.decorators]

    def _closures_behind(self, scope: Scope, name: str) -> Iterator[Scope]:
        """Yield the functions that `make_getter` returns, for a name that is assigned as in `get = make_getter()`."""
        home = scope.find(name)
        for binding in home.bindings[name] if home else ():
            if binding.how != "value" or not isinstance(binding.node, cst.Call):
                continue
            maker = self._project.referent(scope.file, binding.node.func)
            if isinstance(maker, Scope):
                made = (self._project.referent(maker.file, result.value) for result in maker.returns if result.value)
                yield from (function for function in made if isinstance(function, Scope) and function.is_function)

    def _methods(self, classes: Iterable[Scope], name: str, *, skip_own: bool = False) -> list[Scope]:
        """Return the method of this name for each of the classes that has one."""
        members = (self._project.member_of(cls, name, skip_own=skip_own) for cls in classes)
        return [member for member in members if member and member.is_function]


def _fits(call: cst.Call, function: Scope) -> bool:
    """Return whether the call's arguments fit the function's signature."""
    signature, parameters = cst.ensure_type(function.node, cst.FunctionDef).params, function.parameters
    if any(argument.star for argument in call.args):
        return True
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    given = len(call.args) - len(keywords)
    if given > len(parameters) and not isinstance(signature.star_arg, cst.Param):
        return False
    if keywords - set(function.parameter_names) and not signature.star_kwarg:
        return False
    return all(parameter.default or parameter.name.value in keywords for parameter in parameters[given:])
