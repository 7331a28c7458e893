"""A graph as plain JAX: all that stays in XLA around the kernels."""

import collections
import dataclasses
import enum
import inspect
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import primitives

from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph, Node
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE, REDUCTIONS, elementwise
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained, formula, literal
from maxagent.kernels.worker.drafter.views import is_plain_reshape
from maxagent.kernels.worker.drafter.writing import Names, Statements, as_tuple

_MAX_CONSTANT_ELEMENTS = 4096


def dtype_name(dtype: Any) -> str:
    return f"jnp.{np.dtype(dtype).name}"


class PlainWriter:
    """Writes a graph as it is constructed. Afterwards, `lines` are the statements and `results` the outputs' texts.

    `arguments` name the graph's inputs, and `sizes` the sizes that are in scope.
    """

    def __init__(self, graph: Graph, arguments: list[str], sizes: dict[Size, str], names: Names) -> None:
        self._body = Statements(names)
        self._sizes = sizes
        self._texts = dict(zip(graph.inputs, arguments, strict=True))
        self._result_names: dict[Node, list[str]] = {}  # For the operations with several results.
        nodes = graph.nodes()
        uses = collections.Counter([*graph.outputs, *(source for node in nodes for source in node.inputs)])
        for node in nodes:
            if node.op == "result":
                self._texts[node] = self._result_names[node.inputs[0]][node.params["index"]]
            elif node.dtype is None:
                self._write_call(node)
            elif node.op not in ("input", "literal"):
                self._texts[node] = self._body.keep(self._expression(node), node.op, uses[node])
        self.lines = self._body.lines
        self.results = [self._typed(output) for output in graph.outputs]

    def _write_call(self, node: Node) -> None:
        """Write an operation with several results, and unpack them."""
        expression = self._expression(node)
        hint = node.params.get("noun", node.op)
        targets = [self._body.names.fresh(hint) for _ in range(node.params["results"])]
        returns_bare_array = node.op == "kernel" and len(targets) == 1
        self._body.lines.append(f"{targets[0] if returns_bare_array else as_tuple(targets)} = {expression}")
        self._result_names[node] = targets

    def _size(self, size: Size) -> str:
        """Write a size in terms of the named ones, or failing that, of the shapes of the arrays that have names."""
        try:
            return formula(size, self._sizes)
        except Unexplained:
            lengths = {
                length: f"{text}.shape[{axis}]"
                for node, text in self._texts.items()
                if text.isidentifier()
                for axis, length in enumerate(node.shape)
            }
            return formula(size, {**lengths, **self._sizes})

    def _shape(self, node: Node) -> str:
        return as_tuple(map(self._size, node.shape))

    def _typed(self, node: Node) -> str:
        """Write a node that is already computed. A literal gets its dtype."""
        if node.op != "literal":
            return self._texts[node]
        return f"{dtype_name(node.dtype)}({self._size(node.params['value'])})"

    def _expression(self, node: Node) -> str:
        op, params = node.op, node.params
        operands = [self._typed(source) for source in node.inputs]
        if _is_written_from_the_table(node):
            return self._elementwise(node)
        if op in REDUCTIONS and node.is_float:
            axes = params["axes"]
            return f"({operands[0]}).{REDUCTIONS[op]}(axis={axes[0] if len(axes) == 1 else axes})"
        if is_plain_reshape(node):
            lengths = self._shape(node)[1:-1].rstrip(",")
            return f"({operands[0]}).reshape({lengths or '()'})"
        match op:
            case "kernel":
                return f"{params['name']}({', '.join(operands)})"
            case "constant":
                return _write_constant(params["value"])
            case "convert_element_type":
                return f"({operands[0]}).astype({dtype_name(node.dtype)})"
            case "transpose" if len(params["permutation"]) == 2:
                return f"({operands[0]}).T"
            case "transpose":
                return f"({operands[0]}).transpose{params['permutation']}"
            case "broadcast_in_dim":
                return self._broadcast(node, operands[0])
            case "iota":
                return f"lax.broadcasted_iota({dtype_name(node.dtype)}, {self._shape(node)}, {params['dimension']})"
            case "concatenate":
                return f"jnp.concatenate([{', '.join(operands)}], axis={params['dimension']})"
            case "cond":
                branches = ", ".join(self._define_function(branch, "branch") for branch in params["branches"])
                return f"lax.switch({operands[0]}, [{branches}], {', '.join(operands[1:])})"
            case "while":
                return self._while(node, operands)
            case "vmap":
                body = self._define_function(params["jaxpr"], "each")
                return f"jax.vmap({body}, {params['in_axes']})({', '.join(operands)})"
            case "scan":
                return self._scan(node, operands)
        return self._any_primitive(node, operands)

    def _elementwise(self, node: Node) -> str:
        values = node.inputs[1:] if node.op == "select_n" else node.inputs
        array_dtypes = [value.dtype for value in values if value.op != "literal"]

        def operand(source: Node) -> str:
            # A Python number takes its type from an array beside it, but JAX first reads an integer as an int32.
            can_be_bare = source.op == "literal" and source.dtype in array_dtypes and source.dtype != np.uint32
            return self._size(source.params["value"]) if can_be_bare else self._typed(source)

        operands = [operand(source) for source in node.inputs]
        return elementwise(node.op, operands, is_float=node.dtype.kind not in "iu", y=node.params.get("y"))

    def _broadcast(self, node: Node, operand: str) -> str:
        source, kept_axes = node.inputs[0], node.params["broadcast_dimensions"]
        if source.op == "literal":
            return f"jnp.full({self._shape(node)}, {self._size(source.params['value'])}, {dtype_name(node.dtype)})"
        if len(kept_axes) < len(node.shape):
            index = ", ".join(":" if axis in kept_axes else "None" for axis in range(len(node.shape)))
            operand = f"({operand})[{index}]"
        only_adds_axes = source.long_sizes == node.long_sizes
        return operand if only_adds_axes else f"jnp.broadcast_to({operand}, {self._shape(node)})"

    def _any_primitive(self, node: Node, operands: list[str]) -> str:
        """Call the function of `lax` that has the primitive's name and parameters, or else bind the primitive."""
        name = node.op.replace("-", "_")
        params = {key: value for key, value in node.params.items() if key != "results"}
        takes_index_list = name in ("dynamic_slice", "dynamic_update_slice")  # Their primitives take each index alone.
        defaults = None if takes_index_list else _defaults_of_lax_function(name, operands, params)
        if defaults is not None:
            function = f"lax.{name}"
            params = {key: value for key, value in params.items() if repr(value) != repr(defaults.get(key, ...))}
            if node.op in ("sort", "optimization_barrier"):
                operands = [as_tuple(operands)]
        elif hasattr(lax, f"{name}_p"):
            function = f"lax.{name}_p.bind"
        elif hasattr(primitives, f"{name}_p"):
            function = f"primitives.{name}_p.bind"
        else:
            raise CannotDraft(f"it uses `{node.op}`, which the drafter cannot write")
        keywords = [f"{key}={self._parameter(value, node.op)}" for key, value in params.items()]
        return f"{function}({', '.join([*operands, *keywords])})"

    def _parameter(self, value: Any, op: str) -> str:
        """Write the value of a parameter of the primitive `op`."""
        class_name = type(value).__name__
        if isinstance(value, Size):
            return self._size(value)
        if isinstance(value, enum.Enum) and hasattr(lax, class_name):
            return f"lax.{class_name}.{value.name}"
        if isinstance(value, lax.RaggedDotDimensionNumbers):
            return f"lax.{class_name}{dataclasses.astuple(value)}"
        if isinstance(value, np.dtype):
            return f"jnp.dtype({value.name!r})"
        if isinstance(value, lax.RaggedDotDimensionNumbers):
            return f"lax.{class_name}{dataclasses.astuple(value)}"
        if isinstance(value, tuple):
            items = as_tuple(self._parameter(item, op) for item in value)
            return f"lax.{class_name}{items}" if hasattr(lax, class_name) else items
        if isinstance(value, int | float | str | np.generic | None):
            return literal(value.item() if isinstance(value, np.generic) else value)
        raise CannotDraft(f"it uses `{op}` with a {class_name}, which the drafter cannot write")

    def _define_function(self, graph: Graph, hint: str) -> str:
        """Write a graph as a local function that returns a tuple, and return its name."""
        names = self._body.names
        name = names.fresh(hint)
        arguments = [names.fresh("operand") for _ in graph.inputs]
        inner = PlainWriter(graph, arguments, self._sizes, names)
        body = [*inner.lines, f"return {as_tuple(inner.results)}"]
        indented = [f"    {line}" if line else "" for line in body]
        self._body.lines += ["", f"def {name}({', '.join(arguments)}):", *indented, ""]
        return name

    def _while(self, node: Node, operands: list[str]) -> str:
        cond_end = node.params["cond_nconsts"]
        body_end = cond_end + node.params["body_nconsts"]
        cond = self._define_function(node.params["cond_jaxpr"], "goes_on")
        body = self._define_function(node.params["body_jaxpr"], "turn")
        cond_call = f"{cond}({', '.join([*operands[:cond_end], '*state'])})[0]"
        body_call = f"{body}({', '.join([*operands[cond_end:body_end], '*state'])})"
        return f"lax.while_loop(lambda state: {cond_call}, lambda state: {body_call}, {as_tuple(operands[body_end:])})"

    def _scan(self, node: Node, operands: list[str]) -> str:
        params = node.params
        const_count, carry_count = params["num_consts"], params["num_carry"]
        carry_end = const_count + carry_count
        body = self._define_function(params["jaxpr"], "turn")
        step = self._body.names.fresh("step")
        self._body.lines += [
            f"def {step}(carry, items):",
            f"    results = {body}({', '.join([*operands[:const_count], '*carry', '*items'])})",
            f"    return results[:{carry_count}], results[{carry_count}:]",
            "",
        ]
        carry, items = as_tuple(operands[const_count:carry_end]), as_tuple(operands[carry_end:])
        options = f"length={self._parameter(params['length'], 'scan')}, reverse={params['reverse']}"
        return f"jax.tree.leaves(lax.scan({step}, {carry}, {items}, {options}))"


def _is_written_from_the_table(node: Node) -> bool:
    if node.op == "select_n":
        return bool(node.inputs[0].dtype == bool)
    return node.op in ELEMENTWISE and node.op != "erfc"  # The table's `1 - erf` is less precise than XLA's own.


def _write_constant(array: np.ndarray) -> str:
    if array.size > _MAX_CONSTANT_ELEMENTS:
        raise CannotDraft(f"it holds a constant of {array.size} elements; pass that as an input")
    items = ", ".join(literal(element.item()) for element in array.reshape(-1))
    return f"jnp.array([{items}], {dtype_name(array.dtype)}).reshape({array.shape})"


def _defaults_of_lax_function(name: str, operands: list[str], params: dict[str, Any]) -> dict[str, Any] | None:
    """Return the default arguments of a function of `lax`, or None if there is none that takes these arguments."""
    try:
        signature = inspect.signature(getattr(lax, name))
        signature.bind(*operands, **params)
    except (AttributeError, TypeError):
        return None
    return {key: parameter.default for key, parameter in signature.parameters.items()}
