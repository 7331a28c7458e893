"""AMD's GPUs, whose kernels are in FlyDSL: compiled and interpreted when absent, and also run when present."""

import importlib.util
from pathlib import Path

from maxagent.errors import InputError
from maxagent.evidence import Basis
from maxagent.judge import entries
from maxagent.judge.cache import VerdictCache
from maxagent.judge.checks.flydsl import FlydslCheck
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.checks.reference_outputs import Coverage
from maxagent.judge.children import ChildRunner
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.flydsl_submission import FlydslSubmission, device_libraries, trace_flydsl_kernel
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.result import CheckResult, Rejected
from maxagent.judge.protocol.task import Task
from maxagent.judge.scoring import Baseline
from maxagent.judge.submission import Submission
from maxagent.judge.targets.absent import AbsentChip
from maxagent.judge.targets.base import Examination, Target
from maxagent.judge.targets.device import Accelerator
from maxagent.kernels.hardware import AmdChip
from maxagent.kernels.workload import Workload


class _Amd(Target):
    """What holds for an AMD GPU whether it is present or not. The reference is in JAX, so it is no kernel here."""

    language = "FlyDSL"
    libraries: Path  # The folder of ROCm's device libraries.
    _chip: AmdChip

    def missing(self) -> str | None:
        if importlib.util.find_spec("flydsl"):
            return None
        return "FlyDSL is not installed; install maxagent's `rocm` extra"

    def require_support(self, workload: Workload) -> None:
        if workload.grad:
            raise InputError(
                f"--grad needs JAX kernels, and {self.name} takes FlyDSL. Make the backward pass a workload."
            )

    def submit(self, source: str, runner: ChildRunner, task: Task, *, will_check: bool) -> Submission:
        return trace_flydsl_kernel(source, runner, task, self.platform, self.libraries)

    def kernel_of_zeros(self, workload: Workload) -> None:
        return None

    def without_device(self, at_most: Basis = "compiled") -> Target:
        return AbsentAmd(self.name, self._chip)

    @property
    def is_detectable(self) -> bool:
        return bool(self._chip.pci_device)


class AbsentAmd(_Amd, AbsentChip):
    """An absent GPU. FlyDSL compiles a kernel for it, a model estimates its time, and our interpreter checks it."""

    evidence = "estimated"

    def __init__(self, name: str, chip: AmdChip) -> None:
        super().__init__(name, "rocm", chip, f"FlyDSL, compiled for {chip.architecture}")
        self._chip = chip
        self.libraries = device_libraries()

    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        assert isinstance(submission, FlydslSubmission)
        reply = submission.assess()
        assessment = reply.assessment
        assessment.seconds = max(assessment.seconds or 0, self._roofline_seconds(submission.task))
        if not options.checks_outputs:
            return Examination(assessment, Coverage())
        return Examination(assessment, FlydslCheck(submission, oracle, options, reply.survey).run())

    def estimate_baseline(self, oracle: Oracle, cache: VerdictCache) -> Baseline:
        return Baseline(None, ["XLA's time cannot be estimated for this target, so there is no speed-up."])

    def would_repeat_times(self, result: CheckResult) -> bool:
        return True


class PresentAmd(_Amd, Accelerator):
    """A GPU of this machine, on which FlyDSL's kernels run in the buffers of JAX's ROCm plugin."""

    _measure_entry = entries.measure_flydsl
    _time_pair_entry = entries.time_flydsl_pair

    def __init__(self, name: str, chip: AmdChip) -> None:
        super().__init__(name, "rocm", chip)
        self._chip = chip
        self.libraries = device_libraries()

    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        try:
            estimate = self._screen(submission, oracle)
            measured, coverage = super().examine(submission, oracle, options)
        except Rejected as rejected:
            lacks_libraries = rejected.diagnosis.get("rule") == "miscompile" and not self.libraries.is_dir()
            if not lacks_libraries:
                raise
            reason = f"it needs ROCm's device libraries, which this machine lacks ({rejected.reason})"
            raise Rejected("unverified", reason, **rejected.diagnosis) from None
        facts: KernelDiagnosis = {**estimate.diagnosis, "estimated_ms": 1e3 * (estimate.seconds or 0)}
        return Examination(measured.model_copy(update={"diagnosis": facts}), coverage)

    def time_in_turns(self, submission: Submission, rival: Submission, oracle: Oracle) -> PairedTiming | None:
        self._screen(rival, oracle)
        return super().time_in_turns(submission, rival, oracle)

    def _screen(self, submission: Submission, oracle: Oracle) -> Assessment:
        """Assess a kernel as if the GPU were absent, which rejects any operation that our interpreter does not know.

        A device's child is not confined, so it gets no program that has not passed here.
        """
        return self.without_device().examine(submission, oracle, CheckOptions(checks_outputs=False)).assessment
