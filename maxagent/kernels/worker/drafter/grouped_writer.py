"""Writing the text of a kernel around grouped products. Its arithmetic is that of any other matmul."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from maxagent.kernels.worker.drafter.kernel_writer import KernelWriter, Spans
from maxagent.kernels.worker.drafter.tiles import Tile, last_two_axes
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, Axis, Labels
from maxagent.kernels.worker.drafter.writing import as_tuple, tidy

if TYPE_CHECKING:
    from maxagent.kernels.worker.drafter.grouped import GroupedKernel

_GROUP = Axis("groups")
# For each axis, a block's length and its index.
_CUTS = {
    _GROUP: ("None", "jnp.minimum(group[visit], groups - 1)"),
    ROWS: ("block_m", "block[visit]"),
    COLUMNS: ("block_n", "j"),
    DEPTH: ("block_k", "step"),
    None: ("1", "0"),
}


class GroupedWriter(KernelWriter):
    """Its grid goes over visits, each of which names a block of rows and a group."""

    _kernel: "GroupedKernel"

    def _operand_axes(self, load: Tile) -> Labels:
        if load not in self._kernel.stacks:
            return last_two_axes(load)
        return _GROUP, *(None if axis == ROWS else axis for axis in last_two_axes(load))

    def _block_spec(self, axes: Labels, *, is_right: bool) -> str:
        lengths, indices = zip(*(_CUTS[axis] for axis in axes), strict=True)
        return f"{as_tuple(lengths)}, lambda j, visit, step, group, block, *_: {as_tuple(indices)}"

    def _blockwise_code(self) -> dict[str, Any]:
        kernel = self._kernel
        return super()._blockwise_code() | {"is_routed": kernel.is_routed, "has_fixed_grid": kernel.has_fixed_grid}

    def _stores(self, spans: Spans, given: Mapping[Tile, str]) -> list[str]:
        lines, results = self._compute(self._region.output_tiles(), spans, given=given)
        for output, text in zip(self._output_names, results, strict=True):
            lines.append(tidy(f"store_unless(is_earlier, {output}_ref, rows, {text})"))
        return lines

    def _leaf(self, tile: Tile, *, spans: Spans, keep_dtype: bool) -> str:
        return super()._leaf(tile, spans={} if tile in self._kernel.stacks else spans, keep_dtype=keep_dtype)
