"""What every kind of kernel offers to the file that holds it."""

from abc import ABC, abstractmethod

from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.graph import Node


class BaseKernel(ABC):
    """A kernel, which writes its own Pallas. `call` is the node that stands for it in the graph."""

    call: Node

    @property
    @abstractmethod
    def kind(self) -> str:
        """What its function is named after."""

    @property
    def summary(self) -> str:
        """What a draft's summary calls it."""
        return self.kind

    def set_name(self, name: str) -> None:
        """Tell the graph what the kernel's function is called."""
        self.call.params |= {"name": name, "noun": f"{name}_out"}

    @abstractmethod
    def knobs(self, vmem_mib: int) -> dict[str, Choices]:
        """Return its knobs on a TPU. Those that its text does not mention are dropped."""

    @abstractmethod
    def write(self, name: str, knob_prefix: str) -> str:
        """Write the function that calls the kernel on a TPU, with the kernel inside it."""

    def write_for_cpu(self, name: str, knob_prefix: str) -> str:
        """Write it for Pallas's interpreter, which can run a TPU's form."""
        return self.write(name, knob_prefix)
