"""Huber's loss: r²/2 within ±δ, and δ·(|r| − δ/2) outside, with r = η − y."""

from typing import Any, Self

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.figures import number
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.mae import EXPOSURE

# The automatic δ is this many times median(|r|): 1.345 robust standard deviations, for 95% efficiency on normal errors.
DELTA_PER_MEDIAN = 1.345 / 0.6744897501960817
# The gradient is MAE's in all but name once δ is this small beside the typical residual.
TINY_DELTA = 0.01


class Huber(Loss):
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
        return f"Huber's δ is so small that it acts as MAE, and {EXPOSURE}" if tiny else None
