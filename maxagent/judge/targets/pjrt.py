"""Any other device for which JAX has a PJRT plugin, as the target `pjrt:PLATFORM`."""

from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.protocol.replies import Drafts
from maxagent.judge.targets.device import Accelerator

_GPU_PLATFORMS = "cuda", "rocm"


class PjrtPlugin(Accelerator):
    """An accelerator that is not in the hardware table, and of which only JAX's name for its platform is known."""

    def __init__(self, platform_name: str) -> None:
        super().__init__(f"pjrt:{platform_name}", platform_name)

    def draft_kernels(self, oracle: Oracle) -> Drafts:
        if self.platform.name in _GPU_PLATFORMS:
            return Drafts(reason="the drafter writes kernels only for the GPUs in the hardware table")
        return super().draft_kernels(oracle)
