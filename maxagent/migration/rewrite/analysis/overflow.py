"""Integer arithmetic that is exact in PyTorch's int64, and that may overflow JAX's int32."""

import ast
import functools
import operator
from collections.abc import Collection
from typing import Any

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile, called_name
from maxagent.migration.rewrite.analysis.values import Values

_INT32 = range(-(2**31), 2**31)
# Times this, any position in an array of ordinary size still fits.
_LARGEST_SAFE_FACTOR = 256
_NEAR = 2**20  # Adding no more than this overflows only for an input that is itself near 2**31.
_MOST_HOPS = 8
_GROWING: dict[type, str] = {cst.Multiply: "*", cst.MultiplyAssign: "*", cst.LeftShift: "<<", cst.LeftShiftAssign: "<<"}
_GROWING |= {cst.Power: "**", cst.PowerAssign: "**"}
_GROWING_CALLS = {"mul": "*", "multiply": "*", "pow": "**", "bitwise_left_shift": "<<"}
_MIXING = (cst.Modulo, cst.BitXor, cst.BitAnd, cst.RightShift, cst.BitXorAssign, cst.ModuloAssign)
_MIXING_CALLS = frozenset("remainder fmod bitwise_xor bitwise_and".split())
_CONSTANT_OPERATORS: dict[type, Any] = {
    **{cst.Add: operator.add, cst.Subtract: operator.sub, cst.Multiply: operator.mul},
    **{cst.Power: operator.pow, cst.LeftShift: operator.lshift},
}
# What these give is bounded by the size of an array.
_BOUNDED_CALLS = frozenset(
    (
        "len size numel dim range arange argmax argmin argsort nonzero randperm count_nonzero one_hot bincount "
        "bucketize searchsorted multinomial zeros_like ones_like new_zeros new_ones"
    ).split()
)
_SELECTING_CALLS = frozenset("topk sort max min median kthvalue".split())  # Their integers, from floats, are positions.
# These give int64 for integers of any width.
_ACCUMULATING_CALLS = frozenset("sum nansum prod cumsum cumprod trace".split())
_KEEP_VALUES = frozenset("long int to type type_as unsqueeze squeeze view reshape expand expand_as".split())
_ADDING_CALLS = frozenset("add sub subtract".split())
_OTHER_ARITHMETIC = frozenset(
    (
        "neg negative abs absolute square diff addcmul index_add scatter_add scatter_reduce matmul mm bmm mv dot vdot "
        "inner outer ger kron cross einsum tensordot addmm addmv baddbmm linear bilinear conv1d conv2d conv3d "
        "conv_transpose1d conv_transpose2d conv_transpose3d avg_pool1d avg_pool2d avg_pool3d softmin dist "
        "pairwise_distance margin_ranking_loss triplet_margin_loss"
    ).split()
)
_ADDING = (cst.Add, cst.AddAssign, cst.Subtract, cst.SubtractAssign)


