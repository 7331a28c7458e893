"""What kind of value an expression has: as observed where it ran, and inferred where it did not."""

from collections.abc import Callable, Iterable

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.analysis.project import MODULE_BASES, Project
from maxagent.migration.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.observation import Tags

UNKNOWN: Tags = frozenset()
_PLAIN = frozenset({tag.TENSOR, tag.PLAIN})
_VARIABLE = frozenset({tag.TENSOR, tag.VARIABLE})

# Whatever has one of these is a tensor: NumPy and the built-in types lack them, and few classes borrow the names.
_TELLTALE_METHODS = frozenset(
    (
        "view view_as unsqueeze contiguous permute numel masked_fill expand expand_as type_as reshape_as "
        "detach size dim chunk unbind softmax log_softmax topk clamp long half bool narrow bmm matmul sigmoid "
        "repeat_interleave numpy new_zeros new_ones new_full new_tensor normal_ uniform_ zero_ fill_ copy_ "
        "add_ mul_ div_ clamp_ masked_fill_ backward pow exp sqrt rsqrt eq"
    ).split()
)
_BUILT_IN_METHODS = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))
_ANNOTATIONS = {"int": tag.INT, "bool": tag.INT, "float": tag.FLOAT, "str": tag.TEXT}
_BUILT_IN_RESULTS = {**_ANNOTATIONS, "len": tag.INT, "list": tag.SEQUENCE, "tuple": tag.SEQUENCE, "dict": tag.OTHER}
_MEMBER_LISTS = {
    **dict.fromkeys(("parameters", "buffers", "named_parameters", "named_buffers", "state_dict"), tag.VARIABLES),
    **dict.fromkeys(("modules", "children", "named_modules", "named_children"), tag.MODULES),
}


def _union(options: Iterable[Tags]) -> Tags:
    return UNKNOWN.union(*options)


