"""Squared error: r², with r = η − y."""

from typing import Any

import numpy as np

from silofit_common.likelihoods.loss import Loss


class Squared(Loss):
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
