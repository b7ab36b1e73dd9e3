"""Intervals for a count of events, and for a weighted sum of such counts."""

from collections.abc import Sequence

import numpy as np

from silofit_common.arrays import Floats


def with_limits(
    events: Floats | Sequence[float], weights: Floats | Sequence[float], spread: float
) -> tuple[float, float, float]:
    """Return the weighted sum with Fay and Feuer's (1997) 95% limits. For one count, those are Garwood's exact ones.

    A count's variance is `spread` times its mean, which is more than 1 under blur.
    """
    from scipy.special import gammaincinv

    def quantile(share: float, mean: float, variance: float) -> float:
        return float(gammaincinv(mean**2 / variance, share) * variance / mean) if mean else 0.0

    total, variance = float(np.dot(weights, events)), spread * float(np.square(weights) @ np.asarray(events))
    one_more = spread * float(np.max(weights))
    return total, quantile(0.025, total, variance), quantile(0.975, total + one_more, variance + one_more**2)
