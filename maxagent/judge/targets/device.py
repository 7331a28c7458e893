"""What all devices that are on this machine have in common: kernels are checked and timed there, at the full shape."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from maxagent import sandbox
from maxagent.judge import entries
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.checks.reference_outputs import Coverage
from maxagent.judge.children import ChildOutput, ChildRunner, DeviceFault, run_reference
from maxagent.judge.emitted.paired_timing import PairedTiming
from maxagent.judge.locks import compute_once, locked
from maxagent.judge.protocol.files import TIMED_OUTPUTS
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.requests import (
    CeilingsRequest,
    DescribeRequest,
    HealthRequest,
    MeasureRequest,
    ReferenceRun,
    TimePairRequest,
)
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform, SeededWorkload, Task
from maxagent.judge.protocol.timing_limit import TIMING_VARIABLE, timing_seconds
from maxagent.judge.submission import Submission, trace_jax_kernel
from maxagent.judge.targets.base import Examination, Target
from maxagent.judge.targets.runtime_settings import runtime_settings
from maxagent.kernels.hardware import Ceilings, Chip

DEVICE_BUSY_SECONDS = 1800.0  # For how long other jobs may hold a device before ours stops.

_CEILINGS_TIMEOUT = 300
_CEILINGS_HOLD_SECONDS = 600  # One process may open many judges, as for a job of several workloads.
_HEALTH_TIMEOUT = 600


class _MeasuredCeilings(NamedTuple):
    """A device's peak rates, and when they were measured."""

    ceilings: Ceilings
    measured_at: float


_recent_ceilings: dict[tuple[str, str], _MeasuredCeilings] = {}  # By platform and dtype.


