"""The pipeline: lint, trace, compile, check, score. The verdict is reached here, where no candidate ran."""

import contextlib
import dataclasses
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import scoring
from maxagent.judge.cache import VerdictCache
from maxagent.judge.checks.options import FULL_SHAPE_SECONDS, CheckOptions, FullShape
from maxagent.judge.checks.oracle import Oracle
from maxagent.judge.checks.reference_outputs import Coverage
from maxagent.judge.children import ChildRunner
from maxagent.judge.correctness.lint import lint
from maxagent.judge.protocol.replies import Drafts
from maxagent.judge.protocol.result import CheckResult, Rejected, Verdict
from maxagent.judge.protocol.task import SeededWorkload, Task
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import Target
from maxagent.kernels.gradients import kernel_with_gradients
from maxagent.kernels.workload import Workload

DEFAULT_TIMEOUT = 120.0

_SELF_TEST_SECONDS = 20.0
# Put after a draft, whose arguments are the leaves of the inputs.
_TAKE_PYTREES = """

_of_leaves = workload


def workload(*inputs):
    from jax import tree

    return _of_leaves(*tree.leaves(inputs, is_leaf=lambda value: value is None))
"""


@dataclass(frozen=True)
class Judge:
    """Judges kernels for one workload and target. `open_judge` makes one.

    It can be sent to other processes on this machine. `cache` is the folder of a run store, in which verdicts are
    kept for later jobs.
    """

    workload: Workload
    target: Target
    oracle: Oracle
    timeout: float
    cache: Path | None

    @property
    def task(self) -> Task:
        return self.oracle.task

    def evaluate(
        self,
        source: str,
        *,
        skip_correctness: bool = False,
        full_shape: FullShape = False,
        with_baseline: bool = True,
        full_shape_seconds: float = FULL_SHAPE_SECONDS,
        seed: str | None = None,
    ) -> CheckResult:
        """Give the verdict on a kernel's source.

        `full_shape` adds a check at the full shape to one at a reduced shape, if it fits `full_shape_seconds`.
        Without the baseline there is no speed-up, and on a device no time either. On a device, a correct kernel is
        also timed in turns with the source `seed`.
        """
        options = CheckOptions(not skip_correctness, full_shape, full_shape_seconds, with_baseline)
        with sandbox.scratch_folder() as scratch:
            try:
                lint(source)
                runner = ChildRunner(scratch, self.timeout)
                submission = self._submit(source, runner, will_check=options.checks_outputs)
            except Rejected as rejected:
                return self._failure(rejected)

            digest = submission.digest()
            if cached := self._verdicts.find_verdict(digest, options):
                return cached
            result = self._examine(submission, options)
            if seed and _is_correct_and_measured(result):
                result = self._with_seed_speedup(result, submission, seed)
        if self._would_repeat(result):
            self._verdicts.keep_verdict(digest, options, result)
        return result

    def program_digest(self, source: str) -> str | None:
        """A hash of a kernel's program at the full shape, or None if it cannot be traced."""
        with sandbox.scratch_folder() as scratch:
            try:
                return self._submit(source, ChildRunner(scratch, self.timeout), will_check=False).digest()
            except Rejected:
                return None

    def result(self, verdict: Verdict, reason: str) -> CheckResult:
        """A verdict without figures, which carries the target's name, evidence and basis."""
        return CheckResult(verdict, reason, self.target.name, self.target.evidence, basis=self.target.basis)

    def test_itself(self) -> None:
        """Raise `InputError` if a kernel that returns zeros passes, since a search would then waste the night."""
        # The oracle refuses outputs that zeros would match, so this is only a second guard, and not worth minutes.
        if self.task.is_large or (zeros := self.target.kernel_of_zeros(self.workload)) is None:
            return
        # With more time, a task that is degenerate at the smallest shapes would be run at the full one for this.
        uncached = dataclasses.replace(self, cache=None, timeout=min(self.timeout, _SELF_TEST_SECONDS))
        if uncached.evaluate(zeros, with_baseline=False).verdict == "correct":
            raise InputError(
                f"A kernel that returns zeros passes for {self.workload.name}. Give it inputs that affect its output."
            )

    def drafts(self) -> Drafts:
        """The kernels that rules can write from the reference."""
        drafts = self.target.draft_kernels(self.oracle)
        if self.task.input_tree is None or self.target.language != "JAX":
            return drafts
        kernels = [kernel.model_copy(update={"source": kernel.source + _TAKE_PYTREES}) for kernel in drafts.kernels]
        return drafts.model_copy(update={"kernels": kernels})

    def estimated_baseline(self) -> scoring.Baseline | None:
        """The reference's estimated time, or None if the target makes no estimates."""
        return self.target.estimate_baseline(self.oracle, self._verdicts)

    @property
    def _verdicts(self) -> VerdictCache:
        method = f"{self.target.name}, {self.target.evidence}, {self.target.basis}"
        return VerdictCache(self.cache, self.workload, self.target.platform, method)

    def _submit(self, source: str, runner: ChildRunner, *, will_check: bool) -> Submission:
        if self.workload.grad:
            source = kernel_with_gradients(source)
        return self.target.submit(source, runner, self.task, will_check=will_check)

    def _examine(self, submission: Submission, options: CheckOptions) -> CheckResult:
        """Have the target compile, check and time a traced kernel, and score what it finds."""
        ceilings = self.target.ceilings(self.task, self.oracle.folder)
        try:
            assessment, coverage = self.target.examine(submission, self.oracle, options)
        except Rejected as rejected:
            return self._failure(rejected)
        if options.with_baseline and (baseline := self.estimated_baseline()):
            assessment = scoring.with_baseline(assessment, baseline)

        if not options.checks_outputs:
            unchecked = self.result("unverified", "correctness was not checked")
            return scoring.with_figures(unchecked, self.task, ceilings, assessment)
        correct = scoring.with_figures(self._success(coverage), self.task, ceilings, assessment)
        flaws = (
            f"Only varied inputs could be checked: on those that the workload draws, {flaw}." for flaw in coverage.flaws
        )
        return correct.with_notes(*coverage.notes, *flaws)

    def _success(self, coverage: Coverage) -> CheckResult:
        where = "" if coverage.includes_full_shape else " at a reduced shape"
        signatures = [self.task.at(reference.sizes) for reference in coverage.matched]
        return dataclasses.replace(
            self.result("correct", f"matches the reference on {', '.join(coverage.variants)} inputs{where}"),
            checked_shapes=[[list(spec.shape) for spec in signature.inputs] for signature in signatures],
            checked_sizes=[dict(reference.sizes) for reference in coverage.matched],
            full_shape_checked=coverage.includes_full_shape,
        )

    def _failure(self, rejected: Rejected) -> CheckResult:
        return dataclasses.replace(self.result(rejected.verdict, rejected.reason), diagnosis=rejected.diagnosis)

    def _with_seed_speedup(self, result: CheckResult, submission: Submission, seed: str) -> CheckResult:
        """Time the kernel in turns with its seed. The seed has its own time limit, and its failure is only a note."""
        try:
            with sandbox.scratch_folder() as scratch:
                rival = self._submit(seed, ChildRunner(scratch, 2 * self.timeout), will_check=False)
                timing = self.target.time_in_turns(submission, rival, self.oracle)
        except Rejected as rejected:
            return result.with_notes(f"It could not be timed in turns with its seed: {rejected.reason}.")
        if timing is None or timing.speedup_interval is None:
            return result
        speedup = timing.baseline_seconds / timing.seconds
        return dataclasses.replace(result, seed_speedup=speedup, seed_speedup_interval=list(timing.speedup_interval))

    def _would_repeat(self, result: CheckResult) -> bool:
        """Whether the same programs would get this result again, so that it may be cached."""
        if result.time_ms is not None:
            return self.target.would_repeat_times(result)
        is_no_accident = result.verdict in ("correct", "wrong", "invalid")
        names_line = bool(result.diagnosis.get("line"))  # Sources with the same programs may differ in their lines.
        return is_no_accident and not names_line


def _is_correct_and_measured(result: CheckResult) -> bool:
    return result.verdict == "correct" and result.evidence == "measured" and result.time_ms is not None


def require_timeout(timeout: float) -> None:
    """Raise `InputError` unless `timeout` is a number of seconds that a kernel can be given."""
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout is {timeout:g}. Give a positive number of seconds.")


@contextlib.contextmanager
def open_judge(
    workload: Workload, target: Target, timeout: float = DEFAULT_TIMEOUT, cache: Path | None = None
) -> Iterator[Judge]:
    """Choose a secret seed and trace the reference, once for all the kernels that are judged inside."""
    require_timeout(timeout)
    target.require_support(workload)
    seeded = SeededWorkload(workload=workload, default_dtype=target.default_dtype, secret=secrets.randbits(30))
    with sandbox.scratch_folder() as folder:
        task_folder = folder / "task"
        task_folder.mkdir()
        task = target.trace_reference(seeded, task_folder)
        seeded = seeded.model_copy(update={"has_flat_inputs": task.input_tree is None})
        oracle = Oracle(seeded, task, target.platform, folder, busy_seconds=5 * timeout)
        yield Judge(workload, target, oracle, timeout, cache)
