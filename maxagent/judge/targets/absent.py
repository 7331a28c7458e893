"""What all chips that are not on this machine have in common: their kernels are checked in an interpreter."""

from pathlib import Path

from maxagent.judge import entries
from maxagent.judge.checks.interpreted import InterpretedCheck
from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.checks.reference_outputs import Coverage
from maxagent.judge.children import ChildRunner, run_reference
from maxagent.judge.protocol.replies import Assessment
from maxagent.judge.protocol.requests import DescribeRequest
from maxagent.judge.protocol.task import Platform, SeededWorkload, Task
from maxagent.judge.submission import Submission, trace_jax_kernel
from maxagent.judge.targets.base import Examination, Target
from maxagent.kernels.hardware import Ceilings, Chip


class AbsentChip(Target):
    """A chip from the hardware table that is not here. An interpreter is slow, so it works at reduced shapes."""

    def __init__(self, name: str, platform_name: str, chip: Chip, method: str) -> None:
        """`method` says in a few words how kernels are judged."""
        each = f"{chip.devices} devices of " if chip.devices > 1 else ""
        peaks = f"{chip.tflops['bfloat16']:g} TFLOP/s, {chip.memory_gb_per_s:g} GB/s"
        super().__init__(name, Platform(name=platform_name, chip=chip), f"{each}{peaks}; {method}")
        self._table_row = chip

    def trace_reference(self, seeded: SeededWorkload, folder: Path) -> Task:
        request = DescribeRequest(seeded, self.platform, finds_dimensions=True)
        return run_reference(entries.describe_workload, request, folder, workload_name=seeded.workload.name)

    def submit(self, source: str, runner: ChildRunner, task: Task, *, will_check: bool) -> Submission:
        return trace_jax_kernel(source, runner, task, self.platform, reduces=will_check)

    def ceilings(self, task: Task, folder: Path) -> Ceilings:
        return self._table_row.ceilings(task.dtype)

    def _roofline_seconds(self, task: Task) -> float:
        return self._table_row.ceilings(task.dtype).seconds(task.flops, task.least_bytes)

    def _check_in_pallas_interpreter(
        self, submission: Submission, oracle: Oracle, options: CheckOptions, assessment: Assessment
    ) -> Examination:
        """Finish the examination of a JAX kernel that has been assessed."""
        if not options.checks_outputs:
            return Examination(assessment, Coverage())
        beats_roofline = assessment.seconds is not None and assessment.seconds < self._roofline_seconds(submission.task)
        coverage = InterpretedCheck(submission, oracle, options, assessment).run(beats_roofline=beats_roofline)
        return Examination(assessment, coverage)
