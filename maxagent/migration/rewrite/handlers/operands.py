"""What can be relied on about an operand's rank and dtype, beyond the examples.

An example speaks for whatever the project computes. It does not speak for an argument that comes from outside the
project, which may be 0-d or hold integers next time, unless the function's other uses of it rule that out. In code
that never ran, there is only the source.
"""

from collections.abc import Callable, Sequence

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.syntax import has_keyword
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.handlers import floating

_PRODUCTS = "matmul mm bmm einsum linear conv1d conv2d conv3d layer_norm scaled_dot_product_attention"
_NEED_AXES = frozenset(f"{_PRODUCTS} shape size T mT view reshape permute split chunk unbind tril triu".split())
_NEED_FLOATS = frozenset(f"{_PRODUCTS} mean std var norm softmax log_softmax sigmoid tanh erf pow gelu silu".split())
_GIVE_AXES = frozenset(
    (
        "matmul mm bmm linear embedding view reshape permute transpose expand repeat unsqueeze flatten cat stack outer "
        "arange linspace eye tril triu one_hot split chunk pad interpolate"
    ).split()
)
_TAKE_SIZES = frozenset("zeros ones empty full rand randn new_zeros new_ones new_empty new_full".split())
_MAY_DROP_AXES = frozenset(
    (
        "sum nansum mean nanmean prod max min amax amin argmax argmin median quantile std var norm vector_norm dist "
        "logsumexp any all count_nonzero squeeze select unbind dot vdot trace det logdet einsum tensordot "
        "cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div cosine_similarity"
    ).split()
)
_GIVE_INTEGERS = frozenset("arange long int byte bool argmax argmin argsort randint one_hot eq ne gt ge lt le".split())
_COPIES = frozenset(("clone", "detach", "contiguous"))


