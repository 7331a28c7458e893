"""Choosing knob values by Bayesian optimisation, with a Gaussian process over the logarithm of the time.

Kernels that report their VMEM get the priors of `power_laws.py`, and all others a process that assumes nothing.
Optuna's samplers keep a study of their own. This one is a function of the stored candidates, so it resumes exactly.
"""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxagent.evolve.mutations import power_laws
from maxagent.evolve.mutations.gaussian_process import Prediction, matern, posterior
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
    improvement = _expected_improvements(knobs, observed, untried)
    # Rounding leaves the order of equals to `rng`, and not to the last bits of the arithmetic.
    return [untried[index] for index in np.argsort(-improvement.round(12), kind="stable")]


def _expected_improvements(knobs: Sequence[Knob], observed: Sequence[Member], untried: Sequence[Setting]) -> np.ndarray:
    tried = [member.values for member in observed]
    seen, unseen = _points(knobs, tried), _points(knobs, untried)
    log_costs = _log_costs(observed)
    sizes = [place for place in range(len(knobs)) if all(_is_size(setting[place]) for setting in (*tried, *untried))]
    if not sizes or not any(member.cost and member.vmem_share for member in observed):
        scores = _scores(log_costs)
        return _predict(seen, scores, unseen).expected_improvement(scores.min())

    def log_sizes(settings: Sequence[Setting]) -> np.ndarray:
        return np.log([[float(setting[place]) for place in sizes] for setting in settings])

    vmem_shares = np.array([member.vmem_share or np.nan for member in observed])
    seen_points, unseen_points = (
        power_laws.Points(seen, log_sizes(tried)),
        power_laws.Points(unseen, log_sizes(untried)),
    )
    return power_laws.promise(seen_points, log_costs, vmem_shares, unseen_points)


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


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


def _log_costs(observed: Sequence[Member]) -> np.ndarray:
    successes = [math.log(member.cost) for member in observed if member.cost]
    failure = float(np.median(successes)) + _FAILURE_PENALTY
    return np.array([math.log(member.cost) if member.cost else failure for member in observed])


def _scores(log_costs: np.ndarray) -> np.ndarray:
    """What the process models for each member. Lower is better, the mean is 0, and the deviation is 1."""
    # Times far from the best are squeezed together, so that they do not drown the differences that matter.
    squeezed = np.sqrt(log_costs - log_costs.min() + 0.02)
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


def _predict(seen: np.ndarray, scores: np.ndarray, unseen: np.ndarray) -> Prediction:
    """The score at each of the `unseen` points."""

    def among_seen(scale: float) -> np.ndarray:
        return matern(seen, seen, scale) + _NOISE * np.eye(len(seen))

    def negative_log_likelihood(scale: float) -> float:
        matrix = among_seen(scale)
        return float(scores @ np.linalg.solve(matrix, scores) + np.linalg.slogdet(matrix)[1])

    scale = min(_LENGTH_SCALES, key=negative_log_likelihood) if len(seen) > 3 else _LENGTH_SCALES[1]
    return posterior(scores, among_seen(scale), matern(seen, unseen, scale), prior_variance=1.0)
