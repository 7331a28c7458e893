"""Reading traces of one function at several shapes as a single `Graph`.

The traces are read side by side. So throughout this module, a parameter such as `equations` or `variables` holds the
same thing once for each trace, the full shape's first. Where the traces differ in structure, `Unexplained` is raised.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from maxagent.kernels.worker.drafter.graph import Graph, Node, free_axes
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, LIBRARY_FUNCTIONS
from maxagent.kernels.worker.drafter.sizes import ONE, Size, Unexplained
from maxagent.sandbox.worker import releases

_CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_IDENTITIES = ("copy", "copy_p", "name", "sharding_constraint", "optimization_barrier")
_IGNORED_PARAMETERS = (
    "sharding",
    "out_sharding",
    "accuracy",
    "weak_type",
    "update_jaxpr",
    "update_consts",
    "out_dtype",
)
# Primitives that JAX 0.12 added, in terms of those that every kind of draft can hold.
_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": lambda x, *coefficients: functools.reduce(lambda total, c: total * x + c, coefficients[::-1]),
}


def read_graph(traces: Sequence[Any], *, keeps_stop_gradient: bool = False) -> Graph:
    """Merge open or closed jaxprs into one graph. Calls are inlined, and equal operations become one node."""
    inputs = [_new_node("input", [], variables) for variables in _in_step(trace.invars for trace in traces)]
    return Graph(inputs, _Reader(keeps_stop_gradient).read(traces, inputs))


def _in_step(sequences: Iterable[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Zip one sequence from each trace."""
    listed = list(sequences)
    _require_equal([len(sequence) for sequence in listed])
    return list(zip(*listed, strict=True))


def _require_equal(values: list[Any]) -> None:
    if len(set(values)) > 1:
        raise Unexplained(values)


class _Reader:
    """Makes the nodes of one graph, and remembers them so as to make none twice."""

    def __init__(self, keeps_stop_gradient: bool) -> None:
        self._keeps_stop_gradient = keeps_stop_gradient
        self._made: dict[Any, list[Node]] = {}

    def read(self, traces: Sequence[Any], arguments: list[Node]) -> list[Node]:
        """Return the nodes of the traces' outputs, given those of their arguments."""
        nodes = dict(zip(traces[0].invars, arguments, strict=True))  # By the first trace's variable.
        constants = _in_step(getattr(trace, "consts", ()) for trace in traces)
        for values, variables in zip(constants, _in_step(trace.constvars for trace in traces), strict=True):
            nodes[variables[0]] = _constant(values, variables)

        def node_of(variables: Sequence[Any]) -> Node:
            if isinstance(variables[0], Literal):
                return _constant([variable.val for variable in variables], variables)
            return nodes[variables[0]]

        for equations in _in_step(trace.eqns for trace in traces):
            _require_equal([equation.primitive.name for equation in equations])
            operands = [node_of(variables) for variables in _in_step(equation.invars for equation in equations)]
            nodes.update(zip(equations[0].outvars, self._apply(equations, operands), strict=True))
        return [node_of(variables) for variables in _in_step(trace.outvars for trace in traces)]

    def _apply(self, equations: Sequence[JaxprEqn], operands: list[Node]) -> list[Node]:
        op = equations[0].primitive.name
        results = _in_step(equation.outvars for equation in equations)
        if op in _IDENTITIES or (op == "stop_gradient" and not self._keeps_stop_gradient):
            return operands
        if op in _CALLS:
            if name := _library_function(equations[0], operands):
                return [_new_node(name, operands, results[0])]
            bodies = [equation.params.get("jaxpr") or equation.params["call_jaxpr"] for equation in equations]
            return self.read(bodies, operands)
        if op in _COMPOUNDS or op == "call_hi_primitive":
            return self.read(list(map(_expansion, equations)), operands)
        if op == "convert_element_type" and operands[0].dtype == results[0][0].aval.dtype:
            return operands
        is_elementwise = op in ELEMENTWISE or op == "convert_element_type"
        if is_elementwise and all(operand.op == "literal" for operand in operands):
            return [_folded(equations, operands, results[0])]

        given = list(map(_parameters, equations))
        params = {
            name: _merged_parameter([params[name] for params in given], self._keeps_stop_gradient)
            for name in given[0]
            if name not in _IGNORED_PARAMETERS
        }
        key = op, tuple(map(_operand_key, operands)), repr(params)
        return self._made.setdefault(key, _result_nodes(equations[0], operands, results, params))


def _expansion(equation: JaxprEqn) -> ClosedJaxpr:
    """Trace one of the `_COMPOUNDS`, or an operation that JAX holds as an object, in plain primitives."""
    function = _COMPOUNDS.get(equation.primitive.name) or functools.partial(equation.primitive.bind, **equation.params)
    return releases.in_plain_primitives(jax.make_jaxpr(function)(*(operand.aval for operand in equation.invars)))


def _parameters(equation: JaxprEqn) -> dict[str, Any]:
    """Return an equation's parameters. A scan's are those of JAX 0.10, whichever release traced it."""
    if equation.primitive.name != "scan":
        return equation.params
    const_count, carry_count = releases.scan_arity(equation.params)
    common = {name: equation.params[name] for name in ("jaxpr", "length", "reverse", "unroll")}
    return {**common, "num_consts": const_count, "num_carry": carry_count}


