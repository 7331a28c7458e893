"""The pipeline: lint, trace, compile, check, score. The verdict is reached here, where no candidate ran."""

import contextlib
import dataclasses
import hashlib
import json
import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import scoring
from maxagent.judge.children import ChildRunner, once, run_reference
from maxagent.judge.correctness.lint import lint
from maxagent.judge.correctness.reference_outputs import Checked, Oracle
from maxagent.judge.protocol.result import CheckResult, Rejected, Verdict
from maxagent.judge.protocol.task import Task, as_arguments
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import FULL_SHAPE_SECONDS, Assessment, CheckOptions, FullShape, Target
from maxagent.judge.versions import judge_fingerprint
from maxagent.kernels.gradients import kernel_with_gradients
from maxagent.kernels.workload import Workload
from maxagent.runs import Store
from maxagent.runs.ranking import Tier, tier_of

DEFAULT_TIMEOUT = 120.0

_BASELINE_SECONDS = 600
_RETURNS_ZEROS = """
import jax as _jax
_reference = workload
workload = lambda *inputs: _jax.tree.map(_jax.numpy.zeros_like, _reference(*inputs))
"""


@dataclass(frozen=True)
class Judge:
    """Judges kernels for one workload and target. It can be sent to other processes on this machine.

    `cache` is the folder of a run store, in which verdicts are kept for later jobs.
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
        """`full_shape` adds a check at the full shape to one at a reduced shape, if it fits `full_shape_seconds`.

        Without the baseline there is no speed-up, and on a device no time either. On a device, a correct kernel is
        also timed in turns with the source `seed`.
        """
        return self._evaluate(
            source, CheckOptions(self.oracle, not skip_correctness, full_shape, with_baseline, full_shape_seconds, seed)
        )

    def result(self, verdict: Verdict, reason: str, **fields: Any) -> CheckResult:
        """A result that carries the target's name, evidence and basis."""
        return CheckResult(verdict, reason, self.target.name, self.target.evidence, basis=self.target.basis, **fields)

    def test_itself(self) -> None:
        """A search that starts with a judge who passes anything would waste the night."""
        request = CheckOptions(self.oracle, with_baseline=False)
        if not self.target.takes_jax:
            return
        uncached = dataclasses.replace(self, cache=None)
        if uncached._evaluate(self.workload.source + _RETURNS_ZEROS, request).verdict == "correct":
            raise InputError(
                f"A kernel that returns zeros passes for {self.workload.name}. Give it inputs that affect its output."
            )

    def drafts(self) -> tuple[dict[str, str], str]:
        """Kernels that rules write from the reference, each with a few words on it. Without any, the reason."""
        if self.target.platform.name in ("cuda", "rocm"):
            return {}, "the drafter writes kernels for TPUs only"
        if self.target.platform.devices > 1:
            return {}, "the drafter writes kernels for one device only"
        arguments = {"origin": self.oracle.origin, **as_arguments(self.task, self.target.platform)}
        with sandbox.scratch_folder() as scratch:
            report = run_reference(self.workload.name, "drafting:write_drafts", arguments, scratch, self.task.folder)
        return {one["source"]: one["summary"] for one in report["drafts"]}, report.get("reason", "")

    def estimated_baseline(self) -> dict[str, Any]:
        """The reference's `seconds`, if it has any, and `notes` on them. It takes the same path as a candidate."""
        if not self.target.takes_jax:
            return {
                "seconds": None,
                "notes": ["XLA's time cannot be estimated for this target, so there is no speed-up."],
            }
        return dict(once(self.oracle.folder / "baseline", self._estimate_baseline))

    def _evaluate(self, source: str, request: CheckOptions) -> CheckResult:
        try:
            lint(source)
            with sandbox.scratch_folder() as scratch:
                reduces = request.checks and self.target.interprets
                attempt = ChildRunner(scratch, self.timeout)
                judged = kernel_with_gradients(source) if self.workload.grad else source
                submission = self.target.submit(judged, attempt, self.task, reduces=reduces)
                name = (
                    submission.digest(),
                    request.checks,
                    request.full_shape,
                    request.full_shape_seconds,
                    request.with_baseline,
                )
                if (known := self._recall(name)) is not None:
                    return dataclasses.replace(CheckResult(**known), cached=True)
                result = self._examine(submission, request)
                if request.seed and tier_of(result.to_json()) == Tier.MEASURED:
                    result = self._against_seed(result, submission, request.seed)
        except Rejected as rejection:
            return self._failure(rejection)
        if _would_repeat(result, self.target):
            self._remember(name, result.to_json())
        return result

    def _against_seed(self, result: CheckResult, submission: Submission, seed: str) -> CheckResult:
        """The seed has a time limit of its own, and its failure says nothing against the kernel."""
        judged = kernel_with_gradients(seed) if self.workload.grad else seed
        try:
            with sandbox.scratch_folder() as scratch:
                rival = self.target.submit(judged, ChildRunner(scratch, 2 * self.timeout), self.task, reduces=False)
                outcome = self.target.time_in_turns(submission, rival, self.oracle)
        except Rejected as rejection:
            note = f"It could not be timed in turns with its seed: {rejection.reason}."
            return dataclasses.replace(result, notes=[*result.notes, note])
        if outcome is None or outcome.speedup_interval is None:
            return result
        speedup, interval = outcome.baseline_seconds / outcome.seconds, list(outcome.speedup_interval)
        return dataclasses.replace(result, seed_speedup=speedup, seed_speedup_interval=interval)

    def _failure(self, rejection: Rejected) -> CheckResult:
        return self.result(rejection.verdict, rejection.reason, diagnosis=rejection.diagnosis)

    def _examine(self, submission: Submission, request: CheckOptions) -> CheckResult:
        ceilings = self.target.ceilings(self.task, self.oracle.folder)
        try:
            assessment, checked = self.target.examine(submission, request)
        except Rejected as rejection:
            return self._failure(rejection)
        if self.target.evidence == "estimated" and request.with_baseline:
            baseline = self.estimated_baseline()
            notes = [*assessment.notes, *baseline["notes"]]
            assessment = assessment.model_copy(update={"baseline_seconds": baseline["seconds"], "notes": notes})
        figures = scoring.figures(self.task, ceilings, assessment)
        if not request.checks:
            return self.result("unverified", "correctness was not checked", **figures)
        figures["notes"] += [*checked.notes, *_notes_on_the_task(checked)]
        is_full = any(not answers.sizes for answers in checked.answers)
        variants = ", ".join(dict.fromkeys(variant for answers in checked.answers for variant in answers.variants))
        return self.result(
            "correct",
            f"matches the reference on {variants} inputs{' at a reduced shape' * (not is_full)}",
            checked_shapes=[
                [list(one.shape) for one in self.task.at(answers.sizes).inputs] for answers in checked.answers
            ],
            checked_sizes=[dict(answers.sizes) for answers in checked.answers],
            full_shape_checked=is_full,
            **figures,
        )

    def _estimate_baseline(self, scratch: Path) -> dict[str, Any]:
        if (known := self._recall(("baseline",))) is not None:
            return known
        reference = Submission(
            ChildRunner(scratch, _BASELINE_SECONDS), self.task, self.target.platform, self.task.folder, [{}]
        )
        try:
            assessment: Assessment = self.target.examine(reference, CheckOptions(self.oracle, checks=False))[0]
        except Rejected as rejection:
            return {"seconds": None, "notes": [f"The reference has no time on this target: {rejection.reason}."]}
        notes = [f"The baseline's time is a lower bound: {spot}." for spot in assessment.blind_spots]
        baseline = {"seconds": assessment.seconds, "notes": notes}
        self._remember(("baseline",), baseline)
        return baseline

    def _cache_key(self, name: tuple[Any, ...]) -> str:
        workload, target = self.workload, self.target
        setting = workload.source, workload.shape, workload.dtype, workload.grad
        method = target.name, target.evidence, target.basis
        parts = [name, setting, method, target.platform.model_dump(mode="json"), judge_fingerprint()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _recall(self, name: tuple[Any, ...]) -> dict[str, Any] | None:
        if self.cache is None:
            return None
        with Store(self.cache) as store:
            return store.cached_verdict(self._cache_key(name))

    def _remember(self, name: tuple[Any, ...], verdict: Mapping[str, Any]) -> None:
        if self.cache is not None:
            with Store(self.cache) as store:
                store.cache_verdict(self._cache_key(name), verdict)


def _would_repeat(result: CheckResult, target: Target) -> bool:
    """Measurements and accidents would not. Nor would a line number, which differs between sources."""
    if result.time_ms is not None:
        return result.evidence == "estimated" and (result.baseline_ms is not None or not target.takes_jax)
    return result.verdict in ("correct", "wrong", "invalid") and not result.diagnosis.get("line")


def _notes_on_the_task(checked: Checked) -> set[str]:
    flaws = (answers.expectation.flaw for answers in checked.answers)
    return {f"Only varied inputs could be checked: on those that the workload draws, {flaw}." for flaw in flaws if flaw}


def require_timeout(timeout: float) -> None:
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout is {timeout:g}. Give a positive number of seconds.")


@contextlib.contextmanager
def open_judge(
    workload: Workload, target: Target, timeout: float = DEFAULT_TIMEOUT, cache: Path | None = None
) -> Iterator[Judge]:
    """Choose a secret seed and trace the reference, once for all the kernels that are judged inside."""
    require_timeout(timeout)
    if workload.grad and not target.takes_jax:
        raise InputError(
            f"--grad needs JAX kernels, and {target.name} takes FlyDSL. Make the backward pass a workload."
        )
    origin = {
        "workload": dataclasses.asdict(workload),
        "default_dtype": target.default_dtype,
        "secret": secrets.randbits(30),
    }
    arguments = {"origin": origin, "platform": target.platform.model_dump(mode="json"), "reduces": target.interprets}
    with sandbox.scratch_folder() as folder:
        (folder / "task").mkdir()
        task = Task(**run_reference(workload.name, "reference:describe", arguments, folder / "task"))
        yield Judge(workload, target, Oracle(origin, task, target.platform, folder, 5 * timeout), timeout, cache)
