"""A linear attention as a call of a kernel: one that walks the keys, or one that carries a state."""

import math
from collections.abc import Mapping, Sequence

from maxagent.kernels.worker.drafter import blocks
from maxagent.kernels.worker.drafter.fusion import Region
from maxagent.kernels.worker.drafter.graph import Node, ancestors
from maxagent.kernels.worker.drafter.kernel import Kernel, KernelKind, as_passed
from maxagent.kernels.worker.drafter.linear_attention.chunks import Chunks
from maxagent.kernels.worker.drafter.linear_attention.reading import LinearAttention
from maxagent.kernels.worker.drafter.linear_attention.writer import ChunkedWriter, StreamedWriter
from maxagent.kernels.worker.drafter.tiles import Tile
from maxagent.kernels.worker.drafter.views import ROWS

_LANES, _SUBLANES = 128, 8


class StreamedKernel(Kernel):
    """A block of queries walks over the visible blocks of its keys, which are all in VMEM."""

    def __init__(self, region: Region, input_names: Mapping[Node, str], form: LinearAttention) -> None:
        super().__init__(region, input_names)
        self._form = form

    @property
    def kind(self) -> KernelKind:
        return "linear_attention"

    @property
    def summary(self) -> str:
        return "linear attention"

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        sizes = {axis.name: size.full for axis, size in self.region.sizes.items()}
        return blocks.for_attention(sizes, can_skip=False)  # It always skips, so there is no knob for that.

    def least_vmem_bytes(self) -> int:
        """Return what two copies of each operand take, with the shortest block of queries."""
        total = 0
        for node, load in zip(self.call.inputs, self.loads, strict=True):
            lengths = sorted(_LANES if axis == ROWS else self.region.sizes[axis].full for axis in load.axes)
            padded = max(math.prod(lengths), max(lengths, default=1) * (_LANES if len(lengths) > 1 else _SUBLANES))
            total += 2 * padded * node.dtype.itemsize
        return total

    def write(self, name: str, knob_prefix: str) -> str:
        return StreamedWriter(self, self._form).write(name, knob_prefix, for_cpu=False)


class ChunkedKernel(Kernel):
    """A chunk of queries meets its own keys, and a state that stands for the earlier ones."""

    def __init__(self, region: Region, input_names: Mapping[Node, str], form: LinearAttention, chunks: Chunks) -> None:
        super().__init__(region, input_names)
        self._form, self._chunks = form, chunks

        # A column of numbers takes 128 times its size, so the decays transpose the row that they read anyway.
        def sources(tile: Tile) -> Sequence[Tile]:
            return () if tile is form.weighted or tile in form.sums else tile.inputs

        scales = [tile for _, tile in (*form.normalisers, *chunks.per_query)]
        outside_decays = ancestors([form.product, *scales, *region.output_tiles()], sources)
        self.loads = [load for load in self.loads if load not in chunks.levels or load in outside_decays]
        self.call.inputs = list(map(as_passed, self.loads))

    @property
    def kind(self) -> KernelKind:
        return "chunked_attention"

    @property
    def summary(self) -> str:
        return "linear attention in chunks"

    def knobs(self, vmem_mib: int) -> dict[str, blocks.Choices]:
        return blocks.for_chunks({axis.name: size.full for axis, size in self.region.sizes.items()})

    def write(self, name: str, knob_prefix: str) -> str:
        return ChunkedWriter(self, self._form, self._chunks).write(name, knob_prefix, for_cpu=False)
