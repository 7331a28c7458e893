"""Checking a FlyDSL kernel: all of it at a small shape that speaks for the full one, and a sample at the full one."""

import contextlib
import math
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxagent.judge.correctness.reference_outputs import Checked, ReferenceOutputs, unusable
from maxagent.judge.flydsl_submission import Launches
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Sizes, Task
from maxagent.judge.targets.base import FULL_SHAPE_SECONDS, QUICK_SECONDS, RUNS_OF_THE_REFERENCE, CheckOptions

_VARIANTS = 4
_NOT_WORTH_REDUCING = 0.3
_TRIPS, _SHORT_AXIS = 4, 16


def reduced_shapes(task: Task, full: SurveySummary) -> Iterator[Sizes]:
    """Best first: two or three tiles along each axis of the output, and a few trips of the longest loop."""
    first, wanted = sum(len(spec.shape) for spec in task.full.inputs), {}
    along_output: list[str] = []
    for name, dimension in task.dimensions.items():
        small = next(iter(dimension.extents.values()))[first:]
        axes = zip(task.full.outputs[0].shape, small, full.tile, strict=False)
        if shares := [tile / length for length, less, tile in axes if less != length]:
            wanted[name] = dimension.full * max(shares) * (2 + len(along_output) % 2)
            along_output.append(name)
        elif dimension.full > _SHORT_AXIS and max(full.trips, default=0) > _TRIPS:
            wanted[name] = dimension.full * _TRIPS / max(full.trips)
    # A size that is unrolled into the code cannot be turned down.
    choices = [list(wanted), along_output, *([name] for name in along_output)]
    seen: list[Sizes] = [{}]
    for names, factor in ((names, factor) for names in choices for factor in (1, 2, 8)):
        settings = {name: _setting(task, name, factor * max(wanted[name], _SHORT_AXIS)) for name in names}
        sizes = {name: size for name, size in settings.items() if size}
        with contextlib.suppress(ValueError):
            task.at(sizes)
            if sizes not in seen:
                seen.append(sizes)
                yield sizes


def _setting(task: Task, name: str, least: float) -> int | None:
    """Round sizes first, unless the full one is ragged: then its ragged end is kept."""
    dimension = task.dimensions[name]
    enough = [size for size in dimension.extents if size >= least - 1e-6]
    alike = [
        size
        for size in enough
        if math.gcd(size, 32) == math.gcd(dimension.full, 32) and size & size - 1 in (0, size * 2 // 3)
    ]
    ragged = [size for size in enough if size % 128 == dimension.full % 128 != 0]
    return min(ragged or alike or enough, default=None)


class Check:
    def __init__(self, submission: Launches, request: CheckOptions, full: SurveySummary) -> None:
        self._submission, self._request, self._full = submission, request, full
        self._task, self._checked = submission.task, Checked()

    def run(self) -> Checked:
        """Raises `Rejected` unless the kernel is correct."""
        asked, attempt = self._request.full_shape, self._submission.attempt
        is_small = self._full.seconds < _NOT_WORTH_REDUCING
        objection = "it is small" if is_small else self._at_a_reduced_shape()
        if objection:
            if self._seconds({}) > (FULL_SHAPE_SECONDS if asked is True else attempt.seconds_left):
                raise Rejected(
                    "unverified",
                    f"the full shape is too large to interpret, and {objection}; take every size from the inputs, "
                    "use a smaller --shape, or pass --skip-correctness for the speed figures alone",
                )
            attempt.extend(2 * self._seconds({}) * (asked is True))
            self._interpret(self._submission.program(0), self._request.oracle.at({}))
        elif asked:
            self._at_the_full_shape(self._request.full_shape_seconds if asked is True else QUICK_SECONDS)
        return self._checked

    def _seconds(self, sizes: Sizes, variants: int = _VARIANTS) -> float:
        share = math.prod(size / self._task.dimensions[name].full for name, size in sizes.items())
        return variants * (share * self._full.seconds + RUNS_OF_THE_REFERENCE * self._task.reference_seconds(sizes))

    def _at_a_reduced_shape(self) -> str | None:
        """What speaks against stopping there, if anything does."""
        for sizes in reduced_shapes(self._task, self._full):
            if self._seconds(sizes) > self._submission.attempt.seconds_left:
                continue
            try:
                program = self._submission.at(sizes)
            except Rejected as rejection:
                if rejection.verdict in ("timeout", "crashed"):
                    raise
                continue
            answers = self._request.oracle.at(sizes)
            try:
                if answers.variants and (reduced := self._interpret(program, answers)):
                    return self._skipped_work(reduced, answers)
            except Rejected as rejection:
                if rejection.diagnosis.get("rule") != "out-of-range":
                    raise
                return f"at a reduced shape {rejection.reason}"  # The survey saw nothing of the kind at the full one.
        return "it is not the same kernel at any shape that is small enough"

    def _skipped_work(self, reduced: SurveySummary, answers: ReferenceOutputs) -> str | None:
        """The full shape's figures come from a sample, so only a gross difference counts."""
        full, reference = self._full, answers.expectation.traced_flops
        shares = [
            ("the reference's FLOPs", full.flops / (self._task.traced_flops or 1), reduced.flops / (reference or 1))
        ]
        for verb, large, small in (
            ("reads", full.read_shares, reduced.read_shares),
            ("writes", full.written_shares, reduced.written_shares),
        ):
            shares += [
                (f"the {verb} of tensor {number}", *pair) for number, pair in enumerate(zip(large, small, strict=True))
            ]
        for what, at_full, at_reduced in shares:
            if at_full < 0.6 * min(at_reduced, 1):
                return f"it does {at_full:.0%} of {what} at the full shape and {at_reduced:.0%} at the reduced one"
        return None

    def _at_the_full_shape(self, budget: float) -> None:
        program, attempt = self._submission.program(0), self._submission.attempt
        is_whole = self._seconds({}, variants=1) < budget
        if not is_whole and not (self._full.can_be_sampled and RUNS_OF_THE_REFERENCE * self._task.cpu_seconds < budget):
            self._checked.notes += ["The full shape is too large to check."] * (self._request.full_shape is True)
            return
        attempt.extend(2 * budget)
        answers = self._request.oracle.at({}, only_one_variant=True)
        self._interpret(program, answers, seed=None if is_whole else secrets.randbits(20), seconds=budget)

    def _interpret(
        self, program: Path, answers: ReferenceOutputs, seed: int | None = None, seconds: float = 0
    ) -> SurveySummary | None:
        if not answers.variants:
            raise unusable(answers)
        arguments: dict[str, Any] = {
            "sizes": answers.sizes,
            "variants": answers.variants,
            "seed": seed,
            "seconds": seconds,
        }
        report, folder = self._submission.examine(
            "interpret", program, answers.given, full=self._full.model_dump(mode="json"), **arguments
        )
        if report["profile"] is None:
            return None
        if seed is None:
            for variant in answers.variants:
                answers.compare(folder, variant)
            self._checked.answers.append(answers)
        else:
            count = answers.compare_sample(folder, answers.variants[0])
            self._checked.notes.append(
                f"At the full shape, {count:,} elements from a random sample of workgroups match."
            )
        self._checked.notes += [note for note in report["notes"] if note not in self._checked.notes]
        return SurveySummary(**report["profile"])
