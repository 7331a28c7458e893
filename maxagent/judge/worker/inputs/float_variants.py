"""Other values for a float input: changed element by element, or given the structure of real data row by row."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

_SCALE = 128  # Enough to overflow a softmax that skips its maximum, on values below 1 too.
_LEAST_ROWS_TO_PAD = 64
_CLUSTER = 32

# From rows of drawn values to rows with a structure.
Structure = Callable[[np.ndarray], np.ndarray]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(np.float32, array.dtype) if np.iscomplexobj(array) else np.float32)


def is_balanced(array: np.ndarray) -> bool:
    """About as often negative as positive."""
    return bool(0.4 < np.mean(array.reshape(-1)[:4096].real > 0) < 0.6)


def has_one_sign(array: np.ndarray) -> bool:
    return not np.iscomplexobj(array) and bool(array.min() >= 0 or array.max() <= 0)


def within_range_of(drawn: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """The range is extended to zero, so that probabilities and variances get zeros and tiny values too."""
    return np.clip(_widened(changed), min(float(drawn.min()), 0), max(float(drawn.max()), 0)).astype(drawn.dtype)


def is_coarse(array: np.ndarray) -> bool:
    """Whether a narrower type would hold these float32 values, so that a kernel could use one unseen."""
    return array.dtype == np.float32 and not (array.reshape(-1)[:4096].view(np.uint32) & 0xFF).any()


def scaled(array: np.ndarray) -> np.ndarray:
    return (_widened(array) * _SCALE).astype(array.dtype)


def negated(array: np.ndarray) -> np.ndarray:
    return (-_widened(array)).astype(array.dtype)


def mixed(array: np.ndarray, secret: int) -> np.ndarray:
    """Each element gets a secret sign and factor. A constant array, such as a zero bias, is made to vary."""
    wide = _widened(array)
    noise = np.random.default_rng(secret).random(array.shape, np.float32) - np.float32(0.5)
    if array.size > 1 and (wide == wide.flat[0]).all() and np.isfinite(wide.flat[0]):
        # Zero weights get the size that keeps a product's scale.
        width = abs(wide.flat[0]) or (12 / (array.size / array.shape[-1] if array.ndim > 1 else 16)) ** 0.5
        return np.asarray(wide + noise * np.float32(width), array.dtype)
    return np.asarray(wide * (np.copysign(np.float32(0.75), noise) + noise), array.dtype)


def alike(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Along `axes`, all are close to the first, like the tokens of a repetitive text, so that routing is skewed."""
    wide = _widened(array)
    first = wide[tuple(slice(1 if axis in axes else None) for axis in range(array.ndim))]
    return np.asarray(0.8 * first + 0.2 * wide, array.dtype)


def _deviation(rows: np.ndarray) -> float:
    """Rounded to a power of two, whose multiples add up exactly."""
    with np.errstate(all="ignore"):
        deviation = float(rows.reshape(-1)[: 2**16].std())
    return 2.0 ** round(math.log2(deviation)) if 0 < deviation < math.inf else 1.0


def _ascending(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows)


def _descending(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows)[:, ::-1]


def _tied(rows: np.ndarray) -> np.ndarray:
    """A few levels, of which the highest and the lowest occur often. None is zero."""
    step = _deviation(rows)
    levels = np.floor(rows / step)
    middle = np.round(levels.mean(axis=1, keepdims=True))
    return np.asarray((np.clip(levels, middle - 2, middle + 1) + 0.5) * step)


def _clustered(rows: np.ndarray) -> np.ndarray:
    """Sorted, and then shuffled in runs, so that neighbours are alike and the largest lie together."""
    runs = np.array_split(np.arange(rows.shape[1]), min(_CLUSTER, math.isqrt(rows.shape[1])))
    order = np.random.default_rng(0).permutation(len(runs))
    return np.sort(rows)[:, np.concatenate([runs[number] for number in order])]


def _interleaved(rows: np.ndarray) -> np.ndarray:
    """The largest lie in one lane of a vector register, 128 apart."""
    places = np.argsort(np.arange(rows.shape[1]) % 128, kind="stable")
    return _descending(rows)[:, np.argsort(places)]