class Overflow:
    """`peers` has the analysis of each of the project's files."""

    def __init__(self, file: SourceFile, values: Values, uses_torch: bool, peers: Collection["Overflow"]) -> None:
        self._uses_torch, self._peers = uses_torch, peers
        self._file, self._values = file, values
        self._depends_on_data: dict[cst.CSTNode, bool] = {}

    def is_large(self, node: cst.CSTNode) -> bool:
        """It was seen, or is written, past 32 bits."""
        if tag.PAST_32_BITS in self._values.observed(node):
            return True
        if isinstance(node, cst.List | cst.Tuple):
            return any(self.is_large(element.value) for element in node.elements)
        return (self.constant(node) or 0) not in _INT32

    def may_hold_int64(self, node: cst.CSTNode) -> bool:
        tags = self._values.of(node)
        dtypes = tag.tag_values(tags, tag.ELEMENT_TYPE)
        return tag.TENSOR in tags and ("int64" in dtypes if dtypes else not tags & {tag.FLOATING, tag.BOOLEAN})

    def needs_64_bits(self, node: cst.CSTNode) -> bool:
        """Of an operation, an augmented assignment, or a call to one of PyTorch's operators."""
        return self.grows(node) or self.is_wide_by_design(node)

    def grows(self, node: cst.CSTNode) -> bool:
        """Whether it is arithmetic on integers that the source puts no bound on, since they come from an input."""
        symbol, operands = _operation(node)
        if isinstance(node, cst.UnaryOperation):
            return isinstance(node.operator, cst.Minus) and self._is_unbounded(node.expression)
        name = called_name(node).removesuffix("_") if isinstance(node, cst.Call) else ""
        tensors = [operand for operand in operands if tag.TENSOR in self._values.of(operand)]
        if name in ("prod", "cumprod") and tensors and not self._values.observed(node):
            return tag.FLOATING not in self._values.of(tensors[0])  # A dozen small integers are enough.
        if name in _ACCUMULATING_CALLS:
            return bool(tensors) and self._is_unbounded(tensors[0], any_width=True)
        unbounded = list(filter(self._is_unbounded, tensors))
        if any(self._values.of(operand) & {tag.FLOATING} for operand in tensors):
            return False
        if name in _OTHER_ARITHMETIC or _sums_products(node) or (name == "scatter" and _has_keyword(node, "reduce")):
            return bool(unbounded)
        if any(tag.FLOAT in self._values.of(operand) for operand in operands):
            return False
        if name in _ADDING_CALLS or isinstance(getattr(node, "operator", None), _ADDING):
            is_far = _has_keyword(node, "alpha") or any(abs(self.constant(one) or 0) > _NEAR for one in operands)
            return len(unbounded) > 1 or (bool(unbounded) and is_far) or self.counter_in(node) is not None
        return bool(symbol and unbounded) and not any(map(self._is_mask, operands))

    def accumulates(self, call: cst.Call) -> bool:
        return called_name(call) in _ACCUMULATING_CALLS

    def _is_unbounded(self, node: cst.CSTNode, any_width: bool = False) -> bool:
        is_integral = {tag.TENSOR, tag.INTEGRAL} <= self._values.of(node) and (any_width or self.may_hold_int64(node))
        return is_integral and self._is_data(node)

    def _is_mask(self, node: cst.CSTNode, hops: int = 0) -> bool:
        """It holds only zeros, ones and signs, for every caller."""
        if tag.COUNTS in self._values.observed(node) or hops > _MOST_HOPS:
            return False
        if self.constant(node) in (-1, 0, 1) or self._values.of(node) & {tag.BOOLEAN, tag.INTEGRAL} == {tag.BOOLEAN}:
            return True
        match node:
            case cst.Comparison():
                return True
            case cst.Call(func=cst.Attribute(value=base)) if called_name(node) in _KEEP_VALUES:
                return self._is_mask(base, hops + 1)
            case cst.Subscript(value=base) | cst.BinaryOperation(cst.Integer("1"), cst.Subtract(), base):
                return self._is_mask(base, hops + 1)
        definitions = self.definitions(node) or []
        return _is_named_mask(node) or (
            bool(definitions) and all(self._is_mask(made, hops + 1) for made in definitions)
        )

    def counter_in(self, node: cst.CSTNode) -> str | None:
        """The attribute that an addition raises on every call, by more than a step counter is."""
        _, operands = _operation(node)
        tensors = [operand for operand in operands if self._values.of(operand) & {tag.TENSOR, tag.INT}]
        if len(tensors) != 2 or not isinstance(total := tensors[0], cst.Attribute) or not self.may_hold_int64(total):
            return None
        step = self.constant(tensors[1])
        if tag.INTEGRAL not in self._values.of(total) or (step is not None and abs(step) <= 1):
            return None
        targets = [target.target for target in getattr(self._file.parents[node], "targets", ())]
        is_in_place = isinstance(node, cst.AugAssign) or (isinstance(node, cst.Call) and called_name(node) == "add_")
        return total.attr.value if is_in_place or any(map(total.deep_equals, targets)) else None

    def starts_counter(self, call: cst.Call) -> bool:
        """Whether it makes the first value of such an attribute."""
        owner = self._file.scope_of[call].owner
        if owner is None or not self.may_hold_int64(call) or not self.is_beside_64_bits(call):
            return False
        parent = self._file.parents[call]
        binding = self._file.parents[parent] if isinstance(parent, cst.Arg) else call  # In `register_buffer`.
        counters = {self.counter_in(site) for site in self._wide_sites if self._region(site) is owner}
        return any(binding in owner.attributes.get(name, ()) for name in counters if name)

    def is_wide_by_design(self, node: cst.CSTNode) -> bool:
        """A hash, or an operation on numbers that are written or were seen past 32 bits."""
        symbol, operands = _operation(node)
        tensors = list(filter(self.may_hold_int64, operands))
        if not tensors and symbol and isinstance(node, cst.BinaryOperation):
            return self._may_hash_unknown(node, symbol)
        if not tensors or any(self._values.of(operand) & {tag.FLOATING, tag.FLOAT} for operand in operands):
            return False
        if any(map(self.is_large, [node, *operands])):
            return True
        if _sums_products(node):
            return self._is_hashed(node)
        return symbol is not None and len(operands) == 2 and self._may_overflow(node, symbol, tensors[0], operands)

    def is_unknown(self, node: cst.CSTNode) -> bool:
        return self._uses_torch and not self._values.of(node)

    def _may_hash_unknown(self, node: cst.BinaryOperation, symbol: str) -> bool:
        """In code that never ran, something that may be a tensor is scaled for a hash, or shifted far."""
        for operand, factor in ((node.left, node.right), (node.right, node.left)):
            constant = self.constant(factor)
            if constant is not None and self.is_unknown(operand) and symbol != "**":
                is_far = symbol == "<<" and operand is node.left and constant > 8
                is_scaled = abs(constant) > (2 if self._is_hashed(node) else _LARGEST_SAFE_FACTOR)
                return is_far or (symbol == "*" and is_scaled)
        are_floats = any(self._values.of(operand) & {tag.FLOAT, tag.FLOATING} for operand in (node.left, node.right))
        return any(map(self.is_unknown, (node.left, node.right))) and not are_floats and self._is_hashed(node)

    def _may_overflow(self, node: cst.CSTNode, symbol: str, tensor: cst.CSTNode, operands: list[Any]) -> bool:
        factor = operands[1] if tensor is operands[0] else operands[0]
        constant, is_surely_integral = self.constant(factor), tag.INTEGRAL in self._values.of(tensor)
        if symbol != "*" and tensor is operands[1]:  # As in `2 ** bits`.
            return is_surely_integral and self._is_data(tensor)
        if constant is not None:
            growth = {"*": abs(constant), "<<": 2 ** min(abs(constant), 64), "**": 2**16 if constant > 1 else 1}[symbol]
            if self._is_hashed(node) and (is_surely_integral or growth > _LARGEST_SAFE_FACTOR):
                return growth > 2 and (self._is_data(tensor) or growth > _LARGEST_SAFE_FACTOR)
            if not is_surely_integral:
                return symbol != "**" and growth > _LARGEST_SAFE_FACTOR and self._is_data(tensor)
            return growth > 1 and self._compounds(node, tensor)
        return self._is_hashed(node)

    def _is_hashed(self, node: cst.CSTNode, hops: int = 0) -> bool:
        """Its low bits are used, which are wrong once the high ones are lost."""
        for ancestor in self._file.ancestors(node):
            if isinstance(ancestor, cst.Comparison):
                return False
            is_mixing_call = isinstance(ancestor, cst.Call) and called_name(ancestor) in _MIXING_CALLS
            if is_mixing_call or isinstance(getattr(ancestor, "operator", None), _MIXING):
                return True
            if isinstance(ancestor, cst.BaseSmallStatement | cst.BaseStatement):
                return hops < 2 and any(self._is_hashed(read, hops + 1) for read in self._reads_of_target(ancestor))
        return False

    def _reads_of_target(self, statement: cst.CSTNode) -> list[cst.Name]:
        match statement:
            case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
                return self._file.scope_of[statement].reads[name]
        return []

    def _compounds(self, node: cst.CSTNode, tensor: cst.CSTNode) -> bool:
        """As `code = code * 10 + digit` does in a loop."""
        statement = node if isinstance(node, cst.AugAssign) else self._file.statement_of(node)
        targets = [target.target for target in getattr(statement, "targets", ())] or [
            getattr(statement, "target", None)
        ]
        in_loop = any(isinstance(ancestor, cst.For | cst.While) for ancestor in self._file.ancestors(node))
        return in_loop and any(target is not None and target.deep_equals(tensor) for target in targets)

    def definitions(self, node: cst.CSTNode) -> list[cst.CSTNode] | None:
        """What is assigned to a name or to an attribute of `self`, unless something else can give it a value."""
        scope = self._file.scope_of[node]
        match node:
            case cst.Name(value=name) if home := scope.find(name):
                bindings = home.bindings[name]
                if all(binding.how in ("value", "element") for binding in bindings):
                    return [binding.node for binding in bindings]
            case cst.Attribute(value=cst.Name(value=base), attr=attr) if scope.owner and base == scope.self_name:
                declared = [binding.node for binding in scope.owner.bindings.get(attr.value, ())]
                return [*declared, *scope.owner.attributes.get(attr.value, ())] or None
        return None

    def constant(self, node: cst.CSTNode, hops: int = 0) -> int | None:
        match node:
            case cst.Integer():
                return ast.literal_eval(node.value)
            case cst.UnaryOperation(operator=cst.Minus(), expression=operand):
                value = self.constant(operand, hops)
                return value and -value
            case cst.BinaryOperation(left=left, right=right) if type(node.operator) in _CONSTANT_OPERATORS:
                first, second = self.constant(left, hops), self.constant(right, hops)
                is_exponent = isinstance(node.operator, cst.Power | cst.LeftShift)
                if first is not None and second is not None and (not is_exponent or 0 <= second <= 128):
                    return _CONSTANT_OPERATORS[type(node.operator)](first, second)
            case cst.Name() | cst.Attribute() if hops < _MOST_HOPS:
                definitions = self.definitions(node) or []
                return self.constant(definitions[0], hops + 1) if len(definitions) == 1 else None
        return None

    def _is_data(self, node: cst.CSTNode) -> bool:
        """Whether a tensor's values come from an input, and not only from sizes and positions."""
        pending, seen = [node], {node}
        while pending:
            part = pending.pop()
            sources = self._depends_on_data[part] if part in self._depends_on_data else self._sources(part)
            if sources is True:
                self._depends_on_data[node] = True
                return True
            pending += [source for source in sources or () if source not in seen]
            seen.update(sources or ())
        self._depends_on_data |= dict.fromkeys(seen, False)
        return False

    def _sources(self, node: cst.CSTNode) -> list[cst.CSTNode] | bool:
        """What its values come from, or else whether it is an input itself."""
        tags = self._values.of(node)
        if isinstance(node, cst.Comparison):
            return False
        if isinstance(node, cst.Call) and (called_name(node) in _BOUNDED_CALLS or self._selects_from_floats(node)):
            return False
        if _is_named_mask(node):
            return tag.COUNTS in tags
        if isinstance(node, cst.BaseExpression) and tags & {tag.BOOLEAN, tag.INT, tag.SIZES, tag.DEVICE}:
            return tag.INTEGRAL in tags
        is_part = isinstance(node, cst.Attribute) and self._values.of(node.value) & {tag.TENSOR, tag.TENSORS}
        if isinstance(node, cst.Name | cst.Attribute) and tags & {tag.TENSOR, tag.TENSORS} and not is_part:
            definitions = self.definitions(node)
            return True if definitions is None else definitions
        if isinstance(node, cst.Attribute | cst.Arg):
            return [node.value]
        return [child for child in node.children if child in self._file.parents]

    def _selects_from_floats(self, call: cst.Call) -> bool:
        operands = [self._values.of(operand) for operand in _operation(call)[1]]
        tensors = [tags for tags in operands if tag.TENSOR in tags]
        return called_name(call) in _SELECTING_CALLS and len(tensors) == 1 and tag.FLOATING in tensors[0]

    @functools.cached_property
    def _wide_sites(self) -> list[cst.CSTNode]:
        kinds = (cst.BinaryOperation, cst.UnaryOperation, cst.AugAssign, cst.Call)
        return [node for node in self._file.parents if isinstance(node, kinds) and self.needs_64_bits(node)]

    @functools.cached_property
    def _wide_regions(self) -> frozenset[Scope]:
        return frozenset(map(self._region, self._wide_sites))

    def _region(self, node: cst.CSTNode) -> Scope:
        scope = self._file.scope_of[node]
        return scope.owner or scope.outermost_function

    def is_beside_64_bits(self, node: cst.CSTNode) -> bool:
        """Whether its class, or else its function, computes in int64. There `torch.long` must mean that."""
        return self._region(node) in self._wide_regions

    @property
    def is_anywhere(self) -> bool:
        return bool(self._wide_regions)

    @functools.cached_property
    def is_in_project(self) -> bool:
        return any(peer.is_anywhere for peer in self._peers)

    def is_surely_integral(self, node: cst.CSTNode) -> bool:
        """As inferred, or since it is computed from what the examples held."""
        if tag.INTEGRAL in self._values.of(node):
            return True
        match node:
            case cst.BinaryOperation(left=left, right=right) if not isinstance(node.operator, cst.Divide):
                sides = [side for side in (left, right) if tag.INT not in self._values.of(side)]
                return bool(sides) and all(map(self.is_surely_integral, sides))
        made = self.definitions(node) or []
        return bool(made) and all(tag.INTEGRAL in self._values.of(value) for value in made)

    @functools.cached_property
    def _around_wide_sites(self) -> frozenset[cst.CSTNode]:
        return frozenset(node for site in self._wide_sites for node in (site, *self._file.ancestors(site)))

    def _is_computed_wide(self, node: cst.CSTNode) -> bool:
        return not self._around_wide_sites.isdisjoint([node, *(self.definitions(node) or ())])

    def may_be_wide(self, node: cst.CSTNode) -> bool:
        """Whether it may be int64 in the new code, by arithmetic here or in the file that it comes from."""
        if not self.may_hold_int64(node):
            return self.is_unknown(node) and self._is_computed_wide(node)
        return self.is_anywhere or (self._is_data(node) and self.is_in_project)


