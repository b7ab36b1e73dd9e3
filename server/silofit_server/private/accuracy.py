"""What an ε would cost in accuracy, worked out before anything is spent."""

import math

from silofit_common.maths.accounting import cost_of
from silofit_server.private.stages import STAGES, last_clip


def forecast(epsilon: float, delta: float, rows: int, terms: int, dilution: float = 1.0) -> tuple[float, float]:
    """For an exact fit: the share that noise adds to the MSE, and the factor by which it widens an interval.

    `dilution` is the number of sites over the number that share the noise.
    """
    columns = terms + 2
    cost = STAGES[-1] * cost_of(epsilon, delta) / dilution
    each = (last_clip(columns, rows, cost) / rows) ** 2 / cost  # of a white coefficient, in residual variances
    return (terms + 1) * each, math.sqrt(1 + rows * each)
