"""Inferring the kind of an expression that never ran, from its parts, and from the classes and functions it uses."""

import functools
from collections.abc import Callable, Iterable

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis import kinds, members
from maxagent.migration.rewrite.analysis.annotations import annotated, instance_of
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.kinds import PLAIN, UNKNOWN, VARIABLE, Instance, Kind
from maxagent.migration.rewrite.analysis.names import NameKinds
from maxagent.migration.rewrite.analysis.project import MODULE_BASES, Project
from maxagent.migration.rewrite.analysis.receivers import Receivers
from maxagent.migration.rewrite.analysis.recursive_cache import RecursiveCache
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.uses import Uses, has_tensor_keyword

_BUILT_IN_RESULTS: dict[str, Kind] = {
    **{"int": kinds.INT, "bool": kinds.INT, "len": kinds.INT, "float": kinds.FLOAT, "open": kinds.FOREIGN},
    **{"str": kinds.TEXT, "repr": kinds.TEXT, "input": kinds.TEXT, "range": kinds.sequence_of(kinds.INT) | {tag.LIST}},
    **dict.fromkeys(("dict", "set", "frozenset", "slice"), kinds.OTHER),
    **{"list": frozenset({tag.SEQUENCE, tag.LIST}), "tuple": frozenset({tag.SEQUENCE})},
}
_MEMBER_LISTS: dict[str, Kind] = {
    **dict.fromkeys(("parameters", "buffers"), kinds.sequence_of(VARIABLE)),
    **dict.fromkeys(("modules", "children"), kinds.sequence_of(kinds.MODULE)),
    **{
        name: kinds.tags_of(kinds.sequence_of(member)) | kinds.sequence_of(kinds.tuple_of([kinds.TEXT, member]))
        for names, member in (
            ("named_parameters named_buffers", VARIABLE),
            ("named_modules named_children", kinds.MODULE),
        )
        for name in names.split()
    },
    "state_dict": frozenset({tag.SEQUENCE, tag.VARIABLES, kinds.Entries(VARIABLE)}),
}
_STOCK_LAYER_STATE = ("weight", "bias", "running_mean", "running_var")
_COPIES = ("copy.copy", "copy.deepcopy")
_TEXT_SPLITS = frozenset({"split", "rsplit", "splitlines", "partition", "rpartition"})
_RESULTS: dict[str, Kind] = {
    **{tag.TENSOR: PLAIN, tag.VARIABLE: VARIABLE},
    tag.TENSORS: frozenset({tag.SEQUENCE, tag.TENSORS}),
}


# Gives the tag of what a PyTorch function or `Tensor.method` returns, or None if no rule translates it.
ResultTagOf = Callable[[str], str | None]