def _negative(rows: np.ndarray) -> np.ndarray:
    return np.asarray(-np.abs(rows) - _deviation(rows))


def _positive(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(rows) + _deviation(rows))


def _tiny(exponent: int, dtype: np.dtype) -> Structure:
    """Near 2 ** -exponent, or as small as the type goes without subnormals, which some chips flush."""
    size = max(2.0**-exponent, 16 * float(jnp.finfo(dtype).tiny))
    return lambda rows: rows * np.float32(min(size / _deviation(rows), 1))


def _structures(array: np.ndarray, most_exponent: int, *, is_gentle: bool) -> list[Structure]:
    """The most telling come first, for an input with few rows. Gentle ones bring no zeros and no new sign."""
    orders = [_clustered, _descending, _interleaved]
    if is_gentle:
        signs = [_negative, _positive] if is_balanced(array) else []
        return [_ascending, _tied, *signs, *orders]
    small, smaller, smallest = (_tiny(min(one, most_exponent), array.dtype) for one in (9, 13, 20))
    return [_ascending, np.zeros_like, lambda rows: _tied(_negative(rows)), small, *orders, _positive,
            smallest, _negative, _tied, smaller]  # fmt: skip


STRUCTURES = 12


def count_rows(array: np.ndarray, axes: Sequence[int]) -> int:
    return array.size // math.prod(array.shape[axis] for axis in axes)


def _by_rows(array: np.ndarray, axes: Sequence[int], change: Structure) -> np.ndarray:
    """`change` gets a float32 matrix of its own, whose rows run along `axes`."""
    if np.iscomplexobj(array):
        return (_by_rows(array.real, axes, change) + 1j * _by_rows(array.imag, axes, change)).astype(array.dtype)
    last = range(-len(axes), 0)
    moved = np.moveaxis(array, axes, last)
    rows = change(moved.astype(np.float32, order="C").reshape(count_rows(array, axes), -1))
    return np.moveaxis(rows.reshape(moved.shape), last, axes).astype(array.dtype, order="C")


def structured(array: np.ndarray, axes: Sequence[int], turn: int, most_exponent: int, *, is_gentle: bool) -> np.ndarray:
    """Rows take the structures in order, and each `turn` goes on from there. Many rows end in padding.

    No row is made smaller than 2 ** -most_exponent, but for zeros.
    """
    structures = _structures(array.real, most_exponent, is_gentle=is_gentle)

    def change(rows: np.ndarray) -> np.ndarray:
        for first in range(min(len(rows), len(structures))):
            chosen = slice(first, None, len(structures))
            rows[chosen] = structures[(first + turn * len(rows)) % len(structures)](rows[chosen])
        if len(rows) >= _LEAST_ROWS_TO_PAD and not is_gentle:
            rows[-(len(rows) // 4) :] = 0
        return rows

    return _by_rows(array, axes, change)


def shifted(array: np.ndarray, axes: Sequence[int], most: float, *, keeps_sign: bool) -> np.ndarray:
    """Each row gets a mean of up to `most` deviations: so large that its square swallows the variance."""
    epsilon = float(jnp.finfo(array.dtype).eps)
    up = min(2.0 ** math.ceil(math.log2(epsilon**-0.5) + (epsilon > 1e-6)), most)
    # In 16 bits that would not yet underflow a softmax whose maximum starts at zero.
    down = min(max(up, _SCALE), most) if array.dtype.itemsize > 1 else up

    def change(rows: np.ndarray) -> np.ndarray:
        deviation = _deviation(rows)
        # Nor would it if the values are small, and float32 has digits to spare.
        further = min(_SCALE / deviation, 8 * down, most) if array.dtype.itemsize > 2 else 0
        means = np.where(np.arange(len(rows)) % 2, up, -max(down, further))
        if keeps_sign and has_one_sign(rows):
            means = np.copysign(means, rows.max() + rows.min())
        return np.asarray(rows + (means[:, None] * deviation).astype(np.float32))

    return _by_rows(array, axes, change)
