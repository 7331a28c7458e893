"""Other values for integer inputs. They keep what the reference needs and what the drawn values obey."""

import itertools
from collections.abc import Mapping

import numpy as np

from maxagent.judge.worker.inputs.integer_uses import IntegerUse
from maxagent.judge.worker.inputs.mask_variants import other_mask
from maxagent.judge.worker.inputs.pattern import Pattern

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
    inputs: Mapping[int, np.ndarray], uses: Mapping[int, IntegerUse], number: int, caution: int, secret: int
) -> dict[int, np.ndarray]:
    """Those of `inputs`, which are all the integers and masks, that get other values."""
    masks = {index for index, array in inputs.items() if is_mask(array, uses.get(index))}
    is_alone = len(inputs) - len(masks) == 1
    varied: dict[int, np.ndarray] = {}
    for index, array in inputs.items():
        # Each starts from the same random numbers, so that inputs that are alike stay alike.
        use, pattern = uses.get(index, IntegerUse()), Pattern(number, caution, secret)
        if use.is_opaque or not array.size:
            continue
        if index in masks:
            varied[index] = other_mask(array, pattern)
        elif partners := [(inputs[other], uses[other]) for other in use.partners - masks]:
            varied[index] = _beside_partners(array, use, partners, pattern)
        else:
            varied[index] = _by_use(array, use, pattern, is_alone=is_alone)
    bounds = {index: np.array(varied[index]) for index in varied.keys() - masks if uses[index].is_bound}
    _keep_order_between(bounds, inputs)
    changed = {index: array for index, array in (varied | bounds).items() if not np.array_equal(array, inputs[index])}
    return {index: np.asarray(array, inputs[index].dtype, order="C") for index, array in changed.items()}


def _by_use(array: np.ndarray, use: IntegerUse, pattern: Pattern, *, is_alone: bool) -> np.ndarray:
    if _are_offsets(array) and not use.is_totalled and (use.is_bound or use.is_partition or use.is_difference):
        sizes = np.apply_along_axis(_group_sizes, -1, np.diff(array), use, pattern)
        return np.insert(sizes.cumsum(axis=-1), 0, 0, axis=-1)
    if use.is_partition:
        return _group_sizes(array, use, pattern)
    if use.is_difference:
        return array
    is_length = use.is_bound or (use.is_last and not use.must_be_unique and not _is_table(array))
    if is_length and not (use.must_be_unique and _are_consecutive(array)):
        return _lengths(array, use, pattern, is_alone=is_alone)
    if use.is_index or use.is_matched:
        return _indices(array, use, pattern, is_alone=is_alone)
    return array


def _beside_partners(
    array: np.ndarray, use: IntegerUse, partners: list[tuple[np.ndarray, IntegerUse]], pattern: Pattern
) -> np.ndarray:
    """For an input that is computed with others. Lengths shrink, and coordinates are repeated together."""
    is_elementwise = all(other.shape == array.shape for other, _ in partners)
    if is_elementwise and array.ndim and _is_coordinate(use) and all(_is_coordinate(its) for _, its in partners):
        return array if pattern.caution else _skewed_in_order(array, pattern)
    if not _are_lengths(array, use) or (_is_table(array) and not is_elementwise):
        return array
    lengths = _lengths(array, use, pattern, is_alone=False)
    for other, its_use in partners:
        # A sequence keeps at least as many keys as it has queries.
        sizes = np.diff(other) if _are_offsets(other) else other
        if not _are_lengths(other, its_use) and sizes.shape == array.shape and (sizes <= array).all():
            lengths = np.maximum(lengths, sizes)
    return lengths


def _is_coordinate(use: IntegerUse) -> bool:
    is_size = use.is_bound or use.is_partition or use.is_difference
    return (use.is_index or use.is_matched) and not (is_size or use.must_be_unique or use.is_opaque)


def _are_lengths(array: np.ndarray, use: IntegerUse) -> bool:
    gives_groups = use.is_partition or use.is_difference or _are_offsets(array)
    return use.is_bound and not gives_groups and not _are_consecutive(array)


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


