"""Answers about a time to event. Risk sets stay here: each answer is a total over all the events."""

from dataclasses import replace
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, Weighting, at_a_fit, over_the_rows
from silofit_client.rows.cells import RowCells
from silofit_client.rows.matrix import Design, fold
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.cox import Cox, strata_of
from silofit_common.maths.grouping import members_of
from silofit_common.maths.triangles import upper
from silofit_common.statistics.survival import CoxChecks, CurveRequest, FollowUp, LogRank


@answers(FollowUp, over_the_rows)
def follow_up(site: Site, request: FollowUp) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        times = block.at_risk
        of_events = times.stop[block.y > 0]
        return {
            "events": len(of_events),
            "person_time": times.lengths.sum(),
            "of_ends": [times.stop.sum(), times.stop @ times.stop],
            "of_events": [of_events.sum(), np.log(of_events[of_events > 0]).sum()],
        }

    return Answer(fold(sums_of, site.design(request.plan).piece_by_piece()))


def _checks_footprint(site: Site, request: CoxChecks) -> Footprint:
    def weights() -> Floats:
        block = site.design(request.plan).sample
        return block.weigh(block.y * np.exp(-2 * request.rate * block.at_risk.stop))

    footprint = at_a_fit(site, request)
    early = Weighting("the early events", "The model needs more events", weights)
    return footprint.but(weightings=(*footprint.weightings, early))


@answers(CoxChecks, _checks_footprint)
def cox_checks(site: Site, request: CoxChecks) -> Answer:
    design = site.design(request.plan)
    gradient = np.zeros(request.count)
    hessians = np.zeros((2, request.count, request.count))
    for block in design.blocks_for(request.likelihood, request.parameters):
        for _, stratum in strata_of(block, request.parameters):
            factors = np.exp(-request.rate * stratum.event_times)
            gradient += stratum.gradient(factors)
            hessians += [stratum.hessian(factors), stratum.hessian(factors**2)]
    pairs = pairs_within_strata(design, request.parameters)
    return Answer({"gradient": gradient, "hessians": list(map(upper, hessians)), "pairs": pairs})


def pairs_within_strata(design: Design, coefficients: Floats) -> Floats:
    """Those of a large table are estimated from its sample."""
    block = design.sample
    strata = (block.take(rows) for rows in members_of(block.at_risk.strata))
    pairs = sum((ranked_pairs(each, coefficients) for each in strata if each.y.any()), np.zeros(3))
    return np.asarray(pairs * (len(design) / max(len(block), 1)) ** 2)


def ranked_pairs(block: Block, coefficients: Floats) -> Floats:
    """Each event is paired with those who outlasted it. How many had a lower risk, a higher one, and the same."""
    times = block.at_risk
    ranks = np.unique(block.eta(coefficients).round(12), return_inverse=True)[1]
    is_event = block.y > 0

    def among_later(ends: Floats, ties: Ints) -> Floats:
        """Of the rows whose end comes after an event's time. A row whose `ties` is 1 comes after an equal time."""
        places = 2 * np.unique(np.append(ends, times.stop[is_event]), return_inverse=True)[1]
        own, of_events = np.split(places, [len(ends)])
        order = np.argsort(-(own + ties), kind="stable")
        later = np.searchsorted(-(own + ties)[order], -of_events)
        lower, not_higher = (_count_below(ranks[order], later, ranks[is_event] + each) for each in (0, 1))
        return np.array([lower, later.sum() - not_higher, not_higher - lower], np.float64)

    pairs = among_later(times.stop, 1 * ~is_event)
    return pairs if times.start is None else pairs - among_later(times.start, np.ones(len(block), np.int64))


def _count_below(values: Ints, lengths: Ints, limits: Ints) -> int:
    """The total, over the queries, of how many of the first `length` values are under the limit.

    A length is a sum of powers of two, and so a few blocks. All the blocks of one size are sorted at once.
    """
    total = 0
    span = int(values.max()) + 2
    for bit in range(len(values).bit_length()):
        keys = np.sort((np.arange(len(values)) >> bit) * span + values)
        asks = (lengths >> bit) & 1 == 1
        blocks = (lengths[asks] >> bit) - 1
        total += int((np.searchsorted(keys, blocks * span + limits[asks]) - (blocks << bit)).sum())
    return total


def groups_in(rows: Rows, request: CurveRequest) -> Ints:
    """Each row's place among the request's groups."""
    for name, levels in request.plan.levels.items():
        return RowCells(rows.columns, rows.train).places_among(name, levels)
    return np.zeros(len(rows.train), np.int64)


def group_of_each(site: Site, request: CurveRequest) -> Ints:
    return np.concatenate([groups_in(part, request) for part in site.rows(request.plan.selection).parts()])


@answers(LogRank, over_the_rows)
def log_rank(site: Site, request: LogRank) -> Answer:
    block = site.design(request.plan).whole
    groups = group_of_each(site, request)
    excess, variance = (np.zeros(each.shape) for each in request.sums().values())
    for rows in members_of(block.at_risk.strata):
        for cause in range(len(request.causes)):
            excess_of = _excess_events if block.row_weights is None else _weighted_excess_events
            found = excess_of(block.take(rows), groups[rows], len(request.groups), cause + 1)
            excess[cause] += found[0]
            variance[cause] += found[1]
    return Answer({"excess": excess, "variance": variance})


def _excess_events(block: Block, groups: Ints, count: int, cause: int) -> tuple[Floats, Floats]:
    times = block.at_risk
    is_event = block.y == cause
    ticks, events = np.unique(times.stop[is_event], return_counts=True)

    def not_before_each_tick(moments: Floats) -> Floats:
        own = (np.sort(moments[groups == group]) for group in range(count))
        return np.column_stack([len(each) - np.searchsorted(each, ticks) for each in own])

    at_risk = not_before_each_tick(times.stop) - (0 if times.start is None else not_before_each_tick(times.start))
    everybody = at_risk.sum(axis=1)
    shares = at_risk / everybody[:, None]
    spread = events * (everybody - events) / np.maximum(everybody - 1, 1)
    observed = np.bincount(groups[is_event], minlength=count)[:count]
    return observed - events @ shares, np.diag(spread @ shares) - shares.T * spread @ shares


def _weighted_excess_events(block: Block, groups: Ints, count: int, cause: int) -> tuple[Floats, Floats]:
    """The robust score test of a Cox model of the groups, which allows for the weights."""
    of_groups = replace(block, z=1.0 * (groups[:, None] == np.arange(count)), y=1.0 * (block.y == cause))
    scores = Cox().scores(of_groups, np.zeros(count))
    return -scores.sum(axis=0), scores.T @ scores
