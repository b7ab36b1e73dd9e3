"""Answers for survival curves. Under guards, people are given only in spans of time that hold enough of them."""

from dataclasses import replace
from functools import partial

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import over_the_rows_of
from silofit_client.rows.cells import RowCells
from silofit_client.rows.follow_up import passages_in
from silofit_client.rows.selected import Rows
from silofit_client.rules.spans import COUNT, SQUARE, TIME, WEIGHT, in_spans, totals_by_cell
from silofit_client.site import Site
from silofit_client.uses.curves import CurveUse
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.cox import Cox
from silofit_common.likelihoods.fine_gray import FineGray
from silofit_common.limits import MAX_EXACT_TIMES
from silofit_common.maths.grouping import members_of, sums_by
from silofit_common.statistics.curves import (
    CurveRequest,
    ExactPassages,
    GroupedPassages,
    LogRank,
    PassagesAsTheyAre,
)

for_curves = over_the_rows_of(CurveUse)


def _groups_of(rows: Rows, chosen: Ints, request: CurveRequest) -> Ints:
    """Return each row's place among the request's groups."""
    for name, levels in request.plan.levels.items():
        return RowCells(rows.columns, chosen).places_among(name, levels)
    return np.zeros(len(chosen), np.int64)


def _weights_of(rows: Rows, chosen: Ints) -> Floats:
    return np.ones(len(chosen)) if rows.row_weights is None else rows.row_weights[chosen]


@answers(ExactPassages, for_curves)
def exact_passages(site: Site, request: ExactPassages) -> Answer:
    rows = site.rows(request.plan.selection)
    lines = np.zeros((0, 6))
    for part in rows.parts():
        more = [lines]
        for each in passages_in(part, is_whole=not rows.large):
            weights = _weights_of(part, each.rows)
            columns = _groups_of(part, each.rows, request), each.kind, each.times, 1.0, weights, weights**2
            more.append(np.column_stack(np.broadcast_arrays(*columns)))
        lines = np.vstack(more)
        keys, places = np.unique(lines[:, :3], axis=0, return_inverse=True)
        lines = np.hstack([keys, sums_by(places.ravel(), lines[:, 3:], len(keys))])
        if len(lines) > MAX_EXACT_TIMES:
            return Answer(clear=PassagesAsTheyAre())
    return Answer(clear=PassagesAsTheyAre(lines=lines))


@answers(GroupedPassages, for_curves)
def grouped_passages(site: Site, request: GroupedPassages) -> Answer:
    use = CurveUse.of(request.plan.selection)
    agreement = site.suppression.agreement
    curves = []
    for group, by_cell in zip(request.groups, _by_cell(site, request), strict=True):
        people, is_used = use.people_by_cell(group, by_cell[:, :, COUNT], agreement)
        curves.append(in_spans(by_cell, people, is_used, max(agreement.need, request.fewest), request.marks))
    totals = np.array([each.totals for each in curves])
    weights = [totals[..., WEIGHT], totals[..., SQUARE]] if request.plan.selection.row_weights else []
    sums = {name: [getattr(each, name) for each in curves] for name in ("timeless", "uncut", "withheld")}
    return Answer(sums | {"counts": totals[..., COUNT], "times": totals[..., TIME], "weights": weights})


def _by_cell(site: Site, request: GroupedPassages) -> Floats:
    """Add up this site's passages by group, kind and cell."""
    rows = site.rows(request.plan.selection)
    grid = request.plan.selection.grid
    totals = np.zeros((len(request.groups), request.kinds, len(grid) + 1, 4))
    for part in rows.parts():
        for each in passages_in(part, is_whole=not rows.large):
            [place] = _groups_of(part, each.rows[:1], request)
            totals[place, each.kind] += totals_by_cell(
                grid, each.times, _weights_of(part, each.rows), part.counts_as[each.rows]
            )
    return totals


@answers(LogRank, for_curves)
def log_rank(site: Site, request: LogRank) -> Answer:
    use = CurveUse.of(request.plan.selection)
    block = site.design(request.plan).whole
    groups = np.concatenate(
        [_groups_of(part, part.train, request) for part in site.rows(request.plan.selection).parts()]
    )
    sums = {name: np.zeros(each.shape) for name, each in request.sums().items()}
    tests = {"": _excess_events if block.row_weights is None else partial(_robust_excess_events, Cox())}
    sums["withheld"][:] = [
        site.suppression.agreement.suppresses(use.cause_name(cause + 1)) for cause in range(len(request.causes))
    ]
    if request.compares_incidence and not sums["withheld"].any():  # it would differ by the few who have that cause
        tests["incidence_"] = partial(_robust_excess_events, FineGray())
    for cause in range(len(request.causes)):
        for rows in () if sums["withheld"][cause] else members_of(block.at_risk.strata):
            for test, excess_of in tests.items():
                excess, variance = excess_of(block.take(rows), groups[rows], len(request.groups), cause + 1)
                sums[f"{test}excess"][cause] += excess
                sums[f"{test}variance"][cause] += variance
    return Answer(sums)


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


def _robust_excess_events(model: Cox, block: Block, groups: Ints, count: int, cause: int) -> tuple[Floats, Floats]:
    """Return the robust score test of this model of the groups, which allows for any weights."""
    times = replace(block.at_risk, competes=(block.y > 0) & (block.y != cause))
    of_groups = replace(block, z=1.0 * (groups[:, None] == np.arange(count)), y=1.0 * (block.y == cause), times=times)
    scores = model.scores(of_groups, np.zeros(count))
    return -scores.sum(axis=0), scores.T @ scores
