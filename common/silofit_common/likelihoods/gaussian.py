"""Normal errors around a mean that is not linear. With the identity link the loss is `Squared`."""

import math
from typing import Any, ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.links import INVERSE, LOG
from silofit_common.likelihoods.loss import Family


class LogGaussian(Family):
    kind = "gaussian-log"
    title = "gaussian regression with the log link"
    link = LOG
    convex = False
    ratio: ClassVar[str | None] = "ratio of means"

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return np.ones_like(mean), 0.0

    def half_deviance(self, y: Any, mean: Any) -> Any:
        return (y - mean) ** 2 / 2

    def gradient(self, y: Any, eta: Any) -> Any:
        return (np.exp(eta) - y) * np.exp(eta)

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        return np.log(row_weights) / 2

    def log_likelihood(self, deviance: float, saturated: float, rows: int, weight: float) -> float:
        return saturated - rows / 2 * (math.log(2 * math.pi * deviance / rows) + 1)


class InverseGaussian(LogGaussian):
    kind = "gaussian-inverse"
    title = "gaussian regression with the inverse link"
    link = INVERSE
    ratio = None

    def gradient(self, y: Any, eta: Any) -> Any:
        return (y - 1 / eta) / (eta * eta)
