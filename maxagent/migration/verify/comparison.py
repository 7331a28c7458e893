"""The parity on one case, reached where neither side's code has run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from maxagent.migration.emitted.parity_kit.results import dtypes_agree
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.cases import Case, Expected, Replay, Trial
from maxagent.migration.protocol.differences import (
    SMALLEST_SCALE,
    finite_difference,
    magnitudes,
    scale_of,
    weighted_difference,
)
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.verify.precision import Precision, judge_precision

ParityStatus = Literal["verified", "mismatch", "unverified", "unsupported"]
Phase = Literal["importing", "building", "initialising", "loading weights", "calling"]
Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-4  # Of an array's scale.
# Of a gradient's norm. One ReLU that rounds to the other side of zero moves it by far more than a rounding.
_GRADIENT_TOLERANCE = 1e-2
_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_NOISE_MARGIN = 10
_UNSTABLE = 1e-2  # Of an array's scale. What moves so far with a rounding rests on a tie, a kink or a cancellation.
# A result that vanishes at an edge keeps the roundings of its terms. They are about the size of the example's result.
_LEAST_SHARE_AT_AN_EDGE = 0.1
_SMALLEST_SAMPLE = 64
_STANDARD_ERRORS = 7


@dataclass(frozen=True)
class Parity:
    """`error` is the largest over the outputs in eval mode, as a share of their scale."""

    status: ParityStatus
    reason: str = ""
    error: float | None = None
    jittable: bool | None = None
    checks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_divergence: str | None = None
    precision: Precision | None = None
    phase: Phase = "calling"  # Where it failed.
    raised: RaisedError | None = None
    repeatable_attributes: list[str] = field(default_factory=list)  # Those that the parity tests can check.

    @property
    def matches_as_given(self) -> bool:
        """In the example's own dtypes. It may still differ in bfloat16."""
        return self.error is not None


class _Difference(Exception):
    def __init__(self, status: ParityStatus, reason: str, path: str | None = None, phase: Phase = "calling") -> None:
        self.parity = Parity(status, reason, first_divergence=path, phase=phase)


def tolerance_for(trial: Trial, item: Expected) -> float:
    return max(TOLERANCE, 4 * trial.epsilon, 4 * _EPSILONS.get(item.dtype or "", 0))


def compare_case(case: Case, replay: Replay, expected_folder: Path, actual_folder: Path) -> Parity:
    if replay.weights_error:
        return Parity("mismatch", replay.weights_error, phase="loading weights")
    if replay.error and replay.trial is None:
        return Parity("unsupported", f"building it raised {replay.error}", phase="building", raised=replay.error)
    judge = _Judge(case)
    try:
        # A difference on ordinary inputs says more than the same one at an edge.
        for trial in sorted(case.trials, key=lambda trial: trial.is_edge):
            if trial.index in replay.finished:
                expected, actual = (
                    load_arrays(folder, case.results_file(trial)) for folder in (expected_folder, actual_folder)
                )
                if trial.gradients:
                    judge.compare_gradients(trial, expected, actual)
                else:
                    judge.compare_call(trial, expected, actual, replay.finished[trial.index])
        if replay.error and replay.trial is not None:
            reason = f"calling it {case.trials[replay.trial].description} raised {replay.error}"
            return Parity("unsupported", reason, raised=replay.error)
        _compare_fresh_weights(case, replay.fresh_statistics)
    except _Difference as difference:
        return difference.parity
    if not replay.streams_differ:
        return Parity(
            "mismatch",
            "two of its layers have the same random stream, and would draw the same numbers",
            phase="initialising",
        )
    if not judge.errors:
        return Parity("unverified", "PyTorch's output holds no finite number to compare")
    notes = list(case.notes)
    if replay.jit_error:
        notes.append(f"it runs eagerly but not under jit ({replay.jit_error})")
    if replay.gradient_error:
        notes.append(f"JAX cannot take its gradients ({replay.gradient_error})")
    precision = judge_precision(case, expected_folder, actual_folder, judge.repeatable_attributes)
    differs = precision is not None and precision.bfloat16 == "differs"
    return Parity(
        "mismatch" if differs else "verified",
        f"in bfloat16, {precision.reason}" if precision and differs else "",
        error=max(judge.errors),
        jittable=not replay.jit_error,
        checks=[trial.description for trial in case.trials if trial.index in replay.finished],
        notes=notes,
        precision=precision,
        repeatable_attributes=judge.repeatable_attributes,
    )


