"""The scalers. Each gives a centre and a scale for the numeric terms, from pooled sums and counts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_server.survey.quantiles import CountBelow, quantiles, usual_size


@dataclass(frozen=True)
class Pooled:
    rows: int
    mean: Floats
    sd: Floats
    count_below: CountBelow


def standard(pooled: Pooled) -> tuple[Floats, Floats]:
    return pooled.mean, pooled.sd


def none(pooled: Pooled) -> tuple[Floats, Floats]:
    return np.zeros_like(pooled.sd), np.ones_like(pooled.sd)


def minmax(pooled: Pooled) -> tuple[Floats, Floats]:
    """Return the extremes, rounded outward to a grid: quarters of an sd out to 4 sd, then steps of a tenth."""
    far = 4 * 1.1 ** np.arange(1, max(np.log(pooled.rows**0.5 / 4) / np.log(1.1), 0) + 3)
    # The offset keeps the grid off round values, where rounding would decide which side a row is on.
    outward = np.concatenate([np.arange(0.25, 4.01, 0.25), far]) + 1 / 64
    edges = pooled.mean[:, None] + pooled.sd[:, None] * np.concatenate([-outward[::-1], outward])
    counts = pooled.count_below(edges)
    low = np.where(counts == 0, edges, edges[:, :1]).max(axis=1)
    high = np.where(counts == pooled.rows, edges, edges[:, -1:]).min(axis=1)
    return low, high - low


def minmax_symmetric(pooled: Pooled) -> tuple[Floats, Floats]:
    low, span = minmax(pooled)
    return low + span / 2, span / 2


def robust(pooled: Pooled) -> tuple[Floats, Floats]:
    def settled(found: Floats, doubt: Floats) -> Flags:
        return np.asarray(doubt.max(axis=1) <= 1e-7 * usual_size(found, doubt, pooled.sd))

    bounds = pooled.mean - 2.3 * pooled.sd, pooled.mean + 2.4 * pooled.sd  # Cantelli's inequality, with room to spare
    found, doubt = quantiles(pooled.count_below, pooled.rows, [0.25, 0.5, 0.75], bounds, settled)
    spread = found[:, 2] - found[:, 0]
    return found[:, 1], np.where(spread > 4 * doubt.max(axis=1), spread, pooled.sd)


Scaler = Callable[[Pooled], tuple[Floats, Floats]]
COUNTING = (minmax, minmax_symmetric, robust)  # these ask for counts below thresholds
SCALERS: dict[str, Scaler] = {
    "standard": standard,
    "minmax": minmax,
    "minmax-symmetric": minmax_symmetric,
    "robust": robust,
    "none": none,
}
