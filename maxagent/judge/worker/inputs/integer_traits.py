"""What the drawn values of an integer input show about its meaning, such as that they ascend or never repeat."""

import numpy as np

# If chance would give this many repeats and a draw has none, it has none by design.
SIGNIFICANT_REPEATS = 5


def ascends(array: np.ndarray) -> bool:
    """Whether no row ever falls. Rows of one or two elements could be so by chance, and do not count."""
    return array.ndim > 0 and array.shape[-1] > 2 and bool((array[..., 1:] >= array[..., :-1]).all())


def are_offsets(array: np.ndarray) -> bool:
    """Whether each row ascends from zero, as the starts of consecutive groups do."""
    return ascends(array) and not array[..., 0].any() and bool(array.any())


def are_consecutive(array: np.ndarray) -> bool:
    return ascends(array) and bool((np.diff(array) == 1).all())


def is_table(array: np.ndarray) -> bool:
    """Whether it has rows of several elements, as a page table has."""
    return array.ndim > 1 and array.shape[-1] > 1


def has_no_repeats(array: np.ndarray) -> bool:
    return len(np.unique(array)) == array.size


def has_no_repeats_within_rows(array: np.ndarray) -> bool:
    return bool(np.diff(np.sort(array)).all())


def expected_repeats(array: np.ndarray, row_length: int) -> float:
    """Return how many pairs within rows of that length would be equal, if the values were drawn independently."""
    return array.size * (row_length - 1) / 2 / _range_size(array)


def is_unique_by_design(array: np.ndarray) -> bool:
    """Whether no value repeats, and chance would hardly explain that."""
    fills_its_range = array.size == _range_size(array)
    would_repeat_by_chance = expected_repeats(array, array.size) > SIGNIFICANT_REPEATS
    return (fills_its_range or would_repeat_by_chance) and has_no_repeats(array)


def _range_size(array: np.ndarray) -> int:
    return int(array.max()) - int(array.min()) + 1
