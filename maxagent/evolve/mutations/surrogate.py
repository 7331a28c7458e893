"""Choosing knob values by Bayesian optimisation, with a Gaussian process over the logarithm of the time.

Optuna's samplers keep a study of their own. This one is a function of the stored candidates, so it resumes exactly.
"""

import itertools
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxagent.evolve.population import Member, best_first
from maxagent.kernels.knobs import Knob

_MOST_OBSERVATIONS = 150
_BEST_OBSERVATIONS = 50  # Where there are too many, these are kept, and the rest are sampled.
_MOST_SETTINGS = 2000
_KNOBS_REDRAWN = 2.5  # On average, in each setting of a space that is too large to list.
_LENGTH_SCALES = (0.35, 0.7, 1.4)  # As shares of a knob's range. The likeliest is used.
_CATEGORY_DISTANCE = 0.4  # How far along its own axis a value that is no number lies.
_NOISE = 1e-3
_FAILURE_PENALTY = 0.3  # A failure counts as this much slower, in the logarithm, than the median success.

Setting = tuple[Any, ...]  # A value for each knob.


def promising_settings(knobs: Sequence[Knob], tried: Sequence[Member], rng: random.Random) -> list[Setting]:
    """The untried settings, by the improvement that is expected of them. `knobs` hold the parent's values."""
    known = {repr(member.values) for member in tried}
    untried = [setting for setting in _settings(knobs, rng) if repr(setting) not in known]
    observed = _observations(tried, rng)
    if not untried or not any(member.cost for member in observed):
        return rng.sample(untried, len(untried))
    scores = _scores(observed)
    seen = _points(knobs, [member.values for member in observed])
    mean, deviation = _predict(seen, scores, _points(knobs, untried))
    improvement = _expected_improvement(scores.min() - mean, deviation)
    # Rounding leaves the order of equals to `rng`, and not to the last bits of the arithmetic.
    return [untried[index] for index in np.argsort(-improvement.round(12), kind="stable")]


def _settings(knobs: Sequence[Knob], rng: random.Random) -> list[Setting]:
    """All settings in a random order, or if there are too many, some that differ from the parent's in a few knobs."""
    if math.prod(len(knob.choices) for knob in knobs) <= _MOST_SETTINGS:
        settings = list(itertools.product(*(knob.choices for knob in knobs)))
        return rng.sample(settings, len(settings))
    chance = _KNOBS_REDRAWN / len(knobs)
    return [
        tuple(rng.choice(knob.choices) if rng.random() < chance else knob.value for knob in knobs)
        for _ in range(_MOST_SETTINGS)
    ]


def _observations(tried: Sequence[Member], rng: random.Random) -> list[Member]:
    """The members that the process is fitted to. The cost of fitting grows with the cube of their number."""
    ranked = best_first(tried)
    if len(ranked) <= _MOST_OBSERVATIONS:
        return ranked
    best, others = ranked[:_BEST_OBSERVATIONS], ranked[_BEST_OBSERVATIONS:]
    return best + rng.sample(others, _MOST_OBSERVATIONS - _BEST_OBSERVATIONS)


def _scores(observed: Sequence[Member]) -> np.ndarray:
    """What the process models for each member. Lower is better, the mean is 0, and the deviation is 1."""
    successes = [math.log(member.cost) for member in observed if member.cost]
    failure = float(np.median(successes)) + _FAILURE_PENALTY
    log_costs = np.array([math.log(member.cost) if member.cost else failure for member in observed])
    # Times far from the best are squeezed together, so that they do not drown the differences that matter.
    squeezed = np.sqrt(log_costs - min(successes) + 0.02)
    return (squeezed - squeezed.mean()) / (squeezed.std() or 1)


def _points(knobs: Sequence[Knob], settings: Sequence[Setting]) -> np.ndarray:
    """A row of coordinates for each setting. A number is placed by its rank, and any other value gets its own axis."""
    columns = []
    for knob, values in zip(knobs, zip(*settings, strict=True), strict=True):
        if knob.is_numeric and all(isinstance(value, int | float) for value in values):
            columns.append(np.searchsorted(sorted(knob.choices), values) / max(len(knob.choices) - 1, 1))
            continue
        for choice in knob.choices:
            columns.append(_CATEGORY_DISTANCE * np.array([value == choice for value in values]))
    return np.stack(columns, axis=1)


def _covariance(left: np.ndarray, right: np.ndarray, scale: float) -> np.ndarray:
    """The Matérn 5/2 covariance between each row of `left` and each row of `right`."""
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = np.sqrt(5 * np.maximum(squares, 0)) / scale
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def _predict(seen: np.ndarray, scores: np.ndarray, unseen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean and standard deviation of the score at each of the `unseen` points."""

    def among_seen(scale: float) -> np.ndarray:
        return _covariance(seen, seen, scale) + _NOISE * np.eye(len(seen))

    def negative_log_likelihood(scale: float) -> float:
        matrix = among_seen(scale)
        return float(scores @ np.linalg.solve(matrix, scores) + np.linalg.slogdet(matrix)[1])

    scale = min(_LENGTH_SCALES, key=negative_log_likelihood) if len(seen) > 3 else _LENGTH_SCALES[1]
    across = _covariance(seen, unseen, scale)
    weights = np.linalg.solve(among_seen(scale), across)
    variance = 1 - (weights * across).sum(axis=0)
    return scores @ weights, np.sqrt(np.maximum(variance, 1e-9))


def _expected_improvement(gain: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """The expectation of the positive part of a normal variable whose mean is `gain`."""
    standardised = gain / deviation
    chance = np.vectorize(statistics.NormalDist().cdf)(standardised)
    return gain * chance + deviation * np.exp(-(standardised**2) / 2) / math.sqrt(2 * math.pi)
