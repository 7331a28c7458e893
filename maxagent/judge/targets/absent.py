"""Chips that are not there: lowering or a real compiler, then the interpreter."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.judge.correctness.interpreted_check import InterpretedCheck
from maxagent.judge.correctness.reference_outputs import Checked
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.submission import Submission
from maxagent.judge.targets import libtpu as libtpu
from maxagent.judge.targets.base import Assessment, CheckOptions, Target
from maxagent.kernels.hardware import HARDWARE_VARIABLE, Ceilings, Chip


class AbsentChip(Target):
    _platform_name: str
    _method: str

    def __init__(self, name: str, chip: Chip) -> None:
        self.name, self.backend, self._chip = name, chip.backend, chip
        self.platform = Platform(name=self._platform_name, chip=chip)
        each = f"{chip.devices} devices of " if chip.devices > 1 else ""
        self.description = f"{each}{chip.tflops['bfloat16']:g} TFLOP/s, {chip.memory_gb_per_s:g} GB/s; {self._method}"

    def missing(self) -> str | None:
        return None

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        return self._chip.ceilings(task.dtype)

    def examine(self, submission: Submission, request: CheckOptions) -> tuple[Assessment, Checked]:
        assessment, task = Assessment(**self._assess(submission)), submission.task
        if not request.checks:
            return assessment, Checked()
        roofline = self._chip.ceilings(task.dtype).seconds(task.flops, task.least_bytes)
        beats_roofline = assessment.seconds is not None and assessment.seconds < roofline
        check = InterpretedCheck(submission, request.oracle, assessment, request.full_shape_seconds)
        return assessment, check.run(request.full_shape, beats_roofline=beats_roofline)

    @abstractmethod
    def _assess(self, submission: Submission) -> dict[str, Any]:
        """The fields of an `Assessment` of the program at its full shape."""


class LoweredGpu(AbsentChip):
    evidence, basis = None, "lowered"
    _platform_name, _method = "cuda", "lowered and interpreted; a time needs the device"

    def _assess(self, submission: Submission) -> dict[str, Any]:
        return dict(submission.run("on_gpu:assess", program=str(submission.program(0)))[0])


class LoweredTpu(AbsentChip):
    evidence, basis = "estimated", "lowered"
    _platform_name, _method = "tpu", "lowered by JAX, and not compiled"

    def _assess(self, submission: Submission) -> dict[str, Any]:
        return dict(submission.run("on_tpu:assess_lowered", program=str(submission.program(0)))[0])


class CompiledTpu(AbsentChip):
    evidence, basis = "estimated", "compiled"
    _platform_name, _method = "tpu", "compiled by libtpu"

    def _assess(self, submission: Submission) -> dict[str, Any]:
        options = {"environment": libtpu.ENVIRONMENT}
        report, _ = submission.run("on_tpu:assess_compiled", options=options, program=str(submission.program(0)))
        if libtpu.BAD_TOPOLOGY in report:
            raise InputError(
                f"libtpu cannot use the topology of {self.name} ({report[libtpu.BAD_TOPOLOGY]}). "
                f"Fix it in the file that {HARDWARE_VARIABLE} names, or upgrade libtpu."
            )
        return dict(report)
