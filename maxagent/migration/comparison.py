"""The verdict on one case, reached where neither side's code has run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from maxagent.migration.cases import Case, Expected, Replay, Trial, finite_difference, load_arrays
from maxagent.migration.precision import Precision, judge_precision

Status = Literal["verified", "mismatch", "unverified", "unsupported"]

TOLERANCE = 1e-4  # Of an array's largest magnitude.
# Of a gradient's norm. One ReLU that rounds to the other side of zero moves it by far more than a rounding.
_GRADIENT_TOLERANCE = 1e-2
_NOISE_MARGIN = 10
_SMALLEST_SCALE = 1e-30
_SMALLEST_SAMPLE = 64
_STANDARD_ERRORS = 7


@dataclass(frozen=True)
class Verdict:
    """`error` is the largest over the outputs in eval mode, as a share of their scale."""

    status: Status
    reason: str = ""
    error: float | None = None
    jittable: bool | None = None
    checks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_divergence: str | None = None
    precision: Precision | None = None


class _Difference(Exception):
    def __init__(self, status: Status, reason: str, path: str | None = None) -> None:
        self.verdict = Verdict(status, reason, first_divergence=path)


def tolerance_for(trial: Trial) -> float:
    return max(TOLERANCE, 4 * trial.epsilon)


def judge_case(case: Case, replay: Replay, expected_folder: Path, actual_folder: Path) -> Verdict:
    if replay.weights_error:
        return Verdict("mismatch", replay.weights_error)
    errors = []
    try:
        for trial in case.trials:
            if trial.index in replay.finished:
                expected, actual = (
                    load_arrays(folder, case.results_file(trial)) for folder in (expected_folder, actual_folder)
                )
                errors += (_compare_gradients if trial.gradients else _compare_call)(case, trial, expected, actual)
        if replay.error:
            moment = "building it" if replay.trial is None else f"calling it {case.trials[replay.trial].description}"
            raise _Difference("unsupported", f"{moment} raised {replay.error}")
        _compare_fresh_weights(case.fresh_statistics, replay.fresh_statistics)
    except _Difference as difference:
        return difference.verdict
    if not replay.streams_differ:
        return Verdict("mismatch", "two of its layers have the same random stream, and would draw the same numbers")
    if not errors:
        return Verdict("unverified", "PyTorch's output holds no finite number to compare")
    notes = [*case.notes, *([f"it runs eagerly but not under jit ({replay.jit_error})"] if replay.jit_error else [])]
    checks = [trial.description for trial in case.trials if trial.index in replay.finished]
    precision = judge_precision(case, expected_folder, actual_folder)
    return Verdict(
        "verified", error=max(errors), jittable=not replay.jit_error, checks=checks, notes=notes, precision=precision
    )


def _compare_call(
    case: Case, trial: Trial, expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> list[float]:
    """The errors of the module's own outputs, if this trial's count towards the headline figure."""
    if extra := [name for name in actual if name.startswith("output") and name not in expected]:
        wanted = ", ".join(name for name in expected if name.startswith("output")) or "nothing"
        raise _Difference("mismatch", f"{trial.description}, it returns {extra[0]}, and PyTorch returns {wanted}")
    # A submodule's name ends in its shape, since only a sample of its output is kept.
    shapes = {name.rpartition(" (")[0]: name.rpartition(" (")[2] for name in actual if name.startswith("submodule")}
    errors = []
    for item in trial.expected:
        is_own = item.name.startswith("output")
        label, _, shape = item.name.rpartition(" (") if item.name.startswith("submodule") else (item.name, "", "")
        if item.name in actual:
            error, problem = _difference(
                item, expected[item.name], actual[item.name], trial, is_own and not trial.training
            )
            errors += [error] if is_own and not trial.training and error is not None else []
        elif label in shapes:
            problem = f"has shape ({shapes[label]}, and in PyTorch ({shape}"
        else:
            problem = "is missing" if is_own else None  # JAX's side may fairly not call a stock layer's parts.
        if problem:
            path = label.split()[1].rstrip(":") if shape else None
            site = f" ({case.call_sites[path]})" if path and case.call_sites.get(path) else ""
            raise _Difference("mismatch", f"{trial.description}, {label} {problem}{site}", path)
    return errors


def _difference(
    item: Expected, expected: np.ndarray, actual: np.ndarray, trial: Trial, is_strict: bool
) -> tuple[float | None, str | None]:
    """The error as a share of the array's scale, and what is wrong if anything is."""
    if expected.shape != actual.shape:
        if math.isinf(item.largest_noise) and not is_strict:
            return None, None
        return None, f"has shape {actual.shape}, and in PyTorch {expected.shape}"
    if not expected.size:
        return None, None
    kinds = ["i" if array.dtype.kind == "u" else array.dtype.kind for array in (expected, actual)]
    if kinds[0] != kinds[1] and item.name.startswith("output") and expected.ndim:
        return None, f"is {actual.dtype}, and in PyTorch {expected.dtype}"
    finite = expected[np.isfinite(expected)].astype(np.result_type(expected, np.float64))
    scale = max(float(np.abs(finite).max(initial=0)), _SMALLEST_SCALE)
    gap = float(finite_difference(expected, actual).max())
    allowed = tolerance_for(trial) * scale if expected.dtype.kind in "fc" else 0
    if gap <= allowed:
        return gap / scale if finite.size else None, None
    if gap > allowed + _NOISE_MARGIN * item.largest_noise:
        return None, f"differs by {gap / scale:.1e} of its scale" if math.isfinite(
            gap
        ) else "is not finite where PyTorch's is"
    if is_strict and trial.index == 0:
        raise _Difference(
            "unverified",
            f"PyTorch's own {item.name} moves by {item.largest_noise / scale:.0e} of its scale from one run to "
            "the next (it is ill-conditioned, or draws numbers that cannot be replayed), so a match cannot be shown",
        )
    return None, None


