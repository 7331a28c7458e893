"""Checking a JAX kernel in Pallas's interpreter: at a reduced shape if that speaks for the full one, or else there."""

from pathlib import Path

from maxagent.judge import entries
from maxagent.judge.checks.options import FULL_SHAPE_SECONDS, QUICK_SECONDS, CheckOptions
from maxagent.judge.checks.oracle import RUNS_PER_VARIANT, USUAL_VARIANTS, Oracle
from maxagent.judge.checks.reference_outputs import Coverage, ReferenceOutputs
from maxagent.judge.protocol.replies import Assessment, Interpretation
from maxagent.judge.protocol.requests import InterpretRequest
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.submission import Submission

_MARGIN = 3  # The interpreter may take this many times its estimate.
_SPARE_SHARE = 0.25  # The share of the time that is left which goes to a check that the verdict does not need.


class InterpretedCheck:
    """One kernel's check. A `budget` is the number of seconds that a step may take, by our estimate."""

    def __init__(self, submission: Submission, oracle: Oracle, options: CheckOptions, assessment: Assessment) -> None:
        self._submission = submission
        self._oracle = oracle
        self._options = options
        self._assessment = assessment
        self._task = submission.task
        self._runner = submission.runner
        self._coverage = Coverage()
        # If the kernel cannot be verified in the end, these say why.
        self._interpreter_failure: Rejected | None = None
        self._unusable_reference: ReferenceOutputs | None = None

    def run(self, *, beats_roofline: bool) -> Coverage:
        """Return what was checked. Raises `Rejected` unless the kernel is correct."""
        try:
            reduced = self._check_reduced_shapes()
        except Rejected as rejected:
            if not self._is_excused_by_full_shape(rejected):
                raise
            return self._coverage

        if reduced is None:
            self._require_full_shape(objection=None)
        elif reduced.objection:
            self._require_full_shape(reduced.objection)
        elif objection := self._find_skipped_work(reduced.flops):
            self._answer_skipped_work(objection)
        elif beats_roofline:
            self._try_full_shape(self._generous_budget(), doubt="it is faster than the roofline")
        elif self._options.insists_on_full_shape:
            self._try_full_shape(self._options.full_shape_seconds, reduced.doubt)
        elif reduced.doubt:
            self._try_full_shape(self._spare_budget(), reduced.doubt)
        elif self._options.wants_full_shape:
            self._check_full_shape(min(self._spare_budget(), QUICK_SECONDS))
        return self._coverage

    def _generous_budget(self) -> float:
        return max(self._runner.seconds_left, FULL_SHAPE_SECONDS)

    def _spare_budget(self) -> float:
        return _SPARE_SHARE * self._runner.seconds_left

    def _check_reduced_shapes(self) -> Interpretation | None:
        """Go up from the smallest shape until one raises no objection. Return the last that the kernel passed."""
        passed = None
        for program in self._submission.reduced_programs:
            if USUAL_VARIANTS * RUNS_PER_VARIANT * self._task.reference_seconds(program.sizes) > FULL_SHAPE_SECONDS:
                break
            reference = self._oracle.at(program.sizes)
            try:
                reply = self._interpret(program.file, reference, self._runner.seconds_left)
                if reply is None and passed and reference.variants:
                    # It is right so far, and the other way to a verdict is the full shape, which costs more.
                    self._runner.extend((_MARGIN - 1) * self._runner.seconds_left)
                    reply = self._interpret(program.file, reference, self._runner.seconds_left)
                passed = reply or passed
            except Rejected as rejected:
                if self._task.separates_axes(program.sizes) and rejected.verdict != "timeout":
                    continue  # An honest kernel may rely on their being equal, so the next shape decides.
                if rejected.verdict != "unverified":
                    raise
                self._interpreter_failure = rejected  # The shape may be at fault, and not the interpreter.
                break
            # A kernel that is linear in a length, where the reference is quadratic, needs a shape that keeps it whole.
            if passed and not passed.objection and not self._find_skipped_work(passed.flops):
                break
        return passed

    def _is_excused_by_full_shape(self, rejected: Rejected) -> bool:
        """A kernel with a size written into it is wrong at a reduced shape, yet may be right at the full one."""
        has_wrong_outputs = "inputs" in rejected.diagnosis
        if not (has_wrong_outputs and self._options.wants_full_shape):
            return False
        self._coverage = Coverage(notes=["It is wrong at a smaller shape, so some size does not come from its inputs."])
        return self._check_full_shape(self._options.seconds_for_wanted_full_shape, may_overrun=False)

    def _require_full_shape(self, objection: str | None) -> None:
        """No reduced shape speaks for the full one, so the verdict depends on a check there."""
        insists = self._options.insists_on_full_shape
        budget = self._generous_budget() if insists else self._runner.seconds_left
        if not self._check_full_shape(budget, has_new_paths=True):
            raise self._cannot_verify(objection, had_generous_budget=insists)

    def _find_skipped_work(self, reduced_flops: float) -> str | None:
        """Object if the kernel does a much smaller share of the reference's work at the full shape."""
        reference_flops = self._coverage.matched[-1].expectation.traced_flops
        if not (reference_flops and reduced_flops and self._task.traced_flops):
            return None
        full = self._assessment.flops / self._task.traced_flops
        reduced = reduced_flops / reference_flops
        skips_only_at_full_shape = reduced > 0.98
        # Skipping masked blocks does save more at a larger shape, but only from three quarters to a half.
        skips_far_more = full < 0.6 * reduced
        if full < 0.9 and (skips_only_at_full_shape or skips_far_more):
            return f"it does {full:.0%} of the reference's work at the full shape and {reduced:.0%} at the reduced one"
        return None

    def _answer_skipped_work(self, objection: str) -> None:
        if not self._check_full_shape(self._generous_budget()):
            raise self._cannot_verify(objection, had_generous_budget=True)

    def _try_full_shape(self, budget: float, doubt: str | None) -> None:
        """Check the full shape if it fits the budget. If not, the kernel is still correct, and gets a note."""
        if self._check_full_shape(budget):
            return
        if self._options.insists_on_full_shape:
            self._check_largest_reduced_shape(budget)
        caveat = f", though {doubt}" if doubt else ""
        self._coverage.notes.append(f"The full shape is too large to check{caveat}.")

    def _check_largest_reduced_shape(self, budget: float) -> None:
        """The largest reduced shape that fits the budget stands in for the full one."""
        for program in reversed(self._submission.reduced_programs):
            if any(reference.sizes == program.sizes for reference in self._coverage.matched):
                return
            if (RUNS_PER_VARIANT + 1) * self._task.reference_seconds(program.sizes) < budget:
                self._runner.extend(budget)
                if self._interpret(program.file, self._oracle.at(program.sizes, only_one_variant=True), budget):
                    return

    def _check_full_shape(self, budget: float, *, may_overrun: bool = True, has_new_paths: bool = False) -> bool:
        """Check the full shape if one variant fits the budget, and say whether it did. Raises `Rejected` if wrong.

        With `may_overrun`, the time limit is raised to fit. With `has_new_paths`, the kernel runs code there that no
        reduced shape has reached, so every variant is worth running again.
        """
        interpreter_seconds = self._assessment.interpretation_seconds
        seconds_per_variant = interpreter_seconds + RUNS_PER_VARIANT * self._task.reference_seconds({})
        if seconds_per_variant > budget:
            return False
        overruns = USUAL_VARIANTS * seconds_per_variant > self._runner.seconds_left
        if overruns and not may_overrun:
            return False
        # No kernel is correct until it has met every variant at some shape, however long that takes.
        has_met_every_variant = bool(self._coverage.matched)
        repeats_every_variant = has_new_paths and not overruns
        reference = self._oracle.at({}, only_one_variant=has_met_every_variant and not repeats_every_variant)
        if overruns:
            self._runner.extend(_MARGIN * interpreter_seconds * len(reference.variants))
        return self._interpret(self._submission.full_program, reference, self._runner.seconds_left) is not None

    def _interpret(self, program: Path, reference: ReferenceOutputs, budget: float) -> Interpretation | None:
        """Interpret a program and compare its outputs. Return None if it cannot be checked at this shape."""
        if not reference.variants:
            self._unusable_reference = reference
            return None
        request = InterpretRequest(
            self._task,
            self._submission.platform,
            program=program,
            full_program=self._submission.full_program,
            sizes=reference.sizes,
            inputs_folder=reference.inputs_folder,
            variants=reference.variants,
            seconds=budget,
        )
        output = self._submission.run(entries.interpret, request, readable=(reference.inputs_folder,))
        if output.reply is not None:
            reference.compare_all(output.folder)
            self._coverage.matched.append(reference)
        return output.reply

    def _cannot_verify(self, objection: str | None, *, had_generous_budget: bool) -> Rejected:
        if self._interpreter_failure:
            return self._interpreter_failure
        if objection:
            problem = objection
        elif self._unusable_reference:
            return self._unusable_reference.unusable()
        elif self._task.dimensions:
            problem = "it is not the same kernel at any shape that is small enough"
        else:
            problem = "the workload has no shape that is small enough"
        fix = "raise --timeout" if had_generous_budget else "pass --full-shape"
        return Rejected(
            "unverified",
            f"the full shape is too large to interpret, and {problem}; take every size from the inputs, use larger "
            f"blocks, {fix}, or pass --skip-correctness for the speed figures alone",
        )
