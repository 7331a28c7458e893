"""A jaxpr as XLA sees it before fusing: calls inlined, repeated and unused operations dropped, and views resolved."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.arrays import Shape, bits_of, dtype_of, shape_of
from maxagent.judge.worker.tpu.inlining import Inliner, Site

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
# The primitives whose names start so need a whole axis of their operand at once.
_WHOLE_AXIS = ("cum", "sort", "fft", "cholesky", "triangular_solve", "scatter", "dynamic_update_slice", "gather")


class NodeKind(enum.Enum):
    """How an operation can take part in a fusion."""

    GIVEN = enum.auto()  # It is an input, a constant, or a further result of another node's operation.
    ELEMENTWISE = enum.auto()  # Any of its elements can be computed where it is needed. Moves count too.
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()  # It is a matrix product or a convolution.
    UNFUSED = enum.auto()  # It reads its operands from memory, and writes its results there.


@dataclass(eq=False)
class Node:
    """One array, with the operation that computes it."""

    kind: NodeKind
    shape: Shape
    bits: int
    equation: Any = None  # A `GIVEN` node has none.
    operands: list["Node"] = field(default_factory=list)
    scope: str = ""  # The named scopes around it, outermost first.
    number: int = 0  # Its position in the order of computation.
    users: list["Node"] = field(default_factory=list)
    padding: float = 1.0  # Its size in the chip's tiles, divided by that of its elements.
    lane_axis_size: int | None = None  # The size of the axis that a convolution put in its lanes, if one did.

    @property
    def name(self) -> str:
        """The name of its primitive, if it has one."""
        return str(self.equation.primitive.name) if self.equation else ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> float:
        return self.size * self.padding * self.bits / 8

    @property
    def registers(self) -> float:
        """How many registers it would fill at 32 bits."""
        return math.ceil(self.size * self.padding / (SUBLANES * LANES))

    def operand_shape(self, position: int) -> Shape:
        """The shape in which the operation takes an operand. Views are resolved, so that of its node may differ."""
        return shape_of(self.equation.invars[position])


@dataclass(frozen=True)
class Graph:
    """The nodes that a jaxpr's outputs and effects need, in the order of computation."""

    inputs: list[Node]
    outputs: list[Node]
    nodes: list[Node]

    @property
    def kernels(self) -> list[Node]:
        return [node for node in self.nodes if node.equation and jaxprs.is_kernel(node.equation)]


def build_graph(jaxpr: Jaxpr, scope: str) -> Graph:
    """The graph of a jaxpr that lies inside the named `scope`."""
    return _Builder(scope).build(jaxpr)


