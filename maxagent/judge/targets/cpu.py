"""The CPU as a target. XLA compiles its Pallas kernels as plain JAX."""

from collections.abc import Mapping

from maxagent.judge.targets.device import Device


class Cpu(Device):
    """The processor of this machine, on which even a timing runs in a confined child."""

    default_dtype = "float32"
    _drives_device = False

    def __init__(self, name: str) -> None:
        super().__init__(name, "cpu")

    def confined_environment(self) -> Mapping[str, str]:
        return self.environment
