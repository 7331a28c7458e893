"""A device that is present: the CPU, a TPU, a GPU or any other PJRT plugin's. Checked and timed at the full shape."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.judge.children import DEVICE_BUSY_SECONDS, ChildRunner, DeviceFault, locked, once
from maxagent.judge.correctness.reference_outputs import Checked, Oracle, unusable
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, Task
from maxagent.judge.protocol.timing_limit import TIMING_VARIABLE, timing_seconds
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import TIMED_OUTPUTS, Assessment, CheckOptions, Target
from maxagent.judge.targets.runtime_settings import runtime_settings
from maxagent.kernels.hardware import Ceilings, Chip

_CEILING_SECONDS = 300
_CEILINGS_HOLD_SECONDS = 600  # One process may open many judges, as for a job of several workloads.
_CONTROL_SECONDS = 600

_measured_ceilings: dict[tuple[str, str], tuple[float, Any]] = {}


class Device(Target):
    evidence = "measured"

    def __init__(self, name: str, platform_name: str, chip: Chip | None = None) -> None:
        """Without a `chip`, the device's two ceilings are measured."""
        self.name, self.platform = name, Platform(name=platform_name, chip=chip)
        self.backend = chip.backend if chip else "cpu"
        how = "Pallas through XLA" if chip is None else chip.device_kind
        self.description = f"{how}, timed on this machine"
        self.is_accelerator = platform_name != "cpu"
        # Read here, since the workers of a private Ray cluster get none of the user's variables.
        self.environment = runtime_settings(self.platform) if self.is_accelerator else {}
        self.environment[TIMING_VARIABLE] = str(timing_seconds())

    def missing(self) -> str | None:
        return None

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        if self.platform.chip:
            return self.platform.chip.ceilings(task.dtype)

        def measure(scratch: Path) -> Any:
            attempt = ChildRunner(scratch, _CEILING_SECONDS)
            try:
                with self.turn():
                    return attempt.run("on_device:measure_ceilings", {"dtype": task.dtype}, **self.child_options())[0]
            except Rejected as rejection:
                raise self.outage(rejection.reason) from None

        def recent(scratch: Path) -> Any:
            key = self.platform.name, task.dtype
            if key not in _measured_ceilings or time.monotonic() - _measured_ceilings[key][0] > _CEILINGS_HOLD_SECONDS:
                _measured_ceilings[key] = time.monotonic(), measure(scratch)
            return _measured_ceilings[key][1]

        return Ceilings(**once(folder / "ceilings", recent))

    def examine(self, submission: Submission, request: CheckOptions) -> tuple[Assessment, Checked]:
        answers = request.oracle.at({}, only_one_variant=not request.checks)
        if request.checks and not answers.variants:
            raise unusable(answers)
        variants = answers.variants or ["drawn"]

        def measure() -> tuple[Any, Path]:
            return submission.run(
                "on_device:measure",
                answers.given,
                options=self.child_options(),
                program=str(submission.program(0)),
                variants=variants,
                timed=request.with_baseline,
            )

        with self.turn():
            seconds = submission.attempt.seconds_left
            try:
                report, folder = measure()
            except Rejected as rejection:
                if not self.is_accelerator:
                    raise
                self.require_health(submission.task, answers.given, variants[0])
                if rejection.verdict not in ("crashed", "invalid"):
                    raise
                submission.attempt.seconds_left = seconds  # The fault may have been the device's, and have passed.
                report, folder = measure()
        if not request.checks:
            return Assessment(**report), Checked()
        for variant in answers.variants:
            answers.compare(folder, variant)
        if request.with_baseline:
            answers.compare(folder, answers.variants[0], TIMED_OUTPUTS)
        return Assessment(**report), Checked([answers])

    def time_in_turns(self, submission: Submission, rival: Submission, key: Oracle) -> PairedTiming | None:
        answers = key.at({})
        programs = [str(side.program(0)) for side in (submission, rival)]
        arguments = {"programs": programs, "given": str(answers.given), "variant": answers.variants[0], **rival.setting}
        readable = submission.folder, rival.folder, rival.task.folder, answers.given
        with self.turn():
            report, _ = rival.attempt.run("on_device:time_pair", arguments, readable=readable, **self.child_options())
        return PairedTiming(**report)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around every use of the device. Other maxagent jobs on this machine wait meanwhile."""
        with locked(Path(tempfile.gettempdir(), f"maxagent.{self.platform.name}.lock"), DEVICE_BUSY_SECONDS):
            try:
                yield
            except DeviceFault as fault:
                raise self.outage(f"its start failed ({fault})") from None

    def require_health(self, task: Task | None = None, given: Path | None = None, variant: str = "") -> None:
        """A failure is a kernel's only if the device can still run what is known to be sound. Call it in a `turn`."""
        arguments = {
            "task": task.model_dump(mode="json") if task else None,
            "platform": self.platform.model_dump(mode="json"),
            "given": str(given) if given else None,
            "variant": variant,
        }
        with sandbox.scratch_folder() as scratch:
            attempt = ChildRunner(scratch, _CONTROL_SECONDS)
            try:
                attempt.run("on_device:run_control", arguments, environment=self.environment, drives_device=True)
            except Rejected as rejection:
                raise self.outage(rejection.reason) from None

    def outage(self, problem: str) -> sandbox.Outage:
        return sandbox.Outage(
            f"JAX cannot use {self.name}: {problem.rstrip('.')}. That is no fault of a kernel. Stop what else holds "
            "the device or its memory, such as a notebook, or check its driver and plugin. Then run the command "
            "again, or go on with `maxagent evolve --resume`."
        )

    def child_options(self) -> dict[str, Any]:
        return {"environment": self.environment, "drives_device": self.is_accelerator}