class _Judge:
    """Raises `_Difference`. It is to see the trials on ordinary inputs first, which set the scales for the edges."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.errors: list[float] = []  # Of the module's own outputs, on ordinary inputs in eval mode.
        self.repeatable_attributes: list[str] = []
        self._ordinary_sizes: dict[str, float] = {}

    def _size(self, trial: Trial, name: str, size: float) -> float:
        if trial.is_edge:
            return max(size, _LEAST_SHARE_AT_AN_EDGE * self._ordinary_sizes.get(name, 0), SMALLEST_SCALE)
        self._ordinary_sizes.setdefault(name, size)
        return max(size, SMALLEST_SCALE)

    def compare_call(self, trial: Trial, expected: Arrays, actual: Arrays, dtypes: Mapping[str, str]) -> None:
        scales = {name: self._size(trial, name, scale_of(array)) for name, array in expected.items()}
        unstable = {item.name for item in trial.expected if item.largest_noise > _UNSTABLE * scales[item.name]}
        extra = [name for name in actual if name not in expected]
        if returned := [name for name in extra if name.startswith("output")]:
            wanted = ", ".join(name for name in expected if name.startswith("output")) or "nothing"
            raise _Difference(
                "mismatch", f"{trial.description}, it returns {returned[0]}, and PyTorch returns {wanted}"
            )
        renamed = [name for name in extra if name.startswith("attribute")]
        # A submodule's name ends in its shape, since only a sample of its output is kept.
        shapes = {name.rpartition(" (")[0]: name.rpartition(" (")[2] for name in extra if name.startswith("submodule")}
        for item in trial.expected:
            label, _, shape = item.name.rpartition(" (") if item.name.startswith("submodule") else (item.name, "", "")
            wanted_array, scale = expected[item.name], scales[item.name]
            # Where one result rests on a tie, so may any integer, even one that PyTorch's other runs left alone.
            is_open = trial.is_edge and (item.name in unstable or (unstable and wanted_array.dtype.kind not in "fc"))
            if is_open:
                problem = None
            elif item.name in actual:
                problem = self._problem(trial, item, wanted_array, actual[item.name], dtypes[item.name], scale)
                is_steady = _NOISE_MARGIN * item.largest_noise <= TOLERANCE * scale
                if trial.index == 0 and item.name.startswith("attribute") and item.dtype and is_steady:
                    self.repeatable_attributes.append(item.name)
            elif label in shapes:
                problem = f"has shape ({shapes[label]}, and in PyTorch ({shape}"
            elif item.name.startswith("attribute"):
                # A cache's keys may name a device or a dtype, so an entry may be found under another key.
                alike = (name for name in renamed if "[" in name and name.split("[")[0] == item.name.split("[")[0])
                matches = (
                    name
                    for name in alike
                    if not self._problem(trial, item, wanted_array, actual[name], dtypes[name], scale)
                )
                if match := next(matches, None):
                    renamed.remove(match)
                problem = None if match else "is missing"
            else:  # JAX's side may fairly not call a stock layer's parts.
                problem = "is missing" if item.name.startswith("output") else None
            if problem:
                path = label.split()[1].rstrip(":") if shape else None
                site = f" ({self._case.call_sites[path]})" if path and self._case.call_sites.get(path) else ""
                raise _Difference("mismatch", f"{trial.description}, {label} {problem}{site}", path)
        if renamed and not unstable:
            raise _Difference("mismatch", f"{trial.description}, it leaves {renamed[0]}, and PyTorch does not")

    def _problem(
        self, trial: Trial, item: Expected, expected: np.ndarray, actual: np.ndarray, dtype: str, scale: float
    ) -> str | None:
        is_headline = item.name.startswith("output") and not trial.training and not trial.is_edge
        if expected.shape != actual.shape:
            if math.isinf(item.largest_noise) and not is_headline:
                return None
            return f"has shape {actual.shape}, and in PyTorch {expected.shape}"
        if item.dtype and not dtypes_agree(item.dtype, dtype):
            return f"is {dtype}, and in PyTorch {item.dtype}"
        if not expected.size:
            return None
        gap = float(weighted_difference(expected, actual).max())
        allowed = tolerance_for(trial, item) * scale if expected.dtype.kind in "fc" else 0
        if gap <= allowed:
            if is_headline and np.isfinite(expected).any():
                self.errors.append(gap / scale)
            return None
        if gap > allowed + _NOISE_MARGIN * item.largest_noise:
            return (
                f"differs by {gap / scale:.1e} of its scale"
                if math.isfinite(gap)
                else "is not finite where PyTorch's is"
            )
        if is_headline and trial.index == 0:
            raise _Difference(
                "unverified",
                f"PyTorch's own {item.name} moves by {item.largest_noise / scale:.0e} of its scale from one run to "
                "the next (it is ill-conditioned, or draws numbers that cannot be replayed), "
                "so a match cannot be shown",
            )
        return None

    def compare_gradients(self, trial: Trial, expected: Arrays, actual: Arrays) -> None:
        norms = {
            name: self._size(trial, name, float(np.linalg.norm(magnitudes(array)))) for name, array in expected.items()
        }
        # A gradient that is zero in exact arithmetic is left with the roundings of the larger ones around it.
        floor = 1e-5 * max(norms.values(), default=0)
        for item in reversed(trial.expected):
            wanted, norm = expected[item.name], norms[item.name]
            if item.name not in actual or actual[item.name].shape != wanted.shape:
                raise _Difference("mismatch", f"{trial.description}, the {item.name} is missing")
            noise = _NOISE_MARGIN * item.total_noise
            if trial.is_edge and (noise > max(norm, floor) or not np.isfinite(wanted).all()):
                continue
            gap = float(np.linalg.norm(finite_difference(wanted, actual[item.name])[np.isfinite(wanted)]))
            if gap > max(_GRADIENT_TOLERANCE, 8 * trial.epsilon) * norm + noise + floor:
                problem = f"differs by {gap / max(norm, floor):.1e} of its norm"
                problem = problem if math.isfinite(gap) else "is not finite where PyTorch's is"
                raise _Difference("mismatch", f"{trial.description}, the {item.name} {problem}")


def _compare_fresh_weights(case: Case, actual: Mapping[str, list[float]]) -> None:
    """Loaded weights hide a wrong initialiser, which training from scratch would not."""
    before_its_parents = case.construction.statistics if case.construction else {}
    for key, expected in case.fresh_statistics.items():
        if key in actual and not any(
            _could_be_drawn_alike(statistics, actual[key])
            for statistics in (expected, before_its_parents.get(key, expected))
        ):
            raise _Difference(
                "mismatch",
                f"a fresh {key} has mean {actual[key][1]:.3g} and deviation {actual[key][2]:.3g}, "
                f"and in PyTorch {expected[1]:.3g} and {expected[2]:.3g}",
                phase="initialising",
            )


def _could_be_drawn_alike(expected: list[float], actual: list[float]) -> bool:
    (count, mean, deviation), (_, other_mean, other_deviation) = expected, actual
    if not math.isfinite(mean) or not (count >= _SMALLEST_SAMPLE or (deviation == 0 and count > 1)):
        return True
    allowed = _STANDARD_ERRORS * max(deviation, other_deviation) * math.sqrt(2 / count) * (deviation > 0)
    allowed += 1e-3 * (abs(mean) + deviation) + 1e-7
    return abs(mean - other_mean) <= allowed and abs(deviation - other_deviation) <= allowed
