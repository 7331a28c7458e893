"""How far apart two arrays are, and against what scale.

A mask, here, is a huge constant such as -1e9 among ordinary values. It must not hide a difference in the others.
"""

import numpy as np

FEW_VALUES = 16  # Over fewer, roundings can cancel by luck.
SMALLEST_SCALE = 1e-30

_SMALLEST_MASK = 999.0
_MASK_RATIO = 50  # A mask is at least so many times the largest ordinary value.
_SAME_MASK = 0.98  # Values this close to a mask are that mask, with a score added to it.
_MASK_ROUNDING = 2.0**-6
_MOST_MASKS = 3  # Masks that are added together give multiples of their value.


def finite_difference(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each element's distance: zero where the two are equal or both NaN, and infinite where only one is finite."""
    with np.errstate(all="ignore"):
        gap = np.abs(left.astype(np.result_type(left, right, np.float64)) - right)
    if left.dtype.kind in "iu" and right.dtype.kind in "iu":
        gap = np.maximum(gap, 1)  # Past 2**53, float64 cannot tell neighbours apart.
    is_same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(is_same, 0.0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf))


def magnitudes(array: np.ndarray) -> np.ndarray:
    """The absolute values in float64, with zero where the array is not finite."""
    return np.where(np.isfinite(array), np.abs(array.astype(np.result_type(array, np.float64))), 0.0)


def scale_of(array: np.ndarray) -> float:
    """The largest finite magnitude that is not a mask."""
    rest = magnitudes(array)
    largest = level = float(rest.max(initial=0))
    for _ in range(_MOST_MASKS):
        if level < _SMALLEST_MASK:
            break
        rest = rest[rest < _SAME_MASK * level]
        if not rest.size:
            break
        below = float(rest.max())
        if below * _MASK_RATIO <= level:
            return below or 1.0
        level = below
    return largest


def mask_weights(array: np.ndarray) -> np.ndarray:
    """A weight for each element: 1, or for a mask the factor that brings it down to the scale of the others."""
    sizes = magnitudes(array)
    if sizes.max(initial=0) < _SMALLEST_MASK:
        return np.ones(sizes.shape)
    scale = scale_of(array)
    return np.divide(scale, sizes, out=np.ones(sizes.shape), where=sizes > scale)


def weighted_difference(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """`finite_difference`, in which a mask's roundings count for no more than any other value's."""
    return np.asarray(finite_difference(expected, actual) * mask_weights(expected))


def relative_rms(exact: np.ndarray, actual: np.ndarray, where: np.ndarray) -> float:
    """The norm of the difference over that of `exact`, on the elements that `where` selects.

    A mask counts only where it is off by more than a few roundings, and never towards the norm of `exact`.
    """
    exact, actual = exact[where], actual[where]
    is_ordinary = mask_weights(exact) == 1
    gaps = weighted_difference(exact, actual)
    gaps[~is_ordinary & (gaps <= _MASK_ROUNDING * scale_of(exact))] = 0
    norm = float(np.linalg.norm(magnitudes(exact)[is_ordinary]))
    return float(np.linalg.norm(gaps) / max(norm, SMALLEST_SCALE))
