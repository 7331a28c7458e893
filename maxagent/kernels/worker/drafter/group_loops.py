"""Recognising a grouped product that is written as a loop, which `scan` and `fori_loop` both trace to:

    for each group:
        product = dynamic_slice(left, start) @ right[group]     # A window of a fixed number of rows.
        out[start : start + window] += where(row < count, product, 0)

`out` starts as zeros. The loop may also write the counted rows over it, and keep the others.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from maxagent.kernels.worker.drafter import views
from maxagent.kernels.worker.drafter.fusion import DoesNotFit, is_product, require
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term

_INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class GroupLoop:
    """A loop over windows of `left[m, k]` and the matrices of `right[groups, k, n]`."""

    scan: Node
    zeros: Node  # What its output starts as.
    left: Node
    right: Node
    precision: Any
    window: Size
    plan: list[Node]  # For each turn: where it reads, where it writes, how many rows count, and the matrix's index.
    result: Node  # Its output, or the first `m` rows of that.

    @property
    def operands(self) -> list[Node]:
        return [operand for operand in self.scan.inputs if operand is not self.zeros]

    def groups(self) -> tuple[Node, Node]:
        """Return the results of `helpers.windows_as_groups`."""
        numbers = [Term.number(size, _INT32).node for size in (self.window, self.left.shape[0])]
        call = Node(
            "kernel", [*self.plan, *numbers], params={"name": "windows_as_groups", "noun": "plan", "results": 2}
        )
        return _result(call, 0, ()), _result(call, 1, self.right.shape[:1])

    def copy(self, inputs: Mapping[Node, Node]) -> Node:
        """Return `result` as the loop computes it from other operands."""
        copies = dict(inputs)
        for node in ancestors([self.result], lambda node: () if node in inputs else node.inputs):
            if node not in inputs:
                copies[node] = replace(node, inputs=[copies[source] for source in node.inputs])
        return copies[self.result]


def find_group_loops(graph: Graph) -> Iterator[GroupLoop]:
    """Yield the graph's group loops. Each may be replaced before the next is taken."""
    for scan in [node for node in graph.nodes() if node.op == "scan"]:
        try:
            loop = _read_loop(scan, graph)
        except DoesNotFit:
            continue
        yield loop


def _read_loop(scan: Node, graph: Graph) -> GroupLoop:
    consumers = graph.consumers()
    output, *other_outputs = consumers[scan]
    body: Graph = scan.params["jaxpr"]
    const_count, index = scan.params["num_consts"], output.params["index"]
    require(not other_outputs and index < scan.params["num_carry"] and not scan.params["reverse"])
    carry, zeros, update = body.inputs[const_count + index], scan.inputs[const_count + index], body.outputs[index]
    require(Term.of(zeros).is_zero and len(carry.shape) == 2)
    require(update.op == "dynamic_update_slice" and update.inputs[0] is carry)
    _, written, write_start, _ = update.inputs

    current, product, count = _read_update(written)
    require(_window_of(current) == (carry, write_start))
    require(is_product(product) and product.params["dimension_numbers"] == (((1,), (0,)), ((), ())))
    rows, matrix = product.inputs
    require(len(rows.shape) == len(matrix.shape) == 2 and rows.dtype == matrix.dtype)
    constants = dict(zip(body.inputs[:const_count], scan.inputs, strict=False))
    left, read_start = _window_of(rows)
    require(left in constants)
    right, matrix_index = _read_matrix(matrix, scan)
    require(right.shape[0] == _length(scan))

    result = output
    if output.shape[0] != left.shape[0]:  # It has room for the last window, which is cut off.
        result, *other_users = consumers[output] or [output]
        require(result.op == "slice" and not other_users and output not in graph.outputs)
        require(result.params["start_indices"] == (0, 0) and result.params["strides"] in (None, (1, 1)))
        require(result.shape == (left.shape[0], output.shape[1]))
    plan = _each_turn(scan, [read_start, write_start, count, *filter(None, [matrix_index])])
    if matrix_index is None:
        plan.append(Node("iota", [], (_length(scan),), _INT32, {"dimension": 0}))
    return GroupLoop(scan, zeros, constants[left], right, product.params["precision"], rows.shape[0], plan, result)


