"""A yes/no outcome, or a share of as many trials as the row's weight."""

from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.outcome import YesOrNo
from silofit_common.likelihoods.links import LOG, LOGIT, PROBIT
from silofit_common.likelihoods.loss import Family, log_factorial, x_log
from silofit_common.maths.normal import normal_cdf


class Binomial(Family):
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