def has_axes(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the value is never a 0-d tensor."""
    return _OperandSearch(context).has_axes(node)


def may_hold_integers(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the value may hold integers or bools."""
    return _OperandSearch(context).may_hold_integers(node)


def is_external_argument(context: Context, node: cst.CSTNode) -> bool:
    """Return whether the value comes from outside the project, and so may have any rank."""
    return _OperandSearch(context).is_external_argument(node, _NEED_AXES)


class _OperandSearch:
    """Follows one operand back through its assignments, and looks at its other uses."""

    def __init__(self, context: Context) -> None:
        self._context, self._values = context, context.values
        self._known: dict[tuple[cst.CSTNode, str], bool] = {}

    def has_axes(self, node: cst.CSTNode) -> bool:
        if observed := self._values.observed(node):
            return f"{tag.RANK}0" not in observed and not self.is_external_argument(node, _NEED_AXES)
        match node:
            case cst.Name():
                return self._is_used_by(node, _NEED_AXES) or self._holds_for_all(self._sources(node), self.has_axes)
            case cst.Attribute(value=base, attr=attr):
                return self._attribute_has_axes(node, base, attr.value)
            case cst.Subscript(slice=parts):  # A slice keeps an axis, and `None` adds one.
                indices = [getattr(part.slice, "value", None) for part in parts]
                return any(index is None or getattr(index, "value", "") == "None" for index in indices)
            case cst.UnaryOperation(expression=operand) | cst.Comparison(left=operand):
                return self._is_tensor_with_axes(operand)
            case cst.BinaryOperation(left=left, right=right):
                is_product = isinstance(node.operator, cst.MatrixMultiply)
                return is_product or self._is_tensor_with_axes(left) or self._is_tensor_with_axes(right)
            case cst.Call():
                return self._call_has_axes(node)
        return False

    def _is_tensor_with_axes(self, node: cst.CSTNode) -> bool:
        return self._values.is_tensor(node) and self.has_axes(node)

    def _attribute_has_axes(self, node: cst.Attribute, base: cst.BaseExpression, name: str) -> bool:
        scope = self._context.file.scope_of[node]
        if self._values.is_tensor(base):
            return self.has_axes(base)
        if not (scope.owner and scope.is_self(base)):
            return name in ("weight", "bias")
        return self._holds_for_all(scope.owner.attributes.get(name, ()), self.has_axes)

    def _call_has_axes(self, call: cst.Call) -> bool:
        if tag.MODULE in self._values.of(call.func):
            return not any(name.endswith("Loss") for name in self._classes_of(call.func))
        name, operands = self._operator(call)
        if name in _TAKE_SIZES:
            return bool(call.args) and getattr(call.args[0].value, "elements", True) not in ((), [])
        if name in _MAY_DROP_AXES or name.endswith("_loss"):
            keywords = {argument.keyword.value: argument.value for argument in call.args if argument.keyword}
            if getattr(keywords.get("keepdim"), "value", "") != "True":
                return False
        return name in _GIVE_AXES or any(map(self._is_tensor_with_axes, operands))

    def _classes_of(self, layer: cst.BaseExpression) -> list[str]:
        """Return the short names of the stock layers that are assigned to this attribute."""
        owner = self._context.file.scope_of[layer].owner
        made = owner.attributes.get(layer.attr.value, ()) if owner and isinstance(layer, cst.Attribute) else ()
        return [self._context.torch_name(value.func) or "" for value in made if isinstance(value, cst.Call)]

    def may_hold_integers(self, node: cst.CSTNode) -> bool:
        tags = self._values.of(node)
        if tags & {tag.INTEGRAL, tag.BOOLEAN} or (tag.INT in tags and tag.TENSOR not in tags):
            return True
        if floating.is_always_floating(self._context, node):
            return False
        if self._values.observed(node):
            return self.is_external_argument(node, _NEED_FLOATS)
        match node:
            case cst.Name():
                holds_floats = self._is_used_by(node, _NEED_FLOATS)
                return not (holds_floats or self._holds_for_all(self._sources(node), self._holds_floats))
            case cst.Subscript(value=base) | cst.UnaryOperation(expression=base):
                return self.may_hold_integers(base)
            case cst.BinaryOperation(left=left, right=right) if not isinstance(node.operator, cst.MatrixMultiply):
                return self.may_hold_integers(left) and self.may_hold_integers(right)
            case cst.Call():
                name, operands = self._operator(node)
                if name in _NEED_FLOATS or name in ("to", "type_as") or has_keyword(node, "dtype"):
                    return False
                return name in _GIVE_INTEGERS or any(map(self.may_hold_integers, operands[:1]))
        return False

    def _holds_floats(self, node: cst.CSTNode) -> bool:
        return not self.may_hold_integers(node)

    def is_external_argument(self, node: cst.CSTNode, ruled_out_by: frozenset[str]) -> bool:
        """Return whether the value comes from outside the project, and none of the operators in `ruled_out_by` gets it.

        A copy is as external as its original, and as far as its dtype goes, so is a view.
        """
        follows_views = ruled_out_by is _NEED_FLOATS
        match node:
            case cst.Name() if not self._is_used_by(node, ruled_out_by):
                sources, scope = self._sources(node), self._context.file.scope_of[node]
                if None not in sources:
                    position = self._context.file.position
                    earlier = (source for source in sources if source and position(source)[2:] <= position(node)[:2])
                    return any(self.is_external_argument(source, ruled_out_by) for source in earlier)
                is_parameter = any(binding.how == "parameter" for binding in scope.bindings.get(node.value, ()))
                is_entry = isinstance(scope.node, cst.FunctionDef) and not self._context.writes.callers.get(scope)
                # A module's input is a batch, whatever its dtype.
                is_batch = not follows_views and scope.name == "forward" and scope.parameter_names[:1] == [node.value]
                return is_parameter and is_entry and not is_batch
            case cst.Subscript(value=base) if follows_views:
                return self.is_external_argument(base, ruled_out_by)
            case cst.Call():
                name, operands = self._operator(node)
                keeps_it = name in _COPIES or (follows_views and name in ("unsqueeze", "view", "expand"))
                return keeps_it and any(self.is_external_argument(operand, ruled_out_by) for operand in operands[:1])
        return False

    def _holds_for_all(self, sources: Sequence[cst.CSTNode | None], test: Callable[[cst.CSTNode], bool]) -> bool:
        """Return whether there are sources and all pass the test. An unknown one, which is None, fails."""
        for source in filter(None, sources):
            key = source, test.__name__
            if key not in self._known:
                self._known[key] = True  # In a loop, `total = total + x` is as `total` started.
                self._known[key] = test(source)
        return bool(sources) and all(source and self._known[source, test.__name__] for source in sources)

    def _sources(self, name: cst.Name) -> list[cst.CSTNode | None]:
        return floating.sources_of(self._context, name)

    def _is_used_by(self, name: cst.Name, operators: frozenset[str]) -> bool:
        """Return whether another read of the same value goes into a layer, a product or one of `operators`."""
        sources = self._sources(name)
        reads = self._context.file.scope_of[name].reads.get(name.value, ())
        return any(
            read is not name and self._goes_into(read, operators) and self._sources(read) == sources for read in reads
        )

    def _goes_into(self, read: cst.Name, operators: frozenset[str]) -> bool:
        """Return whether this read is an operand of a layer, a product or one of `operators`."""
        match parent := self._context.parent(read):
            case cst.BinaryOperation(operator=cst.MatrixMultiply()):
                return True
            case cst.Subscript():
                return operators is _NEED_AXES
            case cst.Attribute(attr=member):
                return member.value in operators
            case cst.Arg() if isinstance(call := self._context.parent(parent), cst.Call):
                is_input = tag.MODULE in self._values.of(call.func) and parent is call.args[0]
                return is_input or self._operator(call)[0] in operators
        return False

    def _operator(self, call: cst.Call) -> tuple[str, list[cst.BaseExpression]]:
        """Return the bare name of the PyTorch operator that is called, or "" if none is, and its operands."""
        arguments = [argument.value for argument in call.args]
        if name := self._context.torch_name(call.func):
            return name.rpartition(".")[2], arguments
        if isinstance(call.func, cst.Attribute):
            if self._values.is_tensor_method(call):
                return call.func.attr.value, [call.func.value]
            if call.func.attr.value == "register_buffer":
                return "register_buffer", arguments[1:2]
        return "", []
