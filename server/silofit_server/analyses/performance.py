"""How well given coefficients predict the sites' rows: pooled, and at each site that shares its own figures."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.newton import Expansion
from silofit_common.maths.ranking import calibration_slope
from silofit_common.names import key, level_order, listing
from silofit_common.results.estimates import Coefficient
from silofit_common.results.survival import concordance_of
from silofit_common.results.validation import ALL_SITES, Line, Performance
from silofit_common.statistics.performance import OwnFigures, OwnPerformance, Predicted, Ranks, Recalibrate
from silofit_common.statistics.request import Request
from silofit_server.inference.ranking import Ranking, ranking_of, thresholds_about, totals_request
from silofit_server.session.session import Session


def performance_requests(scored: dict[str, Any]) -> list[Request]:
    """Return one request of each kind that `performance_of` makes. `scored` has the plan, coefficients and loss."""
    predicted = Predicted(**scored)
    requests: list[Request] = [predicted, OwnPerformance(**scored)]
    if predicted.recalibration:
        requests.append(Recalibrate(**scored, line=(0.0, 1.0)))
    if predicted.loss.outcome.is_yes_or_no:
        ranks = Ranks(**scored, thresholds=thresholds_about(0.5))
        requests += [ranks, totals_request(ranks, np.zeros((2, len(ranks.thresholds) + 1)), 0)]
    return requests


def performance_of(session: Session, scored: dict[str, Any], centre: float, sites: list[str]) -> Performance:
    """Measure it at these sites, and pooled if they are all that have rows. `centre` is a usual outcome."""
    federation = session.federation
    loss: Loss = scored["loss"]
    performance = Performance(lines=[])
    if not scored.get("own") or set(sites) == set(federation.roster):
        performance = _pooled(session, scored, centre)
    own: dict[str, OwnFigures] = federation.ask(OwnPerformance(**scored, centre=centre), sites).clear if sites else {}
    size = Predicted(**scored).size
    for site in sorted(federation.roster, key=level_order) if len(federation.roster) > 1 else ():
        figures = own.get(site)
        if figures and figures.totals is not None and figures.totals.shape == (size,):
            name = f"site={site}" if key(site) == ALL_SITES else site
            performance.lines += _lines(name, loss, figures.totals, centre, figures.auc, figures.slope)
        else:
            performance.kept_back.append(site)
    if performance.kept_back:
        session.note(
            f"There are no figures for {listing(map(repr, performance.kept_back))} alone. A site keeps them back by "
            f"its policy, or so that a few people stay hidden{', and they need a fit without it' * ('own' in scored)}."
        )
    return performance


def _pooled(session: Session, scored: dict[str, Any], centre: float) -> Performance:
    ask = session.federation.ask
    request = Predicted(**scored, centre=centre)
    loss = request.loss
    totals = ask(request)["totals"]
    rows, events, expected = totals[:3].tolist()
    ranking = Ranking()
    if loss.outcome.is_yes_or_no:
        ranks = Ranks(**scored, thresholds=thresholds_about(expected / rows))
        ranking = ranking_of(ask, ranks, ask(ranks)["ranks"], min(events, rows - events))

    def expand(line: Floats) -> Expansion:
        total = ask(Recalibrate(**scored, line=tuple(line.tolist())))
        return Expansion(float(total["loss"]), total["gradient"], total["hessian"])

    has_slope = request.recalibration and (events or not loss.outcome.has_events)
    slope = calibration_slope(expand, rows, loss.quadratic) if has_slope else None
    auc = None if ranking.auc is None else (ranking.auc, ranking.variance)
    lines = list(_lines(ALL_SITES, loss, totals, centre, auc, slope))
    return Performance(lines=lines, calibration=list(ranking.calibration))


def _lines(
    site: str,
    loss: Loss,
    totals: Floats,
    centre: float,
    auc: tuple[float, float | None] | None,
    slope: tuple[float, float] | None,
) -> Iterator[Line]:
    """Yield a site's lines of validation.csv. `auc` and `slope` come with their variances."""
    rows, observed = totals[:2].tolist()
    yield Line(site, "n", rows)
    if loss.outcome.has_events:
        yield Line(site, "events", observed)
    if auc:
        yield _within_0_and_1(_line(site, "auc", *auc))
    if loss.outcome.is_timed:
        if (concordance := concordance_of(totals[2:])) is not None:
            yield Line(site, "concordance", concordance)
    else:
        yield from _of_the_errors(site, loss, totals, centre)
    if slope:
        yield _line(site, "calibration_slope", *slope, df=rows - 2 if loss.quadratic else math.inf)


def _of_the_errors(site: str, loss: Loss, totals: Floats, centre: float) -> Iterator[Line]:
    rows, observed, expected, squares, fourth_powers, outcome_squares = totals.tolist()
    if loss.outcome.is_yes_or_no:
        brier = squares / rows
        yield _within_0_and_1(_line(site, "brier", brier, (fourth_powers / rows - brier**2) / max(rows - 1, 1)))
    else:
        yield Line(site, "rmse", math.sqrt(squares / rows))
        if (spread := outcome_squares - (observed - rows * centre) ** 2 / rows) > 1e-12 * outcome_squares:
            yield Line(site, "r2", 1 - squares / spread)
    if loss.outcome.has_events and observed > 0 and expected > 0:
        variance = (1 - observed / rows) / observed if loss.outcome.is_yes_or_no else squares / observed**2
        logs = _line(site, "observed_expected", math.log(observed / expected), variance)
        yield Line(site, logs.statistic, *(math.exp(each or 0.0) for each in logs[2:]))


def _line(site: str, statistic: str, estimate: float, variance: float | None, df: float = math.inf) -> Line:
    found = Coefficient.of(statistic, estimate, None if variance is None else math.sqrt(max(variance, 0.0)), df)
    return Line(site, statistic, estimate, found.low, found.high)


def _within_0_and_1(line: Line) -> Line:
    return (
        line if line.low is None or line.high is None else line._replace(low=max(line.low, 0), high=min(line.high, 1))
    )
