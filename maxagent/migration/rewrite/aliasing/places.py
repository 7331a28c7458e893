"""Which expressions are places: the names, attributes and elements that a tensor can be stored under."""

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.state import Place
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, code_of, has_array_index
from maxagent.migration.rewrite.analysis.values import Values

# What these give holds the elements of their argument or receiver.
PASS_ELEMENTS_ON = frozenset("list tuple dict zip enumerate reversed sorted iter next values items get pop".split())
_STATE_LISTS = ("state_dict", "buffers", "named_buffers", "parameters", "named_parameters")
_PURE_CALLS = frozenset("len int min max slice size dim numel".split())


def compact_code(node: cst.CSTNode) -> str:
    """Return the node's code without whitespace, so that two spellings of one place compare equal."""
    return "".join(code_of(node).split())


def attribute_of(receiver: cst.BaseExpression, holder: str) -> str:
    """Return a method's holder, such as `self.cache`, as its caller spells it, such as `layer.cache`."""
    return f"{compact_code(receiver)}.{holder.partition('.')[2]}"


def mentions_of(*nodes: cst.CSTNode) -> frozenset[str] | None:
    """Return the places that these read, or None if evaluating them again might give something else."""
    found = [part for node in nodes for part in m.findall(node, m.Name() | m.Attribute() | m.Call())]
    if any(isinstance(part, cst.Call) and called_name(part) not in _PURE_CALLS for part in found):
        return None
    return frozenset(filter(None, map(_dotted, found)))


def _dotted(node: cst.CSTNode) -> str | None:
    if isinstance(node, cst.Attribute):
        base = _dotted(node.value)
        return base and f"{base}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else None


class Places:
    """The places in one file."""

    def __init__(self, file: SourceFile, values: Values) -> None:
        self._file, self._values = file, values

    def of(self, node: cst.BaseExpression) -> Place | None:
        """Return the place that the expression names. A view, such as `x[0]` or `x.T` of a tensor, is none."""
        is_variable = self._values.is_variable(node) or self._is_module_state(node)
        match node:
            case cst.Name(value=name) if name not in ("None", "True", "False"):
                return Place(name, name, node=node, is_variable=is_variable)
            case cst.Attribute(value=base, attr=attr) if attr.value == "grad" or not self._values.is_tensor(base):
                parent = self.of(base) or Place(compact_code(base), "")
                code = f"{parent.code}.{attr.value}"
                return Place(code, code, parent.mentions, node, is_variable)
            case cst.Subscript(value=base, slice=[cst.SubscriptElement(slice=cst.Index(value=key))]):
                if (container := self.of(base)) and not self.indexes_array(node):
                    mentions = container.mentions | (mentions_of(key) or frozenset())
                    code = f"{container.code}[{compact_code(key)}]"
                    return Place(code, container.holder, mentions, node, is_variable)
            case cst.Call(func=cst.Name(value="getattr"), args=[holder, attribute]):
                code = f"{compact_code(holder.value)}.({compact_code(attribute.value)})"
                return Place(code, code, mentions_of(attribute) or frozenset(), node, is_variable)
        return None

    def indexes_array(self, node: cst.Subscript) -> bool:
        """Return whether the subscript is one of a tensor, and not of a container."""
        if self._values.is_tensor(node.value):
            return True
        return self._values.may_be_unseen_tensor(node.value) and has_array_index(node)

    def is_container(self, scope: Scope, name: str) -> bool:
        """Return whether the name holds something other than an array: by its kind, or by how it is used."""
        reads = scope.reads[name]
        if any(self._values.of(read) & {tag.TENSOR, tag.NUMPY} for read in reads):
            return False
        return any(self._values.of(read) - {tag.NONE} or self._is_used_as_container(read) for read in reads)

    def _is_used_as_container(self, read: cst.Name) -> bool:
        match parent := self._file.parents[read]:
            case cst.Subscript() | cst.For() | cst.CompFor():
                return True
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Tuple())]):
                return True
            case cst.Arg() | cst.Attribute() if isinstance(call := self._file.parents[parent], cst.Call):
                is_appended_to = called_name(call) == "append" and isinstance(parent, cst.Attribute)
                return is_appended_to or called_name(call) in PASS_ELEMENTS_ON
        return isinstance(parent, cst.Attribute)

    def _is_module_state(self, node: cst.BaseExpression) -> bool:
        """Return whether the value was taken from a module's `state_dict`, `parameters` or the like.

        PyTorch hands out plain tensors there, and the migrated module its variables.
        """
        if isinstance(node, cst.Subscript):
            return self._lists_state(node.value)
        bindings = self._file.scope_of[node].bindings.get(node.value, []) if isinstance(node, cst.Name) else []
        return bool(bindings) and all(
            binding.how == "element" and self._lists_state(_iterable_of(binding)) for binding in bindings
        )

    def _lists_state(self, node: cst.CSTNode) -> bool:
        """Return whether the node is such a collection of a module's state."""
        match node:
            case cst.Call(func=cst.Attribute(value=receiver, attr=cst.Name(value="items" | "values"))):
                return self._lists_state(receiver)
            case cst.Call(args=[listed]) if called_name(node) in ("dict", "OrderedDict", "list"):
                return self._lists_state(listed.value)
            case cst.Call():
                return called_name(node) in _STATE_LISTS
            case cst.Name(value=name):
                bindings = self._file.scope_of[node].bindings.get(name, [])
                made = [binding.node for binding in bindings if binding.how == "value"]
                is_direct = all(isinstance(call, cst.Call) and not m.findall(call, m.Name(name)) for call in made)
                return bool(made) and len(made) == len(bindings) and is_direct and all(map(self._lists_state, made))
        return False


def _iterable_of(binding: Binding) -> cst.CSTNode:
    """Return what a loop's variable goes through, looking inside a `zip`."""
    match binding.node, binding.path:
        case cst.Call(func=cst.Name(value="zip"), args=arguments), ("each", int(position), *_) if arguments[position:]:
            return arguments[position].value
    return binding.node
