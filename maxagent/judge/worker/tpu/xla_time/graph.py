"""A jaxpr as XLA sees it before fusing: calls inlined, repeated and unused operations dropped, and views resolved."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.units import LANES, SUBLANES, bits_of

_ALIASES = frozenset(
    "copy stop_gradient sharding_constraint mesh_cast reshard pvary pbroadcast device_put name random_wrap "
    "random_unwrap optimization_barrier with_memory_space_constraint layout_constraint new_ref freeze".split()
)
_RESHAPES = frozenset({"reshape", "squeeze", "expand_dims", "broadcast_in_dim"})
SLICES = frozenset({"slice", "dynamic_slice", "split", "unstack"})
MOVES = SLICES | _RESHAPES | {"transpose", "concatenate", "stack", "pad", "rev", "tile"}
_GENERATORS = frozenset("iota axis_index random_seed random_bits random_split random_fold_in".split())
_UNINITIALISED = frozenset({"empty", "empty2", "empty_ref"})
REFERENCE_ACCESSES = frozenset({"get", "swap", "addupdate"})
_WHOLE_AXIS = ("cum", "sort", "fft", "cholesky", "triangular_solve", "scatter", "dynamic_update_slice", "gather")


class Kind(enum.Enum):
    GIVEN = enum.auto()  # An input, a constant, or a further result of another node's operation.
    ELEMENTWISE = enum.auto()  # Or a move. Any of its elements can be computed where it is needed.
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    UNFUSED = enum.auto()  # It reads its operands from memory, and writes its results there.


@dataclass(eq=False)
class Node:
    """One array, with the operation that computes it. `number` is its place in the order of computation."""

    kind: Kind
    shape: tuple[int, ...]
    bits: int
    equation: Any = None
    operands: list["Node"] = field(default_factory=list)
    scope: str = ""  # The named scopes around it, outermost first.
    number: int = 0
    users: list["Node"] = field(default_factory=list)
    padding: float = 1.0  # Its size in the chip's tiles, over that of its elements.
    lanes: int | None = None  # The size of the axis that a convolution put in its lanes, if one did.

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name) if self.equation else ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        return self.size * self.padding * self.bits / 8

    @property
    def registers(self) -> float:
        """At 32 bits."""
        return math.ceil(self.size * self.padding / (SUBLANES * LANES))


class Graph:
    def __init__(self, jaxpr: Jaxpr, scope: str = "") -> None:
        self._made: list[Node] = []
        self._effects: list[Node] = []  # What is done to a mutable reference counts, whoever uses its result.
        self._seen: dict[Any, list[Node]] = {}
        self.inputs = [self._given(variable) for variable in jaxpr.invars]
        self.outputs = self._inline(jaxpr, self.inputs, scope)
        self.nodes = self._live()
        for number, node in enumerate(self.nodes):
            node.number = number
            for operand in dict.fromkeys(node.operands):
                operand.users.append(node)

    @property
    def kernels(self) -> list[Node]:
        return [node for node in self.nodes if node.equation and jaxprs.is_kernel(node.equation)]

    def _given(self, variable: Any, *operands: Node) -> Node:
        aval = variable.aval
        bits = bits_of(aval.dtype) if hasattr(aval, "dtype") and aval.dtype != bool else 8
        node = Node(Kind.GIVEN, tuple(getattr(aval, "shape", ())), bits, operands=list(operands))
        self._made.append(node)
        return node

    def _literal(self, literal: Any) -> Node:
        key = str(literal.val), str(literal.aval)
        if key not in self._seen:
            self._seen[key] = [self._given(literal)]
        return self._seen[key][0]

    def _inline(self, jaxpr: Jaxpr, arguments: Sequence[Node], scope: str) -> list[Node]:
        nodes: dict[Any, Node] = {variable: self._given(variable) for variable in jaxpr.constvars}
        nodes.update(zip(jaxpr.invars, arguments, strict=True))

        def nodes_of(variables: Sequence[Any]) -> list[Node]:
            return [self._literal(each) if isinstance(each, Literal) else nodes[each] for each in variables]

        for equation in jaxprs.live_equations(jaxpr):
            inner_scope, operands = f"{scope}/{equation.source_info.name_stack}", nodes_of(equation.invars)
            if equation.primitive.name in jaxprs.CALLS:
                results = self._inline(jaxprs.inner_jaxprs(equation)[0], operands, inner_scope)
            else:
                results = self._apply(equation, operands, inner_scope)
            nodes.update(zip(equation.outvars, results, strict=False))
        return nodes_of(jaxpr.outvars)

    def _apply(self, equation: JaxprEqn, operands: list[Node], scope: str) -> list[Node]:
        if _is_view(equation):
            return operands
        if equation.primitive.name in _UNINITIALISED:
            return [self._given(equation.outvars[0])]
        types = str([variable.aval for variable in equation.outvars])
        is_repeatable = not jaxprs.inner_jaxprs(equation) and not equation.effects
        key = (equation.primitive, str(equation.params), types, *operands) if is_repeatable else object()
        if key in self._seen:
            return self._seen[key]
        kind = _kind(equation)
        results: list[Node] = []
        for variable in equation.outvars:
            if results and equation.primitive.name not in SLICES:
                results.append(self._given(variable, results[0]))
                continue
            results.append(node := self._given(variable, *operands))
            node.kind, node.equation, node.scope = kind, equation, scope
        if not results:
            self._made.append(Node(Kind.UNFUSED, (), 0, equation, operands, scope))
        if any(map(jaxprs.is_reference, equation.invars)):
            self._effects.append(results[0] if results else self._made[-1])
        self._seen[key] = results
        return results

    def _live(self) -> list[Node]:
        needed = {*self.outputs, *self._effects}
        for node in reversed(self._made):
            if node in needed:
                needed.update(node.operands)
        return [node for node in self._made if node in needed]


def shapes_of(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(variable.aval, "shape", ())) for variable in variables]


def _is_view(equation: JaxprEqn) -> bool:
    """Whether its result is its operand's memory."""
    name = equation.primitive.name
    if name in _ALIASES:
        return True
    if not equation.invars or len(equation.outvars) != 1:
        return False
    before, after = shapes_of([equation.invars[0], equation.outvars[0]])
    if name == "convert_element_type":
        return bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)  # type: ignore[attr-defined]
    if name == "transpose":
        order = [axis for axis in equation.params["permutation"] if before[axis] > 1]
        return order == sorted(order)
    if name == "reshape" and equation.params["dimensions"] is not None:
        return False
    if name == "pad":
        return not any(map(any, equation.params["padding_config"]))
    if name in _RESHAPES or name in ("reduce_sum", "reduce_max", "reduce_min"):
        return math.prod(before) == math.prod(after) and _keeps_tiles(before, after)
    return name in ("slice", "concatenate", "dynamic_slice") and before == after


def _keeps_tiles(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    old, new = ([1, 1, *(size for size in shape if size > 1)] for shape in (before, after))
    return old[-1] == new[-1]


def _kind(equation: JaxprEqn) -> Kind:
    name = equation.primitive.name
    if not equation.outvars:
        return Kind.UNFUSED
    if name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return Kind.PRODUCT
    if name in MOVES or name in _GENERATORS or name == "bitcast_convert_type":
        return Kind.ELEMENTWISE
    if name.startswith(("reduce", "arg")) and name not in ("reduce_precision", "reduce_scatter"):
        return Kind.REDUCTION
    if jaxprs.inner_jaxprs(equation) or equation.effects or name.startswith(_WHOLE_AXIS):
        return Kind.UNFUSED
    result, *others = shapes_of(equation.outvars)
    operands = [shape for shape in shapes_of(equation.invars) if shape]
    broadcasts = all(
        len(shape) == len(result) and all(size in (1, full) for size, full in zip(shape, result, strict=True))
        for shape in operands
    )
    return Kind.ELEMENTWISE if broadcasts and all(shape == result for shape in others) else Kind.UNFUSED
