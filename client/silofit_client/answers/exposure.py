"""Answers about an exposure, and the counts beside a model's levels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, fit_weighting, over_the_rows, over_the_rows_of, weights_in
from silofit_client.answers.survival import people_to_count
from silofit_client.rows.cells import RowCells
from silofit_client.rows.follow_up import first_rows, has_starts
from silofit_client.rows.matrix import Design, added_up
from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_client.uses.balance import BalanceUse
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.likelihoods.links import LINKS
from silofit_common.likelihoods.over_time import ByThen, Figure, incidence_by, restricted_mean
from silofit_common.statistics.evaluation import LevelCounts
from silofit_common.statistics.exposure import AtEachLevel, ByTreatment, Standardise, StandardiseOverTime


def _slopes(request: Standardise, block: Block) -> Floats:
    """Return how each row's weighted fitted mean changes with its linear predictor."""
    return block.weigh(LINKS[request.link].slope(block.eta(request.coefficients)))


def _of_people(site: Site, request: AtEachLevel) -> Design:
    """Return the design of each person's first row. If the table cannot tell which those are, that of every row."""
    design = site.design(request.plan)
    people = people_to_count(site, design.rows) if has_starts(design.rows) and not design.rows.large else None
    return design if people is None else replace(design, chosen=design.chosen[first_rows(design.rows, people)])


def _at_each_level(site: Site, request: AtEachLevel, weights: Callable[[Block], Floats]) -> Footprint:
    def blocks(level: str) -> Iterator[Block]:
        return _of_people(site, request).as_if(request.exposure, level)

    streams = (weights_in(partial(blocks, level), weights) for level in request.levels)
    return over_the_rows(site, request).weighted_by(*map(fit_weighting, streams))


@answers(Standardise, lambda site, request: _at_each_level(site, request, partial(_slopes, request)))
def standardise(site: Site, request: Standardise) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        means = LINKS[request.link].to_mean(block.eta(request.coefficients))
        return {
            "means": block.weigh(means).sum(),
            "gradients": _slopes(request, block) @ block.z,
            "weight": block.weigh(np.ones(len(block))).sum(),
        }

    design = _of_people(site, request)
    by_level = [added_up(sums_of, design.as_if(request.exposure, level)) for level in request.levels]
    sums = {name: [each[name] for each in by_level] for name in ("means", "gradients")}
    return Answer(sums | {"weight": by_level[0]["weight"]})


def _by_then(figure: Figure, request: StandardiseOverTime, block: Block) -> ByThen:
    offset = 0.0 if block.offset is None else block.offset
    return figure(request.hazards, block.z[:, block.z.shape[1] - request.width :], offset, request.at)


def _over_time_footprint(site: Site, request: StandardiseOverTime) -> Footprint:
    def slopes(block: Block) -> Floats:
        """Return how each row's mean time falls if all its hazards rise."""
        is_baseline = np.concatenate([np.arange(len(each.values)) < len(each.knots) for each in request.hazards])
        return block.weigh(-_by_then(restricted_mean, request, block).gradients @ is_baseline)

    return _at_each_level(site, request, slopes)


@answers(StandardiseOverTime, _over_time_footprint)
def standardise_over_time(site: Site, request: StandardiseOverTime) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        weights = block.weigh(np.ones(len(block)))
        figures = [_by_then(figure, request, block) for figure in (incidence_by, restricted_mean)]
        return {
            "means": [weights @ each.values for each in figures],
            "gradients": [weights @ each.gradients for each in figures],
            "weight": weights.sum(),
        }

    design = _of_people(site, request)
    by_level = [added_up(sums_of, design.as_if(request.exposure, level)) for level in request.levels]
    sums = {name: np.stack([each[name] for each in by_level], axis=1) for name in ("means", "gradients")}
    return Answer(sums | {"weight": by_level[0]["weight"]})


@answers(LevelCounts, over_the_rows)
def level_counts(site: Site, request: LevelCounts) -> Answer:
    outcome = request.plan.selection.outcome
    has_events = outcome is not None and outcome.has_events

    def sums_of(rows: Rows) -> dict[str, Any]:
        cells = RowCells(rows.columns, rows.train)
        blur = rows.counts_as[rows.train]
        counted = blur, blur * rows.target(rows.train) * has_events
        pairs = [np.empty((0, 2))]
        for name, levels in request.plan.levels.items():
            places = cells.places_among(name, levels)
            pairs.append(np.column_stack([np.bincount(places, each, len(levels))[: len(levels)] for each in counted]))
        return {"level_counts": np.vstack(pairs)}

    rows = site.rows(request.plan.selection)
    counts = added_up(sums_of, rows.parts())["level_counts"]
    if has_starts(rows):
        people = None if rows.large else people_to_count(site, rows)
        counts = np.column_stack(
            [counts, counts[:, 0] if people is None else _people_by_level(rows, request.plan, people)]
        )
    return Answer({"level_counts": counts})


def _people_by_level(rows: Rows, plan: Plan, people: Ints) -> Floats:
    counts: list[float] = []
    blur = rows.counts_as[rows.train]
    for name, levels in plan.levels.items():
        places = RowCells(rows.columns, rows.train).places_among(name, levels)
        for place in range(len(levels)):
            own = np.flatnonzero(places == place)
            counts.append(blur[own[np.unique(people[own], return_index=True)[1]]].sum())
    return np.array(counts, np.float64)


@answers(ByTreatment, over_the_rows_of(BalanceUse))
def by_treatment(site: Site, request: ByTreatment) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        groups = np.array([1 - block.y, block.y]) * block.counts
        weights = block.own_weights
        return {
            "totals": groups @ block.z,
            "squares": groups @ block.z**2,
            "weighted_totals": groups * weights @ block.z,
            "squared_weights": groups @ weights**2,
        }

    return Answer(added_up(sums_of, site.design(request.plan).blocks()))
