"""Comparing files of an unknown format, in which floats may lie at any offset and may differ by their roundings."""

from typing import NamedTuple

import numpy as np

_TOLERANCE = 1e-4  # Of a float's own size, or of the usual size of its neighbours.
_NEIGHBOURS = 64
# Read as floats, integers and text are mostly outside this range, so they must be equal.
_SMALLEST, _LARGEST = 1e-20, 1e9


class ByteDifference(NamedTuple):
    """The `offsets` of the bytes that no rounding explains, and the largest rounding that explains others."""

    offsets: np.ndarray
    rounding: float = 0.0


def byte_difference(expected: np.ndarray, actual: np.ndarray) -> ByteDifference:
    """Compare two equally long strings of bytes, which may hold float32 or float64."""
    least = unequal = ByteDifference(np.flatnonzero(expected != actual))
    # One reading must explain the whole file, since some reading explains almost any single byte.
    for dtype in map(np.dtype, ("<f4", "<f8")):
        for start in range(dtype.itemsize):
            if len(least.offsets) and len(expected) >= start + dtype.itemsize:
                reading = _read_as_floats(expected, actual, unequal.offsets, dtype, start)
                least = min(least, reading, key=lambda difference: len(difference.offsets))
    return least


def _read_as_floats(
    expected: np.ndarray, actual: np.ndarray, offsets: np.ndarray, dtype: np.dtype, start: int
) -> ByteDifference:
    """The difference at `offsets`, if floats of `dtype` follow each other from `start`."""
    count = (len(expected) - start) // dtype.itemsize
    with np.errstate(all="ignore"):
        left, right = (np.frombuffer(data, dtype, count, start).astype(np.float64) for data in (expected, actual))
        sizes = np.where(_is_ordinary(left), np.abs(left), 0)
        blocks = np.pad(sizes, (0, -count % _NEIGHBOURS), mode="symmetric").reshape(-1, _NEIGHBOURS)
        usual = np.repeat(np.median(blocks, axis=1), _NEIGHBOURS)[:count]
        gaps = np.abs(left - right) / np.maximum(np.maximum(sizes, usual), _SMALLEST)
    is_rounding = (gaps <= _TOLERANCE) & _is_ordinary(left) & _is_ordinary(right)
    places = (offsets - start) // dtype.itemsize
    is_explained = (places >= 0) & (places < count) & is_rounding[places.clip(0, count - 1)]
    return ByteDifference(offsets[~is_explained], float(gaps[is_rounding].max(initial=0)))


def _is_ordinary(values: np.ndarray) -> np.ndarray:
    return np.asarray((values == 0) | ((np.abs(values) >= _SMALLEST) & (np.abs(values) <= _LARGEST)))
