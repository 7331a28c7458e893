"""The drafter: from a reference's jaxpr to Pallas kernels, by rule.

1. `reading` merges traces at several shapes into one `Graph`, whose numbers are `Size`s that follow the inputs.
   For further drafts, `algebra`, `scales`, `picks` or `routing` rewrites the graph.
2. `planning` picks anchors, such as matrix products, and `fusion` grows a `Region` of `Tile`s around each.
3. `kernel` puts a call in the place of each region, and `kernel_writer` writes its text from a template.
4. `plain` writes the rest of the graph as plain JAX, and `file` puts the pieces together.

Convolutions have regions and kernels of their own, in `convolution`.
So do loops over time, in `recurrence`, and `linear_attention` has kernels for attention without a softmax.
Attention over the pages of a cache is in `paged`.
For gradients, `residuals` splits a graph into two passes, and `trainable` has attention with its own backward kernel.

A `Backend` decides steps 2 and 3 for its kind of machine. FlyDSL has no plain JAX, so `amd` has steps of its own.
"""

from maxagent.kernels.worker.drafter.backends import Backend, Cpu, Tpu
from maxagent.kernels.worker.drafter.file import KernelDraft, TracedReference, draft
from maxagent.kernels.worker.drafter.function_body import write_function_body
from maxagent.kernels.worker.drafter.graph import CannotDraft
from maxagent.kernels.worker.drafter.mosaic_gpu.backend import MosaicGpu
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained, formula
from maxagent.kernels.worker.drafter.writing import Names, as_tuple

__all__ = [
    "Backend",
    "CannotDraft",
    "Cpu",
    "KernelDraft",
    "MosaicGpu",
    "Names",
    "Size",
    "Tpu",
    "TracedReference",
    "Unexplained",
    "as_tuple",
    "draft",
    "formula",
    "write_function_body",
]