class Device(Target):
    """The CPU or an accelerator of this machine. Without a `chip` from the table, its ceilings are measured."""

    evidence = "measured"
    _drives_device: bool  # Whether its children need a driver, and so cannot be confined.
    _measure_entry = entries.measure
    _time_pair_entry = entries.time_pair

    def __init__(self, name: str, platform_name: str, chip: Chip | None = None) -> None:
        kind = chip.device_kind if chip else "Pallas through XLA"
        super().__init__(name, Platform(name=platform_name, chip=chip), f"{kind}, timed on this machine")
        self.environment = {TIMING_VARIABLE: str(timing_seconds())}  # That of the children that use the device.

    def trace_reference(self, seeded: SeededWorkload, folder: Path) -> Task:
        request = DescribeRequest(seeded, self.platform, finds_dimensions=False)
        return run_reference(entries.describe_workload, request, folder, workload_name=seeded.workload.name)

    def submit(self, source: str, runner: ChildRunner, task: Task, *, will_check: bool) -> Submission:
        return trace_jax_kernel(source, runner, task, self.platform, reduces=False)

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        if self.platform.chip:
            return self.platform.chip.ceilings(task.dtype)
        return compute_once(folder / "ceilings", Ceilings, lambda scratch: self._recall_ceilings(task.dtype, scratch))

    def examine(self, submission: Submission, oracle: Oracle, options: CheckOptions) -> Examination:
        reference = oracle.at({}, only_one_variant=not options.checks_outputs)
        if options.checks_outputs and not reference.variants:
            raise reference.unusable()
        request = MeasureRequest(
            submission.task,
            self.platform,
            program=submission.full_program,
            inputs_folder=reference.inputs_folder,
            variants=reference.variants or ["drawn"],  # A kernel can still be timed on inputs that check nothing.
            is_timed=options.with_baseline,
        )
        with self.turn():
            output = self._measure(submission, request)
        if not options.checks_outputs:
            return Examination(output.reply, Coverage())
        reference.compare_all(output.folder)
        if request.is_timed:
            reference.compare(output.folder, reference.variants[0], written_as=TIMED_OUTPUTS)
        return Examination(output.reply, Coverage([reference]))

    def time_in_turns(self, submission: Submission, rival: Submission, oracle: Oracle) -> PairedTiming | None:
        reference = oracle.at({})
        request = TimePairRequest(
            rival.task,
            self.platform,
            program=submission.full_program,
            rival_program=rival.full_program,
            inputs_folder=reference.inputs_folder,
            variant=reference.variants[0],
        )
        with self.turn():
            return rival.run(
                self._time_pair_entry,
                request,
                readable=(submission.folder, reference.inputs_folder),
                environment=self.environment,
                drives_device=self._drives_device,
            ).reply

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Hold the device, as every use of it must. Other maxagent jobs on this machine wait meanwhile."""
        with locked(Path(tempfile.gettempdir(), f"maxagent.{self.platform.name}.lock"), DEVICE_BUSY_SECONDS):
            try:
                yield
            except DeviceFault as fault:
                raise self.outage(f"its start failed ({fault})") from None

    def outage(self, problem: str) -> sandbox.Outage:
        """The error for a fault of the device, which stops the job and is no kernel's verdict."""
        return sandbox.Outage(
            f"JAX cannot use {self.name}: {problem.rstrip('.')}. That is no fault of a kernel. Stop what else holds "
            "the device or its memory, such as a notebook, or check its driver and plugin. Then run the command "
            "again, or go on with `maxagent evolve --resume`."
        )

    def _measure(self, submission: Submission, request: MeasureRequest) -> ChildOutput[Assessment]:
        return submission.run(
            self._measure_entry,
            request,
            readable=(request.inputs_folder,),
            environment=self.environment,
            drives_device=self._drives_device,
        )

    def _recall_ceilings(self, dtype: str, scratch: Path) -> Ceilings:
        """The ceilings that this process has measured lately, or else fresh ones."""
        key = self.platform.name, dtype
        now = time.monotonic()
        if key not in _recent_ceilings or now - _recent_ceilings[key].measured_at > _CEILINGS_HOLD_SECONDS:
            _recent_ceilings[key] = _MeasuredCeilings(self._measure_ceilings(dtype, scratch), now)
        return _recent_ceilings[key].ceilings

    def _measure_ceilings(self, dtype: str, scratch: Path) -> Ceilings:
        runner, request = ChildRunner(scratch, _CEILINGS_TIMEOUT), CeilingsRequest(dtype)
        try:
            with self.turn():
                return runner.run(
                    entries.measure_ceilings, request, environment=self.environment, drives_device=self._drives_device
                ).reply
        except Rejected as rejected:
            raise self.outage(rejected.reason) from None


class Accelerator(Device):
    """A device behind a driver. It can fail by itself, so a failure counts against a kernel only if it is healthy."""

    _drives_device = True

    def __init__(self, name: str, platform_name: str, chip: Chip | None = None) -> None:
        super().__init__(name, platform_name, chip)
        self.environment |= runtime_settings(self.platform)

    def require_health(self, reference: ReferenceRun | None = None) -> None:
        """Raise `Outage` unless the device can run a trivial kernel, and `reference`. Call it in a `turn`."""
        request = HealthRequest(self.platform, reference)
        with sandbox.scratch_folder() as scratch:
            runner = ChildRunner(scratch, _HEALTH_TIMEOUT)
            try:
                runner.run(entries.check_health, request, environment=self.environment, drives_device=True)
            except Rejected as rejected:
                raise self.outage(rejected.reason) from None

    def _measure(self, submission: Submission, request: MeasureRequest) -> ChildOutput[Assessment]:
        seconds_left = submission.runner.seconds_left
        try:
            return super()._measure(submission, request)
        except Rejected as rejected:
            self.require_health(ReferenceRun(request.task, request.inputs_folder, request.variants[0]))
            if rejected.verdict not in ("crashed", "invalid"):
                raise
        # The fault may have been the device's and have passed, so the kernel gets a second try, and its time back.
        submission.runner.seconds_left = seconds_left
        return super()._measure(submission, request)
