"""An automatic scale, such as Huber's δ, follows the median size of the residuals that the rounds report."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import DELTA_PER_MEDIAN
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.request import Sums
from silofit_server.rounds.steps import AVERAGING
from silofit_server.survey.survey import Survey

# Each is times the last median. A round of training has few, so that its messages stay short.
FINE_GRID = 2.0 ** np.linspace(-3, 3, 25)
SHORT_GRID = 2.0 ** np.array([-3, -1.5, -0.5, -0.125, 0, 0.125, 0.5, 1.5, 3])
# Among normal residuals, the logarithm of a size rises by this much for each share of them, near their median.
LOG_SIZE_PER_SHARE = 2.3


def first_scale(model: ModelSpec, survey: Survey) -> float:
    """A loss without a scale ignores it."""
    if model.loss.scale and not model.finds_scale:
        return model.loss.scale
    return 1.345 * survey.target_size * (model.loss.scale_per_median / DELTA_PER_MEDIAN)


def thresholds_about(scale: float, loss: Loss, grid: Floats) -> tuple[float, ...]:
    return tuple((scale / loss.scale_per_median * grid).tolist())


def next_scale(scale: float, thresholds: tuple[float, ...], sums: Sums, survey: Survey, passes: float) -> float:
    """Return the scale after a round that counted its residuals below `thresholds_about` the last one.

    The median of some sites is not the pooled one, and nor is the mean of such medians. So those move the scale by how
    many of their residuals lie on each side, which does add up over a cycle.
    """
    rows = max(float(sums["rows"]), 1.0)
    shares = sums["below"] / rows
    middle = len(thresholds) // 2
    if rows == survey.rows:
        factor = np.interp(0.5, shares + 1e-12 * np.arange(len(shares)), thresholds) / thresholds[middle]  # no ties
    else:
        pace = min(max(AVERAGING / max(passes, 1e-9), 1.0) * rows / survey.rows, 1.0)
        factor = np.exp(LOG_SIZE_PER_SHARE * (0.5 - shares[middle]) * pace)
    return max(scale * float(factor), 1e-12 * survey.target_size)