class _Builder(Inliner[Node]):
    """Makes a node for each array, and one only for those that are computed in the same way."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._nodes: list[Node] = []
        self._effects: list[Node] = []  # What is done to a mutable reference counts, whoever uses its result.
        self._literals: dict[tuple[str, str], Node] = {}
        self._computed: dict[tuple[Any, ...], list[Node]] = {}

    def build(self, jaxpr: Jaxpr) -> Graph:
        inputs = [self._add_node(variable) for variable in jaxpr.invars]
        outputs = self.inline(jaxpr, dict(zip(jaxpr.invars, inputs, strict=True)))
        nodes = self._needed_by([*outputs, *self._effects])
        for number, node in enumerate(nodes):
            node.number = number
            for operand in dict.fromkeys(node.operands):
                operand.users.append(node)
        return Graph(inputs, outputs, nodes)

    def equations_in(self, jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
        return jaxprs.live_equations(jaxpr)

    def literal(self, literal: Literal) -> Node:
        key = str(literal.val), str(literal.aval)
        if key not in self._literals:
            self._literals[key] = self._add_node(literal)
        return self._literals[key]

    def free_variable(self, variable: Var) -> Node:
        return self._add_node(variable)

    def apply(self, equation: JaxprEqn, operands: list[Node], path: tuple[Site, ...]) -> list[Node]:
        if _is_view(equation):
            return operands
        if equation.primitive.name in _UNINITIALISED:
            return [self._add_node(equation.outvars[0])]
        scope = self._scope + "".join(f"/{site.equation.source_info.name_stack}" for site in path)
        if jaxprs.inner_jaxprs(equation) or equation.effects:
            return self._add_operation(equation, operands, scope)
        result_types = str([variable.aval for variable in equation.outvars])
        key = (equation.primitive, str(equation.params), result_types, *operands)
        if key not in self._computed:
            self._computed[key] = self._add_operation(equation, operands, scope)
        return self._computed[key]

    def _add_operation(self, equation: JaxprEqn, operands: list[Node], scope: str) -> list[Node]:
        """Add the nodes of its results. The first carries the operation, unless each is a slice of its own."""
        nodes: list[Node] = []
        for variable in equation.outvars:
            if nodes and equation.primitive.name not in SLICES:
                node = self._add_node(variable, operands=[nodes[0]])
            else:
                node = self._add_node(variable, operands)
                node.kind, node.equation, node.scope = _kind_of(equation), equation, scope
            nodes.append(node)
        if not nodes:  # An operation without results still needs a node, which is empty.
            nodes.append(Node(NodeKind.UNFUSED, (), 0, equation, operands, scope))
            self._nodes.append(nodes[0])
        if any(map(jaxprs.is_reference, equation.invars)):
            self._effects.append(nodes[0])
        return nodes[: len(equation.outvars)]

    def _add_node(self, variable: Any, operands: Sequence[Node] = ()) -> Node:
        # Outside a kernel, a boolean is a byte. A token has no type, and is counted as one too.
        is_byte = not hasattr(variable.aval, "dtype") or variable.aval.dtype == bool
        bits = 8 if is_byte else bits_of(variable.aval.dtype)
        node = Node(NodeKind.GIVEN, shape_of(variable), bits, operands=list(operands))
        self._nodes.append(node)
        return node

    def _needed_by(self, roots: list[Node]) -> list[Node]:
        needed = set(roots)
        for node in reversed(self._nodes):
            if node in needed:
                needed.update(node.operands)
        return [node for node in self._nodes if node in needed]


def _is_view(equation: JaxprEqn) -> bool:
    """Whether its result is its operand's memory."""
    name = equation.primitive.name
    if name in _ALIASES:
        return True
    if not equation.invars or len(equation.outvars) != 1:
        return False
    before, after = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    if name == "convert_element_type":
        return bool(dtype_of(equation.invars[0]) == dtype_of(equation.outvars[0]))
    if name == "transpose":
        long_axes = [axis for axis in equation.params["permutation"] if before[axis] > 1]
        return long_axes == sorted(long_axes)
    if name == "reshape" and equation.params["dimensions"] is not None:
        return False  # It transposes too.
    if name == "pad":
        return not any(any(amounts) for amounts in equation.params["padding_config"])
    if name in _RESHAPES or name in ("reduce_sum", "reduce_max", "reduce_min"):
        return math.prod(before) == math.prod(after) and _last_long_axis(before) == _last_long_axis(after)
    return name in ("slice", "concatenate", "dynamic_slice") and before == after


def _last_long_axis(shape: Shape) -> int:
    """The size of the axis that lies in the lanes. A reshape that keeps it keeps the tiles."""
    return next((size for size in reversed(shape) if size > 1), 1)


def _kind_of(equation: JaxprEqn) -> NodeKind:
    name = equation.primitive.name
    if name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return NodeKind.PRODUCT
    if name in MOVES or name in _GENERATORS or name == "bitcast_convert_type":
        return NodeKind.ELEMENTWISE
    if name.startswith(("reduce", "arg")) and name not in ("reduce_precision", "reduce_scatter"):
        return NodeKind.REDUCTION
    if jaxprs.inner_jaxprs(equation) or equation.effects or name.startswith(_WHOLE_AXIS):
        return NodeKind.UNFUSED
    return NodeKind.ELEMENTWISE if _has_elementwise_shapes(equation) else NodeKind.UNFUSED


def _has_elementwise_shapes(equation: JaxprEqn) -> bool:
    """Whether its results have one shape, to which each operand broadcasts."""
    result, *other_results = map(shape_of, equation.outvars)

    def broadcasts(shape: Shape) -> bool:
        if len(shape) != len(result):
            return not shape
        return all(size in (1, full) for size, full in zip(shape, result, strict=True))

    return all(shape == result for shape in other_results) and all(map(broadcasts, map(shape_of, equation.invars)))
