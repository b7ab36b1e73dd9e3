"""Fine and Gray's (1999) model of the subdistribution hazard, stratified by site (Zhou et al. 2011).

It is Cox's, except that somebody who had a competing cause stays in the later risk sets. They count there by the chance
that they would not have been censored since. Each stratum estimates that chance from its own rows, so nothing more
leaves a site than for a Cox model.
"""

from collections.abc import Iterator

import numpy as np

from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.outcome import TimeToFirstCause
from silofit_common.likelihoods.cox import Cox, CoxHazard, Stratum, strata_of
from silofit_common.maths.censoring import uncensored_before
from silofit_common.maths.grouping import sums_by


class SubdistributionHazard(CoxHazard):
    kind = "fine-gray-log"
    title = "Fine-Gray regression"
    outcome = TimeToFirstCause
    ratio = "subdistribution hazard ratio"


class FineGray(Cox):
    kind = "fine-gray-log"
    needs_every_row = True

    def row_loss(self, **extra: float) -> SubdistributionHazard:
        return SubdistributionHazard()

    def strata(self, block: Block, parameters: Floats) -> Iterator[tuple[Ints, Stratum]]:
        return strata_of(block, parameters, _WithThoseWhoCompete)


class _WithThoseWhoCompete(Stratum):
    """At a later tick, such a row's weight is G there over G at its own end, where G is the chance to be uncensored."""

    def __init__(self, block: Block, coefficients: Floats) -> None:
        super().__init__(block, coefficients)
        times = block.at_risk
        competes = np.zeros(len(block), bool) if times.competes is None else times.competes
        uncensored = uncensored_before(times.stop, (block.y == 0) & ~competes, block.counts)
        self._at_events = uncensored[self._events]
        self._of_rows = competes / uncensored

    def _over_risk_sets(self, of_rows: Floats) -> Floats:
        left = np.cumsum(sums_by(self._end, (of_rows.T * self._of_rows).T, self._ticks + 1), axis=0)
        return np.asarray(super()._over_risk_sets(of_rows) + (left[self._tick_of].T * self._at_events).T)

    def while_at_risk(self, of_events: Floats) -> Floats:
        by_tick = self._by_tick((of_events.T * self._at_events).T)
        from_then_on = np.concatenate([np.cumsum(by_tick[::-1], axis=0)[::-1], np.zeros_like(by_tick[:1])])
        return np.asarray(super().while_at_risk(of_events) + (from_then_on[self._end].T * self._of_rows).T)
