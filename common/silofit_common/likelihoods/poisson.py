"""Counts."""

from typing import Any, ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.outcome import EventCount
from silofit_common.likelihoods.links import IDENTITY, LOG
from silofit_common.likelihoods.loss import Family, log_factorial, x_log


class Poisson(Family):
    kind = "poisson-log"
    title = "Poisson regression"
    link = LOG
    outcome = EventCount
    known_dispersion = True
    ratio: ClassVar[str | None] = "rate ratio"
    takes_random_effects = True

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return mean, 1.0

    def half_deviance(self, y: Any, mean: Any) -> Any:
        return x_log(y, y / mean) - y + mean + np.where(mean < 0, np.nan, 0.0)

    def gradient(self, y: Any, eta: Any) -> Any:
        return np.exp(eta) - y

    def information(self, y: Any, eta: Any) -> Any:
        return self.link.slope(eta) if self.ratio else super().information(y, eta)

    def guess(self, y: Floats, mean: float) -> Floats:
        """Return a mean that is near y where counts are large, and near the pooled mean where events are rare."""
        return mean * (1 + y) / (1 + mean)

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        return np.asarray(row_weights * (x_log(y, y) - y - log_factorial(y)))


class AdditivePoisson(Poisson):
    kind = "poisson-identity"
    title = "Poisson regression with the identity link"
    link = IDENTITY
    ratio = None
    takes_random_effects = False

    def gradient(self, y: Any, eta: Any) -> Any:
        return 1 - y / eta

    def guess(self, y: Floats, mean: float) -> Floats:
        return np.full(len(y), mean)
