"""When two results are the same: errors relative to the output's own spread, bounded by the reference's own.

Throughout, `expected` is the reference's output at a higher precision, and `actual` is what is held against it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.tolerance import UNBOUNDED, Tolerance

# Honest kernels reorder sums and round at other points than the reference, so they get some slack over its error.
_TYPICAL_SLACK, _WORST_SLACK = 4, 8
# Where the reference is almost exact, these multiples of the dtype's epsilon hold for the typical and the worst error.
_FLOORS_BELOW_32_BITS = 0.5, 4.0
_FLOORS = 32.0, 512.0
# Those floors cover a short sum. Beyond the longest, an allowance would also cover rounding to bfloat16.
SHORT_SUM, _LONGEST_SUM = 2**12, 2**19
# A mask's fill value is at least this large, and this many times larger than any other element.
_LEAST_FILL, _FILL_GAP = 1e3, 30
_CHUNK = 2**20  # Outputs can be too large to copy.


@dataclass(frozen=True)
class Difference:
    """How an output is wrong. `facts` say the same as `text`, for the verdict's diagnosis."""

    text: str
    facts: KernelDiagnosis


def agrees(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> bool:
    """Whether both the typical and the worst relative error are within the tolerance."""
    if not expected.size:
        return True
    actual = _with_near_ties_forgiven(actual, expected, tolerance)
    squares = 0.0
    for errors in _relative_errors(actual, expected, tolerance.least_spread):
        if tolerance.largest_counted:
            errors = np.where(np.isfinite(errors), np.minimum(errors, tolerance.largest_counted), errors)
        squares += _sum_of_squares(errors)
        if errors.max() > tolerance.worst or math.sqrt(squares / expected.size) > tolerance.typical:
            return False
    return True


def find_difference(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference | None:
    """Where and by how much `actual` is wrong, or None if it is within the tolerance."""
    if agrees(actual, expected, tolerance):
        return None
    chunks = _relative_errors(actual, expected, tolerance.least_spread)
    errors = np.concatenate([np.minimum(chunk, UNBOUNDED * 10).astype(np.float32) for chunk in chunks])
    is_wrong = (errors > tolerance.worst).reshape(expected.shape)
    if is_wrong.any():
        return _describe_wrong_elements(actual, expected, is_wrong, worst=int(errors.argmax()))
    typical, _ = _typical_and_worst(actual, expected, tolerance.least_spread)
    return Difference(
        f"the typical relative error is {typical:.2g}, and the reference's precision allows {tolerance.typical:.2g}",
        {"typical_error": typical, "allowed_error": tolerance.typical},
    )


def _describe_wrong_elements(actual: np.ndarray, expected: np.ndarray, is_wrong: np.ndarray, worst: int) -> Difference:
    """`worst` is the flat index of the element with the largest error."""
    region = [_wrong_range(is_wrong, axis) for axis in range(expected.ndim)]
    facts: KernelDiagnosis = {
        "wrong_elements": int(is_wrong.sum()),
        "elements": expected.size,
        "index": [int(position) for position in np.unravel_index(worst, expected.shape)],
        "actual": f"{actual.flat[worst].item():.6g}",
        "expected": f"{expected.flat[worst].item():.6g}",
        "region": region,
    }
    text = "{wrong_elements} of {elements} elements differ; at {index} it is {actual} and should be {expected}"
    is_everywhere = region == [[0, length] for length in expected.shape]
    if facts["wrong_elements"] > 1 and not is_everywhere:
        text += f"; all lie in [{', '.join(f'{start}:{stop}' for start, stop in region)}]"
    if facts["actual"] == "nan":
        text += " (from an overflow, or from memory that was never written)"
    return Difference(text.format(**facts), facts)


def _wrong_range(is_wrong: np.ndarray, axis: int) -> list[int]:
    """The start and the stop of the shortest slice along an axis that holds every wrong element."""
    other_axes = tuple(other for other in range(is_wrong.ndim) if other != axis)
    positions = np.flatnonzero(is_wrong.any(axis=other_axes))
    return [int(positions[0]), int(positions[-1]) + 1]


def tolerance_from(
    honest: Sequence[np.ndarray], expected: np.ndarray, epsilon: float, *, terms: int = 1, least_spread: float = 0
) -> Tolerance:
    """A tolerance that all the `honest` results pass, with some slack.

    `terms` is the length of the reference's longest sum. XLA adds in a tree, and an honest kernel may add in order.
    """
    if not expected.size:
        return Tolerance(typical=0, worst=0)
    typical, worst = np.max([_typical_and_worst(result, expected, least_spread) for result in honest], axis=0)
    if not np.issubdtype(expected.dtype, np.inexact):
        # An argmax or a threshold of rounded values flips now and then, in the reference too.
        return Tolerance(typical=2 * typical, worst=worst)
    if epsilon > np.finfo(np.float32).eps:
        typical_floor, worst_floor = _FLOORS_BELOW_32_BITS
    else:
        # Small terms of one sign, such as squares, round away, so the error can grow as fast as the length.
        growth = min(max(terms, SHORT_SUM), _LONGEST_SUM) / SHORT_SUM
        typical_floor, worst_floor = (floor * growth for floor in _FLOORS)
    return Tolerance(
        typical=min(max(_TYPICAL_SLACK * typical, typical_floor * epsilon), UNBOUNDED),
        worst=min(max(_WORST_SLACK * worst, worst_floor * epsilon), UNBOUNDED),
        least_spread=least_spread,
    )


def spread_of(expected: np.ndarray) -> float:
    """The standard deviation of the elements that no mask has filled. It is never zero."""
    values = without_fill(expected)
    mean = values.mean(dtype=np.result_type(values, np.float64))
    variance = sum(_sum_of_squares(np.abs(chunk - chunk.dtype.type(mean))) for chunk in _chunks(values)) / values.size
    return max(math.sqrt(variance), float(np.finfo(np.float32).tiny))


def without_fill(expected: np.ndarray) -> np.ndarray:
    """The elements that no mask has filled. A fill of -1e9 in the spread would hide every error in the others."""
    peak = max((float(np.abs(chunk).max()) for chunk in _chunks(expected)), default=0)
    if peak < _LEAST_FILL:
        return expected
    rest = expected[np.abs(expected) < 0.9 * peak]
    peak_is_fill = rest.any() and np.abs(rest).max() < peak / _FILL_GAP
    return without_fill(rest) if peak_is_fill else expected


def _with_near_ties_forgiven(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Correct the integers that are off by one, unless there are more of them than the tolerance allows."""
    if not tolerance.off_by_one:
        return actual
    is_near = np.abs(actual.astype(np.int64) - expected) == 1
    if is_near.sum() > tolerance.off_by_one * expected.size:
        return actual
    return np.where(is_near, expected, actual)


def _typical_and_worst(actual: np.ndarray, expected: np.ndarray, least_spread: float) -> tuple[float, float]:
    """The root mean square of the relative errors, and the largest."""
    squares, worst = 0.0, 0.0
    for errors in _relative_errors(actual, expected, least_spread):
        squares += _sum_of_squares(errors)
        worst = max(worst, float(errors.max()))
    return math.sqrt(squares / expected.size), worst


def _relative_errors(actual: np.ndarray, expected: np.ndarray, least_spread: float) -> Iterator[np.ndarray]:
    """Yield in chunks each element's error, over its own size plus the output's spread.

    NaN is an infinite error, and an integer that differs is an error of 1.
    """
    is_float = np.issubdtype(expected.dtype, np.inexact)
    spread = max(spread_of(expected), least_spread) if is_float else 0.0
    for got, wanted in zip(_chunks(actual), _chunks(expected), strict=True):
        if not is_float:
            yield (got != wanted).astype(np.float32)
            continue
        with np.errstate(all="ignore"):
            errors = np.abs(got.astype(wanted.dtype) - wanted) / (np.abs(wanted) + spread)
        errors[np.isnan(errors)] = np.inf
        errors[got == wanted] = 0  # Equal infinities have a difference of NaN.
        yield errors


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _sum_of_squares(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(values, dtype=np.float64).sum())
