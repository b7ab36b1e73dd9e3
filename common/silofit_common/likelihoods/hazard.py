"""Proportional hazards. Given the baseline, a row's likelihood is that of a Poisson count of 0 or 1."""

from typing import Any

import numpy as np

from silofit_common.design.outcome import TimeToEvent
from silofit_common.likelihoods.links import LOG
from silofit_common.likelihoods.loss import Loss


class Hazard(Loss):
    """Its η is the logarithm of the row's cumulative hazard."""

    outcome = TimeToEvent
    link = LOG
    ratio = "hazard ratio"
    solver = "newton"
    known_dispersion = True
    covariance = "classical"

    def value(self, y: Any, eta: Any) -> Any:
        return np.exp(eta) - y * (eta + 1)

    def gradient(self, y: Any, eta: Any) -> Any:
        return np.exp(eta) - y

    def curvature(self, y: Any, eta: Any) -> Any:
        return np.exp(eta)


def log_of(cumulative_hazard: Any) -> Any:
    """Return its logarithm, kept finite for a row that ends before the first event."""
    return np.log(np.maximum(cumulative_hazard, 1e-200))
