"""What differs between the machines that drafts are written for: what a kernel takes in, its knobs and its text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from maxagent.kernels.worker.drafter import helpers
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.convolution import runtime
from maxagent.kernels.worker.drafter.convolution.planning import fuse_convolutions
from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.grouped import fuse_grouped
from maxagent.kernels.worker.drafter.linear_attention.planning import fuse_linear_attention
from maxagent.kernels.worker.drafter.paged import runtime as paged_runtime
from maxagent.kernels.worker.drafter.paged.kernel import fuse_paged
from maxagent.kernels.worker.drafter.planning import fuse, product_anchors
from maxagent.kernels.worker.drafter.recurrence.planning import fuse_recurrences
from maxagent.kernels.worker.drafter.routing import route
from maxagent.kernels.worker.drafter.trainable import runtime as trainable_runtime
from maxagent.kernels.worker.drafter.trainable.kernel import fuse_trainable


class Backend(ABC):
    """One way to write a graph's kernels. The plain JAX around them is the same for all."""

    helper_modules: tuple[ModuleType, ...] = (helpers,)  # A draft gets a copy of each of their functions that it calls.
    vmem_mib: int | None = None  # The limit that its kernels ask for.
    limits = ""  # What else may be the reason, if no kernel can be drafted.

    def rewrites(self) -> dict[str, Callable[[Graph], bool]]:
        """Return the rewrites that only this kind of machine gains from, by the words that end their summaries."""
        return {}

    @abstractmethod
    def fuse(self, graph: Graph, input_names: Mapping[Node, str], *, whole_rows: bool) -> Sequence[BaseKernel]:
        """Put kernels into `graph`. `whole_rows` asks for the bolder of two ways, if there are two."""

    def fuse_trainable(self, graph: Graph, input_names: Mapping[Node, str]) -> Sequence[BaseKernel]:
        """Put into `graph` only such kernels as have a backward pass of their own."""
        return []

    @abstractmethod
    def knobs(self, kernel: Any) -> dict[str, Choices]:
        """Return the knobs of a kernel that `fuse` made. Those that its text does not mention are dropped."""

    @abstractmethod
    def write(self, kernel: Any, name: str, knob_prefix: str) -> str:
        """Write the function that calls a kernel, with the kernel inside it."""


class _Pallas(Backend):
    """Kernels in Pallas's form for TPUs, which may use `vmem_mib` of VMEM."""

    helper_modules = (helpers, runtime, paged_runtime, trainable_runtime)
    vmem_mib: int

    def __init__(self, vmem_mib: int) -> None:
        self.vmem_mib = vmem_mib

    def rewrites(self) -> dict[str, Callable[[Graph], bool]]:
        return {"routed": route}

    def fuse(self, graph: Graph, input_names: Mapping[Node, str], *, whole_rows: bool) -> Sequence[BaseKernel]:
        kernels = self._fuse_special(graph, input_names, bold=whole_rows)
        needs_others = product_anchors(graph) or not kernels
        return [*kernels, *(fuse(graph, input_names, whole_rows=whole_rows) if needs_others else [])]

    def fuse_trainable(self, graph: Graph, input_names: Mapping[Node, str]) -> Sequence[BaseKernel]:
        return fuse_trainable(graph, input_names)

    @abstractmethod
    def _fuse_special(self, graph: Graph, input_names: Mapping[Node, str], *, bold: bool) -> Sequence[BaseKernel]:
        """Put in the kernels that come before those for plain products and rows."""


class Tpu(_Pallas):
    """Pallas for a TPU."""

    def _fuse_special(self, graph: Graph, input_names: Mapping[Node, str], *, bold: bool) -> Sequence[BaseKernel]:
        kernels: list[BaseKernel] = [*fuse_grouped(graph, input_names), *fuse_paged(graph)]
        if bold:
            kernels += fuse_recurrences(graph, input_names, self.vmem_mib)
        kernels += fuse_linear_attention(graph, input_names, self.vmem_mib, bold=bold)
        if bold or not product_anchors(graph):  # Beside products, the less bold draft leaves convolutions to XLA.
            kernels += fuse_convolutions(graph, input_names, self.vmem_mib)
        return kernels

    def knobs(self, kernel: BaseKernel) -> dict[str, Choices]:
        return kernel.knobs(self.vmem_mib)

    def write(self, kernel: BaseKernel, name: str, knob_prefix: str) -> str:
        return kernel.write(name, knob_prefix)


class Cpu(_Pallas):
    """A TPU's kernels, which Pallas interprets on a CPU. Only attention has a form of its own."""

    def _fuse_special(self, graph: Graph, input_names: Mapping[Node, str], *, bold: bool) -> Sequence[BaseKernel]:
        return fuse_grouped(graph, input_names)  # XLA loops, convolves and gathers much faster than the interpreter.

    def knobs(self, kernel: BaseKernel) -> dict[str, Choices]:
        return kernel.knobs(vmem_mib=0)  # It has none in which an operand could stay.

    def write(self, kernel: BaseKernel, name: str, knob_prefix: str) -> str:
        return kernel.write_for_cpu(name, knob_prefix)
