"""Chips that are not there: the real compiler or lowering, then the interpreter."""

import importlib.util
from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge.answers import Checked
from maxagent.judge.interpreted_check import InterpretedCheck
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import BAD_TOPOLOGY, Assessment, Request, Target
from maxagent.judge.task import Platform, Task
from maxagent.judge.timing.tpu_schedule import DUMP_FLAGS
from maxagent.kernels.hardware import HARDWARE_VARIABLE, Ceilings, Chip

LIBTPU_SETTINGS = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-1",  # Only quiets start-up; the topology decides the chip.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": ".",
    "LIBTPU_INIT_ARGS": DUMP_FLAGS,
}


class AbsentChip(Target):
    def __init__(self, name: str, chip: Chip) -> None:
        self.name, self.backend, self._chip = name, chip.backend, chip
        self._is_tpu = chip.backend == "tpu"
        self.platform = Platform(name="tpu" if self._is_tpu else "cuda", chip=chip)
        self.evidence = "estimated" if self._is_tpu else None
        how = "compiled by libtpu" if self._is_tpu else "lowered and interpreted; a time needs the device"
        each = f"{chip.devices} devices of " * (chip.devices > 1)
        self.description = f"{each}{chip.tflops['bfloat16']:g} TFLOP/s, {chip.memory_gb_per_s:g} GB/s; {how}"

    def missing(self) -> str | None:
        if self._is_tpu and importlib.util.find_spec("libtpu") is None:
            return "libtpu is not installed; install maxagent's `tpu` extra, or run `pip install 'jax[tpu]'`"
        return None

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        return self._chip.ceilings(task.dtype)

    def examine(self, submission: Submission, request: Request) -> tuple[Assessment, Checked]:
        entry, settings = ("on_tpu:assess", LIBTPU_SETTINGS) if self._is_tpu else ("on_gpu:assess", {})
        report, _ = submission.run(entry, options={"environment": settings}, program=str(submission.program(0)))
        if BAD_TOPOLOGY in report:
            raise InputError(
                f"libtpu cannot use the topology of {self.name} ({report[BAD_TOPOLOGY]}). "
                f"Fix it in the file that {HARDWARE_VARIABLE} names, or upgrade libtpu."
            )
        assessment, task = Assessment(**report), submission.task
        if not request.checks:
            return assessment, Checked()
        roofline = self._chip.ceilings(task.dtype).seconds(task.flops, task.least_bytes)
        beats_roofline = assessment.seconds is not None and assessment.seconds < roofline
        check = InterpretedCheck(submission, request.key, assessment, request.full_shape_seconds)
        return assessment, check.run(request.full_shape, beats_roofline=beats_roofline)
