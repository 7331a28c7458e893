"""NVIDIA's GPUs. Only the card's driver compiles a kernel, so without the card there are no times."""

from maxagent.evidence import Basis
from maxagent.judge import entries
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.submission import Submission
from maxagent.judge.targets.absent import AbsentChip
from maxagent.judge.targets.base import Examination, Target
from maxagent.judge.targets.device import Accelerator
from maxagent.kernels.hardware import GpuChip


class _Nvidia(Target):
    """What holds for an NVIDIA GPU whether it is present or not."""

    _chip: GpuChip

    def without_device(self, at_most: Basis = "compiled") -> Target:
        return LoweredNvidia(self.name, self._chip)

    @property
    def is_detectable(self) -> bool:
        return True


class LoweredNvidia(_Nvidia, AbsentChip):
    """An absent GPU, for which JAX lowers a kernel and Pallas's interpreter checks it."""

    evidence = None
    basis = "lowered"

    def __init__(self, name: str, chip: GpuChip) -> None:
        super().__init__(name, "cuda", chip, "lowered and interpreted; a time needs the device")
        self._chip = chip

    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        assessment = submission.run(entries.lower_for_nvidia, submission.assess_request).reply
        return self._check_in_pallas_interpreter(submission, oracle, options, assessment)


class PresentNvidia(_Nvidia, Accelerator):
    """A GPU of this machine, which JAX's CUDA plugin drives."""

    def __init__(self, name: str, chip: GpuChip) -> None:
        super().__init__(name, "cuda", chip)
        self._chip = chip
