"""Answers about how well given coefficients predict the site's rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import (
    Footprint,
    OptionalPart,
    at_a_fit,
    fit_weighting,
    over_the_rows,
    row_weights,
    weights_in,
    with_held_out_rows,
)
from silofit_client.answers.horizon import at_the_horizon, risk_totals
from silofit_client.answers.pairs import pairs_within_strata
from silofit_client.rows.matrix import added_up, held_out_blocks
from silofit_client.rules.inputs import People
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.maths.newton import Expansion
from silofit_common.maths.ranking import auc_of, calibration_slope
from silofit_common.statistics.performance import (
    OwnFigures,
    OwnPerformance,
    Predicted,
    Ranks,
    RankTotals,
    Recalibrate,
    Risks,
    Scored,
)
from silofit_common.statistics.request import FaultError

FEWEST_OF_AN_OUTCOME = 5  # for a site's own AUC and slope


def _at_this_site(describe: Callable[[Site, Any], Footprint]) -> Callable[[Site, Scored], Footprint]:
    """Return the footprint at this site's coefficients. If each has its own, a total can show one site's part."""

    def footprint(site: Site, request: Scored) -> Footprint:
        found = describe(site, request.at(site.name))
        if not request.own:
            return found
        return found.seen_alone("all", "the predictions for this site alone would show its own figures")

    return footprint


def _blocks(site: Site, request: Scored) -> Iterator[Block]:
    return site.design(request.plan).blocks(as_built=True)


def _training_and_held_out(site: Site, request: Ranks | RankTotals) -> list[Iterator[Block]]:
    rows = site.rows(request.plan.selection)
    return [_blocks(site, request), held_out_blocks(rows, request.plan, site.name, request.held_out)]


@answers(Ranks, _at_this_site(with_held_out_rows))
def ranks(site: Site, request: Ranks) -> Answer:
    request = request.at(site.name)
    counts = np.zeros((2, len(request.thresholds)))
    for part, blocks in zip(counts, _training_and_held_out(site, request), strict=True):
        scores = (People.with_values(block.person, request.scores(block), blur=block.blur) for block in blocks)
        part += site.suppression.count_below(scores, request.thresholds, keep_ties=True)
        part *= not site.suppression.is_few(part.max(initial=0))
    return Answer({"ranks": counts})


def _no_and_yes(site: Site, request: Scored, block: Block) -> tuple[Floats, Floats]:
    """Return what each row counts for among those without the event, and among those with it."""
    if request.horizon is None:
        return 1 - block.y, block.y
    lasted, weights, _ = at_the_horizon(site, request, block)
    return lasted.astype(np.float64), weights


@answers(RankTotals, _at_this_site(with_held_out_rows))
def rank_totals(site: Site, request: RankTotals) -> Answer:
    request = request.at(site.name)

    def sums_of(functions: Floats, block: Block) -> dict[str, Any]:
        bins = np.searchsorted(request.thresholds, request.scores(block), "right")
        sides = _no_and_yes(site, request, block)
        return {"totals": [np.bincount(bins, block.blurred(each), len(functions)) @ functions for each in sides]}

    parts = zip(request.functions, _training_and_held_out(site, request), strict=True)
    return Answer(
        {"rank_totals": [added_up(partial(sums_of, functions), blocks)["totals"] for functions, blocks in parts]}
    )


def _totals(site: Site, request: Predicted | OwnPerformance) -> Floats:
    if request.loss.outcome.is_timed:
        design = site.design(request.plan)
        events = sum(block.counts @ block.y for block in design.piece_by_piece())
        return np.array([len(design), events, *pairs_within_strata(design, request.coefficients)])

    def of_values(block: Block) -> list[float]:
        predictions = request.loss.link.to_mean(block.eta(request.coefficients))
        squares = (block.y - predictions) ** 2
        # Of a number, the fourth powers would be little more than the largest error.
        fourth_powers = squares**2 * request.loss.outcome.is_yes_or_no
        values = block.y, predictions, squares, fourth_powers, (block.y - request.centre) ** 2
        return [len(block), *(block.blurred(each).sum() for each in values)]

    return np.asarray(np.sum([of_values(block) for block in _blocks(site, request)], axis=0))


@answers(Predicted, _at_this_site(at_a_fit))
def predicted(site: Site, request: Predicted) -> Answer:
    return Answer({"totals": _totals(site, request.at(site.name))})


def _risks_footprint(site: Site, request: Risks) -> Footprint:
    def squared_weights(block: Block) -> Floats:
        return block.weigh(at_the_horizon(site, request, block).weights ** 2)

    cure = "Few are followed for so long. Choose an earlier time for --at"
    stream = weights_in(lambda: [site.design(request.plan).whole], squared_weights)
    return at_a_fit(site, request).weighted_by(Weighting("the weights of the events", cure, stream))


@answers(Risks, _at_this_site(_risks_footprint))
def risks(site: Site, request: Risks) -> Answer:
    return Answer({"risks": risk_totals(site, request.at(site.name))})


def _on_the_score(request: Scored, block: Block) -> Block:
    return replace(
        block, z=np.column_stack([np.ones(len(block)), request.but(horizon=None).scores(block)]), offset=None
    )


def _line_at(site: Site, request: Scored, line: Floats) -> Expansion | None:
    likelihood = request.recalibration
    if likelihood is None:
        raise FaultError("input", "this loss has no calibration slope")
    sums = added_up(lambda block: vars(likelihood.expand(_on_the_score(request, block), line)), _blocks(site, request))
    return Expansion(sums["value"], sums["gradient"], sums["hessian"]) if np.isfinite(sums["value"]) else None


def _line_footprint(site: Site, request: Recalibrate) -> Footprint:
    likelihood = request.recalibration
    if likelihood is None or not request.loss.is_a_likelihood:
        return over_the_rows(site, request)

    def weights(block: Block) -> Floats:
        return likelihood.row_information(_on_the_score(request, block), np.array(request.line))

    return over_the_rows(site, request).weighted_by(fit_weighting(row_weights(site, request.plan, weights)))


@answers(Recalibrate, _at_this_site(_line_footprint))
def recalibrate(site: Site, request: Recalibrate) -> Answer:
    found = _line_at(site, request.at(site.name), np.array(request.line))
    if found is None:
        raise FaultError("diverged", "its predictions are not finite")
    return Answer({"loss": found.value, "gradient": found.gradient, "hessian": found.hessian})


def _own_footprint(site: Site, request: OwnPerformance) -> Footprint:
    weights = Footprint(weightings=at_a_fit(site, request.at(site.name)).weightings)
    return over_the_rows(site, request).but(optional=(OptionalPart(weights, {"withheld": True}),))


@answers(OwnPerformance, _own_footprint)
def own_performance(site: Site, request: OwnPerformance) -> Answer:
    if request.withheld:
        return Answer(clear=OwnFigures())
    request = request.at(site.name)
    loss = request.loss
    totals = _totals(site, request)
    rows, events = totals[:2]
    fewest = min(events, rows - events) if loss.outcome.is_yes_or_no else events if loss.outcome.has_events else rows
    figures = OwnFigures(totals=totals)
    has_auc = loss.outcome.is_yes_or_no
    if request.horizon:
        by_then = risk_totals(site, request)
        figures = figures.but(risks=np.array(by_then))
        has_auc = min(by_then.events**2 / (by_then.squared_weights or 1), by_then.lasted) >= FEWEST_OF_AN_OUTCOME
    if fewest < FEWEST_OF_AN_OUTCOME:
        return Answer(clear=figures)
    slope = calibration_slope(partial(_line_at, site, request), rows, loss.quadratic) if request.recalibration else None
    return Answer(clear=figures.but(auc=_own_auc(site, request) if has_auc else None, slope=slope))


def _own_auc(site: Site, request: Scored) -> tuple[float, float]:
    scores, no, yes, counts = np.hstack(
        [(request.scores(b).round(12), *_no_and_yes(site, request, b), b.counts) for b in _blocks(site, request)]
    )
    if request.horizon:  # so that they add up to the number of events that they are worth
        yes *= (counts @ yes) / (counts @ yes**2)
    bins = np.unique(scores, return_inverse=True)[1]
    return auc_of(*(np.bincount(bins, each * counts).astype(float) for each in (no, yes)))
