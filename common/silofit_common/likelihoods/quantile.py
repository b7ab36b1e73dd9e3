"""The check loss of a quantile, smoothed by convolution with a logistic kernel (He, Pan, Tan and Zhou 2023).

With u = y − η it is τ·u + h·log(1 + exp(−u/h)). Its gradient passes from −τ to 1 − τ over a few bandwidths h.
"""

from statistics import NormalDist
from typing import Any, Self

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.likelihoods.loss import Loss

# A site refuses a bandwidth under this share of its median residual. The server leaves room above it.
LEAST_BANDWIDTH = 0.005


class Quantile(Loss):
    kind = "quantile"
    title = "quantile regression"
    options = {"quantile": "share"}
    solver = "quantile"
    of_residual = True
    fits_the_mean = False
    covariance = "quantile"
    scale_per_median = 8 * LEAST_BANDWIDTH
    share: float = Field(default=0.5, gt=0, lt=1)
    bandwidth: float = Field(default=1.0, gt=0)

    def value(self, y: Any, eta: Any) -> Any:
        return self.share * (y - eta) + self.bandwidth * np.logaddexp(0.0, (eta - y) / self.bandwidth)

    def gradient(self, y: Any, eta: Any) -> Any:
        return 0.5 + 0.5 * np.tanh(0.5 * (eta - y) / self.bandwidth) - self.share

    def curvature(self, y: Any, eta: Any) -> Any:
        return (1 - np.tanh(0.5 * (eta - y) / self.bandwidth) ** 2) / (4 * self.bandwidth)

    @property
    def scale(self) -> float:
        return self.bandwidth

    def rescaled(self, scale: float) -> Self:
        return self.but(bandwidth=scale)

    def in_words(self) -> str:
        return f"{self.title} at {self.share:g}"

    def usual_curvature(self, mean: float, size: float) -> float:
        """Return the density of the residuals at their quantile, were they logistic."""
        return 1.8 * self.share * (1 - self.share) / size

    def steepness(self, size: float) -> float:
        return 0.5 / size

    def residual_size(self, mean_loss: float) -> float:
        return mean_loss / (1.6 * self.share * (1 - self.share))

    def resolution(self, mean_loss: float) -> float:
        return self.bandwidth

    def neighbours(self, rows: int) -> tuple[Self, Self]:
        """Return the quantiles on each side whose gap gives the density, at Hall and Sheather's distance."""
        normal = NormalDist()
        x = normal.inv_cdf(self.share)
        reach = (normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(x) ** 2 / (2 * x * x + 1) / rows) ** (1 / 3)
        while reach >= min(self.share, 1 - self.share):
            reach /= 2
        return self.but(share=self.share - reach), self.but(share=self.share + reach)

    def gradient_leak(self, y: Floats, eta: Floats) -> str | None:
        tiny = 2 * np.count_nonzero(LEAST_BANDWIDTH * np.abs(eta - y) > self.bandwidth) > len(y)
        return (
            "the bandwidth is so small beside this site's residuals that gradients could expose a row" if tiny else None
        )
