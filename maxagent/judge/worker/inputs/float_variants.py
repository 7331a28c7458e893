"""Other values for a float input: changed element by element, or given the structure of real data row by row."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

STRUCTURES = 12  # How many structures `structured` has for rows.

SCALE = 128  # Enough to overflow a softmax that skips its maximum, on values below 1 too.
_SAMPLE = 4096  # How many elements are looked at to tell what kind of array it is.
_MIN_ROWS_TO_PAD = 64
_MAX_CLUSTERS = 32
_LANES = 128

# A function from a matrix of drawn values to one whose rows have some structure.
Structure = Callable[[np.ndarray], np.ndarray]


# What the drawn values are like


def is_balanced(array: np.ndarray) -> bool:
    """Whether the values are about as often negative as positive."""
    return bool(0.4 < np.mean(array.reshape(-1)[:_SAMPLE].real > 0) < 0.6)


def has_one_sign(array: np.ndarray) -> bool:
    return not np.iscomplexobj(array) and bool(array.min() >= 0 or array.max() <= 0)


def is_coarse(array: np.ndarray) -> bool:
    """Whether a narrower type would hold these float32 values, so that a kernel could use one unseen."""
    if array.dtype != np.float32:
        return False
    lowest_bytes = array.reshape(-1)[:_SAMPLE].view(np.uint32) & 0xFF
    return not lowest_bytes.any()


# Changes to each element


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(np.float32, array.dtype) if np.iscomplexobj(array) else np.float32)


def within_range_of(drawn: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """Clip to the drawn range. It is extended to zero, so that probabilities and variances get tiny values too."""
    low, high = min(float(drawn.min()), 0), max(float(drawn.max()), 0)
    return np.clip(_widened(changed), low, high).astype(drawn.dtype)


def scaled(array: np.ndarray) -> np.ndarray:
    return (_widened(array) * SCALE).astype(array.dtype)


def negated(array: np.ndarray) -> np.ndarray:
    return (-_widened(array)).astype(array.dtype)


def mixed(array: np.ndarray, secret: int) -> np.ndarray:
    """Give each element a secret sign and factor. A constant array, such as a zero bias, gets noise instead."""
    wide = _widened(array)
    noise = np.random.default_rng(secret).random(array.shape, np.float32) - np.float32(0.5)
    is_constant = array.size > 1 and (wide == wide.flat[0]).all() and np.isfinite(wide.flat[0])
    if is_constant:
        width = abs(wide.flat[0]) or _noise_width_for_zeros(array)
        return np.asarray(wide + noise * np.float32(width), array.dtype)
    factors = np.copysign(np.float32(0.75), noise) + noise  # Their magnitudes are from 0.75 to 1.25.
    return np.asarray(wide * factors, array.dtype)


def _noise_width_for_zeros(weights: np.ndarray) -> float:
    """Return the width of uniform noise whose variance is 1 / fan-in, which keeps the scale of a product."""
    fan_in = weights.size / weights.shape[-1] if weights.ndim > 1 else 16
    return (12 / fan_in) ** 0.5


def alike(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Move all along `axes` close to the first, like the tokens of a repetitive text, so that routing is skewed."""
    wide = _widened(array)
    first = wide[tuple(slice(1) if axis in axes else slice(None) for axis in range(array.ndim))]
    return np.asarray(0.8 * first + 0.2 * wide, array.dtype)


# Changes to each row. A row runs along the axes that the reference reduces.


def count_rows(array: np.ndarray, axes: Sequence[int]) -> int:
    return array.size // math.prod(array.shape[axis] for axis in axes)


