"""Where an expression's memory comes from: PyTorch's views, and whatever else may hand back what it was given."""

from collections.abc import Callable
from typing import Any

import libcst as cst
import libcst.matchers as m

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.in_place_calls import InPlaceCalls, subject_of
from maxagent.migration.rewrite.aliasing.memory import (
    ELSEWHERE,
    Link,
    Memory,
    Origin,
    Overlap,
    Place,
    Step,
    StepKind,
    any_of,
)
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile, called_name
from maxagent.migration.rewrite.analysis.uses import has_array_index
from maxagent.migration.rewrite.analysis.values import Values


def _of_kind(kind: StepKind, names: str) -> dict[str, StepKind]:
    return dict.fromkeys(names.split(), kind)


_VIEWS = {
    **_of_kind("reshape", "view view_as squeeze unsqueeze unflatten"),
    **_of_kind("transpose", "t transpose swapaxes swapdims"),
    **_of_kind("detach", "detach Variable"),
    **_of_kind("split", "split chunk unbind tensor_split"),
    **_of_kind("other", "permute movedim moveaxis narrow select diagonal unfold expand expand_as broadcast_to"),
}
# These copy a tensor whose elements do not lie in order.
_VIEWS_IF_CONTIGUOUS = {
    **_of_kind("reshape", "reshape reshape_as flatten ravel contiguous"),
    **_of_kind("other", "rearrange"),
}
_ATTRIBUTE_VIEWS = {**_of_kind("transpose", "T mT"), **_of_kind("detach", "data")}
_UNREPEATABLE_VIEWS = frozenset("real imag view_as_real view_as_complex as_strided".split())
# These return the tensor itself when they have nothing to do.
_CONVERSIONS = frozenset("to type type_as float double half bfloat16 long int bool cpu cuda as_tensor dropout".split())
_SAME_IN_JAX = frozenset({"float32", "float16", "bfloat16"})
_NUMPY_VIEWS = frozenset("reshape ravel transpose swapaxes squeeze view".split())
_PASS_ELEMENTS_ON = frozenset("list tuple dict zip enumerate reversed sorted iter next values items get pop".split())
_STATE_LISTS = ("state_dict", "buffers", "named_buffers", "parameters", "named_parameters")
_PURE_CALLS = frozenset("len int min max slice size dim numel".split())
_HOLD_NO_TENSOR = frozenset({tag.INT, tag.FLOAT, tag.TEXT, tag.DTYPE, tag.DEVICE, tag.SIZES, tag.MODULE, tag.MODULES})

_PRINTER = cst.Module([])


def source_of(node: cst.CSTNode) -> str:
    return "".join(_PRINTER.code_for_node(node).split())


def attribute_of(receiver: cst.BaseExpression, holder: str) -> str:
    """A method's `self.cache`, as its caller spells it."""
    return f"{source_of(receiver)}.{holder.partition('.')[2]}"


def _dotted(node: cst.CSTNode) -> str | None:
    if isinstance(node, cst.Attribute):
        base = _dotted(node.value)
        return base and f"{base}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else None


def _mentions(*nodes: cst.CSTNode) -> frozenset[str] | None:
    """The places that these read, or None if evaluating them again might give something else."""
    found: list[Any] = [part for node in nodes for part in m.findall(node, m.Name() | m.Attribute() | m.Call())]
    if any(isinstance(part, cst.Call) and called_name(part) not in _PURE_CALLS for part in found):
        return None
    return frozenset(filter(None, map(_dotted, found)))


def _step(kind: StepKind, node: cst.CSTNode, *arguments: cst.CSTNode) -> Step | None:
    mentions = _mentions(*arguments)
    return None if mentions is None else Step(kind, node, mentions)