class Inference:
    """Infers the kind of any expression in a project, and remembers it."""

    def __init__(self, project: Project, calls: CallSites, result_tag_of: ResultTagOf) -> None:
        self._project, self._result_tag_of = project, result_tag_of
        self._calls, self._cache = calls, RecursiveCache()
        self._uses = {file: Uses(project, file, self._has_rule) for file in project.files}
        self._names = NameKinds(project, self.kind, self._cache, self._calls, self._uses)
        self.receivers = Receivers(project, self.kind, self._has_rule, self._calls)

    def _has_rule(self, name: str) -> bool:
        return self._result_tag_of(name) is not None

    def kind(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        """Return the expression's kind. What was observed wins, and inference adds only the structure."""
        observed = file.tags_at(node)
        if observed and observed.isdisjoint({tag.MODULE, tag.OTHER, tag.SEQUENCE}):
            return observed
        inferred = self._cache.get(node, lambda: self._infer(file, node) or self._implied(file, node))
        return observed | kinds.structure_of(inferred) if observed else inferred

    def _implied(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        """Return what the code around an expression implies about it, for when its parts say nothing."""
        return UNKNOWN if self._project.referent(file, node) else self._uses[file].implied(node)

    def _either_of(self, file: SourceFile, nodes: Iterable[cst.CSTNode]) -> Kind:
        return self._cache.either(functools.partial(self.kind, file, node) for node in nodes)

    def _infer(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        """Return the kind that follows from the expression's own parts."""
        kind = functools.partial(self.kind, file)
        match node:
            case cst.Integer() | cst.Name(value="True" | "False"):
                return kinds.INT
            case cst.Name(value="None"):
                return kinds.NONE
            case cst.Name():
                return self._names.of(file, node)
            case cst.Attribute():
                return self._attribute(file, node)
            case cst.Call():
                return self._call(file, node)
            case cst.Subscript():
                return self._subscript(file, node)
            case cst.Float():
                return kinds.FLOAT
            case cst.BaseString():
                return kinds.TEXT
            case cst.Dict(elements=entries):
                return kinds.dictionary_of(self._either_of(file, (entry.value for entry in entries)))
            case cst.DictComp(value=value):
                return kinds.dictionary_of(kind(value))
            case cst.BaseSet() | cst.Lambda():
                return kinds.OTHER
            case cst.Tuple() | cst.List():
                return self._tuple_or_list(file, node)
            case cst.ListComp(elt=element):
                return kinds.sequence_of(kind(element)) | {tag.LIST}
            case cst.GeneratorExp(elt=element):
                return kinds.sequence_of(kind(element))
            case cst.NamedExpr(value=value):
                return kind(value)
            case cst.IfExp(body=left, orelse=right) | cst.BooleanOperation(left=left, right=right):
                return self._either_of(file, [left, right])
            case cst.BinaryOperation(left=left, right=right):
                return kinds.arithmetic(kind(left), kind(right), isinstance(node.operator, cst.Divide))
            case cst.UnaryOperation(expression=operand) if not isinstance(node.operator, cst.Not):
                return kinds.arithmetic(kind(operand), kind(operand))
            case cst.Comparison(left=left, comparisons=[other]):
                if not isinstance(other.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn):
                    operands = kind(left) | kind(other.comparator)
                    return PLAIN | {tag.BOOLEAN} if tag.TENSOR in operands else operands & kinds.NUMPY
        return UNKNOWN

    def _tuple_or_list(self, file: SourceFile, node: cst.Tuple | cst.List) -> Kind:
        parts = [self.kind(file, part.value) for part in node.elements]
        is_starred = [isinstance(part, cst.StarredElement) for part in node.elements]
        parts = [kinds.element_of(part) if starred else part for part, starred in zip(parts, is_starred, strict=True)]
        if isinstance(node, cst.Tuple) and not any(is_starred):
            return kinds.tuple_of(parts)
        found = kinds.tags_of(kinds.tuple_of(parts)) | kinds.sequence_of(kinds.either(parts))
        return found | {tag.LIST} if isinstance(node, cst.List) else found

    def _subscript(self, file: SourceFile, node: cst.Subscript) -> Kind:
        """Return the kind of a slice or an element, from the kind of what is indexed."""
        base = self.kind(file, node.value)
        if entries := kinds.entries_of(base):
            return entries
        match node.slice:
            case [cst.SubscriptElement(slice=cst.Slice())] if tag.SEQUENCE in base:
                return kinds.tags_of(base) | {kinds.Elements(kinds.element_of(base))}
            case [cst.SubscriptElement(slice=cst.Index(value=cst.Integer(evaluated_value=place)))]:
                return kinds.element_of(base, place) or kinds.element_of(base)
            case [cst.SubscriptElement(slice=cst.Index(value=cst.BaseString()))] if tag.TENSOR in base:
                return UNKNOWN  # It came from a module that returns a dictionary.
        return kinds.element_of(base)

    def _attribute(self, file: SourceFile, node: cst.Attribute) -> Kind:
        """Return the kind of an attribute: by its name alone where that tells, or else by what has it."""
        name = node.attr.value
        if torch_name := self._project.torch_name(file, node):
            return frozenset({self._result_tag_of(torch_name) or tag.OTHER}) & {tag.DTYPE}
        if name == "shape":
            return kinds.SIZES
        if name in ("dtype", "device"):
            return frozenset({name})
        if name == "ndim":
            return kinds.INT
        if isinstance(library := self._project.referent(file, node), str):
            return kinds.from_library(library) & kinds.FOREIGN
        base = self.kind(file, node.value)
        if tag.TENSOR in base:
            if name == "data":
                return base
            return PLAIN if name in ("T", "mT", "real", "imag", "grad") else UNKNOWN
        if base >= kinds.FOREIGN:
            return kinds.FOREIGN
        if tag.NUMPY in base:
            return kinds.NUMPY if name in ("T", "real", "imag") else UNKNOWN
        if tag.TENSORS in base and name in ("values", "indices"):
            return PLAIN
        classes = [part.cls for part in base if isinstance(part, Instance)]
        if found := self._cache.either(functools.partial(self._member, cls, name) for cls in classes):
            return found
        if name in _STOCK_LAYER_STATE and _is_module_or_unknown(base):
            # On an unknown object, `bias` is as often a setting, unless it is used as a tensor is.
            holds_layer = base or name != "bias" or isinstance(file.parents[node], cst.Attribute | cst.Arg)
            is_assigned = any(self._attribute_bindings(cls, name) for cls in classes)
            return VARIABLE | kinds.NONE if holds_layer and not is_assigned else UNKNOWN
        return UNKNOWN

    def _attribute_bindings(self, cls: Scope, name: str) -> list[tuple[Scope, Binding]]:
        """Return each binding of an attribute in the class or an ancestor, with the class it is in."""
        return [
            (ancestor, binding)
            for ancestor in self._project.own_lineage(cls)
            for binding in (*ancestor.attribute_bindings.get(name, ()), *ancestor.bindings.get(name, ()))
        ]

    def _member(self, cls: Scope, name: str) -> Kind:
        """Return the kind of an attribute or a property of an instance of `cls`."""

        def compute() -> Kind:
            if method := self._project.member_of(cls, name):
                return (
                    self._declared_or_returned(method)
                    if method.decorators & {"property", "cached_property"}
                    else UNKNOWN
                )
            bindings = self._attribute_bindings(cls, name)
            for owner, binding in bindings:
                declared = self._names.bound(owner, binding) if isinstance(binding.node, cst.AnnAssign) else UNKNOWN
                if declared and tag.TENSOR not in declared:  # Only an assignment tells a buffer from a plain tensor.
                    return declared
            found = self._cache.either(
                functools.partial(self._names.bound, owner, binding) for owner, binding in bindings
            )
            return kinds.without_site_tags(found - {tag.PLAIN} if tag.VARIABLE in found else found)

        return self._cache.get((cls, name), compute)

    def _declared_or_returned(self, function: Scope) -> Kind:
        """Return the kind that a function's annotation declares, or else that of what it returns."""

        def compute() -> Kind:
            assert isinstance(function.node, cst.FunctionDef)
            returns = function.node.returns
            if returns and (declared := annotated(self._project, function, returns.annotation)):
                return declared
            if any(isinstance(statement, cst.Yield) for statement in function.returns):
                yielded = [
                    statement.value
                    for statement in function.returns
                    if isinstance(statement, cst.Yield) and statement.value
                ]
                return kinds.sequence_of(self._either_of(function.file, yielded))
            found = self._either_of(
                function.file, (statement.value for statement in function.returns if statement.value)
            )
            return kinds.without_site_tags(found)

        return self._cache.get(function, compute) if isinstance(function.node, cst.FunctionDef) else UNKNOWN

    def _call(self, file: SourceFile, node: cst.Call) -> Kind:
        """Return the kind of a call's result, trying in turn PyTorch, the project, built-ins, methods and modules."""
        function = node.func
        if name := self._project.torch_name(file, function):
            if name in ("nn.ModuleList", "nn.Sequential") and node.args:  # What a loop over it gives.
                return kinds.MODULE | self._listed_layers(file, node)
            return kinds.MODULE if name in MODULE_BASES else self._operator_result(name, file, node)
        referent = self._project.referent(file, function)
        if isinstance(referent, Scope):
            return instance_of(self._project, referent) if referent.is_class else self._call_result(referent)
        first = self.kind(file, node.args[0].value) if node.args and referent in _COPIES else UNKNOWN
        if referent is not None:
            return kinds.without_site_tags(first) or kinds.from_library(referent)
        if isinstance(function, cst.Name) and file.scope_of[function].find(function.value) is None:
            return self._built_in(file, function.value, node)
        if isinstance(function, cst.Attribute) and (found := self._method_result(file, function, node)):
            return found
        callee = self.kind(file, function)
        if tag.MODULE not in callee:
            return UNKNOWN
        forwards = [self._project.member_of(part.cls, "forward") for part in callee if isinstance(part, Instance)]
        found = self._cache.either(
            functools.partial(self._declared_or_returned, forward) for forward in forwards if forward
        )
        is_unknown = not found - kinds.NONE  # A module is then taken to give a tensor.
        return (found - VARIABLE) | PLAIN if tag.TENSOR in found or is_unknown else found

    def _call_result(self, function: Scope) -> Kind:
        """Return the kind of a call to one of the project's functions."""
        found = self._declared_or_returned(function)
        return kinds.plain_if_optional(found)

    def _listed_layers(self, file: SourceFile, call: cst.Call) -> Kind:
        """Return the element kind of a `ModuleList` or `Sequential` that is made from a list of layers."""
        layers = kinds.element_of(self.kind(file, call.args[0].value)) if len(call.args) == 1 else UNKNOWN
        is_listed = tag.MODULE in layers and tag.MODULE not in self.kind(file, call.args[0].value)
        return frozenset({kinds.Elements(layers)}) if is_listed else UNKNOWN

    def _built_in(self, file: SourceFile, name: str, call: cst.Call) -> Kind:
        """Return the kind of a call to one of Python's built-in functions."""

        def elements() -> list[Kind]:
            given = [argument for argument in call.args if not argument.keyword]
            return [UNKNOWN if item.star else kinds.element_of(self.kind(file, item.value)) for item in given]

        if not call.args or call.args[0].keyword:
            return _BUILT_IN_RESULTS.get(name, UNKNOWN)
        match name:
            case "list" | "sorted":
                return kinds.sequence_of(elements()[0]) | {tag.LIST}
            case "tuple" | "reversed" | "iter":
                return kinds.sequence_of(elements()[0])
            case "zip":
                return kinds.sequence_of(kinds.tuple_of(elements()))
            case "enumerate":
                return kinds.sequence_of(kinds.tuple_of([kinds.INT, elements()[0]]))
            case "next":
                return elements()[0]
            case "sum":
                return kinds.arithmetic(elements()[0], kinds.INT)
            case "abs":
                return kinds.arithmetic(self.kind(file, call.args[0].value), kinds.INT)
            case "min" | "max" if len(call.args) > 1:
                compared = self._either_of(file, (argument.value for argument in call.args))
                return compared & (kinds.INT | kinds.FLOAT | PLAIN)
        return _BUILT_IN_RESULTS.get(name, UNKNOWN)

    def _method_result(self, file: SourceFile, function: cst.Attribute, call: cst.Call) -> Kind:
        """Return the kind of `receiver.method(...)`."""
        method = function.attr.value
        if self.receivers.is_tensor_method(file, call):
            return self._tensor_method_result(file, function, call)
        if method in _MEMBER_LISTS:
            return _MEMBER_LISTS[method]
        receiver = self.kind(file, function.value) - kinds.NONE
        own_methods = [self._project.member_of(part.cls, method) for part in receiver if isinstance(part, Instance)]
        if any(own_methods) and tag.TENSOR not in receiver:
            return self._either_result(filter(None, own_methods))
        if method in ("items", "values", "get", "pop"):
            return _container_method_result(receiver, method)
        if receiver >= kinds.FOREIGN:
            return kinds.FOREIGN
        if tag.NUMPY in receiver:
            return frozenset({tag.SEQUENCE, tag.LIST}) if method == "tolist" else receiver & (PLAIN | kinds.NUMPY)
        if tag.TEXT in receiver or (method in _TEXT_SPLITS and self._splits_at_text(file, call)):
            return _text_method_result(method)
        if tag.MODULE in receiver and (method in ("eval", "train") or self._has_rule(f"Module.{method}")):
            return receiver if method in ("eval", "train", *members.CONVERSIONS) else UNKNOWN
        if own_methods and tag.MODULE in self.kind(file, function):  # It is a layer, which `_call` goes on to look at.
            return UNKNOWN
        return self._either_result(self._calls.methods_named(method))

    def _either_result(self, functions: Iterable[Scope]) -> Kind:
        return self._cache.either(functools.partial(self._call_result, function) for function in functions)

    def _tensor_method_result(self, file: SourceFile, function: cst.Attribute, call: cst.Call) -> Kind:
        method = function.attr.value
        if method == "size":
            return kinds.INT if call.args else kinds.SIZES
        # If the receiver may be a NumPy array that has this method too, so may the result.
        may_be_numpy = method in members.NUMPY_METHODS and tag.NUMPY in self.receivers.of(file, function.value)
        result = self._operator_result(f"Tensor.{method}", file, call)
        return result | kinds.NUMPY if may_be_numpy else result

    def _splits_at_text(self, file: SourceFile, call: cst.Call) -> bool:
        """Return whether a call of `split` has a string's arguments, and not a tensor's."""
        return not call.args or any(self.kind(file, argument.value) == kinds.TEXT for argument in call.args)

    def _operator_result(self, name: str, file: SourceFile, call: cst.Call) -> Kind:
        """Return the kind of a call to the PyTorch operator that has this short name."""
        result = self._result_tag_of(name)
        if result is None:
            return UNKNOWN
        if name.endswith((".max", ".min", ".median")) and name.startswith(("torch.", "Tensor.")):
            # With a dimension, these give values and indices.
            others = call.args[1:] if name.startswith("torch.") else call.args
            if has_tensor_keyword(call) or (others and self.kind(file, others[0].value) == kinds.INT):
                result = tag.TENSORS
        if name.endswith(".nonzero") and not any(argument.keyword for argument in call.args):
            result = tag.TENSOR
        return _RESULTS.get(result, frozenset({result}))


def _is_module_or_unknown(kind: Kind) -> bool:
    return not kind - kinds.NONE or (tag.MODULE in kind and tag.OTHER not in kind)


def _container_method_result(receiver: Kind, method: str) -> Kind:
    """Return the kind that `items`, `values`, `get` or `pop` gives on a dictionary, a `ModuleDict` or a list."""
    value = kinds.entries_of(receiver)
    if not value and (tag.MODULE in receiver or method in ("get", "pop")):
        value = kinds.element_of(receiver)
    if method in ("get", "pop"):
        return value
    return kinds.sequence_of(kinds.tuple_of([UNKNOWN, value]) if method == "items" else value)


def _text_method_result(method: str) -> Kind:
    if method in _TEXT_SPLITS:
        return kinds.sequence_of(kinds.TEXT)
    return kinds.INT if method.startswith(("find", "index", "count", "is")) else kinds.TEXT
