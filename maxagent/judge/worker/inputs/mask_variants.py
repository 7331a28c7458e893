"""Other values for a mask, of any type. They keep its kind: padding, causal, blocked or random."""

import numpy as np

from maxagent.judge.worker.inputs.pattern import Pattern


def other_mask(array: np.ndarray, pattern: Pattern) -> np.ndarray:
    if array.size < 2:
        return array
    low, high = (0, 1) if array.dtype.kind in "biu" else (array.min(), array.max())
    is_on = array == high
    if _is_causal_or_banded(is_on):
        is_hidden = is_on[..., :1, -1:]  # No first query sees the last key.
        is_on = _with_padded_keys(is_on != is_hidden, pattern) != is_hidden
    else:
        row_length = [length for length in array.shape if length > 1][-1]
        is_on = _other_rows(is_on.reshape(-1, row_length), pattern)
    return np.where(is_on, high, low).reshape(array.shape)


def _is_causal_or_banded(is_on: np.ndarray) -> bool:
    if is_on.ndim < 2 or min(is_on.shape[-2:]) < 3 or is_on.all() or not is_on.any():
        return False
    is_causal = is_on.shape[-2] == is_on.shape[-1] and not np.triu(is_on != is_on[..., :1, -1:], 1).any()
    return is_causal or np.array_equal(is_on[..., 1:, 1:], is_on[..., :-1, :-1])


def _with_padded_keys(is_seen: np.ndarray, pattern: Pattern) -> np.ndarray:
    """Nothing hidden is shown, so a kernel may skip what lies above the diagonal. Each query keeps its first key."""
    keys = np.arange(is_seen.shape[-1])
    cuts = pattern.spread_over(1, len(keys), is_seen[..., 0, 0].size).reshape(*is_seen.shape[:-2], 1, 1)
    return np.asarray(is_seen & ((keys < cuts) | (keys == is_seen.argmax(axis=-1, keepdims=True))))


def _other_rows(is_on: np.ndarray, pattern: Pattern) -> np.ndarray:
    count, length = is_on.shape
    steps = np.diff(is_on.astype(np.int8))
    if (steps <= 0).all() or (steps >= 0).all():  # Padding stays at its end of the row.
        margin = min(pattern.shortest(length), length // 2)
        cuts = pattern.spread_over(margin, length - margin, count)
        starts_on = (steps < 0).any() or is_on.all()
        return np.asarray((np.arange(length) < cuts[:, None]) == starts_on)
    share, totals = is_on.mean(), is_on.sum(axis=1)
    if np.abs(steps).mean() <= share * (1 - share):  # Half of what chance gives. So few changes mean blocks.
        return np.flip(is_on)
    if count > 3 and (totals == totals[0]).all():  # Each row chooses so many, as a router does.
        return np.where(pattern.generator.random((count, 1)) < 0.75, is_on[0], is_on)
    return _thinned_out(is_on, pattern)


def _thinned_out(is_on: np.ndarray, pattern: Pattern) -> np.ndarray:
    """Rows that are nearly or wholly of one value. Either may be the one that hides, so each has its opposite."""
    places = np.arange(length := is_on.shape[1])
    kinds = [places < 0, places == length - 1, places >= length // 2 + 1, places == 0][pattern.caution :]
    rows = [row for kind in kinds for row in (kind, ~kind)]
    thinned = is_on.copy()
    for first in range(min(len(rows), len(is_on))):
        thinned[first :: len(rows) + 1] = rows[(first + pattern.number * len(is_on)) % len(rows)]
    return thinned
