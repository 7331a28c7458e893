"""The project's own functions that a call may run."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.layers import Layers
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values

_CONTAINER_METHODS = frozenset(name for kind in (list, dict, set) for name in dir(kind))
_LAYER_STATE = frozenset({"weight", "bias", "running_mean", "running_var", "data", "grad"})
_MOST_HOPS = 3


def parameters_of(function: Scope) -> list[cst.Param]:
    """Without `self` or `cls`."""
    signature = cst.ensure_type(function.node, cst.FunctionDef).params
    parameters = [*signature.posonly_params, *signature.params, *signature.kwonly_params]
    is_method = function.parent is not None and function.parent.is_class
    return parameters[1:] if is_method and "staticmethod" not in function.decorators else parameters


def parameter_names(function: Scope) -> list[str]:
    return [parameter.name.value for parameter in parameters_of(function)]


@dataclass(frozen=True)
class Invocation:
    """`passes_self` is true of `Base.method(self, x)`. If it `is_indirect`, more layers may follow the callee."""

    call: cst.Call
    scope: Scope
    callees: tuple[Scope, ...]
    passes_self: bool = False
    is_indirect: bool = False

    def argument(self, position: int) -> cst.Arg | None:
        """What is passed for the parameter at this position, unless it is left out or lies behind a star."""
        names = {name for callee in self.callees for name in parameter_names(callee)[position : position + 1]}
        for index, argument in enumerate(self.call.args):
            if argument.keyword:
                if argument.keyword.value in names:
                    return argument
            elif index - self.passes_self == position and not any(arg.star for arg in self.call.args[: index + 1]):
                return argument
        return None


class Callees:
    def __init__(self, project: Project, values: Mapping[SourceFile, Values], layers: Layers) -> None:
        self._project, self._values, self._layers = project, values, layers
        self._by_name: dict[str, list[Scope]] = defaultdict(list)
        for file in project.files:
            for scope in file.scopes.values():
                if isinstance(scope.node, cst.FunctionDef):
                    self._by_name[scope.name].append(scope)
        self.site = functools.cache(self._site)

    def _site(self, file: SourceFile, call: cst.Call) -> Invocation:
        referent, scope = self._project.referent(file, call.func), file.scope_of[call]
        if isinstance(referent, Scope) and referent.is_class:
            return Invocation(call, scope, tuple(self._inherited(referent, "__init__")))
        if isinstance(referent, Scope) and referent.is_function:
            return Invocation(
                call,
                scope,
                (referent,),
                passes_self=referent.self_name is not None and referent.parent is referent.owner,
            )
        found = [] if referent else self._dispatched(file, call)
        is_indirect = not found and tag.MODULE in self._values[file].of(call.func)
        if is_indirect:
            found = [
                method for cls in self._first_classes(file, call.func) for method in self._inherited(cls, "forward")
            ]
        callees = tuple(dict.fromkeys(callee for callee in found if _fits(call, callee)))
        return Invocation(call, scope, callees, is_indirect=is_indirect)

    def _dispatched(self, file: SourceFile, call: cst.Call) -> list[Scope]:
        values, scope = self._values[file], file.scope_of[call]
        observed = values.observed(call.func)
        runs = [name.split(".") for name in tag.tag_values(observed, tag.RUNS)]
        seen = [
            function
            for *owners, name in runs
            for function in self._by_name.get(name, ())
            if owners[-1:] in ([function.parent and function.parent.name], [], ["<locals>"])
        ]
        if tag.MODULE in values.of(call.func):
            built = [] if observed else self._classes_behind(file, call.func, 0)
            return seen + [function for cls in built for function in self._inherited(cls, "forward")]
        if isinstance(call.func, cst.Name) and not observed:
            return list(self._closures_behind(scope, call.func.value))
        if not isinstance(call.func, cst.Attribute) or (observed and not seen) or values.is_tensor_method(call):
            return seen
        name, receiver = call.func.attr.value, call.func.value
        if scope.owner and m.matches(receiver, m.Call(m.Name("super"))):
            return self._inherited(scope.owner, name, skip=1)
        methods = [function for function in self._by_name.get(name, ()) if function.parent is function.owner]
        if scope.owner and m.matches(receiver, m.Name(scope.self_name or "")):
            overrides = (method for method in methods if scope.owner in self._project.lineage(method.owner))
            return [*self._inherited(scope.owner, name), *overrides, *seen]
        if name == "forward" or name.startswith("__"):
            return seen
        takes_tensor = any(tag.TENSOR in values.of(argument.value) for argument in call.args)
        return [*seen, *methods] if observed or takes_tensor or name not in _CONTAINER_METHODS else []

    def item_getters(self, file: SourceFile, node: cst.Subscript) -> list[Scope]:
        """The `__getitem__` that it runs, in a class that has no `__setitem__`."""
        if "__getitem__" not in self._project.methods or node in file.stores:
            return []
        classes = (cls for cls in self._values[file].classes_of(node.value) if not self._inherited(cls, "__setitem__"))
        return [method for cls in classes for method in self._inherited(cls, "__getitem__")]

    def getters(self, file: SourceFile, node: cst.Attribute) -> list[Scope]:
        """The properties without a setter that this attribute may be. One with a setter counts as stored."""
        name, scope = node.attr.value, file.scope_of[node]
        methods = self._project.methods.get(name, [])
        if node in file.stores or not any("property" in method.decorators for method in methods):
            return []
        if scope.owner and m.matches(node.value, m.Name(scope.self_name or "")):
            methods = self._inherited(scope.owner, name)
        elif classes := self._values[file].classes_of(node.value):
            methods = [method for cls in classes for method in self._inherited(cls, name)]
        elif any(name in cls.attributes for cls in self._project.classes()) or name in _LAYER_STATE:
            return []
        return [method for method in methods if "property" in method.decorators]

    def _closures_behind(self, scope: Scope, name: str) -> Iterator[Scope]:
        """After `get = make_getter()`, the functions that `make_getter` returns."""
        home = scope.find(name)
        for binding in home.bindings[name] if home else ():
            is_made = binding.how == "value" and isinstance(binding.node, cst.Call)
            maker = self._project.referent(scope.file, binding.node.func) if is_made else None  # type: ignore[attr-defined]
            if isinstance(maker, Scope):
                made = (self._project.referent(maker.file, exit_.value) for exit_ in maker.returns if exit_.value)
                yield from (function for function in made if isinstance(function, Scope) and function.is_function)

    def _first_classes(self, file: SourceFile, callee: cst.CSTNode) -> list[Scope]:
        """Those that a factory builds or a `Sequential` begins with, if all of them are the project's own."""
        found = [self._project.referent(home, built.func) for home, built in self._layers.first(file, callee)]
        classes = [cls for cls in found if isinstance(cls, Scope) and cls.is_class]
        return classes if len(classes) == len(found) else []

    def _inherited(self, cls: Scope, name: str, skip: int = 0) -> list[Scope]:
        methods = (base.method(name) for base in self._project.lineage(cls)[skip:] if isinstance(base, Scope))
        return [method for method in methods if method and method.is_function][:1]

    def _classes_behind(self, file: SourceFile, node: cst.CSTNode, hops: int) -> Iterator[Scope]:
        """The module classes that were built for a name or an attribute, or for the container that it came from."""
        scope = file.scope_of[node]
        if hops > _MOST_HOPS:
            return
        match node:
            case cst.Name(value=name) if name == scope.self_name and scope.owner:
                yield scope.owner
            case cst.Name(value=name) if home := scope.find(name):
                for binding in home.bindings[name]:
                    if binding.how in ("value", "element"):
                        yield from self._classes_behind(file, binding.node, hops + 1)
            case cst.Attribute(value=cst.Name(value=base), attr=attr) if base == scope.self_name and scope.owner:
                for cls in self._project.lineage(scope.owner):
                    for value in cls.attributes.get(attr.value, ()) if isinstance(cls, Scope) else ():
                        yield from self._classes_behind(cls.file, value, hops + 1)  # type: ignore[union-attr]
                yield from self._appended_to(scope.owner, node, hops)
            case cst.Subscript(value=inner) | cst.ListComp(elt=inner) | cst.GeneratorExp(elt=inner):
                yield from self._classes_behind(file, inner, hops)
            case cst.List(elements=parts) | cst.Tuple(elements=parts) | cst.Dict(elements=parts):
                for part in parts:
                    yield from self._classes_behind(file, part.value, hops)
            case cst.Call(func=function, args=arguments):
                referent = self._project.referent(file, function)
                if isinstance(referent, Scope) and referent.is_class:
                    yield referent
                elif self._project.torch_name(file, function) != "nn.Sequential":
                    for argument in arguments:
                        yield from self._classes_behind(file, argument.value, hops)

    def _appended_to(self, cls: Scope, container: cst.CSTNode, hops: int) -> Iterator[Scope]:
        constructor = cls.method("__init__")
        for call in constructor.calls if constructor else ():
            match call:
                case cst.Call(func=cst.Attribute(value=receiver, attr=cst.Name(value="append")), args=[added]):
                    if receiver.deep_equals(container):
                        yield from self._classes_behind(cls.file, added.value, hops + 1)


def _fits(call: cst.Call, function: Scope) -> bool:
    signature, parameters = cst.ensure_type(function.node, cst.FunctionDef).params, parameters_of(function)
    if any(argument.star for argument in call.args):
        return True
    keywords = {argument.keyword.value for argument in call.args if argument.keyword}
    given = len(call.args) - len(keywords)
    if given > len(parameters) and not isinstance(signature.star_arg, cst.Param):
        return False
    if keywords - set(parameter_names(function)) and not signature.star_kwarg:
        return False
    return all(parameter.default or parameter.name.value in keywords for parameter in parameters[given:])
