"""A region as a call of a kernel: the layout of its operands, its knobs, and the nodes that stand for it."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.attention import find_attention
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.kernel_writer import KernelWriter
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.running import Running
from maxagent.kernels.worker.drafter.sizes import ONE
from maxagent.kernels.worker.drafter.tiles import COLUMN_SUM, Operand, Tile, ValueKind, operand_axes
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis, Labels

# Each is the name of a template.
KernelKind = Literal["attention", "chunked_attention", "grouped_matmul", "linear_attention", "matmul", "rowwise"]


class Kernel(BaseKernel):
    """The interface of one region's kernel. `input_names` names the arrays that have names in the reference.

    Every array goes in and out with its batch axes first, and then exactly two more. With `running`, the region's
    reductions go block by block, and with `chain`, that second product does.
    """

    def __init__(
        self, region: Region, input_names: Mapping[Node, str], running: Running | None = None, chain: Tile | None = None
    ) -> None:
        tiles = region.tiles()
        self.region = region
        self.input_names = input_names
        self.loads = [tile for tile in tiles if tile.op == "load"]
        self.products = [tile for tile in tiles if tile.op == "product"]
        self.attention = find_attention(region) if self.products else None
        self.multiplies_again = any(tile.op == "second product" for tile in tiles)
        self.running = running
        self.chain = chain
        self.column_sums = [output for output in region.outputs if region.fused[output].tile.op == COLUMN_SUM]
        spans_rows = self.multiplies_again or any(tile.op in (*REDUCTIONS, COLUMN_SUM) for tile in tiles)
        self.has_whole_rows = spans_rows and not running and not chain
        self.call = Node("kernel", list(map(as_passed, self.loads)), params={"results": len(region.outputs)})

    @property
    def kind(self) -> KernelKind:
        if self.attention:
            return "attention"
        return "matmul" if self.products else "rowwise"

    @property
    def summary(self) -> str:
        if self.chain:
            return "chained matmuls"
        if self.running:
            return "matmul with running reductions"
        return "matmul over whole rows" if self.kind == "matmul" and self.has_whole_rows else self.kind

    def write(self, name: str, knob_prefix: str) -> str:
        return KernelWriter(self).write(name, knob_prefix, for_cpu=False)

    def write_for_cpu(self, name: str, knob_prefix: str) -> str:
        return KernelWriter(self).write(name, knob_prefix, for_cpu=True)

    def output_axes(self, output: Node) -> Labels:
        """Return the axes of an output as the kernel writes it."""
        labels = self.region.fused[output].labels
        last = next((axis for axis in (COLUMNS, WIDTH) if axis in labels), None)
        return (*self.region.batches, None if output in self.column_sums else ROWS, last)

    def replacements(self) -> dict[Node, Node]:
        """Return, for each of the region's outputs, the kernel's result in that output's layout."""
        return {output: self._result(index, output) for index, output in enumerate(self.region.outputs)}

    def _result(self, index: int, output: Node) -> Node:
        sizes, axes = self.region.sizes, self.output_axes(output)
        shape = tuple(sizes[axis] if axis else ONE for axis in axes)
        if output in self.column_sums:  # The kernel gives one for each batch, in float32.
            sums = Node("result", [self.call], shape, np.dtype(np.float32), {"index": index})
            total = Node("reduce_sum", [sums], shape[-1:], sums.dtype, {"axes": tuple(range(len(shape) - 1))})
            return total.reshaped(output.shape).converted(output.dtype)
        result = Node("result", [self.call], shape, output.dtype, {"index": index})
        if folded := self.region.folded:
            sizes, axes = sizes | folded, (*folded, axes[-1])
        wanted_order = [label for label in self.region.fused[output].labels if label]
        written_order = [axis for axis in axes if axis and axis in wanted_order]
        if written_order != wanted_order:
            result = result.reshaped([sizes[axis] for axis in written_order])
            result = result.transposed([written_order.index(axis) for axis in wanted_order])
        return result.reshaped(output.shape)

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        sizes = {axis.name: size.full for axis, size in self.region.sizes.items()}
        if self.attention:
            side = blocks.attention_block(self._vmem_bytes(sizes | {"m": blocks.LARGE_BLOCK}), vmem_mib)
            return blocks.for_attention(sizes, can_skip=self.attention.visible is not None, block=side)
        if self.products:
            knobs = blocks.for_matmul(sizes, len(self.products), whole_rows=self.has_whole_rows)
            if self.has_whole_rows:
                starts = blocks.WHOLE_ROW_STARTS
            else:
                starts = blocks.CHAIN_STARTS if self.chain else blocks.MATMUL_STARTS
            return blocks.with_first_that_fits(knobs, sizes, starts, self._vmem_bytes, vmem_mib)
        return blocks.for_rows(sizes, len(self.loads), whole_rows=self.has_whole_rows)

    def _vmem_bytes(self, block: Mapping[str, int]) -> int:
        """Estimate what blocks of these lengths take: two of each operand and output, any computed factor, and sums."""
        sizes = {axis.name: size.full for axis, size in self.region.sizes.items()}
        gathered = {**block, COLUMNS.name: sizes[COLUMNS.name]} if self.has_whole_rows else block

        def elements(axes: frozenset[Axis]) -> int:
            return math.prod((block if DEPTH in axes else gathered)[axis.name] for axis in axes)

        arrays = [(load.axes, node) for load, node in zip(self.loads, self.call.inputs, strict=True)]
        arrays += [(self.region.fused[output].tile.axes, output) for output in self.region.outputs]
        held = [factor for product in self.products for factor in product.inputs if factor.op != "load"]
        if self.has_whole_rows or block[DEPTH.name] < sizes[DEPTH.name]:
            held += self.products
        if self.chain:
            held.append(self.chain)
        buffers = sum(2 * node.dtype.itemsize * elements(axes) for axes, node in arrays)
        return int(buffers + sum(4 * elements(tile.axes) for tile in held))


def as_passed(load: Tile) -> Node:
    """Return an operand in the layout and the dtype in which the kernel takes it."""
    operand: Operand = load.detail
    node = operand.node
    sizes = {label: size for label, size in zip(operand.labels, node.shape, strict=True) if label}
    axes = operand_axes(load)
    stored_order, wanted_order = list(sizes), [axis for axis in axes if axis]
    if stored_order != wanted_order:
        node = node.reshaped(list(sizes.values())).transposed([stored_order.index(axis) for axis in wanted_order])
    node = node.reshaped([sizes[axis] if axis else ONE for axis in axes])

    # Mosaic reads no booleans, and only scalars of 32 bits.
    if load.kind is not ValueKind.FLOAT:
        return node.converted(np.int32)
    return node if load.axes else node.converted(np.float32)
