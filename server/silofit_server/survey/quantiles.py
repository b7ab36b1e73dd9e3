"""Order statistics from counts below shared thresholds."""

import math
from collections.abc import Callable

import numpy as np

from silofit_common.arrays import Flags, Floats

CountBelow = Callable[[Floats], Floats]  # thresholds with one row for each column -> counts in the same shape
MOST_PASSES = 20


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
