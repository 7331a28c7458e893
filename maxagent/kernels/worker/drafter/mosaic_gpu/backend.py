"""Choosing the regions that Mosaic GPU's kernels can compute."""

import contextlib
import math
from collections.abc import Callable, Mapping

from maxagent.kernels.worker.drafter import helpers as shared_helpers
from maxagent.kernels.worker.drafter import planning
from maxagent.kernels.worker.drafter.backends import Backend
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.fusion import Abilities, DoesNotFit, Region
from maxagent.kernels.worker.drafter.graph import Graph, Node, ancestors
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.mosaic_gpu import helpers
from maxagent.kernels.worker.drafter.mosaic_gpu.blocks import knobs_of
from maxagent.kernels.worker.drafter.mosaic_gpu.operations import is_lowered
from maxagent.kernels.worker.drafter.mosaic_gpu.splitting import split_contractions
from maxagent.kernels.worker.drafter.mosaic_gpu.writer import write_gpu_kernel
from maxagent.kernels.worker.drafter.operations import REDUCTIONS
from maxagent.kernels.worker.drafter.views import ROWS

# The tensor cores read their factors from shared memory, as TMA brought them.
_ABILITIES = Abilities(holds=is_lowered, computes_factors=False)
_LONGEST_OUTER_GRID_AXIS = 65535  # CUDA's limit, on every axis but the last.
_FEWEST_ROWS_PER_BLOCK = 64


class MosaicGpu(Backend):
    """Mosaic GPU for Hopper: matmuls with elementwise epilogues, flash attention, and passes over rows."""

    helper_modules = shared_helpers, helpers
    limits = "only such as drafts for GPUs leave to XLA, as they do a float32 product at the highest precision"

    def rewrites(self) -> dict[str, Callable[[Graph], bool]]:
        return {"with split contractions": split_contractions}

    def fuse(self, graph: Graph, input_names: Mapping[Node, str], *, whole_rows: bool) -> list[Kernel]:
        if not whole_rows:
            return []  # There is one way, in which each kernel is as bold as it can be.

        def kernel_at(anchor: Node) -> Kernel:
            with contextlib.suppress(DoesNotFit):
                return _kernel_at(graph, anchor, input_names, whole_rows=True)
            return _kernel_at(graph, anchor, input_names, whole_rows=False)

        kernels = planning.fuse_around(graph, planning.product_anchors(graph), kernel_at)
        return kernels or planning.fuse_around(graph, planning.rowwise_anchors(graph), kernel_at)

    def knobs(self, kernel: Kernel) -> dict[str, Choices]:
        return knobs_of(kernel)

    def write(self, kernel: Kernel, name: str, knob_prefix: str) -> str:
        return write_gpu_kernel(kernel, name, knob_prefix)


def _kernel_at(graph: Graph, anchor: Node, input_names: Mapping[Node, str], *, whole_rows: bool) -> Kernel:
    kernel = Kernel(Region(graph, anchor, whole_rows=whole_rows, abilities=_ABILITIES), input_names)
    computes_something = any(tile.op != "load" for tile in kernel.region.tiles())
    if not (computes_something and kernel.loads and _suits_tensor_cores(kernel) and _grid_fits(kernel)):
        raise DoesNotFit
    knobs_of(kernel)  # It raises if no blocks fit.
    return kernel


def _suits_tensor_cores(kernel: Kernel) -> bool:
    """Whether the templates can multiply as the kernel does. They never hold a product's whole rows."""
    if attention := kernel.attention:
        epilogue = ancestors(
            kernel.region.output_tiles(), lambda tile: () if tile is attention.weighted else tile.inputs
        )
        is_exact = attention.product.detail.is_exact or attention.weighted.detail.is_exact
        return not is_exact and not any(tile.op in REDUCTIONS for tile in epilogue)
    if not kernel.products:
        return not kernel.multiplies_again
    is_exact = any(product.detail.is_exact for product in kernel.products)
    has_one_dtype = len({product.detail.dtype for product in kernel.products}) == 1
    return has_one_dtype and not is_exact and not kernel.has_whole_rows


def _grid_fits(kernel: Kernel) -> bool:
    """Whether CUDA can launch the grid. Of more than three axes, Pallas merges all but the last two."""
    batches = [kernel.region.sizes[axis].full for axis in kernel.region.batches]
    has_column_axis = not kernel.has_whole_rows
    outer = [math.prod(batches)] if has_column_axis else [math.prod(batches[:-1]), *batches[-1:]]
    if kernel.kind == "matmul":
        outer.append(kernel.region.sizes[ROWS].full / _FEWEST_ROWS_PER_BLOCK)
    return all(length <= _LONGEST_OUTER_GRID_AXIS for length in outer)