def _are_consecutive(array: np.ndarray) -> bool:
    return _ascends(array) and bool((np.diff(array) == 1).all())


def _is_table(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] > 1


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


def _lengths(array: np.ndarray, use: IntegerUse, pattern: Pattern, *, is_alone: bool) -> np.ndarray:
    """Beside another integer input none grows, since a table may be filled only that far."""
    least, most = int(array.min()), int(array.max())
    if least < 0 or (_is_table(array) and use.is_index):
        return array
    low, high = min(least, pattern.shortest(most)), most
    if use.is_computed_index:  # Such as that of the last element, or of a window that ends with it.
        low = least if use.is_window_start else max(low, min(least, 1))
    if is_alone and use.extents and not use.is_index and pattern.caution < 2:
        high = min(max(most, min(use.extents) - pattern.caution), np.iinfo(array.dtype).max)
    values = pattern.spread_over(low, high, array.size).reshape(array.shape)
    if not is_alone:
        values = np.minimum(np.maximum(-(-values * array.astype(np.int64) // max(high, 1)), low), array)
    if least < most and _ascends(array):  # They may be the ends of groups, of which the last ends the array.
        values = np.sort(np.minimum(values, array[..., -1:]))
        values[..., -1] = array[..., -1]
    elif least < most and _ascends(np.flip(array)):
        values = np.sort(values)[..., ::-1]
    return np.array(values, array.dtype)


def _group_sizes(array: np.ndarray, use: IntegerUse, pattern: Pattern) -> np.ndarray:
    """With the same total: as few groups as have room take most of it, and others are empty or have a few rows."""
    count, total = array.size, int(array.sum())
    if array.ndim != 1 or count < 2 or array.min() < 0 or (room := _room_in_a_group(array, use)) < array.max():
        return array
    sizes = np.minimum(pattern.generator.integers(1, max(total // (2 * count), 1) + 1, count), array)
    largest, empty = ((0, [count // 2]), (count - 1, [0, 1]), (count // 2, [-1, -2]))[pattern.number % 3]
    if count > 3:
        ragged = (largest + 2) % count
        sizes[ragged] = min(sizes[ragged], 1)
    is_read_at = use.is_window_start or use.is_gathered
    # A reference that reads each group's first or last row, and masks nothing, needs such a row.
    if not pattern.caution and (use.is_bound or not is_read_at):
        sizes[empty] = 0
    if is_read_at:  # No group then starts later than the last one did, so every slice fits.
        sizes[-1] = array[-1]
    for group in sorted(range(count), key=lambda group: (group != largest, sizes[group] == 0)):
        sizes[group] += min(total - sizes.sum(), room - sizes[group])
    return sizes


def _room_in_a_group(sizes: np.ndarray, use: IntegerUse) -> int:
    """A reference may give each group a slice of a fixed size. Unless it masks the rest of that, none is to spare."""
    total = int(sizes.sum())
    if use.capacities and min(use.capacities) < total:
        return min(use.capacities)
    if use.is_bound:
        return total
    if use.is_window_start:
        return 0
    return int(sizes.max()) if use.is_gathered else total


def _expected_repeats(array: np.ndarray, row_length: int) -> float:
    """Within rows, if the values were drawn independently."""
    return array.size * (row_length - 1) / 2 / (int(array.max()) - int(array.min()) + 1)


def _is_unique_by_design(array: np.ndarray) -> bool:
    is_full = array.size == int(array.max()) - int(array.min()) + 1
    is_telling = is_full or _expected_repeats(array, array.size) > _TELLING_REPEATS
    return is_telling and len(np.unique(array)) == array.size


def _indices(array: np.ndarray, use: IntegerUse, pattern: Pattern, *, is_alone: bool) -> np.ndarray:
    if pattern.caution > 1 or (array.min() < 0 and not is_alone):  # Its padding may follow lengths.
        return array
    if array.size == 1:
        is_free = use.is_index and not use.is_computed_index and array.min() >= 0
        return pattern.spread_over(0, _last_index(array, use), 1).reshape(array.shape) if is_free else array
    only_accumulates = use.is_accumulated and not (use.is_gathered or use.is_matched)
    is_unique = _is_unique_by_design(array) and not only_accumulates
    if is_unique or (use.must_be_unique and not _repeats_between_rows(array)):
        return _kept_distinct(array, use, pattern, is_alone=is_alone)
    if _ascends(array) and (array.ndim == 1 or not _has_distinct_rows(array)):
        return _skewed_in_order(array, pattern)
    # Whole rows are copied where their elements differ, as the experts that one token chose do.
    keeps_rows = _is_table(array) and _has_distinct_rows(array)
    if only_accumulates and _expected_repeats(array, array.shape[-1]) < _TELLING_REPEATS:
        keeps_rows = False
    skewed = _skewed(array, pattern, keeps_rows=keeps_rows)
    if is_alone and not pattern.caution and not _ascends(array):
        special = _special_values(array, use)
        if keeps_rows:
            special = [value for value in special if value not in skewed]
        if special and array.size > 2 * len(special):
            skewed.flat[-len(special) :] = special
    return skewed


def _last_index(array: np.ndarray, use: IntegerUse) -> int:
    return min(max(min(use.extents, default=0) - 1, int(array.max())), np.iinfo(array.dtype).max)


def _special_values(array: np.ndarray, use: IntegerUse) -> list[int]:
    """Both ends of the range, a start that is not aligned, and the values that the reference looks for."""
    last, limits = _last_index(array, use), np.iinfo(array.dtype)
    values = set(use.sentinels)
    if use.extents and not (use.is_window_start and use.is_computed_index):
        values |= {0, last // 3 | min(last, 1), last} if use.is_window_start else {0, last}
    return sorted(value for value in values if limits.min <= value <= limits.max)


def _has_distinct_rows(array: np.ndarray) -> bool:
    return bool(np.diff(np.sort(array)).all())


def _repeats_between_rows(array: np.ndarray) -> bool:
    """Then another coordinate tells the places apart. One repeated value may be only padding."""
    repeated = (np.unique(array, return_counts=True)[1] > 1).sum()
    return repeated > 1 and array.min() >= 0 and (not _is_table(array) or _has_distinct_rows(array))


def _kept_distinct(array: np.ndarray, use: IntegerUse, pattern: Pattern, *, is_alone: bool) -> np.ndarray:
    """Shuffled, and if they are written to, moved towards the start together."""
    if len(np.unique(array)) < array.size:
        return array
    if use.must_be_unique and not use.is_computed_index and is_alone and (least := int(array.min())) > 0:
        array = array - least + pattern.spread_over(0, least, 1)
    if array.ndim == 1 and (_ascends(array) or not is_alone):  # Their order may matter.
        return array
    return pattern.generator.permutation(array.reshape(-1)).reshape(array.shape)


def _skewed(array: np.ndarray, pattern: Pattern, *, keeps_rows: bool) -> np.ndarray:
    """Towards one value or row, and without some other value."""
    rows = array.reshape(-1, array.shape[-1] if keeps_rows else 1).copy()
    chosen = rows.max(axis=1).argmax() if pattern.number % 2 else pattern.generator.integers(len(rows))
    favourite = rows[chosen].copy()
    is_replaced = pattern.generator.random(len(rows)) < (0.75, 1.0, 0.4)[pattern.number % 3]
    is_replaced[:2] = True
    if pattern.caution:  # Every value stays in use.
        is_replaced[np.unique(rows, return_index=True)[1] // rows.shape[1]] = False
    elif (others := np.setdiff1d(rows, favourite)).size:
        is_replaced |= (rows == others[len(others) // 2]).any(axis=1)
    rows[is_replaced] = favourite
    return rows.reshape(array.shape)


def _skewed_in_order(array: np.ndarray, pattern: Pattern) -> np.ndarray:
    """One value fills more than half of each row, and its neighbours are skipped. Sorted ids stay sorted."""
    length = array.shape[-1]
    places, run = np.arange(length), length * 5 // 8 + 1
    start = int(pattern.generator.integers(length - run + 1)) if pattern.number % 2 == 0 else 0
    places[start : start + run] = start + run // 2
    return array[..., places]
