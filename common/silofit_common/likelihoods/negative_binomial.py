"""Counts that vary more than Poisson's: the variance is μ + μ²/θ, and θ is estimated with the coefficients.

As in R's MASS::glm.nb, the coefficients' standard errors are those at the estimated θ.
"""

from typing import Any

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.outcome import EventCount
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.links import LOG
from silofit_common.likelihoods.loss import Family, log_factorial, x_log
from silofit_common.maths.newton import Expansion

_SHIFT = 12  # Stirling's series is exact to rounding from here on
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188, 11: -691 / 360360}  # by power of 1/x


class NegativeBinomialLoss(Family):
    """With θ known, it is a generalised linear model."""

    kind = "negative-binomial-log"
    title = "negative binomial regression"
    outcome = EventCount
    link = LOG
    ratio = "rate ratio"
    known_dispersion = True
    theta: float = Field(default=1.0, gt=0)

    def variance(self, mean: Any) -> tuple[Any, Any]:
        return mean + mean**2 / self.theta, 1 + 2 * mean / self.theta

    def half_deviance(self, y: Any, mean: Any) -> Any:
        return x_log(y, y / mean) - (y + self.theta) * np.log1p((y - mean) / (mean + self.theta))

    def gradient(self, y: Any, eta: Any) -> Any:
        mean = np.exp(eta)
        return (mean - y) / (1 + mean / self.theta)

    def saturated(self, y: Floats, row_weights: Floats) -> Floats:
        of_the_mean = x_log(y, y) - (y + self.theta) * np.log1p(y / self.theta)
        return np.asarray(row_weights * (_gamma_terms(y, self.theta)[0] - log_factorial(y) + of_the_mean))

    def guess(self, y: Floats, mean: float) -> Floats:
        return mean * (1 + y) / (1 + mean)


class NegativeBinomial(Likelihood):
    """Its search is in log θ. Without overdispersion θ is infinite, so each formula must work for a huge θ."""

    kind = "negative-binomial-log"
    convex = False
    unbounded_note = (
        "The counts vary no more than Poisson's, so theta has no finite estimate. The coefficients are those of "
        "--family poisson."
    )

    @property
    def extra(self) -> tuple[str, ...]:
        return ("theta",)

    def natural(self, extra: Floats) -> Floats:
        return np.exp(np.clip(extra, -100, 100))

    def row_loss(self, **extra: float) -> NegativeBinomialLoss:
        return NegativeBinomialLoss(**extra)

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        rows = _Rows(block, *self._at(block, parameters))
        curvature = rows.information if expected else rows.curvature
        mixed = np.zeros(len(block)) if expected else rows.mixed
        corner = block.weigh(mixed) @ block.z
        hessian = np.block(
            [
                [gram_with(block.z, block.weigh(curvature)), corner[:, None]],
                [corner, block.weigh(rows.curvature_in_log_theta).sum()],
            ]
        )
        gradient = np.append(block.weigh(rows.slope) @ block.z, block.weigh(rows.slope_in_log_theta).sum())
        return Expansion(block.weigh(rows.value).sum(), gradient, hessian)

    def scores(self, block: Block, parameters: Floats) -> Floats:
        rows = _Rows(block, *self._at(block, parameters))
        return np.column_stack([block.z * block.weigh(rows.slope)[:, None], block.weigh(rows.slope_in_log_theta)])

    def _at(self, block: Block, parameters: Floats) -> tuple[Floats, float]:
        coefficients, extra = self.split(parameters)
        return block.eta(coefficients), float(self.natural(extra)[0])


class _Rows:
    """Each row's minus log-likelihood, less log y!, and its derivatives in η and in log θ."""

    def __init__(self, block: Block, eta: Floats, theta: float) -> None:
        y = block.y
        mean = np.exp(eta)
        share = mean / (mean + theta)
        rest = theta / (mean + theta)
        growth = np.log1p(mean / theta)
        gamma, gamma_slope, gamma_curvature = _gamma_terms(y, theta)
        self.value = (y + theta) * growth - y * eta - gamma
        self.slope = (mean - y) * rest
        self.curvature = (y + theta) * share * rest
        self.information = mean * rest
        self.mixed = (mean - y) * share * rest
        self.slope_in_log_theta = theta * (growth - share) - y * share - gamma_slope
        self.curvature_in_log_theta = theta * (growth - share) - theta * share**2 + y * share * rest - gamma_curvature


def _gamma_terms(y: Floats, theta: float) -> Floats:
    """Return log(Γ(y + θ) / (Γ(θ)·θ^y)), and its first two derivatives in log θ.

    By Stirling's formula it is (y + θ − ½)·log(1 + y/θ) − y + r(y + θ) − r(θ), in which nothing large cancels.
    """
    counts, places = np.unique(y, return_inverse=True)
    growth = np.log1p(counts / theta)
    share = counts / (counts + theta)
    rest = theta / (counts + theta)
    remainder, slope, curvature = _stirling_remainder(counts + theta) - _stirling_remainder(np.array([theta]))
    first = theta * growth - counts + share / 2 + theta * slope
    second = theta * (growth - share) - share * rest / 2 + theta * slope + theta**2 * curvature
    return np.array([(counts + theta - 0.5) * growth - counts + remainder, first, second])[:, places]


def _stirling_remainder(x: Floats) -> Floats:
    """Return r(x) = log Γ(x) − (x − ½)·log x + x − ½·log 2π and its first two derivatives. A site may lack SciPy."""
    found = np.zeros((3, len(x)))
    x = x.copy()
    while (small := x < _SHIFT).any():  # r(x) = r(x + 1) + (x + ½)·log(1 + 1/x) − 1
        low = x[small]
        step = np.log1p(1 / low)
        product = low * (low + 1)
        found[:, small] += [(low + 0.5) * step - 1, step - (low + 0.5) / product, 0.5 / product**2]
        x[small] += 1
    for power, factor in _STIRLING.items():
        term = factor / x**power
        found += [term, -power * term / x, power * (power + 1) * term / x**2]
    return found
