"""How far apart two arrays are, and against what scale."""

import numpy as np

FEW_VALUES = 16  # Over fewer, roundings can cancel by luck.
SMALLEST_SCALE = 1e-30

_SMALLEST_MASK = 999.0
_MASK_RATIO = 50
_MASK_ROUNDING = 2.0**-6
_MOST_MASKS = 3  # Masks that are added together give multiples of their value.


def finite_difference(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Zero where the two are equal, infinities and NaN included, and infinite where only one is finite."""
    with np.errstate(all="ignore"):
        gap = np.abs(left.astype(np.result_type(left, right, np.float64)) - right)
    if left.dtype.kind in "iu" and right.dtype.kind in "iu":
        gap = np.maximum(gap, 1)  # Past 2**53, float64 cannot tell neighbours apart.
    return np.where(
        (left == right) | (np.isnan(left) & np.isnan(right)), 0.0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf)
    )


def magnitudes(array: np.ndarray) -> np.ndarray:
    """Zero where the array is not finite."""
    return np.where(np.isfinite(array), np.abs(array.astype(np.result_type(array, np.float64))), 0.0)


def scale_of(array: np.ndarray) -> float:
    """The largest finite magnitude, but for masks: a constant such as -1e9, far from all other values."""
    rest = magnitudes(array)
    largest = level = float(rest.max(initial=0))
    for _ in range(_MOST_MASKS):
        if level < _SMALLEST_MASK or not (rest := rest[rest < 0.98 * level]).size:
            break
        below = float(rest.max())
        if below * _MASK_RATIO <= level:
            return below or 1.0
        level = below
    return largest


def mask_weights(array: np.ndarray) -> np.ndarray:
    """Ones, and for a mask the factor that brings it down to the scale of the other values."""
    sizes = magnitudes(array)
    if sizes.max(initial=0) < _SMALLEST_MASK:
        return np.ones(sizes.shape)
    scale = scale_of(array)
    return np.divide(scale, sizes, out=np.ones(sizes.shape), where=sizes > scale)


def weighted_difference(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """`finite_difference`, in which a mask's roundings count for no more than any other value's."""
    return np.asarray(finite_difference(expected, actual) * mask_weights(expected))


def relative_rms(exact: np.ndarray, actual: np.ndarray, where: np.ndarray) -> float:
    """A mask counts only where it is off by more than a few roundings, and never towards the norm."""
    exact, actual = exact[where], actual[where]
    ordinary = mask_weights(exact) == 1
    gaps = weighted_difference(exact, actual)
    gaps[~ordinary & (gaps <= _MASK_ROUNDING * scale_of(exact))] = 0
    return float(np.linalg.norm(gaps) / max(float(np.linalg.norm(magnitudes(exact)[ordinary])), SMALLEST_SCALE))
