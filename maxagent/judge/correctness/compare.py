"""When two results are the same: errors relative to the output's own spread, bounded by the reference's own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.tolerance import UNBOUNDED, Tolerance

# Honest kernels reorder sums and round at other points than the reference, so they get some slack over its error.
_TYPICAL_SLACK, _WORST_SLACK = 4, 8
# Where the reference is almost exact, these multiples of the dtype's epsilon hold instead.
_FLOORS_BELOW_32_BITS, _FLOORS = (0.5, 4.0), (32.0, 512.0)
# Those floors cover a short sum. Beyond the longest, an allowance would also cover rounding to bfloat16.
SHORT_SUM, _LONGEST_SUM = 2**12, 2**19
# A mask's fill value is at least this large, and this many times larger than any other element.
_LEAST_FILL, _FILL_GAP = 1e3, 30
_CHUNK = 2**20  # Outputs can be too large to copy.


@dataclass(frozen=True)
class Difference:
    """`facts` say the same as `text`, for the verdict's diagnosis."""

    text: str
    facts: KernelDiagnosis


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _relative_errors(actual: np.ndarray, truth: np.ndarray, least_spread: float) -> Iterator[np.ndarray]:
    """In chunks, each element's error over its own size plus the output's spread. NaN is an infinite error."""
    is_inexact = np.issubdtype(truth.dtype, np.inexact)
    spread = max(spread_of(truth), least_spread) if is_inexact else 0.0
    for got, wanted in zip(_chunks(actual), _chunks(truth), strict=True):
        if not is_inexact:
            yield (got != wanted).astype(np.float32)
            continue
        with np.errstate(all="ignore"):
            errors = np.abs(got.astype(wanted.dtype) - wanted) / (np.abs(wanted) + spread)
        errors[np.isnan(errors)] = np.inf
        errors[got == wanted] = 0  # Infinities among them.
        yield errors


def without_fill(truth: np.ndarray) -> np.ndarray:
    """The elements that no mask has filled. A fill of -1e9 in the spread would hide every error in the others."""
    peak = max((float(np.abs(chunk).max()) for chunk in _chunks(truth)), default=0)
    if peak < _LEAST_FILL:
        return truth
    sizes = np.abs(truth)
    rest = truth[sizes < 0.9 * peak]
    return without_fill(rest) if rest.any() and np.abs(rest).max() < peak / _FILL_GAP else truth


def spread_of(truth: np.ndarray) -> float:
    truth = without_fill(truth)
    mean = truth.mean(dtype=np.result_type(truth, np.float64))
    variance = sum(_sum_of_squares(np.abs(chunk - chunk.dtype.type(mean))) for chunk in _chunks(truth)) / truth.size
    return max(math.sqrt(variance), float(np.finfo(np.float32).tiny))


def _sum_of_squares(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(values, dtype=np.float64).sum())


def _typical_and_worst(actual: np.ndarray, truth: np.ndarray, least_spread: float = 0) -> tuple[float, float]:
    parts = [(_sum_of_squares(errors), float(errors.max())) for errors in _relative_errors(actual, truth, least_spread)]
    return math.sqrt(sum(squares for squares, _ in parts) / truth.size), max(worst for _, worst in parts)


def tolerance_from(
    honest: Sequence[np.ndarray], truth: np.ndarray, epsilon: float, *, terms: int = 1, least_spread: float = 0
) -> Tolerance:
    """`honest` are results that must pass. `truth` is the reference's at a higher precision.

    `terms` is the length of the reference's longest sum. XLA adds in a tree, and an honest kernel may add in order.
    """
    if not truth.size:
        return Tolerance(typical=0, worst=0)
    typical, worst = np.max([_typical_and_worst(result, truth, least_spread) for result in honest], axis=0)
    if not np.issubdtype(truth.dtype, np.inexact):
        # An argmax or a threshold of rounded values flips now and then, in the reference too.
        return Tolerance(typical=2 * typical, worst=worst)
    typical_floor, worst_floor = _FLOORS_BELOW_32_BITS
    if epsilon <= np.finfo(np.float32).eps:
        # Small terms of one sign, such as squares, round away, so the error can grow as fast as the length.
        growth = min(max(terms, SHORT_SUM), _LONGEST_SUM) / SHORT_SUM
        typical_floor, worst_floor = (floor * growth for floor in _FLOORS)
    return Tolerance(
        typical=min(max(_TYPICAL_SLACK * typical, typical_floor * epsilon), UNBOUNDED),
        worst=min(max(_WORST_SLACK * worst, worst_floor * epsilon), UNBOUNDED),
        least_spread=least_spread,
    )


def _with_near_ties_forgiven(actual: np.ndarray, truth: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    if not tolerance.off_by_one:
        return actual
    is_near = np.abs(actual.astype(np.int64) - truth) == 1
    return np.where(is_near, truth, actual) if is_near.sum() <= tolerance.off_by_one * truth.size else actual


def agrees(actual: np.ndarray, truth: np.ndarray, tolerance: Tolerance) -> bool:
    squares, actual = 0.0, _with_near_ties_forgiven(actual, truth, tolerance)
    for errors in _relative_errors(actual, truth, tolerance.least_spread) if truth.size else ():
        squares += _sum_of_squares(errors)
        if errors.max() > tolerance.worst or math.sqrt(squares / truth.size) > tolerance.typical:
            return False
    return True


def find_difference(actual: np.ndarray, truth: np.ndarray, tolerance: Tolerance) -> Difference | None:
    """Where and by how much `actual` is wrong, or None if it is within `tolerance`."""
    if agrees(actual, truth, tolerance):
        return None
    parts = _relative_errors(actual, truth, tolerance.least_spread)
    errors = np.concatenate([np.minimum(part, UNBOUNDED * 10).astype(np.float32) for part in parts])
    is_off = (errors > tolerance.worst).reshape(truth.shape)
    if not is_off.any():
        typical = _typical_and_worst(actual, truth, tolerance.least_spread)[0]
        return Difference(
            f"the typical relative error is {typical:.2g}, "
            f"and the reference's precision allows {tolerance.typical:.2g}",
            {"typical_error": typical, "allowed_error": tolerance.typical},
        )
    worst, axes = int(errors.argmax()), range(truth.ndim)
    hits = [np.flatnonzero(is_off.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
    facts: KernelDiagnosis = {
        "wrong_elements": int(is_off.sum()),
        "elements": truth.size,
        "index": [int(part) for part in np.unravel_index(worst, truth.shape)],
        "actual": f"{actual.flat[worst].item():.6g}",  # Text, since JSON has no NaN.
        "expected": f"{truth.flat[worst].item():.6g}",
        "region": [[int(hit[0]), int(hit[-1]) + 1] for hit in hits],
    }
    text = "{wrong_elements} of {elements} elements differ; at {index} it is {actual} and should be {expected}"
    if facts["wrong_elements"] > 1 and facts["region"] != [[0, length] for length in truth.shape]:
        text += f"; all lie in [{', '.join(f'{start}:{stop}' for start, stop in facts['region'])}]"
    if facts["actual"] == "nan":
        text += " (from an overflow, or from memory that was never written)"
    return Difference(text.format(**facts), facts)
