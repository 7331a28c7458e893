"""Choosing knob values by a Gaussian process over the logarithm of the time.

Optuna's samplers keep a study of their own. This one is a function of the stored candidates, so it resumes exactly.
"""

import itertools
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxagent.evolve.population import Member
from maxagent.kernels.knobs import Knob

_MOST_OBSERVATIONS, _MOST_SETTINGS = 150, 2000
_LENGTH_SCALES = (0.35, 0.7, 1.4)  # As shares of a knob's range. The likeliest is used.
_NOISE = 1e-3
_FAILURE_PENALTY = 0.3  # A failure counts as this much slower, in the logarithm, than the median success.

Setting = tuple[Any, ...]


def promising_settings(knobs: Sequence[Knob], tried: Sequence[Member], rng: random.Random) -> list[Setting]:
    """Untried ones, by the improvement that is expected of them. `knobs` hold the parent's values."""
    known = {repr(member.values) for member in tried}
    options = [one for one in _settings(knobs, rng) if repr(one) not in known]
    ranked = sorted(tried, key=lambda member: member.rank_key)
    kept = (
        ranked if len(ranked) <= _MOST_OBSERVATIONS else ranked[:50] + rng.sample(ranked[50:], _MOST_OBSERVATIONS - 50)
    )
    costs = [math.log(member.cost) for member in kept if member.cost]
    if not options or not costs:
        return rng.sample(options, len(options))
    # Times far from the best are squeezed together, so that they do not drown the differences that matter.
    least, failed = min(costs), float(np.median(costs)) + _FAILURE_PENALTY
    heights = np.sqrt([(math.log(member.cost) if member.cost else failed) - least + 0.02 for member in kept])
    seen, unseen = _points(knobs, [member.values for member in kept]), _points(knobs, options)
    mean, deviation = _predict(seen, (heights - heights.mean()) / (heights.std() or 1), unseen)
    gain = (heights.min() - heights.mean()) / (heights.std() or 1) - mean
    chance = np.vectorize(statistics.NormalDist().cdf)(gain / deviation)
    expected = gain * chance + deviation * np.exp(-((gain / deviation) ** 2) / 2) / math.sqrt(2 * math.pi)
    return [options[index] for index in np.argsort(-expected.round(12), kind="stable")]


def _settings(knobs: Sequence[Knob], rng: random.Random) -> list[Setting]:
    """All of them, or else many that differ from the parent's in a few knobs."""
    if math.prod(len(knob.choices) for knob in knobs) <= _MOST_SETTINGS:
        settings = list(itertools.product(*(knob.choices for knob in knobs)))
        return rng.sample(settings, len(settings))
    chance = 2.5 / len(knobs)
    return [
        tuple(rng.choice(knob.choices) if rng.random() < chance else knob.value for knob in knobs)
        for _ in range(_MOST_SETTINGS)
    ]


def _points(knobs: Sequence[Knob], settings: Sequence[Setting]) -> np.ndarray:
    """A number is placed by its rank among its choices. Any other value gets an axis of its own."""
    columns = []
    for knob, values in zip(knobs, zip(*settings, strict=True), strict=True):
        if knob.is_numeric and all(isinstance(value, int | float) for value in values):
            columns.append(np.searchsorted(sorted(knob.choices), values) / max(len(knob.choices) - 1, 1))
        else:
            columns += [0.4 * np.array([value == choice for value in values]) for choice in knob.choices]
    return np.stack(columns, axis=1)


def _covariance(left: np.ndarray, right: np.ndarray, scale: float) -> np.ndarray:
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = np.sqrt(5 * np.maximum(squares, 0)) / scale
    return (1 + distance + distance**2 / 3) * np.exp(-distance)  # Matérn 5/2.


def _predict(seen: np.ndarray, heights: np.ndarray, unseen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def among_seen(scale: float) -> np.ndarray:
        return _covariance(seen, seen, scale) + _NOISE * np.eye(len(seen))

    def surprise(scale: float) -> float:
        matrix = among_seen(scale)
        return float(heights @ np.linalg.solve(matrix, heights) + np.linalg.slogdet(matrix)[1])

    scale = min(_LENGTH_SCALES, key=surprise) if len(seen) > 3 else _LENGTH_SCALES[1]
    across = _covariance(seen, unseen, scale)
    weights = np.linalg.solve(among_seen(scale), across)
    return heights @ weights, np.sqrt(np.maximum(1 - (weights * across).sum(axis=0), 1e-9))
