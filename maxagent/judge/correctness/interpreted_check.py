"""Checking a kernel in an interpreter: at a reduced shape if that speaks for the full one, and else at the full one."""

from typing import Any

from maxagent.judge.correctness.reference_outputs import USUAL_VARIANTS, Checked, Oracle, ReferenceOutputs, unusable
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.submission import Submission
from maxagent.judge.targets.base import FULL_SHAPE_SECONDS, QUICK_SECONDS, RUNS_OF_THE_REFERENCE, Assessment, FullShape

_MARGIN = 3  # The interpreter may take this many times its estimate.


class InterpretedCheck:
    def __init__(self, submission: Submission, key: Oracle, assessment: Assessment, seconds: float) -> None:
        """`seconds` is what a check at the full shape may take, if it is asked for and nothing depends on it."""
        self._seconds = seconds
        self._submission, self._key, self._assessment = submission, key, assessment
        self._task = submission.task
        self._checked = Checked()
        self._unusable: ReferenceOutputs | None = None
        self._stuck: Rejected | None = None

    def run(self, asked: FullShape, *, beats_roofline: bool) -> Checked:
        """Raises `Rejected` unless the kernel is correct. The full shape may be `asked` for with nothing in doubt."""
        try:
            report, full_shape = self._at_reduced_shapes(), asked is True
        except Rejected as rejection:
            # A kernel with a size written into it may be right at the only shape that matters.
            budget = self._seconds if asked is True else QUICK_SECONDS
            self._checked = Checked(
                notes=["It is wrong at a smaller shape, so some size does not come from its inputs."]
            )
            if asked and "inputs" in rejection.diagnosis and self._at_full_shape(budget, may_overrun=False):
                return self._checked
            raise
        left = self._submission.attempt.seconds_left
        if report is None or report.get("objection"):
            problem = report["objection"] if report else None
            budget = max(left, FULL_SHAPE_SECONDS) if full_shape else left
            if not self._at_full_shape(budget, has_new_paths=True):
                raise self._cannot_verify(problem, full_shape)
            return self._checked
        # An objection must be answered at the full shape. A doubt is looked into if that is affordable.
        objection = self._skipped_work(report["flops"])
        doubt = "it is faster than the roofline" if beats_roofline else report.get("doubt")
        if full_shape or objection or doubt:
            budget = self._seconds if full_shape else left / 4
            budget = max(left, FULL_SHAPE_SECONDS) if objection or beats_roofline else budget
            if not self._at_full_shape(budget):
                if objection:
                    raise self._cannot_verify(objection, True)
                if full_shape:
                    self._at_a_larger_shape(budget)
                self._checked.notes.append(f"The full shape is too large to check{f', though {doubt}' * bool(doubt)}.")
        elif asked:
            self._at_full_shape(min(left / 4, QUICK_SECONDS))
        return self._checked

    def _at_reduced_shapes(self) -> dict[str, Any] | None:
        """The report of the last one that the kernel passed."""
        passed = None
        for number, sizes in list(enumerate(self._submission.sizes))[1:]:
            if USUAL_VARIANTS * RUNS_OF_THE_REFERENCE * self._task.reference_seconds(sizes) > FULL_SHAPE_SECONDS:
                break
            try:
                passed = self._interpret(number, self._key.at(sizes), self._submission.attempt.seconds_left) or passed
            except Rejected as rejection:
                if rejection.verdict != "unverified":
                    raise
                self._stuck = rejection  # The shape may be at fault, and not the interpreter.
                break
            if passed and not passed.get("objection"):
                break
        return passed

    def _at_a_larger_shape(self, budget: float) -> None:
        """The largest reduced one that is affordable stands in for the full shape."""
        for number, sizes in list(enumerate(self._submission.sizes))[:0:-1]:
            if any(answers.sizes == sizes for answers in self._checked.answers):
                return
            if (RUNS_OF_THE_REFERENCE + 1) * self._task.reference_seconds(sizes) < budget:
                self._submission.attempt.extend(budget)
                if self._interpret(number, self._key.at(sizes, only_one_variant=True), budget):
                    return

    def _at_full_shape(self, budget: float, *, may_overrun: bool = True, has_new_paths: bool = False) -> bool:
        """Whether it was checked there, which it is if one variant fits `budget`. Raises `Rejected` if it is wrong."""
        attempt, own = self._submission.attempt, self._assessment.interpretation_seconds
        per_variant = own + RUNS_OF_THE_REFERENCE * self._task.reference_seconds({})
        if per_variant > budget:
            return False
        is_costly = USUAL_VARIANTS * per_variant > attempt.seconds_left
        if is_costly and not may_overrun:
            return False
        # No kernel is correct until it has met every variant at some shape, however long that takes.
        has_met_variants = bool(self._checked.answers)
        answers = self._key.at({}, only_one_variant=has_met_variants and (is_costly or not has_new_paths))
        if is_costly:
            attempt.extend(_MARGIN * own * len(answers.variants))
        return self._interpret(0, answers, attempt.seconds_left) is not None

    def _interpret(self, number: int, answers: ReferenceOutputs, seconds: float) -> dict[str, Any] | None:
        if not answers.variants:
            self._unusable = answers
            return None
        report, folder = self._submission.run(
            "interpretation:interpret",
            answers.given,
            programs=[str(self._submission.program(one)) for one in (0, number)],
            sizes=answers.sizes,
            variants=answers.variants,
            seconds=seconds,
        )
        if report["too_large"]:
            return None
        for variant in answers.variants:
            answers.compare(folder, variant)
        self._checked.answers.append(answers)
        return dict(report)

    def _skipped_work(self, reduced_flops: float) -> str | None:
        """Skipping masked blocks saves more at a larger shape, but only from three quarters to a half."""
        reference = self._checked.answers[-1].expectation.traced_flops
        if not (reference and reduced_flops and self._task.traced_flops):
            return None
        full, reduced = self._assessment.flops / self._task.traced_flops, reduced_flops / reference
        if full < 0.9 and (reduced > 0.98 or full < 0.6 * reduced):
            return f"it does {full:.0%} of the reference's work at the full shape and {reduced:.0%} at the reduced one"
        return None

    def _cannot_verify(self, problem: str | None, had_full_budget: bool) -> Rejected:
        if self._stuck:
            return self._stuck
        if self._unusable and not problem:
            return unusable(self._unusable)
        if not problem:
            problem = "it is not the same kernel at any" if self._task.dimensions else "the workload has no"
            problem += " shape that is small enough"
        fix = "raise --timeout" if had_full_budget else "pass --full-shape"
        return Rejected(
            "unverified",
            f"the full shape is too large to interpret, and {problem}; take every size from the inputs, use larger "
            f"blocks, {fix}, or pass --skip-correctness for the speed figures alone",
        )