def _read_update(written: Node) -> tuple[Node, Node, Node]:
    """Return what a window held before, the product that goes into it, and the number of rows that count."""
    if written.op == "add":
        current, masked = sorted(written.inputs, key=lambda node: node.op != "dynamic_slice")
        masked = _before_rounding(masked, written.dtype)
        require(masked.op == "select_n" and Term.of(masked.inputs[1]).is_zero)
    else:
        require(written.op == "select_n")
        current, masked = written.inputs[1], written
    require(len(masked.inputs) == 3)
    mask, _, product = masked.inputs
    product = _before_rounding(product, written.dtype)
    require(product.shape == written.shape == current.shape)

    is_counted = Term.of(mask)
    comparison = is_counted.without_views()
    require(comparison.node.op == "lt")
    positions, count = comparison.operands()
    require(positions.node.op == "iota" and not count.sizes)
    require(positions.labels[positions.node.params["dimension"]] == is_counted.labels[0])
    return current, product, count.node.reshaped(())


def _read_matrix(matrix: Node, scan: Node) -> tuple[Node, Node | None]:
    """Return the stack that a turn's matrix comes from, and its index, or None if the loop scans the stack."""
    const_count = scan.params["num_consts"]
    outer = list(zip(scan.params["jaxpr"].inputs, scan.inputs, strict=True))
    constants, scanned = dict(outer[:const_count]), dict(outer[const_count + scan.params["num_carry"] :])
    if matrix in scanned:
        return scanned[matrix], None
    require(views.is_plain_reshape(matrix) and matrix.inputs[0].shape == (ONE, *matrix.shape))
    stack, index = _window_of(matrix.inputs[0])
    require(stack in constants)
    return constants[stack], index


def _window_of(node: Node) -> tuple[Node, Node]:
    """Return the array and the start of a slice along the first axis alone."""
    require(node.op == "dynamic_slice" and node.shape[1:] == node.inputs[0].shape[1:])
    return node.inputs[0], node.inputs[1]


def _before_rounding(node: Node, dtype: Any) -> Node:
    return node.inputs[0] if node.op == "convert_element_type" and node.dtype == dtype else node


def _length(scan: Node) -> Size:
    length = scan.params["length"]
    return length if isinstance(length, Size) else Size((length,))


def _each_turn(scan: Node, integers: list[Node]) -> list[Node]:
    """Return the values that integers of a loop's body take in all its turns, without its other work."""
    body: Graph = scan.params["jaxpr"]
    const_count = scan.params["num_consts"]
    carries = body.inputs[const_count : const_count + scan.params["num_carry"]]
    counters = {carry: output for carry, output in zip(carries, body.outputs, strict=False) if not carry.is_float}
    needed = {*counters, *ancestors([*counters.values(), *integers])}
    require(all(node.dtype == _INT32 for node in integers) and not any(node.is_float for node in needed))

    kept = {inner: outer for inner, outer in zip(body.inputs, scan.inputs, strict=True) if inner in needed}
    constants = [inner for inner in body.inputs[:const_count] if inner in needed]
    params = {"jaxpr": Graph(list(kept), [*counters.values(), *integers]), "results": len(counters) + len(integers)}
    if counters or len(constants) == len(kept):
        params = scan.params | params | {"num_consts": len(constants), "num_carry": len(counters)}
        call = Node("scan", list(kept.values()), params=params)
    else:  # No turn needs an earlier one.
        params["in_axes"] = tuple(None if inner in constants else 0 for inner in kept)
        call = Node("vmap", list(kept.values()), params=params)
    return [_result(call, len(counters) + number, (_length(scan),)) for number in range(len(integers))]


def _result(call: Node, index: int, shape: tuple[Size, ...]) -> Node:
    return Node("result", [call], shape, _INT32, {"index": index})
