"""Which layers a call may hand its input to, found by following attributes, factories, lists and `Sequential`."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import libcst as cst

from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, keyword_of

# Of these functions and layers, `inplace` is the only parameter that takes a bool.
_WITH_FLAG = frozenset(
    "relu relu6 leakyrelu elu selu celu rrelu silu mish hardswish hardsigmoid hardtanh threshold".split()
)
_COLLECTIONS = frozenset("Sequential ModuleList ModuleDict OrderedDict dict list tuple deepcopy enumerate zip".split())
_ADDING_METHODS = frozenset({"append", "extend", "insert", "add_module"})
_READING_METHODS = frozenset({"get", "values", "items", "children"})

_MAX_HOPS = 3  # How many assignments a layer's class is followed back through.


class LayerCall(NamedTuple):
    """A call that may build a layer."""

    file: SourceFile
    call: cst.Call


def in_place_flag(call: cst.Call, name: str) -> bool | None:
    """Return what a call of the function or layer `name` passes for `inplace`, or None if that is not written out."""
    takes_flag = name.rpartition(".")[2].lower().replace("_", "") in _WITH_FLAG
    for argument in call.args:
        literal = argument.value.value if isinstance(argument.value, cst.Name) else None
        if (keyword_of(argument) or literal) == "inplace":  # A variable of that name may be passed by position.
            return {"True": True, "False": False}.get(literal or "")
        if takes_flag and not argument.keyword and literal == "True":
            return True
        if argument.star and (takes_flag or isinstance(call.func, cst.Call | cst.Subscript)):
            return None
    return False


class LayerFinder:
    """Finds, from the source alone, which layers stand behind a callee such as `self.block`."""

    def __init__(self, project: Project, calls: CallSites) -> None:
        self._project, self._calls = project, calls

    def constructions(self, file: SourceFile, callee: cst.CSTNode) -> list[LayerCall]:
        """Return the calls that may have built the layer which first gets the input of `callee`."""
        return list(_FirstLayerSearch(self._project, self._calls).constructions(file, callee))

    def first_classes(self, file: SourceFile, callee: cst.CSTNode) -> list[Scope]:
        """Return the classes of that first layer, if all of them are the project's own."""
        found = [self._project.referent(home, call.func) for home, call in self.constructions(file, callee)]
        classes = [cls for cls in found if isinstance(cls, Scope) and cls.is_class]
        return classes if len(classes) == len(found) else []

    def classes_behind(self, file: SourceFile, node: cst.CSTNode, hops: int = 0) -> Iterator[Scope]:
        """Yield the project's classes that were built for a name or an attribute, or for the container it came from.

        Unlike `first_classes`, this does not look inside a `Sequential`, so the call's result is the class's own.
        """
        scope = file.scope_of[node]
        if hops > _MAX_HOPS:
            return
        match node:
            case cst.Name() if scope.owner and scope.is_self(node):
                yield scope.owner
            case cst.Name(value=name) if home := scope.find(name):
                for binding in home.bindings[name]:
                    if binding.how in ("value", "element"):
                        yield from self.classes_behind(file, binding.node, hops + 1)
            case cst.Attribute(value=base, attr=attr) if scope.owner and scope.is_self(base):
                for cls in self._project.own_lineage(scope.owner):
                    for value in cls.attributes.get(attr.value, ()):
                        yield from self.classes_behind(cls.file, value, hops + 1)
                for value in _appended_in_constructor(scope.owner, node):
                    yield from self.classes_behind(file, value, hops + 1)
            case cst.Subscript(value=inner) | cst.ListComp(elt=inner) | cst.GeneratorExp(elt=inner):
                yield from self.classes_behind(file, inner, hops)
            case cst.List(elements=parts) | cst.Tuple(elements=parts) | cst.Dict(elements=parts):
                for part in parts:
                    yield from self.classes_behind(file, part.value, hops)
            case cst.Call(func=function, args=arguments):
                referent = self._project.referent(file, function)
                if isinstance(referent, Scope) and referent.is_class:
                    yield referent
                elif self._project.torch_name(file, function) != "nn.Sequential":
                    for argument in arguments:
                        yield from self.classes_behind(file, argument.value, hops)

    def may_work_in_place(self, file: SourceFile, callee: cst.CSTNode) -> bool:
        """Return whether the callee may begin with a stock layer that works in place.

        The project's own classes do not count, since they are analysed as functions are.
        """
        return self._has_any_in_place and any(
            _may_set_flag(call) and not isinstance(self._project.referent(home, call.func), Scope)
            for home, call in self.constructions(file, callee)
        )

    @functools.cached_property
    def _has_any_in_place(self) -> bool:
        scopes = (scope for file in self._project.files for scope in file.scopes.values())
        return any(_may_set_flag(call) for scope in scopes for call in scope.calls)


