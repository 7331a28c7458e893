"""Checking a FlyDSL kernel: all of it at a small shape that speaks for the full one, and a sample at the full one."""

import math
import secrets
from pathlib import Path

from maxagent.judge.checks.flydsl_shapes import reduced_shapes
from maxagent.judge.checks.options import FULL_SHAPE_SECONDS, CheckOptions
from maxagent.judge.checks.oracle import RUNS_PER_VARIANT, USUAL_VARIANTS, Oracle
from maxagent.judge.checks.reference_outputs import Coverage, ReferenceOutputs
from maxagent.judge.flydsl_submission import FlydslSubmission
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.requests import FlydslInterpretRequest, WorkgroupSample
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Sizes

# `USUAL_VARIANTS` is an upper bound. An estimate that is too high leaves a kernel unverified without a try.
_VARIANTS_IN_AN_ESTIMATE = USUAL_VARIANTS - 1
_SMALL_PROGRAM_SECONDS = 0.3  # A program that is interpreted faster than this is not worth reducing.
_MARGIN = 2  # The interpreter may take this many times its estimate.
_LEAST_WORK_RATIO = 0.6  # The full shape's figures come from a sample, so only a gross difference counts.


class FlydslCheck:
    """One kernel's check. `full` is the survey of its program at the full shape."""

    def __init__(self, submission: FlydslSubmission, oracle: Oracle, options: CheckOptions, full: SurveySummary):
        self._submission = submission
        self._oracle = oracle
        self._options = options
        self._full = full
        self._task = submission.task
        self._runner = submission.runner
        self._coverage = Coverage()

    def run(self) -> Coverage:
        """Return what was checked. Raises `Rejected` unless the kernel is correct."""
        if self._full.seconds < _SMALL_PROGRAM_SECONDS:
            self._require_full_shape("it is small")
        elif objection := self._check_reduced_shape():
            self._require_full_shape(objection)
        elif self._options.wants_full_shape:
            self._try_full_shape(self._options.seconds_for_wanted_full_shape)
        return self._coverage

    def _estimate_seconds(self, sizes: Sizes, variants: int = _VARIANTS_IN_AN_ESTIMATE) -> float:
        """How long the interpreter and the reference take for a check at a shape."""
        share = math.prod(size / self._task.dimensions[name].full for name, size in sizes.items())
        return variants * (share * self._full.seconds + RUNS_PER_VARIANT * self._task.reference_seconds(sizes))

    def _check_reduced_shape(self) -> str | None:
        """Check the first reduced shape that works. Return what speaks against stopping there, if anything does."""
        for sizes in reduced_shapes(self._task, self._full):
            if self._estimate_seconds(sizes) > self._runner.seconds_left:
                continue
            if (program := self._trace_at(sizes)) is None:
                continue
            reference = self._oracle.at(sizes)
            if not reference.variants:
                continue
            try:
                reduced = self._interpret(program, reference)
            except Rejected as rejected:
                if rejected.diagnosis.get("rule") != "out-of-range":
                    raise
                return f"at a reduced shape {rejected.reason}"  # The survey saw nothing of the kind at the full one.
            if reduced:
                return self._find_skipped_work(reduced, reference)
        return "it is not the same kernel at any shape that is small enough"

    def _trace_at(self, sizes: Sizes) -> Path | None:
        """The program at a reduced shape, or None if the kernel refuses that shape, as an honest one may."""
        try:
            return self._submission.trace_at(sizes)
        except Rejected as rejected:
            if rejected.verdict in ("timeout", "crashed"):
                raise
            return None

    def _find_skipped_work(self, reduced: SurveySummary, reference: ReferenceOutputs) -> str | None:
        """Object if the kernel does a much smaller share of any kind of work at the full shape."""
        full_shares = _work_shares(self._full, self._task.traced_flops)
        reduced_shares = _work_shares(reduced, reference.expectation.traced_flops)
        for work, at_full in full_shares.items():
            at_reduced = reduced_shares[work]
            if at_full < _LEAST_WORK_RATIO * min(at_reduced, 1):
                return f"it does {at_full:.0%} of {work} at the full shape and {at_reduced:.0%} at the reduced one"
        return None

    def _require_full_shape(self, objection: str) -> None:
        """No reduced shape speaks for the full one, so the verdict depends on a check there."""
        seconds = self._estimate_seconds({})
        insists = self._options.insists_on_full_shape
        budget = FULL_SHAPE_SECONDS if insists else self._runner.seconds_left
        if seconds > budget:
            raise Rejected(
                "unverified",
                f"the full shape is too large to interpret, and {objection}; take every size from the inputs, "
                "use a smaller --shape, or pass --skip-correctness for the speed figures alone",
            )
        if insists:
            self._runner.extend(_MARGIN * seconds)
        self._interpret(self._submission.full_program, self._oracle.at({}))

    def _try_full_shape(self, budget: float) -> None:
        """Check one variant at the full shape: all its workgroups if that fits `budget` seconds, and else a sample."""
        if self._estimate_seconds({}, variants=1) < budget:
            sample = None
        elif self._full.can_be_sampled and RUNS_PER_VARIANT * self._task.cpu_seconds < budget:
            sample = WorkgroupSample(seed=secrets.randbits(20), seconds_for_stores=budget)
        else:
            if self._options.insists_on_full_shape:
                self._coverage.notes.append("The full shape is too large to check.")
            return
        self._runner.extend(_MARGIN * budget)
        self._interpret(self._submission.full_program, self._oracle.at({}, only_one_variant=True), sample)

    def _interpret(
        self, program: Path, reference: ReferenceOutputs, sample: WorkgroupSample | None = None
    ) -> SurveySummary | None:
        """Interpret a program and compare its outputs. Return None if it is not the full shape's kernel."""
        if not reference.variants:
            raise reference.unusable()
        request = FlydslInterpretRequest(
            self._task,
            self._submission.platform,
            program=program,
            sizes=reference.sizes,
            inputs_folder=reference.inputs_folder,
            variants=reference.variants,
            full=self._full,
            sample=sample,
        )
        output = self._submission.interpret(request)
        if output.reply is None:
            return None
        notes = self._coverage.notes
        if sample is None:
            reference.compare_all(output.folder)
            self._coverage.matched.append(reference)
        else:
            count = reference.compare_sample(output.folder, reference.variants[0])
            notes.append(f"At the full shape, {count:,} elements from a random sample of workgroups match.")
        notes += [note for note in output.reply.notes if note not in notes]
        return output.reply.survey


def _work_shares(survey: SurveySummary, reference_flops: float) -> dict[str, float]:
    """How much of each kind of work a program does, by that work's name in a message."""
    return {
        "the reference's FLOPs": survey.flops / (reference_flops or 1),
        **{f"the reads of tensor {number}": share for number, share in enumerate(survey.read_shares)},
        **{f"the writes of tensor {number}": share for number, share in enumerate(survey.written_shares)},
    }
