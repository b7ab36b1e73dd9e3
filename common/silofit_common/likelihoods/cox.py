"""Cox's partial likelihood, with Efron's rule for ties, stratified by site.

A risk set is the rows of one stratum that are still followed when an event happens. Sums over two neighbouring risk
sets differ by one patient. So they are only ever added up over all the events, here at the site.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.hazard import Hazard, log_of
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.maths.grouping import members_of, sums_by
from silofit_common.maths.newton import Expansion


class CoxHazard(Hazard):
    kind = "cox-log"
    title = "Cox regression"


class Cox(Likelihood):
    kind = "cox-log"
    has_baseline = True
    compares_within_sites = True

    def row_loss(self, **extra: float) -> CoxHazard:
        return CoxHazard()

    def strata(self, block: Block, parameters: Floats) -> Iterator[tuple[Ints, "Stratum"]]:
        return strata_of(block, parameters)

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        value = 0.0
        gradient = np.zeros(len(parameters))
        hessian = np.zeros((len(parameters),) * 2)
        for _, stratum in self.strata(block, parameters):
            value += stratum.value
            gradient += stratum.gradient()
            hessian += stratum.hessian()
        return Expansion(value, gradient, hessian)

    def scores(self, block: Block, parameters: Floats) -> Floats:
        scores = np.zeros((len(block), len(parameters)))
        for rows, stratum in self.strata(block, parameters):
            scores[rows] = stratum.scores()
        return scores

    def baseline(self, block: Block, parameters: Floats) -> Floats:
        hazards = np.zeros(len(block))
        for rows, stratum in self.strata(block, parameters):
            hazards[rows] = stratum.while_at_risk(stratum.hazards)
        return np.asarray(log_of(hazards))


def strata_of(
    block: Block, coefficients: Floats, kind: "type[Stratum] | None" = None
) -> Iterator[tuple[Ints, "Stratum"]]:
    """Yield each stratum that has an event, with its rows."""
    for rows in members_of(block.at_risk.strata):
        own = block if len(rows) == len(block) else block.take(rows)
        if own.weigh(own.y).any():
            yield rows, (kind or Stratum)(own, coefficients)


class Stratum:
    """Arrays are by row, by event in order of time, or by tick. A tick is a time at which there is an event."""

    def __init__(self, block: Block, coefficients: Floats) -> None:
        times = block.at_risk
        self._z = block.z - block.z[0]  # that changes nothing, and makes a constant column exactly 0
        self._weights = block.weigh(np.ones(len(block)))
        self._eta = block.eta(coefficients)
        self._risks = self._weights * np.exp(self._eta)

        events = np.flatnonzero(block.weigh(block.y) > 0)
        self._events = events[np.argsort(times.stop[events], kind="stable")]
        self.event_times = times.stop[self._events]
        ticks, firsts, self._tick_of, ties = np.unique(
            self.event_times, return_index=True, return_inverse=True, return_counts=True
        )
        self._ticks = len(ticks)
        self._ties = ties

        # A row is at risk at the ticks from `first` up to, but not including, `end`.
        self._end = np.searchsorted(ticks, times.stop, "right")
        self._first = None if times.start is None else np.searchsorted(ticks, times.start, "right")

        # Efron: the nth of d tied events finds (n − 1)/d of each of them gone, and all count at their mean weight.
        self._gone = (np.arange(len(events)) - firsts[self._tick_of]) / ties[self._tick_of]
        self._counts = (self._by_tick(self._weights[self._events]) / ties)[self._tick_of]

    @cached_property
    def _totals(self) -> Floats:
        return self._over_risk_sets(self._risks)

    @cached_property
    def hazards(self) -> Floats:
        return self._counts / self._totals

    def _by_tick(self, of_events: Floats) -> Floats:
        return sums_by(self._tick_of, of_events, self._ticks)

    def _over_risk_sets(self, of_rows: Floats) -> Floats:
        """Return, for each event, the sum over the rows that were at risk."""
        changes = sums_by(self._end, of_rows, self._ticks + 1)
        if self._first is not None:
            changes -= sums_by(self._first, of_rows, self._ticks + 1)
        at_risk = np.cumsum(changes[:0:-1], axis=0)[::-1]
        tied = self._by_tick(of_rows[self._events])
        return np.asarray(at_risk[self._tick_of] - (tied[self._tick_of].T * self._gone).T)

    def while_at_risk(self, of_events: Floats) -> Floats:
        """Return, for each row, the sum over the events at which it was at risk."""
        by_tick = self._by_tick(of_events)
        so_far = np.concatenate([np.zeros_like(by_tick[:1]), np.cumsum(by_tick, axis=0)])
        sums = so_far[self._end] if self._first is None else so_far[self._end] - so_far[self._first]
        sums[self._events] -= self._by_tick((of_events.T * self._gone).T)[self._tick_of]
        return np.asarray(sums)

    @cached_property
    def _means(self) -> Floats:
        """The mean of z in each event's risk set."""
        return np.asarray(self._over_risk_sets(self._z * self._risks[:, None]) / self._totals[:, None])

    @property
    def value(self) -> float:
        return float(self._counts @ np.log(self._totals) - self._weights[self._events] @ self._eta[self._events])

    def gradient(self, factors: Floats | float = 1.0) -> Floats:
        """Return the gradient, with each event counted by its factor, as the test of proportional hazards needs."""
        observed = (factors * self._weights[self._events]) @ self._z[self._events]
        return np.asarray((factors * self._counts) @ self._means - observed)

    def hessian(self, factors: Floats | float = 1.0) -> Floats:
        expected = self._risks * self.while_at_risk(factors * self.hazards)
        return np.asarray(self._z.T * expected @ self._z - self._means.T * (factors * self._counts) @ self._means)

    def scores(self) -> Floats:
        """Return minus the score residuals, each times its row's weight."""
        pulls = self._z * self.while_at_risk(self.hazards)[:, None]
        scores = (pulls - self.while_at_risk(self._means * self.hazards[:, None])) * self._risks[:, None]
        means = (self._by_tick(self._means) / self._ties[:, None])[self._tick_of]
        scores[self._events] -= (self._z[self._events] - means) * self._weights[self._events, None]
        return np.asarray(scores)
