"""The losses that depend only on the residual r = η − y."""

from statistics import NormalDist
from typing import Any, Self

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.figures import number
from silofit_common.likelihoods.loss import Loss

LEAK = "MAE gradients over a whole table can expose a row. Use Huber at its automatic δ"
# The automatic δ is this many times median(|r|): 1.345 robust standard deviations, for 95% efficiency on normal errors.
DELTA_PER_MEDIAN = 1.345 / 0.6744897501960817
# The gradient is MAE's in all but name once δ is this small beside the typical residual.
TINY_DELTA = 0.01
# A site refuses a bandwidth under this share of its median residual. The server leaves room above it.
LEAST_BANDWIDTH = 0.005


class Squared(Loss):
    """Squared error: r²."""

    kind = "mse"
    title = "squared error"
    solver = "least-squares"
    of_residual = True
    quadratic = True
    takes_random_effects = True
    steepest = 2.0
    covariance = "classical"

    def value(self, y: Any, eta: Any) -> Any:
        return np.square(eta - y)

    def gradient(self, y: Any, eta: Any) -> Any:
        return 2.0 * (eta - y)

    def curvature(self, y: Any, eta: Any) -> Any:
        return np.full_like(eta, 2.0)

    def in_torch(self, y: Any, eta: Any) -> Any:
        from torch.nn.functional import mse_loss

        return mse_loss(eta, y, reduction="sum")


class Absolute(Loss):
    """Absolute error: |r|. With a smoothing ε it is sqrt(r² + ε²), which Newton's method can minimise."""

    kind = "mae"
    title = "absolute error"
    of_residual = True
    solver = "smoothing"
    smooth = False
    takes_clusters = False
    leak_may_be_allowed = True
    why_no_errors = "for MAE they depend on the density of the residuals, which sums do not give. Huber has them"

    smoothing: float = Field(default=0.0, ge=0)

    def value(self, y: Any, eta: Any) -> Any:
        return np.hypot(eta - y, self.smoothing) if self.smoothing else np.abs(eta - y)

    def gradient(self, y: Any, eta: Any) -> Any:
        return (eta - y) / np.hypot(eta - y, self.smoothing) if self.smoothing else np.sign(eta - y)

    def curvature(self, y: Any, eta: Any) -> Any:
        sizes = self.value(y, eta)
        return (self.smoothing / sizes) ** 2 / sizes if self.smoothing else np.zeros_like(sizes)

    def in_torch(self, y: Any, eta: Any) -> Any:
        from torch.nn.functional import l1_loss

        return (
            (eta - y).hypot(y.new_tensor(self.smoothing)).sum() if self.smoothing else l1_loss(eta, y, reduction="sum")
        )

    def smoothed(self, width: float) -> Loss:
        return self.but(smoothing=width)

    def steepness(self, size: float) -> float:
        return 1 / size

    def residual_size(self, mean_loss: float) -> float:
        return 1.25 * mean_loss

    def gradient_leak(self, y: Floats, eta: Floats) -> str:
        """Return why a gradient always can: the one row is that whose residual changed its sign between the two."""
        return LEAK


class Huber(Loss):
    """Huber's loss: r²/2 within ±δ, and δ·(|r| − δ/2) outside."""

    kind = "huber"
    title = "Huber loss"
    options = {"delta": "delta"}
    errors_take_weights = False
    takes_clusters = False
    leak_may_be_allowed = True
    of_residual = True
    curvature_varies = True
    is_squared_near_zero = True
    covariance = "huber"
    why_no_errors = "those of Huber's loss assume equal weights"
    scale_per_median = DELTA_PER_MEDIAN

    delta: float = Field(default=1.0, gt=0)

    def value(self, y: Any, eta: Any) -> Any:
        size = np.abs(eta - y)
        inner = np.minimum(size, self.delta)
        return inner * (size - 0.5 * inner)

    def gradient(self, y: Any, eta: Any) -> Any:
        return np.minimum(np.maximum(eta - y, -self.delta), self.delta)

    def curvature(self, y: Any, eta: Any) -> Any:
        return 1.0 * (np.abs(eta - y) < self.delta)

    def broad_curvature(self, y: Any, eta: Any) -> Any:
        """Return about 1 within δ, and about δ/|r| far outside, like the weights of reweighted least squares."""
        return self.delta / np.hypot(self.delta, eta - y)

    def in_torch(self, y: Any, eta: Any) -> Any:
        from torch.nn.functional import huber_loss

        return huber_loss(eta, y, reduction="sum", delta=self.delta)

    @property
    def scale(self) -> float:
        return self.delta

    def rescaled(self, scale: float) -> Self:
        return self.but(delta=scale)

    def in_words(self) -> str:
        return f"{self.title} (δ = {number(self.delta, 4)})"

    def steepness(self, size: float) -> float:
        return min(0.5, self.delta / size)

    def residual_size(self, mean_loss: float) -> float:
        return max(float((2 * mean_loss) ** 0.5), mean_loss / self.delta)

    def gradient_leak(self, y: Floats, eta: Floats) -> str | None:
        tiny = 2 * np.count_nonzero(TINY_DELTA * np.abs(eta - y) > self.delta) > len(y)
        return f"Huber's δ is so small that it acts as MAE, and {LEAK}" if tiny else None


class Quantile(Loss):
    """The check loss of a quantile, smoothed by convolution with a logistic kernel (He, Pan, Tan and Zhou 2023).

    With u = y − η it is τ·u + h·log(1 + exp(−u/h)). Its gradient passes from −τ to 1 − τ over a few bandwidths h.
    """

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
