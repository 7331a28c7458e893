"""Several traces of one function as one flat graph, whose sizes and constants are `Size`s."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, LIBRARY_FUNCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size, Unexplained

_CALLS = ("jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("copy", "copy_p", "stop_gradient", "name", "sharding_constraint", "optimization_barrier")
_IRRELEVANT = ("sharding", "out_sharding", "accuracy", "weak_type", "update_jaxpr", "update_consts", "out_dtype")


class CannotDraft(Exception):
    """Its message says why."""


@dataclass(eq=False)
class Node:
    """An array. An operation with several results has no `dtype`, and a `result` node stands for each."""

    op: str
    inputs: list["Node"]
    shape: tuple[Size, ...] = ()
    dtype: Any = None
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def elements(self) -> int:
        return int(Size.product(self.shape).full)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and bool(jnp.issubdtype(self.dtype, jnp.floating))

    def transposed(self, permutation: Sequence[int]) -> "Node":
        if list(permutation) == sorted(permutation):
            return self
        shape = tuple(self.shape[axis] for axis in permutation)
        return Node("transpose", [self], shape, self.dtype, {"permutation": tuple(permutation)})

    def reshaped(self, shape: Sequence[Size]) -> "Node":
        return self if tuple(shape) == self.shape else Node("reshape", [self], tuple(shape), self.dtype)

    def converted(self, dtype: Any) -> "Node":
        return self if dtype == self.dtype else Node("convert_element_type", [self], self.shape, np.dtype(dtype))


@dataclass(eq=False)
class Graph:
    inputs: list[Node]
    outputs: list[Node]

    @classmethod
    def of(cls, traces: Sequence[Any]) -> "Graph":
        inputs = [_node("input", [], variables) for variables in _across(traces, lambda one: _opened(one).invars)]
        return cls(inputs, _Reader().read(traces, inputs))

    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)

    def consumers(self) -> dict[Node, list[Node]]:
        found = collections.defaultdict(list)
        for node in self.nodes():
            for source in node.inputs:
                found[source].append(node)
        return found

    def replace(self, replacements: dict[Node, Node]) -> None:
        for node in self.nodes():
            node.inputs = [replacements.get(source, source) for source in node.inputs]
        self.outputs = [replacements.get(output, output) for output in self.outputs]


def ancestors(roots: Sequence[Any], sources: Callable[[Any], Sequence[Any]] = lambda node: node.inputs) -> list[Any]:
    """The roots and all that they depend on, each after its sources."""
    order, seen, stack = [], set(), [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(sources(node)))]
    return order


def _opened(jaxpr: Any) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _across(traces: Sequence[Any], items: Callable[[Any], Sequence[Any]]) -> list[tuple[Any, ...]]:
    """The first item of every trace, then the second of every trace, and so on."""
    lists = [items(trace) for trace in traces]
    if len(set(map(len, lists))) > 1:
        raise Unexplained(map(len, lists))
    return list(zip(*lists, strict=True))


def _node(op: str, inputs: list[Node], variables: Sequence[Any], **params: Any) -> Node:
    shape = tuple(map(Size.of, _across(variables, lambda one: one.aval.shape)))
    return Node(op, inputs, shape, variables[0].aval.dtype, params)


def _shortest(value: Any, dtype: Any) -> Any:
    """As its author probably wrote it: 0.1, and not the 0.10009765625 that bfloat16 made of it."""
    number = np.asarray(value).astype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        return number.item()
    if not np.isfinite(exact := float(number)) or (exact.is_integer() and abs(exact) < 2**24):
        return exact
    rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    return next((one for one in rounded if abs(one) <= jnp.finfo(dtype).max and dtype.type(one) == number), exact)


def _constant(values: Sequence[Any], variables: Sequence[Any]) -> Node:
    if not np.ndim(values[0]):
        dtype = variables[0].aval.dtype
        return _node("literal", [], variables, value=Size.of(_shortest(value, dtype) for value in values))
    if len(set(contents := [np.asarray(value).tobytes() for value in values])) > 1:
        raise Unexplained(contents)
    return _node("constant", [], variables, value=np.asarray(values[0]))


def _merged(values: Sequence[Any]) -> Any:
    """One parameter of an operation, from its value in each trace."""
    first = values[0]
    if isinstance(first, Jaxpr | ClosedJaxpr):
        return Graph.of(values)
    if isinstance(first, tuple):
        return tuple.__new__(type(first), map(_merged, _across(values, lambda one: one)))
    if isinstance(first, int | np.integer) and not isinstance(first, bool):
        size = Size.of(map(int, values))
        return size.full if size.is_fixed and type(first) is not int else first if size.is_fixed else size
    return first


class _Reader:
    def __init__(self) -> None:
        self._made: dict[Any, list[Node]] = {}

    def read(self, traces: Sequence[Any], arguments: list[Node]) -> list[Node]:
        jaxprs = [_opened(trace) for trace in traces]
        nodes = dict(zip(jaxprs[0].invars, arguments, strict=True))
        constants = _across(traces, lambda one: getattr(one, "consts", ()))
        for values, variables in zip(constants, _across(jaxprs, lambda one: one.constvars), strict=True):
            nodes[variables[0]] = _constant(values, variables)

        def find(variables: Sequence[Any]) -> Node:
            is_literal = isinstance(variables[0], Literal)
            return _constant([one.val for one in variables], variables) if is_literal else nodes[variables[0]]

        for equations in _across(jaxprs, lambda one: one.eqns):
            if len(set(names := [one.primitive.name for one in equations])) > 1:
                raise Unexplained(names)
            operands = [find(variables) for variables in _across(equations, lambda one: one.invars)]
            nodes.update(zip(equations[0].outvars, self._apply(equations, operands), strict=True))
        return [find(variables) for variables in _across(jaxprs, lambda one: one.outvars)]

    def _apply(self, equations: Sequence[JaxprEqn], operands: list[Node]) -> list[Node]:
        op, results = equations[0].primitive.name, _across(equations, lambda one: one.outvars)
        if op in _IDENTITIES:
            return operands
        if op in _CALLS:
            bodies = [one.params.get("jaxpr") or one.params["call_jaxpr"] for one in equations]
            if name := _library_function(equations[0], operands):
                return [_node(name, operands, results[0])]
            return self.read(bodies, operands)
        if op == "convert_element_type" and operands[0].dtype == results[0][0].aval.dtype:
            return operands
        if (op in ELEMENTWISE or op == "convert_element_type") and all(one.op == "literal" for one in operands):
            return [_folded(equations, operands, results[0])]
        names = (name for name in equations[0].params if name not in _IRRELEVANT)
        params = {name: _merged([one.params[name] for one in equations]) for name in names}
        key = op, tuple((one.dtype, one.params["value"]) if one.op == "literal" else one for one in operands)
        return self._made.setdefault((*key, repr(params)), _results(equations[0], operands, results, params))


def _results(equation: JaxprEqn, operands: list[Node], results: list[Any], params: dict[str, Any]) -> list[Node]:
    op = equation.primitive.name
    if equation.primitive.multiple_results:
        call = Node(op, operands, params=params)
        call.params["results"] = len(results)
        return [_node("result", [call], variables, index=index) for index, variables in enumerate(results)]
    node = _node(op, operands, results[0])
    node.params = params
    return [_with_one_contraction(node) if op == "dot_general" else node]


def _library_function(call: JaxprEqn, operands: list[Node]) -> str | None:
    """Those that read better by name than as the operations inside them."""
    name = call.params.get("name")
    if call.primitive.name != "jit" or name not in LIBRARY_FUNCTIONS or len(call.outvars) != 1:
        return None
    is_jax = "jax/_src/" in call.params["jaxpr"].jaxpr.debug_info.func_src_info
    return name if is_jax and len(operands) == 1 and operands[0].is_float else None


def _folded(equations: Sequence[JaxprEqn], operands: list[Node], variables: Sequence[Any]) -> Node:
    def value(number: int, equation: JaxprEqn) -> Any:
        sizes = [(one.params["value"].values, one.dtype) for one in operands]
        arrays = [np.asarray(values[number % len(values)], dtype) for values, dtype in sizes]
        return equation.primitive.bind(*arrays, **equation.params)

    return _constant([value(*pair) for pair in enumerate(equations)], variables)


def _with_one_contraction(product: Node) -> Node:
    """Kernels contract one axis, so several are merged first."""
    contracted, batches = product.params["dimension_numbers"]
    if len(contracted[0]) < 2:
        return product
    for side, operand in enumerate(product.inputs):
        free = [axis for axis in range(len(operand.shape)) if axis not in (*contracted[side], *batches[side])]
        moved, kept = operand.transposed([*batches[side], *free, *contracted[side]]), len(batches[side]) + len(free)
        product.inputs[side] = moved.reshaped([*moved.shape[:kept], Size.product(moved.shape[kept:] or [ONE])])
    leading = tuple(range(len(batches[0])))
    product.params["dimension_numbers"] = tuple((len(one.shape) - 1,) for one in product.inputs), (leading, leading)
    return product
