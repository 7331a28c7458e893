"""Other values for integer inputs that say how much there is: the lengths of sequences, and the sizes of groups."""

import numpy as np

from maxagent.judge.worker.inputs.integer_traits import ascends, is_table
from maxagent.judge.worker.inputs.integer_uses import IntegerUse
from maxagent.judge.worker.inputs.variation import Caution, Variation


def other_lengths(array: np.ndarray, use: IntegerUse, variation: Variation, *, is_alone: bool) -> np.ndarray:
    """Return lengths from very short to full. They keep their order, if the drawn ones have any.

    Unless this is the only integer input (`is_alone`), no length grows, since a table may be filled only that far.
    """
    least, most = int(array.min()), int(array.max())
    if least < 0 or (is_table(array) and use.is_index):
        return array
    low = _lowest_length(array, use, variation)
    high = _highest_length(array, use, variation) if is_alone else most
    lengths = variation.spread_over(low, high, array.size).reshape(array.shape)
    if not is_alone:  # Each becomes the same share of its own drawn value, rounded up.
        scaled = -(-lengths * array.astype(np.int64) // max(high, 1))
        lengths = np.minimum(np.maximum(scaled, low), array)

    if least < most and ascends(array):  # They may be the ends of groups, of which the last ends the array.
        lengths = np.sort(np.minimum(lengths, array[..., -1:]))
        lengths[..., -1] = array[..., -1]
    elif least < most and ascends(np.flip(array)):
        lengths = np.sort(lengths)[..., ::-1]
    return np.array(lengths, array.dtype)


def _lowest_length(array: np.ndarray, use: IntegerUse, variation: Variation) -> int:
    least = int(array.min())
    shortest = variation.shortest_length(int(array.max()))
    if use.is_computed_index:
        if use.is_window_start:  # A window that ends at the length needs room before it.
            return least
        shortest = max(shortest, 1)  # The reference reads the last element, so there must be one.
    return min(least, shortest)


def _highest_length(array: np.ndarray, use: IntegerUse, variation: Variation) -> int:
    most = int(array.max())
    if not use.extents or use.is_index or variation.caution is Caution.MILD:
        return most
    full_length = min(use.extents) if variation.is_bold else min(use.extents) - 1
    return min(max(most, full_length), np.iinfo(array.dtype).max)


def other_offsets(array: np.ndarray, use: IntegerUse, variation: Variation) -> np.ndarray:
    """Return the offsets of groups that have `other_group_sizes`."""
    sizes = np.apply_along_axis(other_group_sizes, -1, np.diff(array), use, variation)
    return np.insert(sizes.cumsum(axis=-1), 0, 0, axis=-1)


def other_group_sizes(array: np.ndarray, use: IntegerUse, variation: Variation) -> np.ndarray:
    """Return sizes with the same total. As few groups as have room take most of it, and others are small or empty."""
    count, total = array.size, int(array.sum())
    if array.ndim != 1 or count < 2 or array.min() < 0:
        return array
    capacity = _group_capacity(array, use)
    if capacity < array.max():
        return array

    small_size = max(total // (2 * count), 1)
    sizes = np.minimum(variation.generator.integers(1, small_size + 1, count), array)
    largest, empty = _largest_and_empty_groups(count, variation)
    if count > 3:
        single_row = (largest + 2) % count
        sizes[single_row] = min(sizes[single_row], 1)

    is_indexed = use.is_window_start or use.is_gathered
    # A reference that reads each group's first or last row, and masks nothing, needs such a row.
    needs_a_row = is_indexed and not use.is_bound
    if variation.is_bold and not needs_a_row:
        sizes[empty] = 0
    if is_indexed:  # No group then starts later than the last one did, so every slice fits.
        sizes[-1] = array[-1]

    # The rest of the total goes to the largest group, then to the others, and to the empty ones only if it must.
    for group in sorted(range(count), key=lambda group: (group != largest, sizes[group] == 0)):
        sizes[group] += min(total - sizes.sum(), capacity - sizes[group])
    return sizes


def _largest_and_empty_groups(count: int, variation: Variation) -> tuple[int, list[int]]:
    first, middle, last = 0, count // 2, count - 1
    patterns = [(first, [middle]), (last, [first, first + 1]), (middle, [last - 1, last])]
    return patterns[variation.number % len(patterns)]


def _group_capacity(sizes: np.ndarray, use: IntegerUse) -> int:
    """Return how large a group may become. Zero means that the sizes must stay as they are."""
    total = int(sizes.sum())
    if use.capacities and min(use.capacities) < total:
        return min(use.capacities)
    if use.is_bound:
        return total
    if use.is_window_start:  # Each group gets a slice of a fixed size, and the rest of the slice is not masked.
        return 0
    return int(sizes.max()) if use.is_gathered else total
