"""Kaplan-Meier curves and cumulative incidence, from counts in steps of time.

Within a step, only the mean time of each kind of person is known. That tells roughly how many of the events came
before a typical censoring or late entry, and the product-limit estimate is taken along such a path.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.results.curves import Point

Z = 1.959963984540054
MOST_PIECES = 200


@dataclass(frozen=True)
class Step:
    """Its kinds are the censorings, each cause's events, and the late entries."""

    start: float
    end: float
    at_risk: float  # at its start
    counts: Floats
    times: Floats  # the total of each kind's
    event_rows: int | None = None  # if the counts are totals of weights

    @property
    def events(self) -> float:
        return float(self.counts[1:-1].sum())

    @property
    def left(self) -> float:
        """At risk after its end."""
        return float(self.at_risk - self.counts[:-1].sum() + self.counts[-1])

    def reversed(self) -> "Step":
        """With the censorings as the events, for the median follow-up."""

        def swapped(values: Floats) -> Floats:
            return np.array([values[1:-1].sum(), values[0], values[-1]])

        return Step(self.start, self.end, self.at_risk, swapped(self.counts), swapped(self.times))

    def _place(self, kinds: slice) -> float:
        """The mean time of these kinds, from 0 at the start to 1 at the end."""
        count = self.counts[kinds].sum()
        mean = self.times[kinds].sum() / count if count else self.start
        return float(np.clip((mean - self.start) / (self.end - self.start), 1e-6, 1.0))

    def share_of_events_before(self, kinds: slice) -> float:
        """If each kind's times follow a power law with its mean. At a tie, events come first."""
        own = self._place(kinds)
        of_events = min(self._place(slice(1, -1)), 1 - 1e-6)
        return own * (1 - of_events) / (own * (1 - of_events) + of_events * (1 - own))

    def survival(self, before_censoring: float | None = None) -> tuple[float, float]:
        """The chance of lasting through the step, and Greenwood's variance of its logarithm."""
        if not (pieces := min(round(self.events) if self.event_rows is None else self.event_rows, MOST_PIECES)):
            return 1.0, 0.0
        size = self.events / pieces
        progress = (np.arange(pieces) + 0.5) / pieces

        def so_far(share_before: float) -> Floats:
            return progress ** (share_before / (1 - share_before)) if share_before < 1 else 0 * progress

        if before_censoring is None:
            before_censoring = self.share_of_events_before(slice(0, 1))
        at_risk = self.at_risk - size * np.arange(pieces) - self.counts[0] * so_far(before_censoring)
        at_risk = np.maximum(at_risk + self.counts[-1] * so_far(self.share_of_events_before(slice(-1, None))), size)
        if (at_risk == size).any():
            return 0.0, 0.0
        return float(np.prod(1 - size / at_risk)), float(np.sum(size / (at_risk * (at_risk - size))))

    @property
    def doubt(self) -> float:
        """The sd of `survival` over the orders in which its events and censorings may have come."""
        if not (self.events and self.counts[0]):
            return 0.0
        share = self.share_of_events_before(slice(0, 1))
        sd = math.sqrt(share * (1 - share) * (1 / self.events + 1 / self.counts[0])) / 4
        return (self.survival(min(share + sd, 1.0))[0] - self.survival(max(share - sd, 0.0))[0]) / 2


def survival_curve(steps: list[Step]) -> list[Point]:
    """With an interval on the log scale, as in R's survfit."""
    points = [Point(0.0, round(steps[0].at_risk), 0, 1.0, 1.0, 1.0)]
    variance = 0.0
    for step in steps:
        chance, more = step.survival()
        variance += more
        estimate = points[-1].estimate * chance
        factor = math.exp(Z * math.sqrt(variance))
        points.append(
            Point(
                step.end, round(step.left), round(step.events), estimate, estimate / factor, min(estimate * factor, 1.0)
            )
        )
    return points


def cumulative_incidence(steps: list[Step], cause: int) -> list[Point]:
    """Aalen and Johansen's estimate, with the delta method's variance."""
    points = [Point(0.0, round(steps[0].at_risk), 0, 0.0, 0.0, 0.0)]
    state = np.array([1.0, 0.0])  # free of every event, and has had this one
    covariance = np.zeros((2, 2))
    for step in steps:
        chance, log_variance = step.survival()
        share = step.counts[cause] / step.events if step.events else 0.0
        change = np.array([[chance, 0.0], [share * (1 - chance), 1.0]])
        along = state[0] * chance * np.array([1.0, -share])
        covariance = change @ covariance @ change.T + log_variance * np.outer(along, along)
        covariance[1, 1] += (state[0] * (1 - chance)) ** 2 * share * (1 - share) / max(step.events, 1.0)
        state = change @ state
        estimate = float(state[1])
        factor = math.exp(Z * math.sqrt(abs(covariance[1, 1])) / estimate) if estimate else 1.0
        events = round(step.counts[cause])
        points.append(
            Point(step.end, round(step.left), events, estimate, estimate / factor, min(estimate * factor, 1.0))
        )
    return points


def time_of_half(times: list[float], chances: list[float]) -> float | None:
    """Where a falling curve reaches one half, on the line between two points."""
    for (early, high), (late, low) in pairwise(zip(times, chances, strict=True)):
        if low <= 0.5 < high:
            return early + (late - early) * (high - 0.5) / (high - low)
    return None


def under_weights(points: list[Point], steps: list[Step], squared_weights: Floats, cause: int | None) -> list[Point]:
    """The points with the estimates of weighted steps: the survival, or a cause's cumulative incidence.

    The variance is the infinitesimal jackknife's, as in R's survfit. A person's influence is taken to be that of all
    who leave in the same step in the same way. `squared_weights` has a row for each step, and one for those who remain.
    """

    def estimates(changed: list[Step]) -> Floats:
        found = survival_curve(changed) if cause is None else cumulative_incidence(changed, cause)
        return np.array([each.estimate for each in found])

    fitted = estimates(steps)
    variance = np.zeros(len(fitted))
    nudge = 1e-6 * steps[0].at_risk
    for last, kind in zip(*np.nonzero(squared_weights), strict=True):
        changed = [replace(step, at_risk=step.at_risk + nudge * (place <= last)) for place, step in enumerate(steps)]
        if last < len(steps):
            more = 1 + nudge * (np.arange(len(steps[last].counts)) == kind) / steps[last].counts[kind]
            changed[last] = replace(changed[last], counts=steps[last].counts * more, times=steps[last].times * more)
        variance += squared_weights[last, kind] * ((estimates(changed) - fitted) / nudge) ** 2
    factors = np.exp(Z * np.sqrt(variance) / np.maximum(fitted, 1e-300) * (fitted > 0))
    return [
        point._replace(estimate=estimate, low=estimate / factor, high=min(estimate * factor, 1.0))
        for point, estimate, factor in zip(points, fitted.tolist(), factors.tolist(), strict=True)
    ]
