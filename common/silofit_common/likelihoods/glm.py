"""The families of generalised linear models, each with its links."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.design.outcome import Amount, AmountOrNothing, EventCount, YesOrNo
from silofit_common.likelihoods.links import IDENTITY, INVERSE, LOG, LOGIT, PROBIT
from silofit_common.likelihoods.loss import Family, log_factorial, x_log
from silofit_common.maths.normal import normal_cdf


class LogGaussian(Family):
    """Normal errors around a mean that is not linear. With the identity link the loss is `Squared`."""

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


class Binomial(Family):
    """A yes/no outcome, or a share of as many trials as the row's weight."""

    outcome = YesOrNo
    known_dispersion = True

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return np.maximum(mean * (1 - mean), 1e-16), 1 - 2 * mean

    def half_deviance(self, y: Any, mean: Any) -> Any:
        return x_log(y, y / mean) + x_log(1 - y, (1 - y) / (1 - mean)) + np.where(mean > 1, np.nan, 0.0)

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        if not (y * (1 - y)).any():
            return np.zeros(len(y))
        ways = log_factorial(row_weights) - log_factorial(row_weights * y) - log_factorial(row_weights * (1 - y))
        return np.asarray(ways + row_weights * (x_log(y, y) + x_log(1 - y, 1 - y)))

    def usual_curvature(self, mean: float, size: float) -> float:
        """Return the curvature to expect. A fit that tells the outcomes apart is flatter than one that does not."""
        return super().usual_curvature(mean, size) / 2


class Logistic(Binomial):
    kind = "binomial-logit"
    title = "logistic regression"
    link = LOGIT
    ratio = "odds ratio"
    takes_random_effects = True

    def value(self, y: Any, eta: Any) -> Any:
        shares = x_log(y, y) + x_log(1 - y, 1 - y) if np.any(y * (1 - y)) else 0.0
        return np.maximum(np.log1p(np.exp(-np.abs(eta))) + np.maximum(eta, 0) - y * eta + shares, 0.0)

    def gradient(self, y: Any, eta: Any) -> Any:
        return 1 / (1 + np.exp(-np.maximum(eta, -700))) - y

    def information(self, y: Any, eta: Any) -> Any:
        odds = np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def curvature(self, y: Any, eta: Any) -> Any:
        return self.information(y, eta)


class Probit(Binomial):
    kind = "binomial-probit"
    title = "probit regression"
    link = PROBIT

    def value(self, y: Any, eta: Any) -> Any:
        eta = np.clip(eta, -35, 35)
        return np.maximum(x_log(y, y / normal_cdf(eta)) + x_log(1 - y, (1 - y) / normal_cdf(-eta)), 0.0)

    def gradient(self, y: Any, eta: Any) -> Any:
        eta = np.minimum(np.maximum(eta, -35.0), 35.0)
        return np.exp(-0.5 * eta * eta) / np.sqrt(2 * np.pi) * ((1 - y) / normal_cdf(-eta) - y / normal_cdf(eta))

    def curvature(self, y: Any, eta: Any) -> Any:
        eta = np.clip(eta, -35, 35)
        yes, no = (self.link.slope(eta) / normal_cdf(each) for each in (eta, -eta))
        return y * yes * (yes + eta) + (1 - y) * no * (no - eta)


class LogBinomial(Binomial):
    kind = "binomial-log"
    title = "log-binomial regression"
    link = LOG
    ratio = "risk ratio"
    at_the_edge = (
        "its fitted risks reach 1. For risk ratios, use Poisson regression with robust errors: --family poisson "
        "--errors hc1"
    )

    def gradient(self, y: Any, eta: Any) -> Any:
        return (np.exp(eta) - y) / -np.expm1(eta)

    def usual_curvature(self, mean: float, size: float) -> float:
        return 2 * mean / (1 - mean)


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


class Gamma(Family):
    """Positive amounts whose spread grows with their mean."""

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


class Tweedie(Family):
    """A Poisson number of gamma amounts, added up. The variance is the mean to a power between 1 and 2."""

    kind = "tweedie-log"
    title = "Tweedie regression"
    link = LOG
    outcome = AmountOrNothing
    ratio = "ratio of means"
    options = {"power": "power"}
    convex = False  # it is, but its own curvature weighs each row by its amount, which would show a level's only one
    power: float = Field(default=1.5, gt=1, lt=2)

    def in_words(self) -> str:
        return f"{self.title} with the power {self.power:g}"

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return mean**self.power, self.power * mean ** (self.power - 1)

    def half_deviance(self, y: Any, mean: Any) -> Any:
        low, high = 1 - self.power, 2 - self.power
        return y**high / (low * high) - y * mean**low / low + mean**high / high

    def gradient(self, y: Any, eta: Any) -> Any:
        return (np.exp(eta) - y) * np.exp((1 - self.power) * eta)

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        return np.zeros(len(y))

    def log_likelihood(self, deviance: float, saturated: float, rows: int, weight: float) -> None:
        """Its density has no closed form."""
