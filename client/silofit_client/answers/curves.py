"""Answers for survival curves. Under guards, people are given only in spans of time that hold enough of them."""

from dataclasses import replace

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import for_curves
from silofit_client.answers.uses import Use
from silofit_client.rows.cells import RowCells
from silofit_client.rows.passages import passages_in
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.cox import Cox
from silofit_common.limits import MAX_EXACT_TIMES
from silofit_common.maths.grouping import members_of, sums_by
from silofit_common.maths.spans import cells_of, span_edges
from silofit_common.maths.ties import to_digits
from silofit_common.statistics.curves import (
    CENSORING,
    ENTRY,
    CurveRequest,
    ExactPassages,
    GroupedPassages,
    LogRank,
    PassagesAsTheyAre,
)

PARTS_OF_A_CELL = 10  # a time is rounded to one of these
WEIGHT_DIGITS = 2  # the exact total of three people's weights could be searched for their values
COUNT, TIME, WEIGHT, SQUARE = range(4)  # what is added up for each cell


def _groups_of(rows: Rows, chosen: Ints, request: CurveRequest) -> Ints:
    """Each row's place among the request's groups."""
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
    """A cause with too few events in a group counts as censoring there, and gets no curve.

    Censorings or late entries that are too few are counted in the spans of the first kind that has enough.
    The times of those censorings join its totals. Left out, they would be the remainder of the total follow-up.
    """
    sums = {name: np.zeros(each.shape) for name, each in request.sums().items()}
    need = max(site.cover.need, request.fewest)
    for place, by_cell in enumerate(_by_cell(site, request)):
        people, is_used = _people_by_cell(site, request, request.groups[place], by_cell[:, :, COUNT])
        for cause in range(1, request.kinds - 1):
            if is_used[cause].any() and people[cause].sum() < need:
                sums["withheld"][place, cause - 1] = 1
                for each in (by_cell, people, is_used):
                    each[CENSORING] += each[cause]
                    each[cause] = 0
        has_enough = people.sum(axis=1) >= need
        lead = next((kind for kind in (*range(1, request.kinds - 1), CENSORING) if has_enough[kind]), None)
        if lead is None:
            sums["withheld"][place] = is_used.any()
            continue
        for kind in np.flatnonzero(is_used.any(axis=1)):
            shaping = kind if has_enough[kind] else lead
            # A span that is empty of the lead's people could not place the others.
            others = is_used[~has_enough].any(axis=0) if shaping == lead else False
            edges = span_edges(people[shaping], is_used[shaping] | others, need, request.marks)
            totals = np.add.reduceat(by_cell[kind], edges[:-1])
            last_cells = np.array(edges[1:]) - 1
            sums["uncut"][place] = np.maximum(sums["uncut"][place], ~np.isin(request.marks, edges))
            if not has_enough[kind]:
                sums["timeless"][place, lead if kind == CENSORING else ENTRY, last_cells] = totals[:, COUNT]
                sums["times"][place, lead, last_cells] += totals[:, TIME] if kind == CENSORING else 0
                continue
            sums["counts"][place, kind, last_cells] = totals[:, COUNT]
            sums["times"][place, kind, last_cells] += totals[:, TIME]
            for table, column in zip(sums["weights"], (WEIGHT, SQUARE), strict=False):
                table[place, kind, last_cells] = totals[:, column]
    return Answer(dict(sums))


def _by_cell(site: Site, request: GroupedPassages) -> Floats:
    """This site's totals, by group, kind and cell."""
    rows = site.rows(request.plan.selection)
    grid = request.plan.selection.grid
    totals = np.zeros((len(request.groups), request.kinds, len(grid) + 1, 4))
    for part in rows.parts():
        for each in passages_in(part, is_whole=not rows.large):
            weights = to_digits(_weights_of(part, each.rows), WEIGHT_DIGITS)
            cells = cells_of(grid, each.times)
            values = np.column_stack([np.ones(len(cells)), _rounded(grid, cells, each.times), weights, weights**2])
            [place] = _groups_of(part, each.rows[:1], request)
            totals[place, each.kind] += sums_by(cells, values, len(grid) + 1)
    return totals


def _rounded(grid: tuple[float, ...], cells: Ints, times: Floats) -> Floats:
    """Each time stays within its cell. One past the grid's end is taken as a tenth further than that."""
    edges = np.array([0.0, *grid, 1.1 * grid[-1]])
    low, width = edges[cells], np.diff(edges)[cells]
    parts = np.clip(np.round((times - low) / width * PARTS_OF_A_CELL), times > 0, PARTS_OF_A_CELL)
    return np.asarray(low + width * parts / PARTS_OF_A_CELL)


def _people_by_cell(site: Site, request: GroupedPassages, group: str, own: Floats) -> tuple[Ints, Flags]:
    """By kind and cell: the people whom the screening counted, and whether it found any row. Without guards, `own`."""
    if site.cover.tallies is None:
        return own.astype(np.int64), own > 0
    use = Use.of(request.plan.selection)
    kinds = [*range(request.kinds - 1), ENTRY]
    tallies = [[site.cover.tally(*use.cell_name(group, kind, cell)) for cell in range(own.shape[1])] for kind in kinds]
    people = np.array(tallies, np.float64)  # None becomes NaN
    return np.nan_to_num(people).astype(np.int64), ~np.isnan(people) | (own > 0)


@answers(LogRank, for_curves)
def log_rank(site: Site, request: LogRank) -> Answer:
    use = Use.of(request.plan.selection)
    block = site.design(request.plan).whole
    groups = np.concatenate(
        [_groups_of(part, part.train, request) for part in site.rows(request.plan.selection).parts()]
    )
    excess, variance, withheld = (np.zeros(each.shape) for each in request.sums().values())
    excess_of = _excess_events if block.row_weights is None else _weighted_excess_events
    for cause in range(len(request.causes)):
        withheld[cause] = site.cover.suppresses(*use.cause_name(cause + 1))
        for rows in () if withheld[cause] else members_of(block.at_risk.strata):
            found = excess_of(block.take(rows), groups[rows], len(request.groups), cause + 1)
            excess[cause] += found[0]
            variance[cause] += found[1]
    return Answer({"excess": excess, "variance": variance, "withheld": withheld})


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
