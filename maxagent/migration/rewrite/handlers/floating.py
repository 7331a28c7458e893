"""Whether an expression holds floats for every caller, and not only in the examples.

A function's argument may be a mask of float32 in the example and of uint8 later. What a layer returns is not.
"""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.engine.context import Context

_GIVE_FLOATS = frozenset(
    (
        "float double half bfloat16 mean std var norm softmax log_softmax logsumexp sigmoid tanh exp log log2 log10 "
        "log1p expm1 sqrt rsqrt sin cos erf reciprocal true_divide randn rand randn_like rand_like linspace"
    ).split()
)
_FOLLOW_ANOTHER_DTYPE = frozenset(("to", "type", "type_as"))


def is_always_floating(context: Context, node: cst.CSTNode) -> bool:
    return _FloatSearch(context).is_floating(node)


class _FloatSearch:
    """Follows one expression back through its operands and assignments."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[cst.CSTNode, bool] = {}

    def is_floating(self, node: cst.CSTNode) -> bool:
        if node not in self._known:
            self._known[node] = True  # In a loop, `total = total + x` is as floating as what `total` started as.
            self._known[node] = self._decide(node)
        return self._known[node]

    def _decide(self, node: cst.CSTNode) -> bool:
        """Return whether the node holds floats, by its tags or else by its parts."""
        tags = self._context.values.of(node)
        if tags & {tag.INTEGRAL, tag.BOOLEAN}:
            return False
        if tag.FLOAT in tags:
            return tag.INT not in tags
        match node:
            case cst.Name():
                sources = sources_of(self._context, node)
                return bool(sources) and all(source and self.is_floating(source) for source in sources)
            case cst.Attribute(value=base):
                is_stored = tag.TENSOR not in self._context.values.of(base)
                return tag.FLOATING in tags if is_stored else tag.TENSOR in tags and self.is_floating(base)
            case cst.Subscript(value=base) | cst.UnaryOperation(expression=base):
                return tag.INT not in tags and self.is_floating(base)
            case cst.BinaryOperation(left=left, right=right):
                return isinstance(node.operator, cst.Divide) or self.is_floating(left) or self.is_floating(right)
            case cst.Tuple(elements=elements) | cst.List(elements=elements):
                return bool(elements) and all(self.is_floating(element.value) for element in elements)
            case cst.Call():
                return self._is_floating_call(node)
        return False

    def _is_floating_call(self, call: cst.Call) -> bool:
        """Return whether the call always gives floats, or gave them and has an operand that always does."""
        values = self._context.values
        name = self._context.torch_name(call.func) or ""
        operands = [argument.value for argument in call.args]
        if isinstance(call.func, cst.Attribute) and values.is_tensor_method(call):
            name, operands = call.func.attr.value, [call.func.value]
        function = name.rpartition(".")[2]
        if function in _GIVE_FLOATS:
            return True
        if values.observed(call).isdisjoint({tag.FLOATING, tag.TENSORS}) or function in _FOLLOW_ANOTHER_DTYPE:
            return False
        if tag.MODULE in values.of(call.func):
            return tag.FLOATING in values.observed(call)
        return any(map(self.is_floating, operands))


def sources_of(context: Context, name: cst.Name) -> list[cst.CSTNode | None]:
    """Return the expressions that the name may hold at this read, with None for an argument or another unknown."""
    file = context.file
    bindings = file.scope_of[name].bindings.get(name.value, [])
    around, start = set(file.ancestors(name)), file.position(name)[:2]
    if not file.is_in_loop(name):
        bindings = [binding for binding in bindings if file.position(binding.node)[2:] <= start]
    # An assignment that always runs before the read hides those above it.
    hiding = [
        place
        for place, binding in enumerate(bindings)
        if binding.how in ("value", "element")
        and file.position(binding.node)[2:] <= start
        and isinstance(statement := file.statement_of(binding.node), cst.Assign)
        and file.parents[file.parents[statement]] in around
    ]
    reaching = bindings[max(hiding, default=0) :]
    return [binding.node if binding.how in ("value", "element") else None for binding in reaching]
