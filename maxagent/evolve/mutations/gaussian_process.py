"""The arithmetic of Gaussian processes, for the surrogates that choose knob values."""

import math
import statistics
from typing import NamedTuple

import numpy as np


class Prediction(NamedTuple):
    """A normal distribution for each of some points."""

    mean: np.ndarray
    deviation: np.ndarray

    def chance_below(self, bound: float) -> np.ndarray:
        return np.vectorize(statistics.NormalDist().cdf)((bound - self.mean) / self.deviation)

    def expected_improvement(self, best: float) -> np.ndarray:
        """By how much each point is expected to lie below `best`, where lying above it counts as 0."""
        gain = best - self.mean
        density = np.exp(-((gain / self.deviation) ** 2) / 2) / math.sqrt(2 * math.pi)
        return gain * self.chance_below(best) + self.deviation * density


def matern(left: np.ndarray, right: np.ndarray, scale: float) -> np.ndarray:
    """The Matérn 5/2 covariance between each row of `left` and each row of `right`."""
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = np.sqrt(5 * np.maximum(squares, 0)) / scale
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def posterior(
    values: np.ndarray, among_seen: np.ndarray, across: np.ndarray, prior_variance: np.ndarray | float
) -> Prediction:
    """Condition a process of mean 0 on its `values`. `across` has a row for each, and a column for each new point."""
    weights = np.linalg.solve(among_seen, across)
    variance = prior_variance - (weights * across).sum(axis=0)
    return Prediction(values @ weights, np.sqrt(np.maximum(variance, 1e-9)))
