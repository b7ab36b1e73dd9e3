"""Who had an event by some time, who lasted until then, and what each counts for, given those who were censored."""

from typing import Any, NamedTuple

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, over_the_rows
from silofit_client.site import Site
from silofit_client.uses.bands import BandsUse
from silofit_common.arrays import Flags, Floats
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.links import LOGIT
from silofit_common.maths.censoring import uncensored_before
from silofit_common.statistics.performance import EndsBefore, Horizon, RiskTotals, Scored

POINTS_IN_A_UNIT = 8


def _ends(site: Site, plan: Plan, horizon: Horizon, block: Block) -> tuple[Flags, Flags]:
    """Return who had an event by then, and who was censored before. One or two of those are taken to have lasted."""
    stop = block.at_risk.stop
    are_few = site.suppression.is_rare(BandsUse.in_these(plan.selection, horizon.bands).censored_early)
    return (block.y > 0) & (stop <= horizon.time), (block.y == 0) & (stop < horizon.time) & (not are_few)


def _unit_of(times: Floats) -> float:
    """Return the unit, such as a year, of which most of these times are whole numbers. Otherwise return 0."""
    gaps, counts = np.unique(np.diff(np.unique(times)).astype(np.float32), return_counts=True)
    if not len(gaps):
        return 0.0
    unit = float(gaps[counts.argmax()])
    return unit if np.mean(np.abs(times / unit - np.round(times / unit)) < 0.01) > 0.75 else 0.0


def _ends_footprint(site: Site, request: EndsBefore) -> Footprint:
    return over_the_rows(site, request).but(masks="needed" if request.curve.degree or any(request.degrees) else "usual")


@answers(EndsBefore, _ends_footprint)
def ends_before(site: Site, request: EndsBefore) -> Answer:
    """Somebody who is censored at a whole time outlasted its events, and left at some point before the next."""
    curve = request.curve
    block = site.design(request.plan).whole
    is_event, is_censored = _ends(site, request.plan, Horizon(time=curve.scale), block)
    stop = np.where(is_event | is_censored, block.at_risk.stop, curve.scale)
    unit = _unit_of(block.at_risk.stop)
    counts = block.counts
    degree = 2 * curve.degree + 1

    def sums_at(delay: float) -> dict[str, Any]:
        ends = stop + delay * is_censored
        is_in_time = is_censored & (ends < curve.scale)
        return {
            "of_events": curve.totals(ends, counts * is_event, request.degrees[0]),
            "of_censorings": curve.totals(ends, counts * is_in_time, request.degrees[1]),
            "of_stops_less_starts": curve.totals(ends, counts, degree) - curve.totals(0 * ends, counts, degree),
        }

    delays = np.unique(unit * (np.arange(POINTS_IN_A_UNIT) + 0.5) / POINTS_IN_A_UNIT)  # only 0, without a unit
    each = [sums_at(delay) for delay in delays]
    return Answer({name: np.mean([sums[name] for sums in each], axis=0) for name in each[0]})


class AtTheHorizon(NamedTuple):
    """For each row. None of these holds the blur."""

    lasted: Flags
    weights: Floats  # 0 for a row without an event by then
    at_risk: Floats  # the share of the people who were still followed at its end


def at_the_horizon(site: Site, request: Scored, block: Block) -> AtTheHorizon:
    horizon = request.horizon
    assert horizon
    is_event, is_censored = _ends(site, request.plan, horizon, block)
    stop = np.where(is_event | is_censored, block.at_risk.stop, horizon.time)
    if horizon.uncensored and horizon.survival:
        uncensored = np.maximum(horizon.uncensored.at(stop), 1e-6)
        at_risk = np.maximum(uncensored * horizon.survival.at(stop), 1e-6)
    else:
        uncensored = uncensored_before(stop, is_censored, block.counts)
        at_risk = 1 - np.searchsorted(np.sort(stop), stop) / max(len(block), 1)
    return AtTheHorizon(~is_event & ~is_censored, is_event / uncensored, at_risk)


def risk_totals(site: Site, request: Scored) -> RiskTotals:
    """Return the totals. A Cox model predicts no risk, so it has only those of the outcome."""
    block = site.design(request.plan).whole
    lasted, weights, at_risk = at_the_horizon(site, request, block)
    has_risks = request.horizon is not None and request.horizon.log_hazard is not None
    risks = LOGIT.to_mean(request.scores(block)) * has_risks
    of_events, of_others = weights * (1 - risks) ** 2, lasted * risks**2
    values = (
        risks,
        weights,
        weights**2,
        (weights > 0) / at_risk**2,
        of_events,
        of_events**2,
        lasted,
        of_others,
        of_others**2,
    )
    return RiskTotals(len(block), *(float(block.counts @ each) for each in values))
