"""Pooled means and sds, in two passes so that a large offset costs no digits."""

from typing import NamedTuple

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.statistics.survey import Means, Spread
from silofit_server.federation.totals import Ask


class Moments(NamedTuple):
    """Of each term, and then of the target."""

    mean: Floats
    sd: Floats
    # With weights or an offset: the totals of w, w·y and w·offset, and the sites with a fraction in w, and in y.
    weighted: Floats
    counts: Floats  # of the cells that have a value


def pooled_moments(ask: Ask, plan: Plan, rows: int) -> Moments:
    first = ask(Means(plan=plan))
    mean = first["totals"] / np.maximum(first["counts"], 1)
    second = ask(Spread(plan=plan.but(fill=mean[:-1], target_centre=mean[-1])))
    drift = second["totals"] / rows  # the rounding error of the first means
    mean = mean + drift
    sd = np.sqrt(np.maximum(second["squares"] / rows - drift**2, 0.0))
    sd[sd <= 4e-16 * np.abs(mean)] = 0.0
    return Moments(mean, sd, first["weighted"], first["counts"])