def structured(
    array: np.ndarray, axes: Sequence[int], run_number: int, max_exponent: int, *, is_gentle: bool
) -> np.ndarray:
    """Give the rows one structure after another. If there are many rows, the last ones become padding.

    An input with few rows needs several runs to show every structure, and each `run_number` goes on where the last
    stopped. No row is made smaller than 2 ** -max_exponent, but for zeros. A gentle change brings no zeros and no new
    sign.
    """
    structures = _gentle_structures(array.real) if is_gentle else _bold_structures(array.real.dtype, max_exponent)

    def change(rows: np.ndarray) -> np.ndarray:
        already_shown = run_number * len(rows)
        for first in range(min(len(rows), len(structures))):
            structure = structures[(already_shown + first) % len(structures)]
            chosen = slice(first, None, len(structures))
            rows[chosen] = structure(rows[chosen])
        if len(rows) >= _MIN_ROWS_TO_PAD and not is_gentle:
            rows[-(len(rows) // 4) :] = 0
        return rows

    return _by_rows(array, axes, change)


def shifted(array: np.ndarray, axes: Sequence[int], max_shift: float, *, keeps_sign: bool) -> np.ndarray:
    """Give the rows large means, which are in turn negative and positive. All shifts count standard deviations.

    A positive mean is so large that its square swallows the variance. A negative one also underflows a softmax whose
    maximum starts at zero.
    """
    epsilon = float(jnp.finfo(array.dtype).eps)
    exponent = math.ceil(math.log2(epsilon**-0.5))
    if epsilon > 1e-6:  # The type is narrower than float32.
        exponent += 1
    upward = min(2.0**exponent, max_shift)
    # In 16 bits, that would not yet underflow the softmax.
    downward = min(max(upward, SCALE), max_shift) if array.dtype.itemsize > 1 else upward

    def change(rows: np.ndarray) -> np.ndarray:
        deviation = _deviation(rows)
        # Nor would it if the values are small, and float32 has the digits to go further.
        further = min(SCALE / deviation, 8 * downward, max_shift) if array.dtype.itemsize > 2 else 0
        means = np.where(np.arange(len(rows)) % 2, upward, -max(downward, further))
        if keeps_sign and has_one_sign(rows):
            means = np.copysign(means, rows.max() + rows.min())
        return np.asarray(rows + (means[:, None] * deviation).astype(np.float32))

    return _by_rows(array, axes, change)


def _by_rows(array: np.ndarray, axes: Sequence[int], change: Structure) -> np.ndarray:
    """Apply `change` to a float32 copy of the array, as a matrix whose rows run along `axes`."""
    if np.iscomplexobj(array):
        return (_by_rows(array.real, axes, change) + 1j * _by_rows(array.imag, axes, change)).astype(array.dtype)
    last_axes = range(-len(axes), 0)
    moved = np.moveaxis(array, axes, last_axes)
    rows = change(moved.astype(np.float32, order="C").reshape(count_rows(array, axes), -1))
    return np.moveaxis(rows.reshape(moved.shape), last_axes, axes).astype(array.dtype, order="C")


def _bold_structures(dtype: np.dtype, max_exponent: int) -> list[Structure]:
    """Return all `STRUCTURES`. Those that find the most faults come first, for an input with few rows."""
    small, smaller, smallest = (_tiny(min(exponent, max_exponent), dtype) for exponent in (9, 13, 20))
    return [
        _ascending,
        np.zeros_like,
        _negative_and_tied,
        small,
        _clustered,
        _descending,
        _interleaved,
        _positive,
        smallest,
        _negative,
        _tied,
        smaller,
    ]


def _gentle_structures(array: np.ndarray) -> list[Structure]:
    signs = [_negative, _positive] if is_balanced(array) else []
    return [_ascending, _tied, *signs, _clustered, _descending, _interleaved]


def _deviation(rows: np.ndarray) -> float:
    """Return the standard deviation, rounded to a power of two, whose multiples add up exactly."""
    with np.errstate(all="ignore"):
        deviation = float(rows.reshape(-1)[: 2**16].std())
    return 2.0 ** round(math.log2(deviation)) if 0 < deviation < math.inf else 1.0


def _ascending(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows)


def _descending(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows)[:, ::-1]


def _tied(rows: np.ndarray) -> np.ndarray:
    """Round to four levels, of which the highest and the lowest occur often. None is zero."""
    step = _deviation(rows)
    levels = np.floor(rows / step)
    middle = np.round(levels.mean(axis=1, keepdims=True))
    return np.asarray((np.clip(levels, middle - 2, middle + 1) + 0.5) * step)


def _clustered(rows: np.ndarray) -> np.ndarray:
    """Sort, and then shuffle in clusters, so that neighbours are alike and the largest lie together."""
    length = rows.shape[1]
    clusters = np.array_split(np.arange(length), min(_MAX_CLUSTERS, math.isqrt(length)))
    order = np.random.default_rng(0).permutation(len(clusters))
    return np.sort(rows)[:, np.concatenate([clusters[number] for number in order])]


def _interleaved(rows: np.ndarray) -> np.ndarray:
    """Put the largest values into one lane of a vector register."""
    positions_by_lane = np.argsort(np.arange(rows.shape[1]) % _LANES, kind="stable")
    return _descending(rows)[:, np.argsort(positions_by_lane)]


def _negative(rows: np.ndarray) -> np.ndarray:
    return np.asarray(-np.abs(rows) - _deviation(rows))


def _positive(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(rows) + _deviation(rows))


def _negative_and_tied(rows: np.ndarray) -> np.ndarray:
    return _tied(_negative(rows))


def _tiny(exponent: int, dtype: np.dtype) -> Structure:
    """Scale down to about 2 ** -exponent, or as far as the type goes without subnormals, which some chips flush."""
    size = max(2.0**-exponent, 16 * float(jnp.finfo(dtype).tiny))
    return lambda rows: rows * np.float32(min(size / _deviation(rows), 1))
