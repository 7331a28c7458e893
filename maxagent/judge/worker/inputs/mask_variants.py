"""Other values for a mask, of any dtype. They keep its kind: padding, causal, blocked or random."""

import numpy as np

from maxagent.judge.worker.inputs.integer_uses import IntegerUse
from maxagent.judge.worker.inputs.variation import Variation

_QUICK_SAMPLE = 4096


def is_float_mask(array: np.ndarray) -> bool:
    """Whether an array of floats takes just two values. A quick look at its start rules most arrays out."""
    if array.size <= 2 or len(np.unique(array.reshape(-1)[:_QUICK_SAMPLE])) > 2:
        return False
    return len(np.unique(array)) == 2


def is_integer_mask(array: np.ndarray, use: IntegerUse) -> bool:
    """Whether an array holds booleans, or zeros and ones that the reference does not take for positions."""
    if array.dtype == bool:
        return True
    is_binary = array.size > 0 and array.min() >= 0 and array.max() <= 1
    is_position = use.is_bound or use.is_index or use.is_matched
    if not is_binary or is_position:
        return False
    return use.is_tested or bool(array.min() < array.max())


def other_mask(array: np.ndarray, variation: Variation) -> np.ndarray:
    """Return another mask of the same kind. It is not known which of the mask's two values is the one that hides."""
    if array.size < 2:
        return array
    low, high = (0, 1) if array.dtype.kind in "biu" else (array.min(), array.max())
    is_high = array == high
    if _is_causal_or_banded(is_high):
        hiding_value = _top_right(is_high)
        is_visible = _with_padded_keys(is_high != hiding_value, variation)
        is_high = np.where(is_visible, ~hiding_value, hiding_value)
    else:
        row_length = [length for length in array.shape if length > 1][-1]
        is_high = _other_rows(is_high.reshape(-1, row_length), variation)
    return np.where(is_high, high, low).reshape(array.shape)


def _top_right(mask: np.ndarray) -> np.ndarray:
    """Return the entry for the first query and the last key, which a causal or banded mask always hides."""
    return mask[..., :1, -1:]


def _is_causal_or_banded(mask: np.ndarray) -> bool:
    if mask.ndim < 2 or min(mask.shape[-2:]) < 3 or mask.all() or not mask.any():
        return False
    is_square = mask.shape[-2] == mask.shape[-1]
    if is_square and not np.triu(mask != _top_right(mask), 1).any():
        return True
    return np.array_equal(mask[..., 1:, 1:], mask[..., :-1, :-1])  # Each diagonal is constant.


def _with_padded_keys(is_visible: np.ndarray, variation: Variation) -> np.ndarray:
    """Hide the keys from some length on, but leave each query its first visible key.

    Nothing hidden is shown, so a kernel may still skip what lies above the diagonal.
    """
    keys = np.arange(is_visible.shape[-1])
    batch_shape = is_visible.shape[:-2]
    lengths = variation.spread_over(1, len(keys), is_visible[..., 0, 0].size).reshape(*batch_shape, 1, 1)
    is_first_visible = keys == is_visible.argmax(axis=-1, keepdims=True)
    return np.asarray(is_visible & ((keys < lengths) | is_first_visible))


def _other_rows(mask: np.ndarray, variation: Variation) -> np.ndarray:
    row_count, length = mask.shape
    changes = np.diff(mask.astype(np.int8))
    is_padding = (changes <= 0).all() or (changes >= 0).all()
    if is_padding:  # The padding stays at its end of the row.
        margin = min(variation.shortest_length(length), length // 2)
        cuts = variation.spread_over(margin, length - margin, row_count)
        is_before_cut = np.arange(length) < cuts[:, None]
        starts_high = (changes < 0).any() or mask.all()
        return is_before_cut if starts_high else ~is_before_cut

    density = mask.mean()
    is_blocked = np.abs(changes).mean() <= density * (1 - density)  # That is half as many changes as chance gives.
    if is_blocked:
        return np.flip(mask)

    row_totals = mask.sum(axis=1)
    is_routing = row_count > 3 and (row_totals == row_totals[0]).all()
    if is_routing:  # Each row chooses so many, as a router does. Now most rows make the same choice.
        return np.where(variation.generator.random((row_count, 1)) < 0.75, mask[0], mask)
    return _with_extreme_rows(mask, variation)


def _with_extreme_rows(mask: np.ndarray, variation: Variation) -> np.ndarray:
    """Replace most rows by ones that are nearly or wholly of one value. Either may hide, so each has its opposite."""
    row_count, length = mask.shape
    positions = np.arange(length)
    nothing, only_first, only_last = np.zeros(length, bool), positions == 0, positions == length - 1
    second_half = positions > length // 2
    boldest_first = [nothing, only_last, second_half, only_first]
    extremes = [row for pattern in boldest_first[variation.caution :] for row in (pattern, ~pattern)]

    changed = mask.copy()
    period = len(extremes) + 1  # One row in each period stays as it was.
    for first in range(min(len(extremes), row_count)):
        changed[first::period] = extremes[(first + variation.number * row_count) % len(extremes)]
    return changed
