"""Grouped products, in which consecutive groups of rows each have their own matrix: `ragged_dot`, and loops like it."""

from typing import Any

import numpy as np
from jax import lax

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.fusion import kind_of
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.group_loops import GroupLoop, find_group_loops
from maxagent.kernels.worker.drafter.kernel_writer import template
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.tiles import ValueKind

_ROWS_BY_MATRICES = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])


class GroupedKernel(BaseKernel):
    """A call that multiplies `left[m, k]` by `right[groups, k, n]`. Rows that are in no group give zeros."""

    kind = "grouped_matmul"

    def __init__(self, left: Node, right: Node, sizes: Node, dtype: Any, precision: Any) -> None:
        self.call = Node("kernel", [left, right, sizes.converted(np.int32)], params={"results": 1})
        self._is_exact = left.dtype == np.float32 and precision not in (None, (lax.Precision.DEFAULT,) * 2)
        self.result = Node("result", [self.call], (left.shape[0], right.shape[2]), dtype, {"index": 0})

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        left, right, _ = self.call.inputs
        groups, depth, columns = (size.full for size in right.shape)
        sizes = {"m": left.shape[0].full, "k": depth, "n": columns}
        return blocks.for_groups(sizes, groups, left.dtype.itemsize, vmem_mib)

    def write(self, name: str, knob_prefix: str) -> str:
        dtype = dtype_name(self.result.dtype)
        return template("grouped").render(name=name, prefix=knob_prefix, dtype=dtype, is_exact=self._is_exact)


def fuse_grouped(graph: Graph) -> list[GroupedKernel]:
    """Put a kernel into `graph` for each of its grouped products."""
    kernels = []
    for node in filter(_is_ragged_dot, graph.nodes()):
        left, right, sizes = node.inputs
        kernels.append(GroupedKernel(left, right, sizes, node.dtype, node.params["precision"]))
        graph.replace({node: kernels[-1].result})
    for loop in find_group_loops(graph):
        kernels.append(_fuse_loop(graph, loop))
    return kernels


def _is_ragged_dot(node: Node) -> bool:
    if node.op != "ragged_dot_general" or node.params["ragged_dot_dimension_numbers"] != _ROWS_BY_MATRICES:
        return False
    left, right, _ = node.inputs
    has_one_float_type = left.dtype == right.dtype and kind_of(left) is kind_of(node) is ValueKind.FLOAT
    return has_one_float_type and len(node.shape) == 2 and node.params["group_offset"] is None


def _fuse_loop(graph: Graph, loop: GroupLoop) -> GroupedKernel:
    """Choose between a kernel and the loop at run time, since only the data say if its windows are such groups."""
    is_regular, sizes = loop.groups()
    operands = list(dict.fromkeys([*loop.operands, sizes]))
    inputs = {operand: Node("input", [], operand.shape, operand.dtype) for operand in operands}
    kernel = GroupedKernel(inputs[loop.left], inputs[loop.right], inputs[sizes], loop.result.dtype, loop.precision)
    branches = tuple(Graph(list(inputs.values()), [output]) for output in (loop.copy(inputs), kernel.result))
    choice = Node("cond", [is_regular, *operands], params={"branches": branches, "results": 1})
    graph.replace({loop.result: Node("result", [choice], loop.result.shape, loop.result.dtype, {"index": 0})})
    return kernel
