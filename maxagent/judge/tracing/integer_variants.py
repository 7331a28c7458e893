"""Other values for integer inputs and masks. They keep what the reference needs and what the drawn values obey.

`pattern` chooses among several ways to vary. `caution` rises while the reference is undefined on the result: at 0
a sequence may be empty, at 1 it may have one element, and at 2 it stays fairly long.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from maxagent.judge.tracing.integer_uses import IntegerUse

CAUTIONS = range(3)

_TELLING_REPEATS = 5  # If chance would give this many repeats and a draw has none, it has none by design.
_LEAST_DATA = 64


def is_mask(array: np.ndarray, use: IntegerUse | None = None) -> bool:
    """Floats, which have no `use`, are a mask if they take two values."""
    if use is None:
        return len(np.unique(array.reshape(-1)[:4096])) <= 2 and len(np.unique(array)) == 2 < array.size
    if array.dtype == bool:
        return True
    is_binary = bool(array.size) and array.min() >= 0 and array.max() <= 1
    is_position = use.is_bound or use.is_index or use.is_matched
    return bool(is_binary and not is_position and (use.is_tested or array.min() < array.max()))


def uneven(
    inputs: Mapping[int, np.ndarray], uses: Mapping[int, IntegerUse], pattern: int, caution: int, secret: int
) -> dict[int, np.ndarray]:
    """Those of `inputs`, which are all the integers and masks, that get other values."""
    masks = {index for index, array in inputs.items() if is_mask(array, uses.get(index))}
    numbers = {index: array for index, array in inputs.items() if index not in masks}
    varied: dict[int, np.ndarray] = {}
    for index, array in inputs.items():
        use, generator = uses.get(index, IntegerUse()), np.random.default_rng([secret, pattern])
        if use.is_opaque or not array.size:
            continue
        if index in masks:
            varied[index] = _mask(array, pattern, caution, generator)
        elif use.partners - masks and not _are_lengths(use.partners | {index}, numbers, uses):
            continue  # What must hold between them is not known.
        elif use.is_partition and not _are_offsets(array):
            varied[index] = _group_sizes(array, use, pattern, caution, generator)
        elif use.is_bound or use.is_difference or use.is_partition:
            varied[index] = _lengths(array, use, pattern, caution, generator, is_alone=len(numbers) == 1)
        elif use.is_index or use.is_matched:
            varied[index] = _indices(array, use, pattern, caution, generator, is_alone=len(numbers) == 1)
    _keep_order_between({index: varied[index] for index in numbers if index in varied and uses[index].is_bound}, inputs)
    changed = {index: array for index, array in varied.items() if not np.array_equal(array, inputs[index])}
    return {index: np.asarray(array, inputs[index].dtype, order="C") for index, array in changed.items()}


def is_data(array: np.ndarray, use: IntegerUse) -> bool:
    """Whether the reference only computes with it, as with quantised weights or keys to sort."""
    steers = use.is_bound or use.is_partition or use.is_difference or use.is_index or use.is_matched or use.is_opaque
    if steers or array.size < _LEAST_DATA or array.dtype.kind not in "iu" or is_mask(array, use):
        return False
    return not _ascends(array) and not _is_unique_by_design(array)


def structured_data(array: np.ndarray) -> np.ndarray:
    """Rows that are sorted either way, or hold only the largest or the least of the drawn values."""
    rows = array.reshape(-1, array.shape[-1]).copy()
    rows[0::8], rows[1::8] = np.sort(rows[0::8]), np.sort(rows[1::8])[:, ::-1]
    rows[2::8], rows[3::8] = array.max(), array.min()
    rows[4::8, ::2] = array.max()
    return rows.reshape(array.shape)


def _ascends(array: np.ndarray) -> bool:
    return array.ndim > 0 and array.shape[-1] > 2 and bool((array[..., 1:] >= array[..., :-1]).all())


def _are_offsets(array: np.ndarray) -> bool:
    return _ascends(array) and not array[..., 0].any() and bool(array.any())


def _are_lengths(indices: set[int], numbers: Mapping[int, np.ndarray], uses: Mapping[int, IntegerUse]) -> bool:
    """One for each sequence, such as those of its queries and of its keys."""
    if not indices <= numbers.keys() or len({numbers[index].shape for index in indices}) > 1:
        return False
    return all(uses[index].is_bound and not uses[index].is_index and not uses[index].is_partition for index in indices)


def _keep_order_between(bounds: dict[int, np.ndarray], drawn: Mapping[int, np.ndarray]) -> None:
    """Where a start would no longer lie before its end, all get their drawn values back."""
    for shape in {array.shape for array in bounds.values()}:
        alike = [index for index, array in bounds.items() if array.shape == shape]
        is_broken = np.zeros(shape, bool)
        for first, second in itertools.permutations(alike, 2):
            is_broken |= (drawn[first] < drawn[second]) & (bounds[first] >= bounds[second])
            is_broken |= (drawn[first] == drawn[second]) & (bounds[first] != bounds[second])
        for index in alike:
            np.copyto(bounds[index], drawn[index], where=is_broken)


def _spread_over(low: int, high: int, count: int, pattern: int, generator: np.random.Generator) -> np.ndarray:
    """Both ends, then short and ragged values, and those at and just past the end of a block."""
    block = 2 ** max(high // 2, 1).bit_length() // 2
    chosen = [low, high // 3 | 1, high, low + 1, block, high - 1, block + 1, low + 6]
    rest = low + (high - low) * generator.random(count) ** 2
    return np.clip([*np.roll(chosen, -pattern * min(count, 3)), *rest.astype(int)][:count], low, high)


def _lengths(
    array: np.ndarray, use: IntegerUse, pattern: int, caution: int, generator: np.random.Generator, *, is_alone: bool
) -> np.ndarray:
    """Or offsets. Beside another integer input none grows, since a table may be filled only that far."""
    least, most = int(array.min()), int(array.max())
    is_offsets = _are_offsets(array)
    is_table = array.ndim > 1 and array.shape[-1] > 1
    if least < 0 or ((is_offsets or is_table) and use.is_index) or (use.is_difference and not is_offsets):
        return array.copy()
    low = least if use.is_window_start else min(least, (int(use.is_index), 1, most // 8 + 1)[caution])
    high = most
    if is_alone and use.extents and not use.is_index and not is_offsets and caution < 2:
        high = min(max(most, min(use.extents) - caution), np.iinfo(array.dtype).max)
    values = _spread_over(low, high, array.size, pattern, generator).reshape(array.shape)
    if not is_alone:
        values = np.minimum(np.maximum(-(-values * array.astype(np.int64) // max(high, 1)), low), array)
    if least < most and _ascends(array):  # They may be the ends of groups, of which the last ends the array.
        values = np.sort(np.minimum(values, array[..., -1:]))
        values[..., -1] = array[..., -1]
        if is_offsets:
            values[..., 0] = 0
        if is_offsets and array.shape[-1] > 3 and not caution:
            empty = 1 + pattern % (array.shape[-1] - 3)
            values[..., empty + 1] = values[..., empty]
    elif least < most and _ascends(np.flip(array)):
        values = np.sort(values)[..., ::-1]
    return np.array(values, array.dtype)


def _group_sizes(
    array: np.ndarray, use: IntegerUse, pattern: int, caution: int, generator: np.random.Generator
) -> np.ndarray:
    """With the same total: one group takes most of it, and others are empty or have a few rows."""
    total, count = int(array.sum()), array.size
    # A reference that gives each group a slice of a fixed size has no room for a larger group.
    has_capacity = use.is_window_start or any(extent < total for extent in use.extents)
    if array.ndim != 1 or count < 2 or array.min() < 0 or has_capacity or total < 2 * count:
        return array
    sizes = generator.integers(1, total // (2 * count) + 1, count)
    largest, empty = ((0, [count // 2]), (count - 1, [0, 1]), (count // 2, [-1, -2]))[pattern % 3]
    if count > 3:
        sizes[(largest + 2) % count] = 1
    if not caution:
        sizes[empty] = 0
    sizes[largest] += total - sizes.sum()
    return sizes


def _is_unique_by_design(array: np.ndarray) -> bool:
    expected_repeats = array.size * (array.size - 1) / 2 / (int(array.max()) - int(array.min()) + 1)
    is_full = array.size == int(array.max()) - int(array.min()) + 1
    return (is_full or expected_repeats > _TELLING_REPEATS) and len(np.unique(array)) == array.size


def _indices(
    array: np.ndarray, use: IntegerUse, pattern: int, caution: int, generator: np.random.Generator, *, is_alone: bool
) -> np.ndarray:
    """Skewed towards one value, with repeats, and without some other value."""
    if array.size < 2 or caution > 1 or (array.min() < 0 and not is_alone):  # Its padding may follow lengths.
        return array
    only_accumulates = use.is_accumulated and not use.is_gathered
    if use.must_be_unique or (_is_unique_by_design(array) and not only_accumulates):
        may_need_order = array.ndim == 1 and (_ascends(array) or not is_alone)
        stays = may_need_order or len(np.unique(array)) < array.size
        return array if stays else generator.permutation(array.reshape(-1)).reshape(array.shape)
    if _ascends(array) and (array.ndim == 1 or not _has_distinct_rows(array)):
        return _skewed_in_order(array, pattern, generator)
    # Whole rows are copied where their elements differ, as the experts that one token chose do.
    keeps_rows = array.ndim > 1 and array.shape[-1] > 1 and _has_distinct_rows(array)
    rows = array.reshape(-1, array.shape[-1] if keeps_rows else 1).copy()
    favourite = rows[rows.max(axis=1).argmax() if pattern % 2 else generator.integers(len(rows))].copy()
    is_replaced = generator.random(len(rows)) < (0.75, 1.0, 0.4)[pattern % 3]
    is_replaced[:2] = True
    others = np.setdiff1d(rows, favourite)
    if others.size and not caution:
        is_replaced |= (rows == others[len(others) // 2]).any(axis=1)
    elif caution:  # Every value stays in use.
        is_replaced[np.unique(rows, return_index=True)[1] // rows.shape[1]] = False
    rows[is_replaced] = favourite
    if not keeps_rows and not caution and not use.is_window_start and is_alone:
        edges = [0, min(use.extents) - 1] if use.extents else []
        limits = np.iinfo(array.dtype)
        special = [value for value in (*edges, *sorted(use.sentinels)) if limits.min <= value <= limits.max]
        if special and len(rows) > 2 * len(special):
            rows[-len(special) :, 0] = special
    return rows.reshape(array.shape)


def _has_distinct_rows(array: np.ndarray) -> bool:
    return bool(np.diff(np.sort(array)).all())


def _skewed_in_order(array: np.ndarray, pattern: int, generator: np.random.Generator) -> np.ndarray:
    """Sorted ids, such as those of segments. One fills more than half of each row, and its neighbours are skipped."""
    length = array.shape[-1]
    places, run = np.arange(length), length * 5 // 8 + 1
    start = int(generator.integers(length - run + 1)) if pattern % 2 == 0 else 0
    places[start : start + run] = start + run // 2
    return array[..., places]


def _mask(array: np.ndarray, pattern: int, caution: int, generator: np.random.Generator) -> np.ndarray:
    """Padding stays at its end of the row, and a random mask gets rows that are nearly or wholly of one value."""
    low, high = (array.min(), array.max()) if array.dtype.kind not in "biu" else (0, 1)
    if not array.ndim or array.size < 2:
        return array
    is_on = (array == high).reshape(-1, [length for length in array.shape if length > 1][-1])
    count, length = is_on.shape
    is_matrix = array.ndim > 1 and min(array.shape[-2:]) > 2 and is_on.any() and not is_on.all()
    if is_matrix and np.array_equal(array[..., 1:, 1:], array[..., :-1, :-1]):
        return array  # It is causal or banded, which a kernel may rely on.
    steps = np.diff(is_on.astype(np.int8))
    share, totals = is_on.mean(), is_on.sum(axis=1)
    if (steps <= 0).all() or (steps >= 0).all():
        margin = min((0, 1, length // 8 + 1)[caution], length // 2)
        cuts = _spread_over(margin, length - margin, count, pattern, generator)
        starts_on = (steps < 0).any() or (is_on.all() and not steps.any())
        is_on = (np.arange(length) < cuts[:, None]) == starts_on
    elif count > 3 and (totals == totals[0]).all():  # Each row chooses so many, as a router does.
        is_on[generator.random(count) < 0.75] = is_on[0]
    elif np.abs(steps).mean() > share * (1 - share):  # Half of what chance gives. Fewer changes mean blocks.
        _thin_out(is_on, pattern, caution)
    return np.where(is_on, high, low).reshape(array.shape)


def _thin_out(is_on: np.ndarray, pattern: int, caution: int) -> None:
    """Either value may be the one that hides an element, so each kind of row comes with its opposite."""
    places = np.arange(length := is_on.shape[1])
    kinds = [places < 0, places == length - 1, places >= length // 2 + 1, places == 0][caution:]
    rows = [row for kind in kinds for row in (kind, ~kind)]
    for first in range(min(len(rows), len(is_on))):
        is_on[first :: len(rows) + 1] = rows[(first + pattern * len(is_on)) % len(rows)]
