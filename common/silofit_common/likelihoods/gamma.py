"""Positive amounts whose spread grows with their mean."""

import math
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.outcome import Amount
from silofit_common.likelihoods.links import IDENTITY, INVERSE, LOG
from silofit_common.likelihoods.loss import Family


class Gamma(Family):
    kind = "gamma-inverse"
    title = "gamma regression with the inverse link"
    link = INVERSE
    outcome = Amount

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return mean * mean, 2 * mean

    def half_deviance(self, y: Any, mean: Any) -> Any:
        return y / mean - 1 - np.log(y / mean)

    def gradient(self, y: Any, eta: Any) -> Any:
        return y - 1 / np.abs(eta)  # a step of training that leaves the positive η is pushed back

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        return np.asarray(-row_weights * np.log(y))

    def log_likelihood(self, deviance: float, saturated: float, rows: int, weight: float) -> float:
        shape = weight / deviance
        return weight * (shape * math.log(shape) - shape - math.lgamma(shape) - 0.5) + saturated

    def guess(self, y: Floats, mean: float) -> Floats:
        return np.asarray((y + mean) / 2) if self.convex else np.full(len(y), mean)


class LogGamma(Gamma):
    kind = "gamma-log"
    title = "gamma regression with the log link"
    link = LOG
    ratio = "ratio of means"

    def gradient(self, y: Any, eta: Any) -> Any:
        return 1 - y * np.exp(-eta)

    def guess(self, y: Floats, mean: float) -> Floats:
        return y


class AdditiveGamma(Gamma):
    kind = "gamma-identity"
    title = "gamma regression with the identity link"
    link = IDENTITY
    convex = False

    def gradient(self, y: Any, eta: Any) -> Any:
        return (eta - y) / (eta * eta)
