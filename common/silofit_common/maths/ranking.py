"""The area under the ROC curve, and the slope of a calibration line, each with its variance."""

from collections.abc import Callable

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.maths.newton import Expansion, Newton


def mid_ranks(counts: Floats) -> Floats:
    """Return, for bins in order, the share of the rows that lie below each, with half of its own."""
    return np.asarray((np.cumsum(counts) - counts / 2) / max(counts.sum(), 1e-300))


def auc_of(no: Floats, yes: Floats) -> tuple[float, float]:
    """Return the AUC and DeLong's variance, from the rows with each outcome in bins of rising score."""
    below = mid_ranks(no)
    above = 1 - mid_ranks(yes)
    auc = float(yes @ below / yes.sum())
    variance = sum(
        rows @ (each - auc) ** 2 / rows.sum() / (rows.sum() - 1) for rows, each in ((yes, below), (no, above))
    )
    return auc, float(variance)


def calibration_slope(
    expand: Callable[[Floats], Expansion | None], rows: float, is_least_squares: bool
) -> tuple[float, float] | None:
    """Fit the line that `expand` takes. A score that is constant or separates the outcomes has no slope."""
    search = Newton(expand=expand, log_likelihood=not is_least_squares, may_be_unbounded=True)
    found = search.minimise(np.array([0.0, 1.0]))
    there = expand(found.point) if found and found.unbounded is None and rows > 2 else None
    if found is None or there is None:
        return None
    (first, cross), (_, second) = there.hessian.tolist()
    information = second - (cross**2 / first if first else 0.0)  # a Cox model has no intercept
    if information <= 1e-12 * second:
        return None
    return float(found.point[1]), (2 * there.value / (rows - 2) if is_least_squares else 1.0) / information
