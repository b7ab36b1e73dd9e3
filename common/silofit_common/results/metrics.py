"""Error metrics as sums, because an average of the sites' RMSE or R² is not the pooled one."""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.model import Metrics

ERROR_SUMS = 5


def error_sums(residuals: Floats, target: Floats) -> Floats:
    """Count, Σr², Σ|r|, Σy and Σy². The target should be centred on its pooled mean."""
    return np.array([len(target), residuals @ residuals, np.abs(residuals).sum(), target.sum(), target @ target])


def metrics_from(sums: Floats) -> Metrics | None:
    rows, squares, sizes, total, total_squares = sums.tolist()
    if rows < 1:
        return None
    spread = total_squares - total * total / rows
    r2 = 1 - squares / spread if spread > 1e-14 * total_squares else None
    return Metrics(rows=round(rows), rmse=math.sqrt(max(squares, 0.0) / rows), mae=sizes / rows, r2=r2)
