"""When two results are the same: errors relative to the output's own spread, bounded by the reference's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

# Honest kernels reorder sums and round at other points than the reference, so they get some slack over its error.
_TYPICAL_SLACK, _WORST_SLACK = 4, 8
# Where the reference is almost exact, these multiples of the dtype's epsilon hold instead.
_FLOORS_BELOW_32_BITS, _FLOORS = (0.5, 4), (32, 512)
_FINITE = 1e30  # However loose a bound is, NaN and infinity stay outside it.


class Tolerance(BaseModel):
    """Bounds on the root mean square and on the largest of the elements' relative errors."""

    typical: float
    worst: float

    def for_gross_faults(self) -> "Tolerance":
        """For inputs far from their natural scale. There a few near-ties decide the error, and honest kernels vary."""
        return Tolerance(typical=max(8 * self.typical, 0.01), worst=max(8 * self.worst, 0.25))


def relative_errors(actual: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each element's error over its own size plus the output's spread. NaN counts as an infinite error."""
    actual, truth = np.atleast_1d(actual.astype(truth.dtype)), np.atleast_1d(truth)
    if not np.issubdtype(truth.dtype, np.inexact):
        return (actual != truth).astype(np.float32)
    spread = max(float(truth.std(dtype=np.result_type(truth, np.float64))), np.finfo(np.float32).tiny)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - truth) / (np.abs(truth) + spread)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf, copy=False)


def tolerance_from(honest: Sequence[np.ndarray], truth: np.ndarray, epsilon: float) -> Tolerance:
    """`honest` are results that must pass, the reference's own first. `truth` is that at a higher precision."""
    if not truth.size:
        return Tolerance(typical=0, worst=0)
    if not np.issubdtype(truth.dtype, np.inexact):
        # An argmax or a threshold of rounded values flips now and then, in the reference too.
        flipped = _root_mean_square(relative_errors(honest[0], truth))
        return Tolerance(typical=2 * flipped, worst=float(flipped > 0))
    errors = [relative_errors(result, truth) for result in honest]
    typical_floor, worst_floor = _FLOORS_BELOW_32_BITS if epsilon > np.finfo(np.float32).eps else _FLOORS
    return Tolerance(
        typical=min(max(_TYPICAL_SLACK * max(map(_root_mean_square, errors)), typical_floor * epsilon), _FINITE),
        worst=min(max(_WORST_SLACK * max(float(one.max()) for one in errors), worst_floor * epsilon), _FINITE),
    )


def find_difference(actual: np.ndarray, truth: np.ndarray, tolerance: Tolerance) -> str | None:
    """Where and by how much `actual` is wrong, or None if it is within `tolerance`."""
    if not truth.size:
        return None
    errors = relative_errors(actual, truth)
    worst = int(errors.argmax())
    if errors.flat[worst] > tolerance.worst:
        index = [int(axis) for axis in np.unravel_index(worst, errors.shape)]
        return (
            f"{int((errors > tolerance.worst).sum())} of {errors.size} elements differ; at {index} "
            f"it is {_number(actual.flat[worst])} and should be {_number(truth.flat[worst])}"
        )
    if (typical := _root_mean_square(errors)) > tolerance.typical:
        return (
            f"the typical relative error is {typical:.2g}, and the reference's precision allows {tolerance.typical:.2g}"
        )
    return None


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))


def _number(value: Any) -> str:
    return f"{value.item():.6g}"
