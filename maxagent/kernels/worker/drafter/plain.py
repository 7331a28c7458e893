"""A graph as plain JAX: all that stays in XLA around the kernels."""

import collections
import enum
import inspect
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import primitives

from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph, Node
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, REDUCTIONS, elementwise
from maxagent.kernels.worker.drafter.sizes import ONE, Size, Unexplained, formula, literal
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple

_MOST_CONSTANT_ELEMENTS = 4096


def dtype_name(dtype: Any) -> str:
    return f"jnp.{np.dtype(dtype).name}"


class PlainWriter:
    """`arguments` name the graph's inputs, and `sizes` the sizes that are in scope."""

    def __init__(self, graph: Graph, arguments: list[str], sizes: dict[Size, str], names: Names) -> None:
        self._body, self._sizes = Statements(names), sizes
        self._texts = dict(zip(graph.inputs, arguments, strict=True))
        self._results: dict[Node, list[str]] = {}
        nodes = graph.nodes()
        uses = collections.Counter([*graph.outputs, *(source for node in nodes for source in node.inputs)])
        for node in nodes:
            if node.op == "result":
                self._texts[node] = self._results[node.inputs[0]][node.params["index"]]
            elif node.dtype is None:
                self._write_call(node)
            elif node.op not in ("input", "literal"):
                self._texts[node] = self._body.keep(self._expression(node), node.op, uses[node])
        self.lines, self.results = self._body.lines, [self._typed(output) for output in graph.outputs]

    def _write_call(self, node: Node) -> None:
        expression = self._expression(node)
        targets = [self._body.names.fresh(node.params.get("noun", node.op)) for _ in range(node.params["results"])]
        is_bare = node.op == "kernel" and len(targets) == 1
        self._body.lines.append(f"{targets[0] if is_bare else as_tuple(targets)} = {expression}")
        self._results[node] = targets

    def _size(self, size: Size) -> str:
        try:
            return formula(size, self._sizes)
        except Unexplained:
            named = ((node, text) for node, text in self._texts.items() if text.isidentifier())
            axes = {one: f"{text}.shape[{axis}]" for node, text in named for axis, one in enumerate(node.shape)}
            return formula(size, {**axes, **self._sizes})

    def _shape(self, node: Node) -> str:
        return as_tuple(map(self._size, node.shape))

    def _typed(self, node: Node) -> str:
        if node.op != "literal":
            return self._texts[node]
        return f"{dtype_name(node.dtype)}({self._size(node.params['value'])})"

    def _operand(self, node: Node, beside: list[Node]) -> str:
        """A Python number takes its type from an array beside it."""
        if node.op == "literal" and any(one.op != "literal" and one.dtype == node.dtype for one in beside):
            return self._size(node.params["value"])
        return self._typed(node)

    def _expression(self, node: Node) -> str:
        op, params, operands = node.op, node.params, [self._typed(one) for one in node.inputs]
        if op in ELEMENTWISE and op != "erfc" and (op != "select_n" or node.inputs[0].dtype == bool):
            beside = node.inputs[op == "select_n" :]
            operands = [self._operand(one, beside) for one in node.inputs]
            return elementwise(op, operands, is_float=node.dtype.kind not in "iu", y=params.get("y"))
        if op in REDUCTIONS and node.is_float:
            axes = params["axes"]
            return f"({operands[0]}).{REDUCTIONS[op]}(axis={axes[0] if len(axes) == 1 else axes})"
        match op:
            case "kernel":
                return f"{params['name']}({', '.join(operands)})"
            case "constant":
                return self._constant(params["value"])
            case "convert_element_type":
                return f"({operands[0]}).astype({dtype_name(node.dtype)})"
            case "reshape" | "squeeze" if params.get("dimensions") is None or op == "squeeze":
                return f"({operands[0]}).reshape({self._shape(node)[1:-1].rstrip(',') or '()'})"
            case "transpose":
                permutation = params["permutation"]
                return f"({operands[0]}).{'T' if len(permutation) == 2 else f'transpose{permutation}'}"
            case "broadcast_in_dim":
                return self._broadcast(node, operands[0])
            case "iota":
                return f"lax.broadcasted_iota({dtype_name(node.dtype)}, {self._shape(node)}, {params['dimension']})"
            case "concatenate":
                return f"jnp.concatenate([{', '.join(operands)}], axis={params['dimension']})"
            case "scan" | "while" | "cond":
                return self._control_flow(node, operands)
        return self._by_primitive(node, operands)

    def _constant(self, array: np.ndarray) -> str:
        if array.size > _MOST_CONSTANT_ELEMENTS:
            raise CannotDraft(f"it holds a constant of {array.size} elements; pass that as an input")
        items = ", ".join(literal(one.item()) for one in array.reshape(-1))
        return f"jnp.array([{items}], {dtype_name(array.dtype)}).reshape({array.shape})"

    def _broadcast(self, node: Node, operand: str) -> str:
        source, kept = node.inputs[0], node.params["broadcast_dimensions"]
        if source.op == "literal":
            return f"jnp.full({self._shape(node)}, {self._size(source.params['value'])}, {dtype_name(node.dtype)})"
        index = ", ".join(":" if axis in kept else "None" for axis in range(len(node.shape)))
        expanded = f"({operand})[{index}]" if len(kept) < len(node.shape) else operand
        grows = [one for one in source.shape if one != ONE] != [one for one in node.shape if one != ONE]
        return f"jnp.broadcast_to({expanded}, {self._shape(node)})" if grows else expanded

    def _by_primitive(self, node: Node, operands: list[str]) -> str:
        name = node.op.replace("-", "_")
        params = {key: value for key, value in node.params.items() if key != "results"}
        try:
            signature = inspect.signature(getattr(lax, name))
            signature.bind(*operands, **params)
        except (AttributeError, TypeError):
            if not hasattr(primitives, f"{name}_p") and not hasattr(lax, f"{name}_p"):
                raise CannotDraft(f"it uses `{node.op}`, which the drafter cannot write") from None
            function = f"{'lax' if hasattr(lax, f'{name}_p') else 'primitives'}.{name}_p.bind"
        else:
            defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
            function = f"lax.{name}"
            params = {key: value for key, value in params.items() if repr(value) != repr(defaults.get(key, ...))}
            if node.op == "sort" or node.op == "optimization_barrier":
                operands = [as_tuple(operands)]
        keywords = [f"{key}={self._value(value, node.op)}" for key, value in params.items()]
        return f"{function}({', '.join([*operands, *keywords])})"

    def _value(self, value: Any, op: str) -> str:
        kind = type(value).__name__
        if isinstance(value, Size):
            return self._size(value)
        if isinstance(value, enum.Enum) and hasattr(lax, kind):
            return f"lax.{kind}.{value.name}"
        if isinstance(value, np.dtype):
            return f"jnp.dtype({value.name!r})"
        if isinstance(value, tuple):
            items = as_tuple(self._value(one, op) for one in value)
            return f"lax.{kind}{items}" if hasattr(lax, kind) else items
        if isinstance(value, int | float | str | np.generic | None):
            return literal(value.item() if isinstance(value, np.generic) else value)
        raise CannotDraft(f"it uses `{op}` with a {kind}, which the drafter cannot write")

    def _function(self, graph: Graph, hint: str) -> str:
        """Define it, and give its name. It returns a tuple."""
        names = self._body.names
        name, arguments = names.fresh(hint), [names.fresh("operand") for _ in graph.inputs]
        inner = PlainWriter(graph, arguments, self._sizes, names)
        body = [*inner.lines, f"return {as_tuple(inner.results)}"]
        self._body.lines += ["", f"def {name}({', '.join(arguments)}):", *(line and f"    {line}" for line in body), ""]
        return name

    def _control_flow(self, node: Node, operands: list[str]) -> str:
        params = node.params
        if node.op == "cond":
            branches = ", ".join(self._function(branch, "branch") for branch in params["branches"])
            return f"lax.switch({operands[0]}, [{branches}], {', '.join(operands[1:])})"
        if node.op == "while":
            tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test, body = self._function(params["cond_jaxpr"], "goes_on"), self._function(params["body_jaxpr"], "turn")
            return (
                f"lax.while_loop(lambda state: {test}({', '.join([*operands[:tested], '*state'])})[0], "
                f"lambda state: {body}({', '.join([*operands[tested:fixed], '*state'])}), {as_tuple(operands[fixed:])})"
            )
        fixed, carried = params["num_consts"], params["num_carry"]
        body, step = self._function(params["jaxpr"], "turn"), self._body.names.fresh("step")
        self._body.lines += [
            f"def {step}(carry, items):",
            f"    results = {body}({', '.join([*operands[:fixed], '*carry', '*items'])})",
            f"    return results[:{carried}], results[{carried}:]",
            "",
        ]
        carry, items = as_tuple(operands[fixed : fixed + carried]), as_tuple(operands[fixed + carried :])
        options = f"length={self._value(params['length'], 'scan')}, reverse={params['reverse']}"
        return f"jax.tree.leaves(lax.scan({step}, {carry}, {items}, {options}))"


class _Writer(PlainWriter):
    """Lengths that an input has are read from it, so that the judge can make the workload smaller."""

    def __init__(self, graph: Graph, arguments: list[str], names: Names) -> None:
        inputs = zip(graph.inputs, arguments, strict=True)
        axes = [(size, f"{name}.shape[{axis}]") for node, name in inputs for axis, size in enumerate(node.shape)]
        self._axes = {size: text for size, text in reversed(axes) if size.full > 1}
        super().__init__(graph, arguments, {}, names)

    def _shape(self, node: Node) -> str:
        return as_tuple(self._axes.get(size) or self._size(size) for size in node.shape)


def write_function_body(jaxpr: Any, arguments: list[str], names: Names) -> list[str]:
    """Write a jaxpr as the lines of a plain JAX function, whose parameters are `arguments`. Raises `CannotDraft`."""
    body = _Writer(Graph.of([jaxpr]), arguments, names)
    return [*body.lines, f"return {body.results[0] if len(body.results) == 1 else as_tuple(body.results)}"]
