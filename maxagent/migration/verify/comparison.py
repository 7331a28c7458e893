"""Whether one case behaves under JAX as it did under PyTorch. It is decided here, where neither side's code runs."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.cases import Case, CaseReplay
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.slow_lines import SlowLine
from maxagent.migration.verify.fresh_weights import fresh_weight_problem
from maxagent.migration.verify.precision import Precision, compare_precision
from maxagent.migration.verify.trial_comparison import ActualArray, OriginalTooNoisy, ResultsDiffer, TrialComparer

ParityStatus = Literal["verified", "mismatch", "unverified", "unsupported"]
Phase = Literal["importing", "building", "initialising", "loading weights", "calling"]


@dataclass(frozen=True)
class Parity:
    """How well a migrated module matches its original on one case."""

    status: ParityStatus
    reason: str = ""  # For people. Code reads the fields below.
    # Of a failure:
    phase: Phase = "calling"
    raised: RaisedError | None = None  # The exception, with its kind, file and line.
    first_divergence: str | None = None  # The path of the first submodule whose output differs.
    # Of a match in the example's own dtypes:
    error: float | None = None  # The largest over the outputs in eval mode, as a share of their scale.
    jittable: bool | None = None
    notes: list[str] = field(default_factory=list)
    slow_lines: list[SlowLine] = field(default_factory=list)
    precision: Precision | None = None
    repeatable_attributes: list[str] = field(default_factory=list)  # Those that the parity tests can check.

    @property
    def matches_as_given(self) -> bool:
        """Whether it matches in the example's own dtypes. It may still differ in bfloat16."""
        return self.error is not None


def compare_case(case: Case, replay: CaseReplay, expected_folder: Path, actual_folder: Path) -> Parity:
    """Hold the results that JAX left in `actual_folder` against those that PyTorch left in `expected_folder`."""
    if replay.incomparable:
        return Parity("unverified", replay.incomparable)
    if replay.weights_error:
        return Parity("mismatch", replay.weights_error, "loading weights")
    if replay.error and replay.trial is None:
        return Parity("unsupported", f"building it raised {replay.error}", "building", replay.error)
    try:
        comparer = _compare_trials(case, replay, expected_folder, actual_folder)
    except ResultsDiffer as difference:
        return Parity("mismatch", str(difference), first_divergence=difference.submodule)
    except OriginalTooNoisy as doubt:
        return Parity("unverified", str(doubt))
    if replay.error and replay.trial is not None:
        reason = f"calling it {case.trials[replay.trial].description} raised {replay.error}"
        return Parity("unsupported", reason, "calling", replay.error)
    if case.function:  # It was compared without jit, so only that it cannot be jitted may be known.
        jittable, error = False if replay.jit_error else None, max(comparer.errors, default=0.0)
        return Parity(
            "verified", error=error, jittable=jittable, notes=_notes(case, replay), slow_lines=replay.slow_lines
        )
    if problem := fresh_weight_problem(case, replay.fresh_statistics):
        return Parity("mismatch", problem, "initialising")
    if not replay.streams_differ:
        reason = "two of its layers have the same random stream, and would draw the same numbers"
        return Parity("mismatch", reason, "initialising")
    if not comparer.errors:
        return Parity("unverified", "PyTorch's output holds no finite number to compare")

    precision = compare_precision(case, expected_folder, actual_folder, comparer.repeatable_attributes)
    parity = Parity(
        "verified",
        error=max(comparer.errors),
        jittable=not replay.jit_error,
        notes=_notes(case, replay),
        slow_lines=replay.slow_lines,
        precision=precision,
        repeatable_attributes=comparer.repeatable_attributes,
    )
    if precision and precision.bfloat16 == "differs":
        return replace(parity, status="mismatch", reason=f"in bfloat16, {precision.reason}")
    return parity


def _compare_trials(case: Case, replay: CaseReplay, expected_folder: Path, actual_folder: Path) -> TrialComparer:
    comparer = TrialComparer(case)
    finished = [trial for trial in case.trials if trial.index in replay.finished]
    # A difference on ordinary inputs says more than the same one in an edge case.
    for trial in sorted(finished, key=lambda trial: trial.is_edge):
        expected = load_arrays(expected_folder, case.results_file(trial))
        values = load_arrays(actual_folder, case.results_file(trial))
        results = replay.finished[trial.index]
        actual = {result.label: ActualArray(values[result.label.name], result.dtype) for result in results}
        if trial.gradients:
            comparer.compare_gradients(trial, expected, actual)
        else:
            comparer.compare_call(trial, expected, actual)
    return comparer


def _notes(case: Case, replay: CaseReplay) -> list[str]:
    notes = list(case.notes)
    if replay.jit_error and not case.function:
        notes.append(f"it runs eagerly but not under jit ({replay.jit_error})")
    if replay.gradient_error:
        notes.append(f"JAX cannot take its gradients ({replay.gradient_error})")
    return notes
