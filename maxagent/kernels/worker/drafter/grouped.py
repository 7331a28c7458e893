"""Grouped products, in which consecutive groups of rows each have their own matrix: `ragged_dot`, and loops like it.

Each is first written as a plain product with "the matrix of the row's group". A region then grows around it as around
any other product, and so takes in its prologue, its epilogue and the products that it gates.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.fusion import Region, is_product, kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.group_loops import GroupLoop, find_group_loops
from maxagent.kernels.worker.drafter.grouped_writer import GroupedWriter
from maxagent.kernels.worker.drafter.kernel import Kernel, KernelKind
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS

_ROWS_BY_MATRIX = ((1,), (0,)), ((), ())
_ROWS_BY_MATRICES = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
_ROWS_BY_TRANSPOSES = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])  # As in the rows' gradient.
_MATRIX = "matrix of group"  # Its inputs are the stack of matrices and the groups' sizes. Only a kernel can read it.


def can_be_grouped(left: Node, stack: Node) -> bool:
    """Whether a kernel can multiply `left[m, k]` by `stack[groups, k, n]`."""
    are_floats = kind_of(left) is kind_of(stack) is ValueKind.FLOAT
    return are_floats and all(size.full > 1 for size in (*left.shape, stack.shape[2]))


def grouped_product(left: Node, stack: Node, sizes: Node, dtype: Any, precision: Any) -> Node:
    """Return a product that `fuse_grouped` must turn into a kernel. Rows that are in no group give zeros."""
    params = {"dimension_numbers": _ROWS_BY_MATRIX, "precision": precision, "groups": sizes}
    shape = left.shape[0], stack.shape[2]
    return Node("dot_general", [left, _matrix_of_group(stack, sizes)], shape, dtype, params)


def _matrix_of_group(stack: Node, sizes: Node) -> Node:
    """A transpose or a conversion of the stack goes into the kernel, which saves a copy of all the matrices."""
    if stack.op == "transpose" and tuple(stack.params["permutation"]) == (0, 2, 1):
        return _matrix_of_group(stack.inputs[0], sizes).transposed((1, 0))
    if stack.op == "convert_element_type" and kind_of(stack.inputs[0]) is ValueKind.FLOAT:
        return _matrix_of_group(stack.inputs[0], sizes).converted(stack.dtype)
    return Node(_MATRIX, [stack, sizes], stack.shape[1:], stack.dtype)


class GroupedKernel(Kernel):
    """The kernel of a region around grouped products. Its last operand is the groups' sizes."""

    def __init__(self, region: Region, input_names: Mapping[Node, str]) -> None:
        super().__init__(region, input_names)
        self._stack, sizes = self.products[0].inputs[1].detail.node.inputs
        # The groups that `routing` sorts hold all the rows.
        self._sorting = sizes.inputs[0] if sizes.params.get("is_routed") else None
        self.is_routed = self._sorting is not None
        # The time model cannot know a grid that follows from floats. One that suits any sizes is hardly longer.
        self.has_fixed_grid = any(node.op == "input" and node.is_float for node in ancestors([sizes]))
        self.stacks = {load: stack for load in self.loads if (stack := self._stack_of(load))}
        operands = [self.stacks.get(load, node) for load, node in zip(self.loads, self.call.inputs, strict=True)]
        self.call.inputs = [*operands, sizes.converted(np.int32)]

    def _stack_of(self, load: Tile) -> Node | None:
        """Return an array with a block for each group, if the operand is the same for all rows of a group."""
        node: Node = load.detail.node
        if node.op == _MATRIX:
            return node.inputs[0]
        is_taken_by_group = self.is_routed and node.params.get("by_groups_of") is self._sorting
        if is_taken_by_group and load.detail.labels == (ROWS, COLUMNS) and load.kind is ValueKind.FLOAT:
            table = node.inputs[0].inputs[0]  # Such as the experts' biases, which then need no copy for each row.
            return table.reshaped((table.shape[0], ONE, table.shape[1]))
        return None

    @property
    def kind(self) -> KernelKind:
        return "grouped_matmul"

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        sizes = {axis.name: size.full for axis, size in self.region.sizes.items()}
        groups, itemsize = self._stack.shape[0].full, self._stack.dtype.itemsize
        # Routed drafts are checked against every expert's products, which is too slow at the whole depth.
        return blocks.for_groups(sizes, groups, len(self.products), itemsize, 0 if self.is_routed else vmem_mib)

    def write(self, name: str, knob_prefix: str) -> str:
        return GroupedWriter(self).write(name, knob_prefix, for_cpu=False)

    def write_for_cpu(self, name: str, knob_prefix: str) -> str:
        return self.write(name, knob_prefix)


def fuse_grouped(graph: Graph, input_names: Mapping[Node, str]) -> list[GroupedKernel]:
    """Put a kernel into `graph` around each of its grouped products."""
    for node in filter(_is_ragged_dot, graph.nodes()):
        left, stack, sizes = _ragged_operands(node)
        graph.replace({node: grouped_product(left, stack, sizes, node.dtype, node.params["precision"])})
    kernels = []
    while anchor := next((node for node in graph.nodes() if is_product(node) and "groups" in node.params), None):
        kernels.append(GroupedKernel(Region(graph, anchor, whole_rows=False), input_names))
        graph.replace(kernels[-1].replacements())
    for loop in find_group_loops(graph):
        if can_be_grouped(loop.left, loop.right):
            kernels += _fuse_loop(graph, loop)
    return kernels


def _is_ragged_dot(node: Node) -> bool:
    if node.op != "ragged_dot_general":
        return False
    if node.params["ragged_dot_dimension_numbers"] not in (_ROWS_BY_MATRICES, _ROWS_BY_TRANSPOSES):
        return False
    left, stack, _ = _ragged_operands(node)
    is_plain = len(node.shape) == 2 and node.params["group_offset"] is None
    return is_plain and kind_of(node) is ValueKind.FLOAT and can_be_grouped(left, stack)


def _ragged_operands(node: Node) -> tuple[Node, Node, Node]:
    """Return a `ragged_dot`'s rows, its matrices as `[groups, k, n]`, and its groups' sizes."""
    left, stack, sizes = node.inputs
    is_transposed = node.params["ragged_dot_dimension_numbers"] == _ROWS_BY_TRANSPOSES
    return left, stack.transposed((0, 2, 1)) if is_transposed else stack, sizes


def _fuse_loop(graph: Graph, loop: GroupLoop) -> list[GroupedKernel]:
    """Choose between a kernel and the loop at run time, since only the data say if its windows are such groups."""
    is_regular, sizes = loop.groups()
    operands = list(dict.fromkeys([*loop.operands, sizes]))
    inputs = {operand: Node("input", [], operand.shape, operand.dtype) for operand in operands}
    product = grouped_product(inputs[loop.left], inputs[loop.right], inputs[sizes], loop.result.dtype, loop.precision)
    branches = tuple(Graph(list(inputs.values()), [output]) for output in (loop.copy(inputs), product))
    choice = Node("cond", [is_regular, *operands], params={"branches": branches, "results": 1})
    graph.replace({loop.result: Node("result", [choice], loop.result.shape, loop.result.dtype, {"index": 0})})
    return fuse_grouped(branches[1], {})