def _compare_gradients(
    case: Case, trial: Trial, expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
) -> list[float]:
    norms = {
        name: float(np.linalg.norm(array[np.isfinite(array)].astype(np.float64))) for name, array in expected.items()
    }
    # A gradient that is zero in exact arithmetic is left with the roundings of the larger ones around it.
    floor = 1e-5 * max(norms.values(), default=0)
    for item in reversed(trial.expected):
        wanted = expected[item.name]
        if item.name not in actual or actual[item.name].shape != wanted.shape:
            raise _Difference("mismatch", f"the {item.name} is missing")
        gap = float(np.linalg.norm(finite_difference(wanted, actual[item.name])[np.isfinite(wanted)]))
        tolerance = max(_GRADIENT_TOLERANCE, 8 * trial.epsilon)
        if gap > tolerance * norms[item.name] + _NOISE_MARGIN * item.total_noise + floor:
            size = f"differs by {gap / max(norms[item.name], floor, _SMALLEST_SCALE):.1e} of its norm"
            raise _Difference("mismatch", f"the {item.name} {size if math.isfinite(gap) else 'is not finite'}")
    return []


def _compare_fresh_weights(expected: Mapping[str, list[float]], actual: Mapping[str, list[float]]) -> None:
    """Loaded weights hide a wrong initialiser, which training from scratch would not."""
    for key, (count, mean, deviation) in expected.items():
        if (
            key not in actual
            or not math.isfinite(mean)
            or not (count >= _SMALLEST_SAMPLE or (deviation == 0 and count > 1))
        ):
            continue
        _, other_mean, other_deviation = actual[key]
        allowed = _STANDARD_ERRORS * max(deviation, other_deviation) * math.sqrt(2 / count) * (deviation > 0)
        allowed += 1e-3 * (abs(mean) + deviation) + 1e-7
        if not (abs(mean - other_mean) <= allowed and abs(deviation - other_deviation) <= allowed):
            raise _Difference(
                "mismatch",
                f"a fresh {key} has mean {other_mean:.3g} and deviation {other_deviation:.3g}, "
                f"and in PyTorch {mean:.3g} and {deviation:.3g}",
            )
