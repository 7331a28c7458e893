"""A device that is present: the CPU, a TPU, a GPU or any other PJRT plugin's. Checked and timed at the full shape."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.judge.answers import Checked, unusable
from maxagent.judge.children import Attempt, locked, once
from maxagent.judge.result import Rejected
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import TIMED_OUTPUTS, Assessment, Request, Target
from maxagent.judge.task import Platform, Task
from maxagent.judge.timing.limit import TIMING_VARIABLE, timing_seconds
from maxagent.kernels.hardware import Ceilings, Chip

_CEILING_SECONDS = 300
_CEILINGS_HOLD_SECONDS = 600  # One process may open many judges, as for a job of several workloads.
# What tells a runtime which devices are the user's, and where its libraries are.
_RUNTIME_SETTINGS = tuple("CUDA_ NVIDIA_ TPU_ LIBTPU_ PJRT_ XLA_PYTHON_CLIENT_ ONEAPI_ ZE_ ROCR_ ROCM_ HIP_".split())

_measured_ceilings: dict[tuple[str, str], tuple[float, Any]] = {}


class Device(Target):
    evidence = "measured"

    def __init__(self, name: str, platform_name: str, chip: Chip | None = None) -> None:
        """Without a `chip`, the device's two ceilings are measured."""
        self.name, self.platform = name, Platform(name=platform_name, chip=chip)
        self.backend = chip.backend if chip else "cpu"
        how = "Pallas through XLA" if chip is None else chip.device_kind
        self.description = f"{how}, timed on this machine"
        self._timing = {TIMING_VARIABLE: str(timing_seconds())}  # Read here, since Ray's workers get no variables.

    def missing(self) -> str | None:
        return None

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        if self.platform.chip:
            return self.platform.chip.ceilings(task.dtype)

        def measure(scratch: Path) -> Any:
            attempt = Attempt(scratch, _CEILING_SECONDS)
            try:
                with self._exclusive():
                    return attempt.run("on_device:measure_ceilings", {"dtype": task.dtype}, **self.child_options())[0]
            except Rejected as rejection:
                raise InputError(f"JAX cannot use {self.name}: {rejection.reason}. Check its plugin.") from None

        def recent(scratch: Path) -> Any:
            key = self.platform.name, task.dtype
            if key not in _measured_ceilings or time.monotonic() - _measured_ceilings[key][0] > _CEILINGS_HOLD_SECONDS:
                _measured_ceilings[key] = time.monotonic(), measure(scratch)
            return _measured_ceilings[key][1]

        return Ceilings(**once(folder / "ceilings", recent))

    def examine(self, submission: Submission, request: Request) -> tuple[Assessment, Checked]:
        answers = request.key.at({}, only_one_variant=not request.checks)
        if request.checks and not answers.variants:
            raise unusable(answers)
        with self._exclusive():
            report, folder = submission.run(
                "on_device:measure",
                answers.given,
                options=self.child_options(),
                program=str(submission.program(0)),
                variants=answers.variants or ["drawn"],
                timed=request.with_baseline,
            )
        if not request.checks:
            return Assessment(**report), Checked()
        for variant in answers.variants:
            answers.compare(folder, variant)
        if request.with_baseline:
            answers.compare(folder, answers.variants[0], TIMED_OUTPUTS)
        return Assessment(**report), Checked([answers])

    def _exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Other maxagent jobs on this machine wait their turn."""
        return locked(Path(tempfile.gettempdir(), f"maxagent.{self.platform.name}.lock"))

    def child_options(self) -> dict[str, Any]:
        if self.platform.name == "cpu":
            return {"environment": self._timing}
        settings = {name: value for name, value in os.environ.items() if name.startswith(_RUNTIME_SETTINGS)}
        # A TPU that is really there learns its topology from the metadata server.
        defaults = {"TPU_SKIP_MDS_QUERY": "0"} if self.platform.name == "tpu" else {}
        environment = {**defaults, **settings, **self._timing, "JAX_PLATFORMS": self.platform.name}
        return {"environment": environment, "drives_device": True}
