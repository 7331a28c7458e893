"""A loop as a call of a kernel: the layout of its operands, its blocks, and the nodes that stand for it."""

import math
from collections.abc import Mapping

import numpy as np

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.fusion import DoesNotFit
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.recurrence.axes import TIME
from maxagent.kernels.worker.drafter.recurrence.layout import LANES, SUBLANES, choose_layout
from maxagent.kernels.worker.drafter.recurrence.region import LoopRegion
from maxagent.kernels.worker.drafter.recurrence.writer import RecurrenceWriter
from maxagent.kernels.worker.drafter.sizes import ONE, Size
from maxagent.kernels.worker.drafter.terms import Term
from maxagent.kernels.worker.drafter.tiles import ValueKind
from maxagent.kernels.worker.drafter.views import Labels

_LARGEST_STATE = 2**17  # In elements of one block. The code grows with it, once for each unrolled step.


class RecurrenceKernel(BaseKernel):
    """The interface of one loop's kernel. Raises `DoesNotFit` if its state cannot be cut into blocks."""

    def __init__(self, region: LoopRegion, input_names: Mapping[Node, str]) -> None:
        self.region, self.input_names = region, input_names
        self.layout = layout = choose_layout(region.sizes, region.reduced)
        self.loads = [tile for tile in region.tiles() if tile.op == "load"]
        self.input_axes = [layout.passed(load.detail.labels) for load in self.loads]
        self.output_axes = [layout.passed(region.fused[output].labels) for output in region.outputs]

        # Along an axis that an output lacks, several steps of the grid would write the same block.
        lacking = {axis for axis in region.sizes for axes in self.output_axes if axis not in axes}
        self.whole_axes = (region.reduced | lacking) - {TIME}
        operands_give_all_sizes = region.sizes.keys() <= {axis for axes in self.input_axes for axis in axes}
        if self.whole_axes & set(layout.batches) or not operands_give_all_sizes:
            raise DoesNotFit
        has_rows_in_lanes = any(axes[-1] == layout.rows for axes in (*self.input_axes, *self.output_axes))
        self.most_rows = LANES if has_rows_in_lanes else 2 * SUBLANES
        if self._block_rows * self._block_columns(LANES) > _LARGEST_STATE:
            raise DoesNotFit

        operands = []
        for load, axes in zip(self.loads, self.input_axes, strict=True):
            operand = Term(load.detail.node, load.detail.labels).arranged(axes, self._shape(axes))
            operands.append(operand if load.kind is ValueKind.FLOAT else operand.converted(np.int32))
        self.call = Node("kernel", operands, params={"results": len(region.outputs)})

    @property
    def kind(self) -> str:
        return "recurrence"

    def write(self, name: str, knob_prefix: str) -> str:
        return RecurrenceWriter(self).write(name, knob_prefix)

    def replacements(self) -> dict[Node, Node]:
        """Return, for each of the region's outputs, the kernel's result in that output's layout."""
        replacements = {}
        for index, (output, axes) in enumerate(zip(self.region.outputs, self.output_axes, strict=True)):
            result = Node("result", [self.call], self._shape(axes), output.dtype, {"index": index})
            replacements[output] = Term(result, axes).arranged(self.region.fused[output].labels, output.shape)
        return replacements

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        sizes = {
            "t": self.region.sizes[TIME].full,
            "m": self._block_rows,
            "n": self.region.sizes[self.layout.columns].full,
        }
        return blocks.for_recurrence(sizes, self.bytes_per_step, vmem_mib)

    def bytes_per_step(self, most_columns: int) -> int:
        """Return the VMEM that each step of a block takes, in two buffers of every array that has time."""
        lengths = {self.layout.rows: self._block_rows, self.layout.columns: self._block_columns(most_columns)}
        total = 0
        for array, axes in zip(
            [*self.call.inputs, *self.region.outputs], self.input_axes + self.output_axes, strict=True
        ):
            if TIME in axes:
                *others, lanes = (lengths.get(axis, 1) if axis else 1 for axis in axes)
                total += 2 * array.dtype.itemsize * math.prod(others) * (lanes + -lanes % LANES)
        return total

    @property
    def _block_rows(self) -> int:
        rows = self.layout.rows
        length = int(self.region.sizes[rows].full) if rows else 1
        return length if rows in self.whole_axes else min(length, self.most_rows)

    def _block_columns(self, most: int) -> int:
        length = int(self.region.sizes[self.layout.columns].full)
        return length if self.layout.columns in self.whole_axes else min(length, most)

    def _shape(self, axes: Labels) -> tuple[Size, ...]:
        return tuple(self.region.sizes[axis] if axis else ONE for axis in axes)