def _is_named_mask(node: cst.CSTNode) -> bool:
    name = node.attr if isinstance(node, cst.Attribute) else node
    return isinstance(name, cst.Name) and name.value.lower().endswith(("mask", "masks"))


def _has_keyword(node: cst.CSTNode, keyword: str) -> bool:
    return any(argument.keyword and argument.keyword.value == keyword for argument in getattr(node, "args", ()))


def _sums_products(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.Call):
        return called_name(node) in ("prod", "cumprod", "matmul", "dot", "mv")
    return isinstance(getattr(node, "operator", None), cst.MatrixMultiply)


def _operation(node: cst.CSTNode) -> tuple[str | None, list[Any]]:
    """The operator, if it is one that makes numbers grow quickly, and the operands."""
    match node:
        case cst.BinaryOperation(left=left, right=right) | cst.AugAssign(target=left, value=right):
            return (
                (_GROWING.get(type(node.operator)), [left, right])
                if not isinstance(node.operator, cst.Divide)
                else (None, [])
            )
        case cst.Call(func=cst.Attribute(value=receiver), args=arguments):
            operands = [argument.value for argument in arguments]
            symbol = _GROWING_CALLS.get(called_name(node).removesuffix("_"))
            return symbol, operands if symbol and len(operands) == 2 else [receiver, *operands]
    return None, []
