"""AMD's GPUs, whose kernels are in FlyDSL: compiled and interpreted when absent, and also run when present."""

import importlib.util
from pathlib import Path
from typing import Any

from maxagent.judge.children import ChildRunner
from maxagent.judge.correctness.flydsl_check import Check
from maxagent.judge.correctness.reference_outputs import Checked, Oracle
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.flydsl_submission import Launches, device_libraries
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import Assessment, CheckOptions, Target
from maxagent.judge.targets.device import Device
from maxagent.kernels.hardware import AmdChip, Ceilings


class AbsentAmd(Target):
    backend, takes_jax = "amd", False

    def __init__(self, name: str, chip: AmdChip) -> None:
        self.name, self._chip, self.platform, self.evidence = name, chip, Platform(name="rocm", chip=chip), "estimated"
        peaks = f"{chip.tflops['bfloat16']:g} TFLOP/s, {chip.memory_gb_per_s:g} GB/s"
        self.description = f"{peaks}; FlyDSL, compiled for {chip.architecture}"
        self.libraries = device_libraries()  # Found here, since Ray's workers get none of the user's variables.

    def missing(self) -> str | None:
        return (
            None if importlib.util.find_spec("flydsl") else "FlyDSL is not installed; install maxagent's `rocm` extra"
        )

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        return self._chip.ceilings(task.dtype)

    def submit(self, source: str, attempt: ChildRunner, task: Task, *, reduces: bool) -> Submission:
        return Launches.recorded(source, attempt, task, self.platform, self.libraries)

    def examine(self, submission: Submission, request: CheckOptions) -> tuple[Assessment, Checked]:
        assert isinstance(submission, Launches)
        report, task = submission.examine("assess", submission.program(0))[0], submission.task
        assessment = Assessment(**report["assessment"])
        roofline = self._chip.ceilings(task.dtype).seconds(task.flops, task.least_bytes)
        assessment.seconds = max(assessment.seconds or 0, roofline)
        return assessment, Check(
            submission, request, SurveySummary(**report["profile"])
        ).run() if request.checks else Checked()


class PresentAmd(Device):
    takes_jax = False

    def __init__(self, name: str, chip: AmdChip) -> None:
        super().__init__(name, "rocm", chip)
        self._absent = AbsentAmd(name, chip)

    def missing(self) -> str | None:
        return self._absent.missing()

    def submit(self, source: str, attempt: ChildRunner, task: Task, *, reduces: bool) -> Submission:
        return self._absent.submit(source, attempt, task, reduces=reduces)

    def examine(self, submission: Submission, request: CheckOptions) -> tuple[Assessment, Checked]:
        """A device's child is not confined, so it gets only a program all of whose operations the interpreter knows."""
        try:
            compiled = self._absent.examine(submission, CheckOptions(request.oracle, checks=False))[0]
            measured, checked = super().examine(submission, request)
        except Rejected as rejection:
            if rejection.diagnosis.get("rule") != "miscompile" or self._absent.libraries.is_dir():
                raise
            reason = f"it needs ROCm's device libraries, which this machine lacks ({rejection.reason})"
            raise Rejected("unverified", reason, **rejection.diagnosis) from None
        facts = {**compiled.diagnosis, "estimated_ms": 1e3 * (compiled.seconds or 0)}
        return measured.model_copy(update={"diagnosis": facts}), checked

    def time_in_turns(self, submission: Submission, rival: Submission, key: Oracle) -> PairedTiming | None:
        self._absent.examine(rival, CheckOptions(key, checks=False))  # As in `examine`.
        return super().time_in_turns(submission, rival, key)

    def child_options(self) -> dict[str, Any]:
        return super().child_options() | {"package": "maxagent.judge.worker.entries.flydsl_"}