class Values:
    """`result_of` gives the tag of what a PyTorch function or `Tensor.method` returns, or None if it has no rule."""

    def __init__(self, project: Project, file: SourceFile, result_of: Callable[[str], str | None]) -> None:
        self._project, self._file, self._result_of = project, file, result_of
        self._known: dict[cst.CSTNode, Tags] = {}

    def observed(self, node: cst.CSTNode) -> Tags:
        return self._file.observed.tags.get(self._file.position(node), UNKNOWN)

    def of(self, node: cst.CSTNode) -> Tags:
        if node not in self._known:
            self._known[node] = UNKNOWN  # Ends the recursion of `x = x + 1`.
            self._known[node] = self._with_aliasing(node, self.observed(node) or self._infer(node))
        return self._known[node]

    def is_variable(self, node: cst.CSTNode) -> bool:
        """Always an `nnx.Variable`, so that writing through it reaches the model."""
        return tag.VARIABLE in self.of(node) and tag.PLAIN not in self.of(node)

    def is_tensor_method(self, call: cst.Call) -> bool:
        if not isinstance(call.func, cst.Attribute) or self._project.referent(self._file, call.func):
            return False
        name, receiver = call.func.attr.value, self.of(call.func.value) - {tag.NONE}
        if tag.TENSOR in receiver:
            is_certain = receiver.isdisjoint({tag.SEQUENCE, tag.TEXT, tag.OTHER}) and self.observed(call.func.value)
            return bool(is_certain) or name not in _BUILT_IN_METHODS or self._result_of(f"Tensor.{name}") is not None
        if receiver or self._result_of(f"Tensor.{name}") is None or name in self._project.member_names:
            return False
        if name in _TELLTALE_METHODS or any(
            one.keyword and one.keyword.value in ("dim", "keepdim") for one in call.args
        ):
            return True
        return name not in _BUILT_IN_METHODS and self._file.scope_of[call].owner in self._project.module_family

    def _with_aliasing(self, node: cst.CSTNode, tags: Tags) -> Tags:
        """PyTorch cannot tell `cache = self.cache` from any other tensor, but in NNX it is still the variable."""
        if not isinstance(node, cst.Name) or tag.PLAIN not in tags:
            return tags
        bindings = self._file.scope_of[node].bindings.get(node.value, [])
        aliases = [
            one.how == "value" and isinstance(one.node, cst.Attribute | cst.Call) and self.is_variable(one.node)
            for one in bindings
        ]
        if not any(aliases):
            return tags
        return (tags - {tag.PLAIN} if all(aliases) else tags) | _VARIABLE

    def _infer(self, node: cst.CSTNode) -> Tags:
        match node:
            case cst.Integer() | cst.Name(value="True" | "False"):
                return frozenset({tag.INT})
            case cst.Float():
                return frozenset({tag.FLOAT})
            case cst.Name(value="None"):
                return frozenset({tag.NONE})
            case cst.BaseString():
                return frozenset({tag.TEXT})
            case cst.BaseDict() | cst.BaseSet() | cst.Lambda():
                return frozenset({tag.OTHER})
            case cst.Tuple(elements=parts) | cst.List(elements=parts):
                found = self._sequence_of(_union(self.of(part.value) for part in parts))
                return found | {tag.LIST} if isinstance(node, cst.List) else found
            case cst.ListComp(elt=element) | cst.GeneratorExp(elt=element):
                return self._sequence_of(self.of(element))
            case cst.Name():
                return self._name(node)
            case cst.Attribute():
                return self._attribute(node)
            case cst.Call():
                return self._call(node)
            case cst.Subscript(value=base, slice=[first, *_]):
                is_slice = isinstance(first.slice, cst.Slice) and tag.SEQUENCE in self.of(base)
                return self.of(base) if is_slice else self._element(self.of(base))
            case cst.IfExp(body=left, orelse=right) | cst.BooleanOperation(left=left, right=right):
                return self.of(left) | self.of(right)
            case cst.BinaryOperation(left=left, right=right):
                return self._arithmetic(self.of(left), self.of(right), isinstance(node.operator, cst.Divide))
            case cst.UnaryOperation(expression=operand) if not isinstance(node.operator, cst.Not):
                return self._arithmetic(self.of(operand), self.of(operand), False)
            case cst.Comparison(left=left, comparisons=[other]) if not isinstance(other.operator, cst.Is | cst.IsNot):
                return _PLAIN | {tag.BOOLEAN} if tag.TENSOR in self.of(left) | self.of(other.comparator) else UNKNOWN
        return UNKNOWN

    def _arithmetic(self, left: Tags, right: Tags, divides: bool) -> Tags:
        if tag.TENSOR in left | right:
            return _PLAIN | (left & right & {tag.BOOLEAN})
        if sequences := (left | right) & {tag.SEQUENCE, tag.TEXT, tag.NUMPY}:
            return sequences
        if not left or not right:
            return UNKNOWN
        return frozenset({tag.FLOAT if divides or tag.FLOAT in left | right else tag.INT})

    def _sequence_of(self, element: Tags) -> Tags:
        plurals = {tag.TENSOR: tag.TENSORS, tag.VARIABLE: tag.VARIABLES, tag.MODULE: tag.MODULES}
        plurals |= {tag.INT: tag.NUMBERS, tag.EMPTY: tag.EMPTY}
        return frozenset({tag.SEQUENCE, *(plurals[one] for one in element if one in plurals)})

    def _element(self, container: Tags) -> Tags:
        if tag.VARIABLES in container:
            return _VARIABLE
        if container & {tag.TENSOR, tag.TENSORS}:
            return _PLAIN
        if container & {tag.MODULE, tag.MODULES}:
            return frozenset({tag.MODULE})
        return frozenset({tag.INT}) if tag.SIZES in container else container & {tag.NUMPY}

    def _name(self, node: cst.Name) -> Tags:
        home = self._file.scope_of[node].find(node.value)
        if home is None:
            return UNKNOWN
        if node.value == home.self_name:
            return frozenset({tag.MODULE if home.owner in self._project.module_family else tag.OTHER})
        reads = home.reads[node.value]
        found = _union(map(self.observed, reads)) - {tag.NONE}
        # Ranks change from one assignment to the next.
        found = frozenset(one for one in found if not one.startswith(tag.RANK))
        found = found or _union(self._bound(home, binding) for binding in home.bindings[node.value]) - {tag.NONE}
        if not found and any(self._is_used_as_module(read) for read in reads):
            return frozenset({tag.MODULE})
        if tag.TENSOR not in found and any(map(self._is_used_as_tensor, reads)):
            return found | _PLAIN
        return found

    def _is_used_as_module(self, read: cst.Name) -> bool:
        parent = self._file.parents[read]
        match parent, self._file.parents[parent]:
            case cst.Attribute(attr=cst.Name(value="parameters" | "named_parameters" | "train" | "eval")), cst.Call(
                args=[]
            ) as call:
                return call.func is parent
        return False

    def _is_used_as_tensor(self, read: cst.Name) -> bool:
        parent = self._file.parents[read]
        call = self._file.parents[parent]
        if not isinstance(call, cst.Call):
            return False
        if isinstance(parent, cst.Attribute) and call.func is parent:
            return parent.attr.value in _TELLTALE_METHODS and parent.attr.value not in self._project.member_names
        name = self._project.torch_name(self._file, call.func) or ""
        return name.startswith("F.") and bool(call.args) and call.args[0] is parent

    def _bound(self, home: Scope, binding: Binding) -> Tags:
        node = binding.node
        if binding.how == "value":
            return self.of(node)
        if binding.how == "element":
            return self._element(self.of(node)) if binding.place is None else self._unpacked(node, binding.place)
        if not isinstance(node, cst.Param):
            return frozenset({tag.OTHER}) if binding.how != "unknown" else UNKNOWN
        if node.annotation:
            written = node.annotation.annotation
            if isinstance(written, cst.Name) and written.value in _ANNOTATIONS:
                return frozenset({_ANNOTATIONS[written.value]})
            if (self._project.torch_name(self._file, written) or "").endswith("Tensor"):
                return _PLAIN
        if node.default:
            return self.of(node.default)
        is_input = (
            home.name == "forward"
            and isinstance(home.node, cst.FunctionDef)
            and home.node.params.params[1:2] == (node,)
        )
        return _PLAIN if is_input else UNKNOWN

    def _unpacked(self, source: cst.CSTNode, place: int) -> Tags:
        match source:
            case cst.Call(func=cst.Name(value="zip"), args=arguments) if place < len(arguments):
                return self._element(self.of(arguments[place].value))
            case cst.Call(func=cst.Name(value="enumerate"), args=[first, *_]):
                return self._element(self.of(first.value)) if place else frozenset({tag.INT})
        tags = self.of(source)
        is_name = place == 0 and tags & {tag.VARIABLES, tag.MODULES} and tag.MODULE not in tags  # `named_parameters`
        return frozenset({tag.TEXT}) if is_name else self._element(tags)

    def _attribute(self, node: cst.Attribute) -> Tags:
        name, base = node.attr.value, self.of(node.value)
        if torch_name := self._project.torch_name(self._file, node):
            return frozenset({self._result_of(torch_name) or tag.OTHER}) & {tag.DTYPE}
        if name == "shape":
            return frozenset({tag.SEQUENCE, tag.SIZES})
        if name in ("dtype", "device"):
            return frozenset({name})
        if tag.TENSOR in base:
            return base if name == "data" else _PLAIN if name in ("T", "mT", "real", "imag", "grad") else UNKNOWN
        scope = self._file.scope_of[node]
        if isinstance(node.value, cst.Name) and node.value.value == scope.self_name and scope.owner:
            classes = [one for one in self._project.lineage(scope.owner) if isinstance(one, Scope)]
            assigned = [value for cls in classes if cls.file is self._file for value in cls.attributes.get(name, ())]
            if assigned:
                found = _union(map(self._stored, assigned))
                return found - {tag.PLAIN} if tag.VARIABLE in found else found
        if name in ("weight", "bias", "running_mean", "running_var") and base <= {tag.MODULE, tag.NONE}:
            holds_layer = base or name != "bias" or isinstance(self._file.parents[node], cst.Attribute | cst.Arg)
            return _VARIABLE | {tag.NONE} if holds_layer else UNKNOWN
        return UNKNOWN

    def _stored(self, value: cst.BaseExpression) -> Tags:
        match value:
            case cst.Call(func=cst.Attribute(attr=cst.Name(value="register_buffer" | "register_parameter"))):
                return _VARIABLE
        return self.of(value)

    def _call(self, node: cst.Call) -> Tags:
        function = node.func
        if name := self._project.torch_name(self._file, function):
            return frozenset({tag.MODULE}) if name in MODULE_BASES else self._returned_by(name)
        referent = self._project.referent(self._file, function)
        if isinstance(referent, Scope) and referent.is_class:
            return frozenset({tag.MODULE if self._project.is_module_class(referent) else tag.OTHER})
        if isinstance(referent, str):
            library = referent.split(".")[0]
            return {"numpy": frozenset({tag.NUMPY}), "einops": _PLAIN, "math": frozenset({tag.FLOAT})}.get(
                library, UNKNOWN
            )
        if isinstance(function, cst.Name) and function.value in ("list", "tuple", "reversed") and node.args:
            found = self._sequence_of(self._element(self.of(node.args[0].value)))
            return found | {tag.LIST} if function.value == "list" else found
        if isinstance(function, cst.Name) and function.value in _BUILT_IN_RESULTS:
            return frozenset({_BUILT_IN_RESULTS[function.value]})
        if isinstance(function, cst.Attribute):
            method, receiver = function.attr.value, self.of(function.value)
            if self.is_tensor_method(node):
                sizes = frozenset({tag.INT} if node.args else {tag.SEQUENCE, tag.SIZES})
                return sizes if method == "size" else self._returned_by(f"Tensor.{method}")
            if method in _MEMBER_LISTS:
                return frozenset({tag.SEQUENCE, _MEMBER_LISTS[method]})
            if method in ("items", "values") or tag.NUMPY in receiver:
                return receiver
            if tag.MODULE in receiver and (method in ("eval", "train") or self._result_of(f"Module.{method}")):
                return receiver
        return _PLAIN if tag.MODULE in self.of(function) else UNKNOWN

    def _returned_by(self, name: str) -> Tags:
        result = self._result_of(name)
        special = {tag.TENSOR: _PLAIN, tag.VARIABLE: _VARIABLE, tag.TENSORS: frozenset({tag.SEQUENCE, tag.TENSORS})}
        return UNKNOWN if result is None else special.get(result, frozenset({result}))