def _may_set_flag(call: cst.Call) -> bool:
    return in_place_flag(call, called_name(call)) is not False


def _appended_in_constructor(cls: Scope, container: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    constructor = cls.method("__init__")
    for call in constructor.calls if constructor else ():
        match call:
            case cst.Call(func=cst.Attribute(value=receiver, attr=cst.Name(value="append")), args=[added]):
                if receiver.deep_equals(container):
                    yield added.value


class _FirstLayerSearch:
    """One search for the layer that first gets a callee's input. It visits each expression once."""

    def __init__(self, project: Project, calls: CallSites) -> None:
        self._project, self._calls = project, calls
        self._visited: set[tuple[cst.CSTNode, bool]] = set()

    def constructions(self, file: SourceFile, node: Any, any_member: bool = False) -> Iterator[LayerCall]:
        """Yield the calls that may build the first layer of `node`.

        With `any_member`, `node` is a collection, of which any member may be the one that is called.
        """
        if node is None or (node, any_member) in self._visited:
            return
        self._visited.add((node, any_member))
        match node:
            case cst.Name() | cst.Attribute():
                yield from self._stored(file, node, any_member)
            case cst.Call():
                yield from self._made_by(file, node, any_member)
            case cst.Subscript(value=collection):
                yield from self.constructions(file, collection, any_member=True)
            case cst.List(elements=parts) | cst.Tuple(elements=parts):
                yield from self._in_turn(file, parts, any_member)
            case cst.Dict(elements=parts):
                yield from self._in_turn(file, parts, any_member=True)
            case cst.BinaryOperation(left=left, right=right):
                found = list(self.constructions(file, left, any_member))
                yield from found
                if any_member or not self._takes_the_input(left, found):
                    yield from self.constructions(file, right, any_member)
            case cst.IfExp(body=left, orelse=right) | cst.BooleanOperation(left=left, right=right):
                yield from self.constructions(file, left, any_member)
                yield from self.constructions(file, right, any_member)
            case cst.ListComp(elt=inner) | cst.GeneratorExp(elt=inner) | cst.Lambda(body=inner):
                yield from self.constructions(file, inner, any_member)

    def _in_turn(self, file: SourceFile, parts: Any, any_member: bool) -> Iterator[LayerCall]:
        """Search the layers of a sequence, up to the first that surely takes the input."""
        for part in parts:
            found = list(self.constructions(file, part.value, any_member))
            yield from found
            if not any_member and self._takes_the_input(part.value, found):
                return

    def _takes_the_input(self, node: cst.CSTNode, found: list[LayerCall]) -> bool:
        """Return whether the layers after this one get another tensor."""
        may_pass_on = any(called_name(call).startswith(("Identity", "Dropout")) for _, call in found)
        return bool(found) and not may_pass_on and not isinstance(node, cst.IfExp)

    def _made_by(self, file: SourceFile, call: cst.Call, any_member: bool) -> Iterator[LayerCall]:
        """Search the result of a call: a collection, a factory's result, or a new layer."""
        name = called_name(call)
        if name in _COLLECTIONS:
            yield from self._in_turn(file, call.args, any_member or name in ("zip", "ModuleDict"))
        elif isinstance(call.func, cst.Attribute) and name in _READING_METHODS:
            yield from self.constructions(file, call.func.value, any_member=True)
        elif factory := self._factory(file, call):
            for result in factory.returns:
                yield from self.constructions(factory.file, result.value, any_member)
        elif constructor := self._sequential_constructor(file, call):
            for inner in constructor.calls:
                if called_name(inner) == "__init__":
                    yield from self._in_turn(constructor.file, inner.args, any_member)
            yield from self._added(constructor, cst.Name(constructor.self_name or "self"), any_member)
        else:
            yield LayerCall(file, call)
            yield from self.constructions(file, call.func, any_member)  # It may be a `partial` or a lambda.

    def _sequential_constructor(self, file: SourceFile, call: cst.Call) -> Scope | None:
        """Return the constructor, if the call builds a subclass of `Sequential` with no `forward` of its own."""
        cls = self._project.referent(file, call.func)
        if isinstance(cls, Scope) and cls.is_class and "nn.Sequential" in self._project.lineage(cls):
            return None if self._project.member_of(cls, "forward") else self._project.member_of(cls, "__init__")
        return None

    def _factory(self, file: SourceFile, call: cst.Call) -> Scope | None:
        """Return the project's function, or method of `self`, that the call runs."""
        found, scope = self._project.referent(file, call.func), file.scope_of[call]
        if scope.owner and _attribute_of_self(scope, call.func):
            found = self._project.member_of(scope.owner, called_name(call))
        return found if isinstance(found, Scope) and found.is_function else None

    def _stored(self, file: SourceFile, node: cst.Name | cst.Attribute, any_member: bool) -> Iterator[LayerCall]:
        """Search whatever is assigned or added to a name or an attribute."""
        scope = file.scope_of[node]
        if isinstance(node, cst.Name) and (home := scope.find(node.value)):
            options = [list(self._bound(home, binding, any_member)) for binding in home.bindings[node.value]]
            yield from (built for found in options for built in found)
            if any_member or not all(self._takes_the_input(node, found) for found in options):
                yield from self._added(home, node, any_member)
        elif isinstance(node, cst.Attribute) and not self._project.referent(file, node):
            is_own = scope.owner and _attribute_of_self(scope, node)
            for cls in self._project.lineage(scope.owner) if is_own else self._project.module_family:
                if isinstance(cls, Scope):
                    for value in cls.attributes.get(node.attr.value, ()):
                        yield from self.constructions(cls.file, value, any_member)
                    if is_own and (constructor := cls.method("__init__")):
                        yield from self._added(constructor, node, any_member)

    def _bound(self, home: Scope, binding: Binding, any_member: bool) -> Iterator[LayerCall]:
        """Search one binding's value, or for a parameter its default and its callers' arguments."""
        if binding.how in ("value", "element"):
            yield from self.constructions(home.file, binding.node, any_member or binding.how == "element")
        elif isinstance(binding.node, cst.Param):
            yield from self.constructions(home.file, binding.node.default, any_member)
            for site in self._calls.of(home):
                if argument := site.argument(home, binding.node):
                    yield from self.constructions(site.file, argument.value, any_member)

    def _added(self, scope: Scope, collection: cst.Name | cst.Attribute, any_member: bool) -> Iterator[LayerCall]:
        """Search what `scope` adds to a collection, up to the first layer that it adds whatever its settings."""
        file = scope.file
        for mention in _mentions(scope, collection):
            match parent := file.parents[mention]:
                case cst.AugAssign(target=target, value=value) if target is mention:
                    added = value
                case cst.Attribute(attr=cst.Name(value=method)) if method in _ADDING_METHODS:
                    call = file.parents[parent]
                    if not isinstance(call, cst.Call) or not call.args:
                        continue
                    added = call.args[-1].value
                case _:
                    continue
            found = list(self.constructions(file, added, any_member))
            yield from found
            is_optional = any(isinstance(around, cst.If) for around in file.ancestors(mention))
            if not any_member and not is_optional and self._takes_the_input(added, found):
                return


def _attribute_of_self(scope: Scope, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Attribute) and scope.is_self(node.value)


def _mentions(scope: Scope, place: cst.Name | cst.Attribute) -> list[cst.CSTNode]:
    """Return the nodes in `scope` that read this name, or this attribute of `self`."""
    if isinstance(place, cst.Name):
        return list(scope.reads.get(place.value, ()))
    parents = (scope.file.parents[read] for read in scope.reads.get(scope.self_name or "", ()))
    return [node for node in parents if isinstance(node, cst.Attribute) and node.attr.value == place.attr.value]
