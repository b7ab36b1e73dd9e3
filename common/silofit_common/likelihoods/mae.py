"""Absolute error: |r|, with r = η − y. With a smoothing ε it is sqrt(r² + ε²), which Newton's method can minimise."""

from typing import Any

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.likelihoods.loss import Loss

EXPOSURE = "MAE gradients over a whole table can expose a row. Use Huber at its automatic δ"


class Absolute(Loss):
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
        return EXPOSURE
