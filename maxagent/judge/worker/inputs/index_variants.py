"""Other values for integer inputs that choose something: indices, labels and ids."""

import numpy as np

from maxagent.judge.worker.inputs import integer_traits as traits
from maxagent.judge.worker.inputs.integer_uses import IntegerUse
from maxagent.judge.worker.inputs.variation import Caution, Variation

_REPLACED_SHARES = 0.75, 1.0, 0.4  # How many of the indices become the favourite one, by the variation's number.


def other_indices(array: np.ndarray, use: IntegerUse, variation: Variation, *, is_alone: bool) -> np.ndarray:
    """Return indices that are skewed towards one value, or shuffled if they must stay distinct.

    `is_alone` says that the workload has no other integer input, whose values these might have to agree with.
    """
    padding_may_follow_lengths = array.min() < 0 and not is_alone
    if variation.caution is Caution.MILD or padding_may_follow_lengths:
        return array
    if array.size == 1:
        return _other_single_index(array, use, variation)
    if _must_stay_distinct(array, use):
        return _shuffled(array, use, variation, is_alone=is_alone)
    if traits.ascends(array) and (array.ndim == 1 or not traits.has_no_repeats_within_rows(array)):
        return skewed_in_order(array, variation)

    keeps_rows = _must_keep_rows(array, use)
    skewed = _skewed(array, variation, keeps_rows=keeps_rows)
    if is_alone and variation.is_bold and not traits.ascends(array):
        special = _special_values(array, use)
        if keeps_rows:  # No row may gain a repeat.
            special = [value for value in special if value not in skewed]
        if special and array.size > 2 * len(special):
            skewed.flat[-len(special) :] = special
    return skewed


def _other_single_index(array: np.ndarray, use: IntegerUse, variation: Variation) -> np.ndarray:
    if not use.is_index or use.is_computed_index or array.min() < 0:
        return array
    return variation.spread_over(0, _last_index(array, use), 1).reshape(array.shape)


def _only_accumulates(use: IntegerUse) -> bool:
    """Whether the reference only sums updates at the indices, and so provides for repeats."""
    return use.is_accumulated and not (use.is_gathered or use.is_matched)


def _must_stay_distinct(array: np.ndarray, use: IntegerUse) -> bool:
    if traits.is_unique_by_design(array) and not _only_accumulates(use):
        return True
    return use.must_be_unique and not _is_one_of_several_coordinates(array)


def _is_one_of_several_coordinates(array: np.ndarray) -> bool:
    """Whether values repeat between rows, so that another coordinate must be what tells the positions apart."""
    _, counts = np.unique(array, return_counts=True)
    repeated_values = (counts > 1).sum()
    if repeated_values < 2 or array.min() < 0:  # One repeated value may be only padding.
        return False
    return not traits.is_table(array) or traits.has_no_repeats_within_rows(array)


def _must_keep_rows(array: np.ndarray, use: IntegerUse) -> bool:
    """Whether each row's elements must differ, as the experts that one token chose do."""
    if not traits.is_table(array) or not traits.has_no_repeats_within_rows(array):
        return False
    may_be_chance = traits.expected_repeats(array, array.shape[-1]) < traits.SIGNIFICANT_REPEATS
    return not (may_be_chance and _only_accumulates(use))


def _last_index(array: np.ndarray, use: IntegerUse) -> int:
    """Return the highest index that is known to be valid."""
    last_in_range = min(use.extents, default=0) - 1
    return min(max(last_in_range, int(array.max())), np.iinfo(array.dtype).max)


def _special_values(array: np.ndarray, use: IntegerUse) -> list[int]:
    """Return both ends of the range, a start that is not aligned, and the values that the reference looks for."""
    last = _last_index(array, use)
    values = set(use.sentinels)
    if use.extents and not (use.is_window_start and use.is_computed_index):
        values |= {0, last}
        if use.is_window_start and last > 0:
            values.add(last // 3 | 1)
    limits = np.iinfo(array.dtype)
    return sorted(value for value in values if limits.min <= value <= limits.max)


def _shuffled(array: np.ndarray, use: IntegerUse, variation: Variation, *, is_alone: bool) -> np.ndarray:
    """Shuffle distinct indices. If they are written to, they also move towards the start together."""
    if not traits.has_no_repeats(array):
        return array
    least = int(array.min())
    can_move = use.must_be_unique and not use.is_computed_index and is_alone
    if can_move and least > 0:
        array = array - least + variation.spread_over(0, least, 1)
    order_may_matter = array.ndim == 1 and (traits.ascends(array) or not is_alone)
    if order_may_matter:
        return array
    return variation.generator.permutation(array.reshape(-1)).reshape(array.shape)


def _skewed(array: np.ndarray, variation: Variation, *, keeps_rows: bool) -> np.ndarray:
    """Replace many elements by one favourite, or with `keeps_rows`, many rows by one favourite row."""
    rows = array.reshape(-1, array.shape[-1] if keeps_rows else 1).copy()
    favours_highest = variation.number % 2 == 1
    favourite_row = rows.max(axis=1).argmax() if favours_highest else variation.generator.integers(len(rows))
    favourite = rows[favourite_row].copy()

    share = _REPLACED_SHARES[variation.number % len(_REPLACED_SHARES)]
    is_replaced = variation.generator.random(len(rows)) < share
    is_replaced[:2] = True
    if variation.is_bold:  # One other value vanishes altogether.
        others = np.setdiff1d(rows, favourite)
        if others.size:
            is_replaced |= (rows == others[len(others) // 2]).any(axis=1)
    else:  # Every value stays in use.
        _, first_occurrences = np.unique(rows, return_index=True)
        is_replaced[first_occurrences // rows.shape[1]] = False
    rows[is_replaced] = favourite
    return rows.reshape(array.shape)


def skewed_in_order(array: np.ndarray, variation: Variation) -> np.ndarray:
    """Let one value fill more than half of each row, in place of its neighbours. Sorted ids stay sorted."""
    length = array.shape[-1]
    run_length = length * 5 // 8 + 1
    start = int(variation.generator.integers(length - run_length + 1)) if variation.number % 2 == 0 else 0
    sources = np.arange(length)
    sources[start : start + run_length] = start + run_length // 2
    return array[..., sources]
