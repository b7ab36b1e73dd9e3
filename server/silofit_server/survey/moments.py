"""Pooled figures of each column: its moments, its quantiles, and the scalers that follow from those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Plan
from silofit_common.statistics.survey import Means, Spread
from silofit_server.federation.totals import Ask

CountBelow = Callable[[Floats], Floats]  # thresholds with one row for each column -> counts in the same shape
MOST_PASSES = 20


class Moments(NamedTuple):
    """Of each term, and then of the target."""

    mean: Floats
    sd: Floats
    # With weights or an offset: the totals of w, w·y and w·offset, and the sites with a fraction in w, and in y.
    weighted: Floats
    counts: Floats  # of the cells that have a value
    flow: dict[str, list[float]]  # if asked for: the rows and the people that each step leaves out


def pooled_moments(ask: Ask, plan: Plan, rows: int, with_flow: bool = False) -> Moments:
    first = ask(request := Means(plan=plan, with_flow=with_flow))
    mean = first["totals"] / np.maximum(first["counts"], 1)
    second = ask(Spread(plan=plan.but(fill=mean[:-1], target_centre=mean[-1])))
    drift = second["totals"] / rows  # the rounding error of the first means
    mean = mean + drift
    sd = np.sqrt(np.maximum(second["squares"] / rows - drift**2, 0.0))
    sd[sd <= 4e-16 * np.abs(mean)] = 0.0
    flow = dict(zip(request.steps, first["flow"].T.tolist(), strict=True))
    return Moments(mean, sd, first["weighted"], first["counts"], flow)


def quantiles(
    count_below: CountBelow,
    rows: int | Floats,
    shares: list[float] | Floats,
    bounds: tuple[Floats, Floats],
    settled: Callable[[Floats, Floats], Flags],
    cuts: int = 32,
) -> tuple[Floats, Floats]:
    """Return each column's quantiles, interpolated as NumPy's are, and how far off each may be.

    Each pass cuts the interval around every rank into `cuts` pieces, until all are `settled(estimates, doubt)`.
    """
    positions = np.array(shares) * (np.reshape(rows, (-1, 1)) - 1)  # both may differ by column
    ranks = np.hstack([np.floor(positions), np.ceil(positions)])
    weight = positions % 1
    count = positions.shape[1]
    low, high = (np.repeat(bound[:, None], ranks.shape[1], axis=1) for bound in bounds)

    def blend(values: Floats) -> Floats:
        return np.asarray((1 - weight) * values[:, :count] + weight * values[:, count:])

    for _ in range(MOST_PASSES):
        edges = np.linspace(low, high, cuts + 1, axis=-1)
        inner = edges[..., 1:-1]
        counts = count_below(inner.reshape(len(low), -1)).reshape(inner.shape)
        piece = (counts <= ranks[..., None]).sum(axis=-1, keepdims=True)
        low, high = (np.take_along_axis(edges, piece + side, axis=-1)[..., 0] for side in (0, 1))
        if settled(blend((low + high) / 2), blend(high - low) / 2).all():
            break
    return blend((low + high) / 2), blend(high - low) / 2


def usual_size(found: Floats, doubt: Floats, sd: Floats) -> Floats:
    """Return the size beside which each column's quantiles must be precise: their range, or 1 while they look tied.

    The sd alone will not do. One code such as 9999999999 makes it as large as it likes.
    """
    spread = np.ptp(found, axis=1)
    return np.asarray(np.minimum(sd, np.where(spread > 4 * doubt.max(axis=1), spread, 1.0)))


def rounded(found: Floats, sizes: Floats, digits: int) -> list[list[float]]:
    """Round to that many digits after the first of each column's size, so that a round value comes out as it is."""
    places = [digits - math.floor(math.log10(size)) for size in sizes.tolist()]
    return [[round(value, each) + 0.0 for value in line] for line, each in zip(found.tolist(), places, strict=True)]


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
