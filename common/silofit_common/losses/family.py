"""The loss of a generalised linear model: half the unit deviance. A subclass is a family with one link."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.losses.loss import Loss

_lgamma = np.frompyfunc(math.lgamma, 1, 1)


def log_factorial(values: Floats) -> Floats:
    different, places = np.unique(values, return_inverse=True)
    return np.asarray(_lgamma(different + 1), np.float64)[places]


def x_log(x: Any, ratio: Any) -> Any:
    """x·log(ratio), which is 0 where x is."""
    return x * np.log(np.where(x == 0, 1.0, ratio))


class Family(Loss):
    guarded = True
    covariance = "classical"
    convex: ClassVar[bool] = True  # if not, Newton's method takes the expected curvature
    known_dispersion: ClassVar[bool] = False  # it is 1, and so tests use the normal distribution

    @abstractmethod
    def variance(self, mean: Any) -> tuple[Any, Any]:
        """V(μ) and its derivative."""

    @abstractmethod
    def half_deviance(self, y: Any, mean: Any) -> Any:
        """NaN where the family cannot have that mean."""

    @abstractmethod
    def saturated(self, y: Floats, weights: Floats) -> Floats:
        """Each row's part of the log-likelihood that no fit changes."""

    def log_likelihood(self, deviance: float, saturated: float, rows: int, weight: float) -> float:
        """As R works it out for its AIC."""
        return saturated - deviance / 2

    def guess(self, y: Floats, mean: float) -> Floats:
        """Each row's μ for the first step."""
        return np.full(len(y), mean)

    def value(self, y: Any, eta: Any) -> Any:
        return np.maximum(self.half_deviance(y, self.link.to_mean(eta)), 0.0)

    def information(self, y: Any, eta: Any) -> Any:
        return self.link.slope(eta) ** 2 / np.maximum(self.variance(self.link.to_mean(eta))[0], 1e-300)

    def curvature(self, y: Any, eta: Any) -> Any:
        variance, change = self.variance(self.link.to_mean(eta))
        turn = self.link.bend(eta) - self.link.slope(eta) * change / np.maximum(variance, 1e-300)
        return self.information(y, eta) + self.gradient(y, eta) * turn

    def usual_curvature(self, mean: float, size: float) -> float:
        return float(self.information(mean, np.float64(self.start(mean))))