class Origins:
    """`returned_by` gives the origin of what one of the project's own functions returns, if the call is to one.

    `through_getter` does the same for a property or a `__getitem__`.
    """

    def __init__(
        self,
        file: SourceFile,
        uses_torch: bool,
        values: Values,
        in_place: InPlaceCalls,
        returned_by: Callable[[cst.Call, Callable[[cst.BaseExpression], Origin]], Origin | None],
        through_getter: Callable[[cst.Attribute | cst.Subscript], Origin | None],
    ) -> None:
        self._file, self._values, self._in_place, self._returned_by = file, values, in_place, returned_by
        self._uses_torch, self._through_getter = uses_torch, through_getter
        self.doubtful_calls: set[cst.Call] = set()  # Those for which `view_or_copy` has had an answer.
        self.assuming_copies: set[Scope] = set()

    def place(self, node: cst.BaseExpression) -> Place | None:
        is_variable = self._values.is_variable(node) or self._is_module_state(node)
        match node:
            case cst.Name(value=name) if name not in ("None", "True", "False"):
                return Place(name, name, node=node, is_variable=is_variable)
            case cst.Attribute(value=base, attr=cst.Name(value=name)) if name == "grad" or not self.is_tensor(base):
                parent = self.place(base) or Place(source_of(base), "")
                return Place(f"{parent.code}.{name}", f"{parent.code}.{name}", parent.mentions, node, is_variable)
            case cst.Subscript(value=base, slice=[cst.SubscriptElement(slice=cst.Index(value=key))]):
                if (container := self.place(base)) and not self._indexes_array(node):
                    mentions = container.mentions | (_mentions(key) or frozenset())
                    return Place(f"{container.code}[{source_of(key)}]", container.holder, mentions, node, is_variable)
            case cst.Call(func=cst.Name(value="getattr"), args=[holder, attribute]):
                code = f"{source_of(holder.value)}.({source_of(attribute.value)})"
                return Place(code, code, _mentions(attribute) or frozenset(), node, is_variable)
        return None

    def _is_module_state(self, node: cst.BaseExpression) -> bool:
        """PyTorch hands out plain tensors for a module's state, and the migrated module its variables."""
        if isinstance(node, cst.Subscript):
            return self._lists_state(node.value)
        bindings = self._file.scope_of[node].bindings.get(node.value, []) if isinstance(node, cst.Name) else []
        return bool(bindings) and all(
            binding.how == "element" and self._lists_state(_iterable_of(binding)) for binding in bindings
        )

    def _lists_state(self, node: cst.CSTNode) -> bool:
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

    def is_tensor(self, node: cst.CSTNode) -> bool:
        return tag.TENSOR in self._values.of(node)

    def is_unknown(self, node: cst.CSTNode) -> bool:
        """In code that never ran, something that may be a tensor as well as anything else."""
        return not self._values.of(node) - {tag.NONE} and (self._uses_torch or self._values.is_given_unknown(node))

    def is_container(self, scope: Scope, name: str) -> bool:
        """Known to be one, or else indexed or looped over as one."""
        reads = scope.reads[name]
        if any(self._values.of(read) & {tag.TENSOR, tag.NUMPY} for read in reads):
            return False
        return any(self._values.of(read) - {tag.NONE} or self._is_opened(read) for read in reads)

    def _is_opened(self, read: cst.Name) -> bool:
        match parent := self._file.parents[read]:
            case cst.Subscript() | cst.For() | cst.CompFor():
                return True
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Tuple())]):
                return True
            case cst.Arg() | cst.Attribute() if isinstance(call := self._file.parents[parent], cst.Call):
                return called_name(call) in _PASS_ELEMENTS_ON or called_name(call) == "append"
        return isinstance(parent, cst.Attribute)

    def _indexes_array(self, node: cst.Subscript) -> bool:
        return self.is_tensor(node.value) or (self.is_unknown(node.value) and has_array_index(node))

    def is_numpy(self, node: cst.CSTNode) -> bool:
        return tag.NUMPY in self._values.of(node) and not self.is_tensor(node)

    def of(self, node: cst.BaseExpression, memory: Memory) -> Origin:
        tags = self._values.of(node)
        if tags & _HOLD_NO_TENSOR and not tags & {tag.TENSOR, tag.TENSORS, tag.VARIABLES}:
            return Origin()
        if isinstance(node, cst.Attribute | cst.Subscript) and (origin := self._through_getter(node)):
            return origin
        match node:
            case cst.Subscript():
                return self._subscript(node, memory)
            case cst.Attribute(value=base, attr=cst.Name(value=name)) if self.is_tensor(base) and name != "grad":
                if name in _ATTRIBUTE_VIEWS:
                    return self.of(base, memory).then(Step(_ATTRIBUTE_VIEWS[name], node))
                return self.of(base, memory).then(None) if name in _UNREPEATABLE_VIEWS else Origin()
            case cst.Name() | cst.Attribute():
                return self._stored_at(node, memory)
            case cst.Call():
                return self._stored_at(node, memory) if self.place(node) else self._call(node, memory)
            case cst.NamedExpr(value=value):
                return self.of(value, memory)
            case cst.IfExp(body=first, orelse=second) | cst.BooleanOperation(left=first, right=second):
                return any_of([self.of(first, memory), self.of(second, memory)])
            case cst.BinaryOperation(left=first, right=second) if tag.SEQUENCE in tags and tag.TENSOR not in tags:
                return any_of([self.of(first, memory), self.of(second, memory)])
            case cst.List() | cst.Tuple() | cst.Dict():
                return any_of(self.of(element.value, memory) for element in node.elements)
            case cst.ListComp(elt=element) | cst.GeneratorExp(elt=element) | cst.DictComp(value=element):
                inside = self.inside(node.for_in, memory)
                shares = inside.reached_from(self.of(element, inside))
                own = {source_of(target) for target in _comprehension_targets(node.for_in)}
                return Origin(None, {holder: overlap for holder, overlap in shares.items() if holder not in own})
        return Origin()

    def inside(self, loop: cst.CompFor | None, memory: Memory) -> Memory:
        """With a comprehension's variables bound."""
        memory = memory.copy()
        while loop:
            element = self.element_of(loop.iter, memory, None)
            names = [cst.ensure_type(name, cst.Name) for name in m.findall(loop.target, m.Name())]
            memory.assign([(place, element) for place in map(self.place, names) if place])
            loop = loop.inner_for_in
        return memory

    def element_of(self, iterable: cst.BaseExpression, memory: Memory, step: Step | None) -> Origin:
        """Of what a loop or an unpacking takes out of it. `step` says which element that is."""
        origin = self.of(iterable, memory)
        if self.is_tensor(iterable) or _is_split(origin.link):
            return origin.then(step)
        return origin.perhaps()

    def _stored_at(self, node: cst.BaseExpression, memory: Memory) -> Origin:
        place = self.place(node)
        if place is None:
            return Origin()
        if (link := memory.links.get(place)) and _is_split(link):  # Its pieces are views of what was split.
            return Origin(link, {link.parent.holder: Overlap.PART})
        if self.is_numpy(node):  # NumPy goes on sharing memory by itself.
            return Origin(None, {place.holder: Overlap.PART})
        return Origin(Link(place), {place.holder: Overlap.SAME})

    def _subscript(self, node: cst.Subscript, memory: Memory) -> Origin:
        base = self.of(node.value, memory)
        if _is_split(base.link):
            return base.then(_step("element", node, *node.slice))
        if not self._indexes_array(node):
            return self._stored_at(node, memory) if self.place(node) else base.perhaps()
        observed = self._values.observed(node)
        kinds = {self._index_kind(element.slice) for element in node.slice}
        if observed & {tag.VIEWS_OPERAND + tag.RECEIVER, tag.IS_OPERAND + tag.RECEIVER}:
            kinds = {"unknown index" if tag.OWN_MEMORY in observed else "index"}
        elif tag.OWN_MEMORY in observed or None in kinds:
            return Origin()
        return base.then(_step("unknown index" if "unknown index" in kinds else "index", node, *node.slice))

    def _index_kind(self, index: cst.BaseSlice) -> StepKind | None:
        """None for one that makes a copy."""
        if not isinstance(index, cst.Index) or isinstance(index.value, cst.Ellipsis):
            return "index"
        tags = self._values.of(index.value)
        if tags and tags <= {tag.INT, tag.NONE, tag.NUMPY_SCALAR}:
            return "index"
        if tags & {tag.LIST, tag.BOOLEAN} or (tag.TENSOR in tags and not self._may_be_one_element(index.value)):
            return None
        return "unknown index"

    def _may_be_one_element(self, tensor: cst.BaseExpression) -> bool:
        """A tensor without axes indexes as a number does."""
        bindings = self._file.scope_of[tensor].bindings.get(tensor.value, []) if isinstance(tensor, cst.Name) else []
        return isinstance(tensor, cst.Subscript) or any(binding.path[:1] == ("each",) for binding in bindings)

    def _call(self, call: cst.Call, memory: Memory) -> Origin:
        if subject := self._in_place.subject(call):
            return self.of(subject, memory)
        if self._in_place.is_operator(call) or called_name(call) == "rearrange":
            return self._operator(call, memory)
        if isinstance(call.func, cst.Attribute) and self.is_numpy(call.func.value):
            return self.of(call.func.value, memory) if called_name(call) in _NUMPY_VIEWS else Origin()
        if isinstance(call.func, cst.Attribute) and self.is_unknown(call.func.value):
            if called_name(call) in _CONVERSIONS:
                return self.of(call.func.value, memory).perhaps()
            if called_name(call) in (_VIEWS.keys() | _VIEWS_IF_CONTIGUOUS.keys()) - {"split"}:
                return self.of(call.func.value, memory).then(None)
        origins = [self._as_observed(call, memory)]
        if call.args and self._in_place.may_return_input(call):
            origins.append(self.of(call.args[0].value, memory).perhaps())
        if (returned := self._returned_by(call, lambda argument: self.of(argument, memory))) is not None:
            return any_of([*origins, returned])
        if called_name(call) in _PASS_ELEMENTS_ON:
            holders = [call.func.value] if isinstance(call.func, cst.Attribute) else [arg.value for arg in call.args]
            return any_of(self.element_of(holder, memory, None) for holder in holders)
        if tag.MODULE not in self._values.of(call.func):
            origins.append(Origin(None, {ELSEWHERE: Overlap.PART}))
        return any_of(origins)

    def _operator(self, call: cst.Call, memory: Memory) -> Origin:
        name, observed = called_name(call), self._values.observed(call)
        subject = subject_of(call, self._values.is_tensor_method(call))
        if subject is None or name == "Parameter":
            return Origin()
        if name in ("from_numpy", "as_tensor") and not self._values.of(subject) & {tag.NUMPY, tag.TENSOR}:
            return Origin()
        origin = self.of(subject, memory)
        arguments = [argument.value for argument in call.args if argument.value is not subject]
        was_shared = bool(tag.tag_values(observed, tag.IS_OPERAND) | tag.tag_values(observed, tag.VIEWS_OPERAND))
        changes_dtype = any(tag.DTYPE in self._values.of(argument) for argument in arguments)
        if name in ("from_numpy", "numpy") or (name == "as_tensor" and self.is_numpy(subject) and not arguments):
            return origin.then(None)  # The observer compares the memory of tensors only.
        was_copied = tag.OWN_MEMORY in observed and not was_shared
        is_followed = self._file.scope_of[call] not in self.assuming_copies
        if is_followed and (doubtful := self._view_or_copy(call, subject, origin, memory)):
            self.doubtful_calls.add(call)
            return doubtful
        if was_copied:
            return Origin()
        if name in _CONVERSIONS:
            return origin.perhaps()
        if name in _UNREPEATABLE_VIEWS or (name == "view" and changes_dtype):
            return origin.then(None)
        if name in _VIEWS:
            return origin.then(_step(_VIEWS[name], call, *arguments))
        if name not in _VIEWS_IF_CONTIGUOUS:
            return self._as_observed(call, memory)
        if was_shared:
            is_view = tag.OWN_MEMORY not in observed
        else:
            is_view = name != "rearrange" and _lies_in_order(origin, memory)
            if name == "contiguous" and not is_view:
                return Origin()
        return origin.then(_step(_VIEWS_IF_CONTIGUOUS[name], call, *arguments) if is_view else None)

    def view_or_copy(self, call: cst.Call, memory: Memory) -> Origin | None:
        subject = subject_of(call, self._values.is_tensor_method(call))
        return self._view_or_copy(call, subject, self.of(subject, memory), memory) if subject else None

    def _view_or_copy(
        self, call: cst.Call, subject: cst.BaseExpression, origin: Origin, memory: Memory
    ) -> Origin | None:
        """For an operator that copies or not by its input's dtype or sizes, which the new code then looks at."""
        name = called_name(call)
        arguments = [argument.value for argument in call.args if argument.value is not subject]
        if origin.link is None or _mentions(*arguments) is None:
            return None
        if name in _CONVERSIONS:
            is_followed = self._is_decided_by_dtype(call, subject, origin.link)
            return origin.then(_step("conversion", call, *arguments)) if is_followed else None
        if name not in _VIEWS_IF_CONTIGUOUS or name == "rearrange" or _lies_in_order(origin, memory):
            return None
        root, steps = origin.link.parent, origin.link.steps
        while (link := memory.links.get(root)) and _all_steps(Origin(link), memory):
            root, steps = link.parent, (*link.steps, *steps)
        if self._was_out_of_order(root, call) or any(
            step.is_doubtful or step.kind == "unknown index" for step in steps
        ):
            return None
        kind: StepKind = "contiguous" if name == "contiguous" else "reshape or copy"
        return Origin(Link(root, steps), origin.shares).then(_step(kind, call, *arguments))

    def _is_decided_by_dtype(self, conversion: cst.Call, subject: cst.BaseExpression, link: Link) -> bool:
        """Otherwise it is a copy for sure, or the new code can test for the same array."""
        before, after = (
            tag.tag_values(self._values.observed(node), tag.ELEMENT_TYPE) for node in (subject, conversion)
        )
        is_forced = any(argument.keyword and argument.keyword.value == "copy" for argument in conversion.args)
        if is_forced or "float64" in before:
            return False
        if before != after:  # Dtypes that differ in PyTorch may be one in JAX, as int64 and int32 are.
            return bool(after) and after <= _SAME_IN_JAX
        is_named = not link.steps and not isinstance(self._file.parents[conversion], cst.Attribute | cst.Subscript)
        return called_name(conversion) in ("float", "half", "bfloat16") and not is_named

    def _was_out_of_order(self, place: Place, user: cst.CSTNode) -> bool:
        """Then this function does not show its layout, and only what was observed counts."""
        reads = self._file.scope_of[user].reads[place.parameter][:1] if place.parameter else [place.node]
        return any(read and tag.OUT_OF_ORDER in self._values.observed(read) for read in reads)

    def _as_observed(self, call: cst.Call, memory: Memory) -> Origin:
        operands = {arg.keyword.value if arg.keyword else str(index): arg.value for index, arg in enumerate(call.args)}
        if isinstance(call.func, cst.Attribute):
            operands[tag.RECEIVER] = call.func.value
        observed = self._values.observed(call)
        return any_of(
            self.of(operand, memory).then(None) if tag.VIEWS_OPERAND + name in observed else self.of(operand, memory)
            for name, operand in operands.items()
            if observed & {tag.VIEWS_OPERAND + name, tag.IS_OPERAND + name}
        )


def _comprehension_targets(loop: cst.CompFor | None) -> list[cst.CSTNode]:
    return [*m.findall(loop.target, m.Name()), *_comprehension_targets(loop.inner_for_in)] if loop else []


def _all_steps(origin: Origin, memory: Memory) -> list[Step]:
    steps: list[Step] = []
    link = origin.link
    while link:
        steps[:0] = link.steps
        link = memory.links.get(link.parent)
    return steps


def _is_split(link: Link | None) -> bool:
    """Whether it leads to a tuple of views."""
    return link is not None and [step.kind for step in link.steps[-1:]] == ["split"]


def _iterable_of(binding: Binding) -> cst.CSTNode:
    """What a loop's variable goes through."""
    match binding.node, binding.path:
        case cst.Call(func=cst.Name(value="zip"), args=arguments), ("each", int(position), *_) if arguments[position:]:
            return arguments[position].value
    return binding.node


def _lies_in_order(origin: Origin, memory: Memory) -> bool:
    """As far as this function shows."""
    for step in reversed(_all_steps(origin, memory)):
        if step.kind not in ("reshape", "detach", "conversion"):
            return step.kind in ("contiguous", "reshape or copy")
    return True