def _operand_key(node: Node) -> object:
    """Return what makes two operands the same. Each use of a literal has its own node, so those go by value."""
    return (node.dtype, node.params["value"]) if node.op == "literal" else node


def _new_node(op: str, inputs: list[Node], variables: Sequence[Any], **params: Any) -> Node:
    shape = tuple(Size.of(lengths) for lengths in _in_step(variable.aval.shape for variable in variables))
    return Node(op, inputs, shape, variables[0].aval.dtype, params)


def _result_nodes(equation: JaxprEqn, operands: list[Node], results: list[Any], params: dict[str, Any]) -> list[Node]:
    op = equation.primitive.name
    if equation.primitive.multiple_results:
        call = Node(op, operands, params={**params, "results": len(results)})
        return [_new_node("result", [call], variables, index=index) for index, variables in enumerate(results)]
    node = _new_node(op, operands, results[0])
    node.params = params
    if op == "dot_general":
        _merge_contracted_axes(node)
    return [node]


def _constant(values: Sequence[Any], variables: Sequence[Any]) -> Node:
    """Return a `literal` for a scalar, which may follow the sizes, or a `constant` for an array, which may not."""
    if np.ndim(values[0]) == 0:
        dtype = variables[0].aval.dtype
        return _new_node("literal", [], variables, value=Size.of(_shortest_number(value, dtype) for value in values))
    if all(map(_is_range, values)):  # Such as the positions from which `jax.nn.dot_product_attention` makes a window.
        return _new_node("iota", [], variables, dimension=0)
    _require_equal([np.asarray(value).tobytes() for value in values])
    return _new_node("constant", [], variables, value=np.asarray(values[0]))


def _is_range(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind == "i" and array.ndim == 1 and np.array_equal(array, np.arange(len(array)))


def _shortest_number(value: Any, dtype: Any) -> Any:
    """Return a number as its author probably wrote it: 0.1, and not the 0.10009765625 that bfloat16 made of it."""
    number = np.asarray(value).astype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        return number.item()
    exact = float(number)
    if not np.isfinite(exact) or (exact.is_integer() and abs(exact) < 2**24):
        return exact
    for digits in range(1, 18):
        rounded = float(f"{exact:.{digits}g}")
        if abs(rounded) <= jnp.finfo(dtype).max and dtype.type(rounded) == number:
            return rounded
    return exact


def _merged_parameter(values: Sequence[Any], keeps_stop_gradient: bool) -> Any:
    """Merge one parameter of an operation. A jaxpr becomes a `Graph`, and an integer that changes a `Size`."""
    first = values[0]
    if isinstance(first, Jaxpr | ClosedJaxpr):
        return read_graph(values, keeps_stop_gradient=keeps_stop_gradient)
    if isinstance(first, tuple):
        return tuple.__new__(type(first), (_merged_parameter(items, keeps_stop_gradient) for items in _in_step(values)))
    if isinstance(first, int | np.integer) and not isinstance(first, bool):
        size = Size.of(map(int, values))
        return size.full if size.is_fixed else size
    return first


def _library_function(call: JaxprEqn, operands: list[Node]) -> str | None:
    """Return the name of the called function, if it is one of the `LIBRARY_FUNCTIONS` and not a user's namesake."""
    name = call.params.get("name")
    if call.primitive.name != "jit" or name not in LIBRARY_FUNCTIONS or len(call.outvars) != 1:
        return None
    is_from_jax = "jax/_src/" in call.params["jaxpr"].jaxpr.debug_info.func_src_info
    return name if is_from_jax and len(operands) == 1 and operands[0].is_float else None


def _folded(equations: Sequence[JaxprEqn], operands: list[Node], variables: Sequence[Any]) -> Node:
    """Compute an operation on literals in each trace, and return the literal that results."""

    def value_in(trace_number: int, operand: Node) -> np.ndarray:
        size = operand.params["value"]
        return np.asarray(size.full if size.is_fixed else size.values[trace_number], operand.dtype)

    results = [
        equation.primitive.bind(*(value_in(number, operand) for operand in operands), **equation.params)
        for number, equation in enumerate(equations)
    ]
    return _constant(results, variables)


def _merge_contracted_axes(product: Node) -> None:
    """Make a product contract a single axis, as kernels do, by transposing and reshaping its operands."""
    contracted, batches = product.params["dimension_numbers"]
    if len(contracted[0]) < 2:
        return
    if contracted[0] == contracted[1] == tuple(range(len(contracted[0]))) and not batches[0]:
        # As in a weight's gradient, whose factors then need no transposes.
        count = len(contracted[0])
        depth = Size.product(product.inputs[0].shape[:count])
        product.inputs = [operand.reshaped([depth, *operand.shape[count:]]) for operand in product.inputs]
        product.params["dimension_numbers"] = ((0,), (0,)), batches
        return
    for side, operand in enumerate(product.inputs):
        kept = [*batches[side], *free_axes(product, side)]
        moved = operand.transposed([*kept, *contracted[side]])
        depth = Size.product(moved.shape[len(kept) :] or [ONE])
        product.inputs[side] = moved.reshaped([*moved.shape[: len(kept)], depth])
    last_axes = tuple((len(operand.shape) - 1,) for operand in product.inputs)
    leading_axes = tuple(range(len(batches[0])))
    product.params["dimension_numbers"] = last_axes, (leading_axes, leading_axes)
