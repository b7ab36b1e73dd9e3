"""Answers about a time to event. Risk sets stay here: each answer is a total over all the events."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.evaluation import varies
from silofit_client.answers.footprint import (
    Footprint,
    at_a_fit,
    over_the_rows,
    over_the_rows_of,
    row_weights,
    with_products,
)
from silofit_client.answers.pairs import pairs_within_strata
from silofit_client.answers.roughening import roughened
from silofit_client.rows.cells import RowCells
from silofit_client.rows.follow_up import has_starts, may_repeat_people, person_of_each, seems_split
from silofit_client.rows.matrix import Design, added_up
from silofit_client.rows.selected import Rows
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_client.uses.curves import CurveUse
from silofit_client.uses.model import ModelUse
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.likelihoods.cox import strata_of
from silofit_common.maths.triangles import upper
from silofit_common.statistics.evaluation import Varies
from silofit_common.statistics.survival import BandTotals, CoxChecks, FollowUp, SurvivalTotals


@answers(FollowUp, over_the_rows_of(ModelUse, CurveUse))
def follow_up(site: Site, request: FollowUp) -> Answer:
    of_a_model = request.is_of_a_model

    def sums_of(block: Block) -> dict[str, Any]:
        times = block.at_risk
        counts = block.counts
        events = counts * (block.y > 0)
        return {
            "person_time": counts @ times.lengths,
            "of_ends": [counts @ times.stop, counts @ times.stop**2],
            "events": [events.sum()] * of_a_model,
            "of_events": [events @ times.stop, events @ np.log(np.where(times.stop > 0, times.stop, 1.0))] * of_a_model,
        }

    rows = site.rows(request.plan.selection)
    people = [rows.counts[0], 0, 0]
    if has_starts(rows):
        person = people_to_count(site, rows)
        people = [0, 1, seems_split(rows)] if person is None else [len(np.unique(person)), 0, 0]
    if people[0] == rows.counts[0] and may_repeat_people(rows):
        people = [0, 1, 0]
    sums = added_up(sums_of, site.design(request.plan).piece_by_piece())
    spread = np.reshape([_spread_within(rows, name) for name in request.numbers], (-1, 2))
    within = _within_the_site(rows, request)
    for each in (spread, within):
        each[:, 1] = site.suppression.raised(each[:, 1])
    sums |= {"people": people, "within_sites": within, "spread_within": spread}
    return Answer(sums | varies(site, Varies(plan=request.plan)).sums)


def people_to_count(site: Site, rows: Rows) -> Ints | None:
    """Return each row's person, or None if the table does not tell, or only one or two people have several rows."""
    is_hidden = site.suppression.agreement.suppresses(ModelUse.of(rows.selection).later_rows_name)
    return None if is_hidden else person_of_each(rows)


def _within_the_site(rows: Rows, request: FollowUp) -> Floats:
    """Count, for each indicator, its rows and the smaller side."""
    sides = np.zeros((len(request.indicators), 2))
    for cells, blur in rows.blurred_cells():
        counts = np.ones(len(cells)) if blur is None else blur
        for side, (column, level) in zip(sides, request.indicators, strict=True):
            values = cells.is_level(column, level)
            side += counts @ (values == 1), counts @ (values == 0)
    return np.column_stack([sides[:, 0], sides.min(axis=1)])


def _spread_within(rows: Rows, name: str) -> tuple[float, float]:
    """Return the sum of squares about the site's mean, and how many rows differ from its usual value.

    The usual value is the median of the table's first part.
    """
    usual, totals = None, np.zeros(4)
    for cells, blur in rows.blurred_cells():
        values = cells.numbers(name)
        counts = (np.ones(len(cells)) if blur is None else blur)[~np.isnan(values)]
        if len(values := values[~np.isnan(values)]):
            usual = np.median(values) if usual is None else usual
            values = values - usual
            totals += np.array([counts.sum(), counts @ values, counts @ values**2, counts @ (values != 0)])
    count, total, squares, differing = totals.tolist()
    return (squares - total**2 / count, differing) if differing else (0.0, 0.0)


def _totals_footprint(site: Site, request: SurvivalTotals) -> Footprint:
    return over_the_rows(site, request).but(masks="needed" if request.curve.degree > 0 else "usual")


@answers(SurvivalTotals, _totals_footprint)
def survival_totals(site: Site, request: SurvivalTotals) -> Answer:
    curve = request.curve

    def sums_of(block: Block) -> dict[str, Any]:
        times = block.at_risk
        starts = np.zeros(len(block)) if times.start is None else times.start
        degree = 2 * curve.degree + 1
        counts = block.counts
        return {
            "of_events": curve.totals(times.stop, counts * (block.y > 0), curve.degree),
            "of_stops_less_starts": curve.totals(times.stop, counts, degree) - curve.totals(starts, counts, degree),
        }

    return Answer(added_up(sums_of, site.design(request.plan).piece_by_piece()))


def _checks_footprint(site: Site, request: CoxChecks) -> Footprint:
    def of_events(block: Block) -> Floats:
        return block.weigh(block.y * request.curve.at(block.at_risk.stop) ** 2)

    early = Weighting("the early events", "The model needs more events", row_weights(site, request.plan, of_events))
    return with_products(at_a_fit(site, request)).weighted_by(early)


@answers(CoxChecks, _checks_footprint)
def cox_checks(site: Site, request: CoxChecks) -> Answer:
    design = site.design(request.plan)
    gradient, hessians = _scores_over_time(design, request)
    if rough := roughened(
        site, request.plan, request.parameters, "hessian"
    ):  # as the fit's own, which it is set beside
        hessians = _scores_over_time(rough, request)[1]
    pairs = pairs_within_strata(design, request.parameters)
    sums = {"gradient": gradient, "hessians": list(map(upper, hessians)), "pairs": pairs}
    return Answer(sums, is_rough=rough is not None)


def _scores_over_time(design: Design, request: CoxChecks) -> tuple[Floats, Floats]:
    gradient = np.zeros(request.count)
    hessians = np.zeros((2, request.count, request.count))
    for block in design.blocks_for(request.likelihood, request.parameters):
        for _, stratum in strata_of(block, request.parameters):
            factors = request.curve.at(stratum.event_times)
            gradient += stratum.gradient(factors)
            hessians += [stratum.hessian(factors), stratum.hessian(factors**2)]
    return gradient, hessians


@answers(BandTotals, over_the_rows)
def band_totals(site: Site, request: BandTotals) -> Answer:
    bands = request.bands
    count = len(request.groups)

    def sums_of(part: Rows) -> dict[str, Any]:
        times = part.times(part.train)
        assert times is not None
        groups = np.zeros(len(part.train), np.int64)
        if bands.by in request.plan.levels:
            groups = RowCells(part.columns, part.train).places_among(bands.by, request.groups)
        in_each = (groups == np.arange(count)[:, None]) * part.counts_as[part.train]
        ends = bands.ending_in(times)[:, None] == np.arange(bands.count)
        return {
            "events": in_each * (part.target(part.train) > 0) @ ends,
            "person_time": in_each @ bands.lengths_in(times) if bands.made_for == "rates" else (),
        }

    return Answer(added_up(sums_of, site.rows(request.plan.selection).parts()))
