"""Google's TPUs: lowered by JAX alone, compiled by libtpu, or run on the chip."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evidence import Basis
from maxagent.judge import entries
from maxagent.judge.cache import VerdictCache
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.children import ChildRunner
from maxagent.judge.locks import compute_once
from maxagent.judge.protocol.replies import Assessment, UnusableTopology
from maxagent.judge.protocol.result import CheckResult, Rejected
from maxagent.judge.protocol.task import Task
from maxagent.judge.scoring import Baseline
from maxagent.judge.submission import Submission
from maxagent.judge.targets import libtpu
from maxagent.judge.targets.absent import AbsentChip
from maxagent.judge.targets.base import Examination, Target
from maxagent.judge.targets.device import Accelerator
from maxagent.kernels.hardware import HARDWARE_VARIABLE, TpuChip

_BASELINE_TIMEOUT = 600


def absent_tpu(name: str, chip: TpuChip, at_most: Basis = "compiled") -> Target:
    """The target for a TPU that is not here. It compiles if libtpu is installed, unless `at_most` is "lowered"."""
    if at_most == "compiled" and libtpu.is_installed():
        return CompiledTpu(name, chip)
    return LoweredTpu(name, chip)


class _Tpu(Target):
    """What holds for a TPU whether it is present or not."""

    _chip: TpuChip

    def without_device(self, at_most: Basis = "compiled") -> Target:
        return absent_tpu(self.name, self._chip, at_most)

    @property
    def is_detectable(self) -> bool:
        return bool(self._chip.pci_device)

    def basis_on_cluster(self, pool: sandbox.Pool) -> Basis:
        # A cluster may have no workers yet, and then this machine speaks for them.
        has_libtpu = pool.on_each_node(libtpu.is_installed) or [libtpu.is_installed()]
        return "compiled" if all(has_libtpu) else "lowered"


class _AbsentTpu(_Tpu, AbsentChip):
    """A TPU that is not here. A model estimates a kernel's time, and Pallas's interpreter checks its outputs."""

    evidence = "estimated"

    def __init__(self, name: str, chip: TpuChip, method: str) -> None:
        super().__init__(name, "tpu", chip, method)
        self._chip = chip

    @abstractmethod
    def _assess(self, submission: Submission) -> Assessment:
        """Estimate the time of the full shape's program. Raises `Rejected` if the chip could not run it."""

    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        return self._check_in_pallas_interpreter(submission, oracle, options, self._assess(submission))

    def estimate_baseline(self, oracle: Oracle, cache: VerdictCache) -> Baseline:
        def find_or_estimate(scratch: Path) -> Baseline:
            return cache.find_baseline() or self._assess_reference(oracle.task, cache, scratch)

        return compute_once(oracle.folder / "baseline", Baseline, find_or_estimate)

    def would_repeat_times(self, result: CheckResult) -> bool:
        return result.baseline_ms is not None  # The baseline's estimate may have failed by accident.

    def _assess_reference(self, task: Task, cache: VerdictCache, scratch: Path) -> Baseline:
        """The reference's program takes the same path as a candidate's."""
        reference = Submission(ChildRunner(scratch, _BASELINE_TIMEOUT), task, self.platform, task.folder)
        try:
            assessment = self._assess(reference)
        except Rejected as rejected:
            return Baseline(None, [f"The reference has no time on this target: {rejected.reason}."])
        notes = [f"The baseline's time is a lower bound: {spot}." for spot in assessment.blind_spots]
        baseline = Baseline(assessment.seconds, notes)
        cache.keep_baseline(baseline)
        return baseline


class LoweredTpu(_AbsentTpu):
    """An absent TPU without libtpu. JAX lowers a kernel, and our rules stand in for the chip's compiler."""

    basis = "lowered"

    def __init__(self, name: str, chip: TpuChip) -> None:
        super().__init__(name, chip, "lowered by JAX, and not compiled")

    def _assess(self, submission: Submission) -> Assessment:
        return submission.run(entries.lower_for_tpu, submission.assess_request).reply


class CompiledTpu(_AbsentTpu):
    """An absent TPU for which libtpu compiles."""

    def __init__(self, name: str, chip: TpuChip) -> None:
        super().__init__(name, chip, "compiled by libtpu")

    def confined_environment(self) -> Mapping[str, str]:
        return libtpu.ENVIRONMENT

    def _assess(self, submission: Submission) -> Assessment:
        reply = submission.run(entries.compile_for_tpu, submission.assess_request, environment=libtpu.ENVIRONMENT).reply
        if isinstance(reply, UnusableTopology):
            raise InputError(
                f"libtpu cannot use the topology of {self.name} ({reply.problem}). "
                f"Fix it in the file that {HARDWARE_VARIABLE} names, or upgrade libtpu."
            )
        return reply


class PresentTpu(_Tpu, Accelerator):
    """A TPU of this machine, which libtpu drives."""

    def __init__(self, name: str, chip: TpuChip) -> None:
        super().__init__(name, "tpu", chip)
        self._chip = chip
