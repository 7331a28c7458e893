"""A surrogate for TPU kernels, which knows beforehand how block sizes act.

A kernel's time and its VMEM are each taken to be a product of powers of its sizes, bent by a Gaussian process. Until
the times say otherwise, larger blocks are faster. So the first tries go straight to the largest blocks that may fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maxagent.evolve.mutations.gaussian_process import Prediction, matern, posterior

_LEVEL_VARIANCE = 25.0  # The overall level is as good as unknown.
_NOISE = 1e-4


class Points(NamedTuple):
    """Settings of the knobs, one to a row: their coordinates in the unit cube, and the logarithms of their sizes."""

    coordinates: np.ndarray
    log_sizes: np.ndarray

    def where(self, wanted: np.ndarray) -> "Points":
        return Points(self.coordinates[wanted], self.log_sizes[wanted])


@dataclass(frozen=True)
class PowerLaw:
    """A prior on the logarithm of a quantity. `degree` is the expected sum of the sizes' exponents."""

    degree: float
    exponent_deviation: float
    bend_deviation: float
    bend_length: float

    def predict(self, seen: Points, values: np.ndarray, unseen: Points) -> Prediction:
        centre = seen.log_sizes.mean(axis=0)
        seen, unseen = (Points(points.coordinates, points.log_sizes - centre) for points in (seen, unseen))
        residuals = values - self.degree * seen.log_sizes.mean(axis=1)
        level = residuals.mean()
        among_seen = self._covariance(seen, seen) + _NOISE * np.eye(len(values))
        prior_variance = _LEVEL_VARIANCE + (self._trends(unseen) ** 2).sum(axis=1) + self.bend_deviation**2
        mean, deviation = posterior(residuals - level, among_seen, self._covariance(seen, unseen), prior_variance)
        return Prediction(mean + level + self.degree * unseen.log_sizes.mean(axis=1), deviation)

    def _trends(self, points: Points) -> np.ndarray:
        """Each exponent is uncertain by itself, and the last column lets all of them err together."""
        sizes = points.log_sizes
        together = sizes.sum(axis=1, keepdims=True) / np.sqrt(sizes.shape[1])
        return self.exponent_deviation * np.hstack([sizes, together])

    def _covariance(self, left: Points, right: Points) -> np.ndarray:
        bend = self.bend_deviation**2 * matern(left.coordinates, right.coordinates, self.bend_length)
        return _LEVEL_VARIANCE + self._trends(left) @ self._trends(right).T + bend


# These were chosen on the tables that `evals/kernels/search_efficiency.py` calls fitted.
_TIME = PowerLaw(degree=-1.0, exponent_deviation=0.3, bend_deviation=0.8, bend_length=1.0)
_VMEM = PowerLaw(degree=1.8, exponent_deviation=0.15, bend_deviation=0.6, bend_length=1.4)  # Blocks have two sides.


def promise(seen: Points, log_costs: np.ndarray, vmem_shares: np.ndarray, unseen: Points) -> np.ndarray:
    """The improvement that is expected of each unseen point, weighted by its chance of fitting in VMEM.

    `vmem_shares` are of the limit, and NaN where they are unknown. The costs of points beyond it are ignored.
    """
    is_known = ~np.isnan(vmem_shares)
    fits = ~(vmem_shares > 1)
    time = _TIME.predict(seen.where(fits), log_costs[fits], unseen)
    vmem = _VMEM.predict(seen.where(is_known), np.log(vmem_shares[is_known]), unseen)
    # The chance counts twice, since the trend promises most where blocks are far too large.
    return time.expected_improvement(log_costs[fits].min()) * vmem.chance_below(0) ** 2
