"""Integer arithmetic that is exact in PyTorch's int64, and that may overflow JAX's int32."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.integers.inputs import InputDependence
from maxagent.migration.rewrite.analysis.integers.operations import (
    ACCUMULATING_CALLS,
    Growth,
    compounds,
    constant_value,
    is_hashed,
    operation_of,
    sums_products,
)
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, has_keyword
from maxagent.migration.rewrite.analysis.values import Values

_INT32 = range(-(2**31), 2**31)
_LARGEST_SAFE_FACTOR = 256  # Times this, any position in an array of ordinary size still fits.
_LARGEST_SAFE_SHIFT = 8
_LARGEST_SAFE_TERM = 2**20  # Adding no more than this overflows only for an input that is itself near 2**31.
_ADDING = (cst.Add, cst.AddAssign, cst.Subtract, cst.SubtractAssign)
_ADDING_CALLS = frozenset("add sub subtract".split())
_OTHER_ARITHMETIC = frozenset(
    (
        "neg negative abs absolute square diff addcmul index_add scatter_add scatter_reduce matmul mm bmm mv dot vdot "
        "inner outer ger kron cross einsum tensordot addmm addmv baddbmm linear bilinear conv1d conv2d conv3d "
        "conv_transpose1d conv_transpose2d conv_transpose3d avg_pool1d avg_pool2d avg_pool3d softmin dist "
        "pairwise_distance margin_ranking_loss triplet_margin_loss"
    ).split()
)


class Overflow:
    """Decides which operations in one file need 64 bits.

    An operation is an operator, an augmented assignment, or a call to one of PyTorch's operators.
    """

    def __init__(self, file: SourceFile, values: Values) -> None:
        self._file, self._values = file, values
        self.inputs = InputDependence(file, values)

    def needs_64_bits(self, node: cst.CSTNode) -> bool:
        return self.grows(node) or self.is_wide_by_design(node)

    def is_large(self, node: cst.CSTNode) -> bool:
        """Return whether the value was seen, or is written, past 32 bits."""
        if tag.PAST_32_BITS in self._values.observed(node):
            return True
        if isinstance(node, cst.List | cst.Tuple):
            return any(self.is_large(element.value) for element in node.elements)
        return (constant_value(self._file, node) or 0) not in _INT32

    def may_hold_int64(self, node: cst.CSTNode) -> bool:
        """Return whether the value may be a tensor of int64 in PyTorch."""
        tags = self._values.of(node)
        if tag.TENSOR not in tags:
            return False
        dtypes = tag.tag_values(tags, tag.ELEMENT_TYPE)
        return "int64" in dtypes if dtypes else not tags & {tag.FLOATING, tag.BOOLEAN}

    def is_surely_integral(self, node: cst.CSTNode) -> bool:
        """Return whether the value is a tensor of integers, or is computed from nothing else."""
        if tag.INTEGRAL in self._values.of(node):
            return True
        if isinstance(node, cst.BinaryOperation) and not isinstance(node.operator, cst.Divide):
            sides = [side for side in (node.left, node.right) if tag.INT not in self._values.of(side)]
            return bool(sides) and all(map(self.is_surely_integral, sides))
        assigned = self._file.scope_of[node].assigned_values(node) or []
        return bool(assigned) and all(tag.INTEGRAL in self._values.of(value) for value in assigned)

    def grows(self, node: cst.CSTNode) -> bool:
        """Return whether the node is arithmetic on integers that come from an input, and so have no bound."""
        if isinstance(node, cst.UnaryOperation):
            return isinstance(node.operator, cst.Minus) and self._is_unbounded(node.expression)
        growth, operands = operation_of(node)
        name = called_name(node).removesuffix("_") if isinstance(node, cst.Call) else ""
        tensors = list(filter(self._values.is_tensor, operands))
        if name in ("prod", "cumprod") and tensors and not self._values.observed(node):
            return tag.FLOATING not in self._values.of(tensors[0])  # A dozen small integers are enough.
        if name in ACCUMULATING_CALLS:
            return bool(tensors) and self._is_unbounded(tensors[0], any_width=True)
        unbounded = list(filter(self._is_unbounded, tensors))
        if any(tag.FLOATING in self._values.of(tensor) for tensor in tensors):
            return False
        if name in _OTHER_ARITHMETIC or sums_products(node) or (name == "scatter" and has_keyword(node, "reduce")):
            return bool(unbounded)
        if any(tag.FLOAT in self._values.of(operand) for operand in operands):
            return False
        if name in _ADDING_CALLS or isinstance(getattr(node, "operator", None), _ADDING):
            return self._sum_grows(node, operands, len(unbounded))
        return bool(growth and unbounded) and not any(map(self.inputs.is_mask, operands))

    def _sum_grows(self, node: cst.CSTNode, operands: list[cst.BaseExpression], unbounded_count: int) -> bool:
        """Return whether it adds two inputs, or an input and a large term, or keeps a running count."""
        constants = (constant_value(self._file, operand) or 0 for operand in operands)
        has_large_term = has_keyword(node, "alpha") or any(abs(term) > _LARGEST_SAFE_TERM for term in constants)
        if unbounded_count > 1 or (unbounded_count and has_large_term):
            return True
        return self.counter_in(node) is not None

    def _is_unbounded(self, node: cst.CSTNode, any_width: bool = False) -> bool:
        """Return whether it is a tensor of int64, or of `any_width`, whose values come from an input."""
        is_integral = {tag.TENSOR, tag.INTEGRAL} <= self._values.of(node)
        return is_integral and (any_width or self.may_hold_int64(node)) and self.inputs.comes_from_input(node)

    def counter_in(self, node: cst.CSTNode) -> str | None:
        """Return the attribute that an addition raises by more than 1 on every call, as `self.seen += len(x)` does."""
        terms = [term for term in operation_of(node).operands if self._values.of(term) & {tag.TENSOR, tag.INT}]
        if len(terms) != 2:
            return None
        total, step = terms[0], constant_value(self._file, terms[1])
        if not isinstance(total, cst.Attribute) or not self.may_hold_int64(total):
            return None
        if tag.INTEGRAL not in self._values.of(total) or (step is not None and abs(step) <= 1):
            return None
        targets = [target.target for target in getattr(self._file.parents[node], "targets", ())]
        is_in_place = isinstance(node, cst.AugAssign) or (isinstance(node, cst.Call) and called_name(node) == "add_")
        return total.attr.value if is_in_place or any(map(total.deep_equals, targets)) else None

    def is_wide_by_design(self, node: cst.CSTNode) -> bool:
        """Return whether the node is part of a hash, or works on numbers that are written or were seen past 32 bits."""
        growth, operands = operation_of(node)
        tensors = list(filter(self.may_hold_int64, operands))
        if not tensors and growth and isinstance(node, cst.BinaryOperation):
            return self._may_hash_unknown(node, growth)
        if not tensors or any(self._values.of(operand) & {tag.FLOATING, tag.FLOAT} for operand in operands):
            return False
        if any(map(self.is_large, [node, *operands])):
            return True
        if sums_products(node):
            return is_hashed(self._file, node)
        if growth is None or len(operands) != 2:
            return False
        tensor = tensors[0]
        if growth != "*" and tensor is operands[1]:  # As in `2 ** bits`.
            return tag.INTEGRAL in self._values.of(tensor) and self.inputs.comes_from_input(tensor)
        constant = constant_value(self._file, operands[1] if tensor is operands[0] else operands[0])
        if constant is None:
            return is_hashed(self._file, node)
        return self._scaling_may_overflow(node, tensor, growth, constant)

    def _may_hash_unknown(self, node: cst.BinaryOperation, growth: Growth) -> bool:
        """Return whether, in code that never ran, something that may be a tensor is scaled or shifted for a hash."""
        for operand, factor in ((node.left, node.right), (node.right, node.left)):
            constant = constant_value(self._file, factor)
            if constant is None or not self._values.is_unknown(operand):
                continue
            if growth == "<<":
                return operand is node.left and constant > _LARGEST_SAFE_SHIFT
            if growth == "*":
                return abs(constant) > (2 if is_hashed(self._file, node) else _LARGEST_SAFE_FACTOR)
        sides = node.left, node.right
        has_floats = any(self._values.of(side) & {tag.FLOAT, tag.FLOATING} for side in sides)
        return any(map(self._values.is_unknown, sides)) and not has_floats and is_hashed(self._file, node)

    def _scaling_may_overflow(self, node: cst.CSTNode, tensor: cst.CSTNode, growth: Growth, constant: int) -> bool:
        """Return whether `tensor * constant`, `tensor << constant` or `tensor ** constant` may overflow."""
        factor = _factor_of(growth, constant)
        is_large_factor = factor > _LARGEST_SAFE_FACTOR
        is_integral = tag.INTEGRAL in self._values.of(tensor)
        if is_hashed(self._file, node) and (is_integral or is_large_factor):
            return factor > 2 and (self.inputs.comes_from_input(tensor) or is_large_factor)
        if not is_integral:  # Its dtype is unknown, and a power is far more often one of floats.
            return growth != "**" and is_large_factor and self.inputs.comes_from_input(tensor)
        return factor > 1 and compounds(self._file, node, tensor)


def _factor_of(growth: Growth, constant: int) -> int:
    """Return roughly how many times larger an operation with this constant makes its other operand."""
    if growth == "*":
        return abs(constant)
    if growth == "<<":
        return 2 ** min(abs(constant), 64)
    return 2**16 if constant > 1 else 1
