"""How well given coefficients predict the sites' rows, pooled and by site. Only the calibration line is fitted."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.errors import InputError
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.smooth_survival import EVENTS_PER_DF, MOST_DEGREE, SmoothSurvival
from silofit_common.maths.newton import Expansion
from silofit_common.maths.ranking import calibration_slope
from silofit_common.names import key, level_order, listing, spell
from silofit_common.results.estimates import Coefficient
from silofit_common.results.survival import concordance_error_of, concordance_of
from silofit_common.results.validation import ALL_SITES, Line, Performance
from silofit_common.statistics.performance import (
    EndsBefore,
    Horizon,
    OwnFigures,
    OwnPerformance,
    Predicted,
    Ranks,
    Recalibrate,
    Risks,
    RiskTotals,
)
from silofit_common.statistics.request import Request
from silofit_server.inference.ranking import Ranking, ranking_of, thresholds_about, totals_request
from silofit_server.session.session import Session


def performance_requests(scored: dict[str, Any], horizon: Horizon | None) -> list[Request]:
    """Return one request of each kind that `performance_of` makes. `scored` has the plan, coefficients and loss."""
    predicted = Predicted(**scored)
    requests: list[Request] = [predicted, OwnPerformance(**scored, horizon=horizon)]
    if predicted.recalibration:
        requests.append(Recalibrate(**scored, line=(0.0, 1.0)))
    if horizon:
        requests += [_ends_request(scored["plan"], horizon, 0), Risks(**scored, horizon=horizon)]
    if horizon or predicted.loss.outcome.is_yes_or_no:
        ranks = Ranks(**scored, horizon=horizon, thresholds=thresholds_about(0.5))
        requests += [ranks, totals_request(ranks, np.zeros((2, len(ranks.thresholds) + 1)), 0)]
    return requests


def performance_of(
    session: Session, scored: dict[str, Any], centre: float, sites: list[str], horizon: Horizon | None
) -> Performance:
    """Measure it at these sites, and pooled if they are all that have rows. `centre` is a usual outcome.

    If each site has coefficients of its own, pooled figures at a horizon need every site to give its own too.
    """
    federation = session.federation
    request = OwnPerformance(**scored, centre=centre, horizon=horizon)
    own: dict[str, OwnFigures] = federation.ask(request, sites).clear if sites else {}
    size = Predicted(**scored).size
    own = {site: each for site, each in own.items() if each.totals is not None and each.totals.shape == (size,)}
    performance = Performance(lines=[])
    if not scored.get("own") or set(own if horizon else sites) == set(federation.roster):
        performance = _pooled(session, scored, centre, horizon)
    performance.at = horizon.time if horizon else None
    if horizon and horizon.log_hazard is None:
        session.note(
            "A Cox model predicts no risk, so at a time it has only an AUC. For calibration and the Brier score, fit "
            "it with --family flexible."
        )
    for site in sorted(federation.roster, key=level_order) if len(federation.roster) > 1 else ():
        if site in own and site not in session.checkpoint.hides_rows:
            name = f"site={site}" if key(site) == ALL_SITES else site
            performance.lines += _lines(name, scored, own[site], centre)
        else:
            performance.kept_back.append(site)
    if performance.kept_back:
        session.note(
            f"There are no figures for {listing(map(repr, performance.kept_back))} alone. A site keeps them back by "
            f"its policy, or so that a few people stay hidden{', and they need a fit without it' * ('own' in scored)}."
        )
    return performance


def _pooled(session: Session, scored: dict[str, Any], centre: float, horizon: Horizon | None) -> Performance:
    ask = session.federation.ask
    request = Predicted(**scored, centre=centre)
    loss = request.loss
    totals = ask(request)["totals"]
    rows, events, expected = totals[:3].tolist()
    ranking, risks = Ranking(), None
    if horizon:
        ranking, risks = _by_then(session, scored, horizon)
    elif loss.outcome.is_yes_or_no:
        ranks = Ranks(**scored, thresholds=thresholds_about(expected / rows))
        ranking = ranking_of(ask, ranks, ask(ranks)["ranks"], min(events, rows - events))

    def expand(line: Floats) -> Expansion:
        total = ask(Recalibrate(**scored, line=tuple(line.tolist())))
        return Expansion(float(total["loss"]), total["gradient"], total["hessian"])

    has_slope = request.recalibration and (events or not loss.outcome.has_events)
    slope = calibration_slope(expand, rows, loss.quadratic) if has_slope else None
    auc = None if ranking.auc is None else (ranking.auc, ranking.variance)
    figures = OwnFigures.model_construct(totals=totals, auc=auc, slope=slope, risks=risks)
    lines = list(_lines(ALL_SITES, scored, figures, centre))
    return Performance(lines=lines, calibration=list(ranking.calibration), decision_curve=list(ranking.decision_curve))


def _ends_request(plan: Plan, horizon: Horizon, degree: int) -> EndsBefore:
    curve = SmoothSurvival(scale=horizon.time, power=1.0, hazard=(0.0,) * (degree + 1), ends_at_scale=True)
    return EndsBefore(plan=plan, curve=curve)


def _with_pooled_curves(session: Session, plan: Plan, horizon: Horizon) -> Horizon:
    """Add smooth curves of the survival and of the censoring. A site's own would be wrong where follow-up differs."""
    federation = session.federation
    if len(federation.roster) == 1:
        return horizon
    if session.checkpoint.guarded is not False and not federation.secure:
        raise InputError("A validation --at a time needs masked sums, for the pooled curve of the censoring.")
    counts = federation.ask(_ends_request(plan, horizon, 0))
    events, censorings = (
        int(np.clip(counts[name][0] // EVENTS_PER_DF - 1, 0, MOST_DEGREE)) for name in ("of_events", "of_censorings")
    )
    request = _ends_request(plan, horizon, max(events, censorings)).but(degrees=(events, censorings))
    totals = federation.ask(request)
    survival, uncensored = (
        request.curve.but(hazard=tuple(np.zeros(len(own)))).fitted(own, totals["of_stops_less_starts"])
        for own in (totals["of_events"], totals["of_censorings"])
    )
    return horizon.but(survival=survival, uncensored=uncensored)


def _by_then(session: Session, scored: dict[str, Any], horizon: Horizon) -> tuple[Ranking, Floats]:
    ask = session.federation.ask
    horizon = _with_pooled_curves(session, scored["plan"], horizon)
    risks = ask(Risks(**scored, horizon=horizon))["risks"]
    totals = RiskTotals(*risks.tolist())
    if not (totals.events and totals.lasted):
        why = "nobody has an event by then" if totals.lasted else "nobody is followed for so long"
        raise InputError(f"The risks at {spell(horizon.time)} cannot be judged: {why}. Choose another time for --at.")
    usual = 0.5 if horizon.log_hazard is None else totals.expected / totals.rows
    ranks = Ranks(**scored, horizon=horizon, thresholds=thresholds_about(usual))
    fewest = min(totals.events**2 / totals.squared_weights, totals.lasted)
    return ranking_of(ask, ranks, ask(ranks)["ranks"], round(fewest), totals), risks


def _lines(site: str, scored: dict[str, Any], figures: OwnFigures, centre: float) -> Iterator[Line]:
    """Yield a site's lines of validation.csv."""
    loss: Loss = scored["loss"]
    selection: Selection = scored["plan"].selection
    line = partial(_line, site, variance_factor(selection))
    totals = figures.totals
    assert totals is not None
    rows, observed = (totals[:2].round() if selection.draw else totals[:2]).tolist()
    yield Line(site, "n", rows)
    if loss.outcome.has_events:
        yield Line(site, "events", observed)
    if figures.auc:
        yield _within_0_and_1(line("auc", *figures.auc))
    if not loss.outcome.is_timed:
        yield from _of_the_errors(site, line, loss, totals, centre)
    elif (concordance := concordance_of(totals[2:])) is not None:  # its variance holds the blur already
        yield _within_0_and_1(
            _line(site, 1.0, "concordance", concordance, (concordance_error_of(totals[2:]) or 0) ** 2)
        )
    if figures.risks is not None and figures.risks.shape == (len(RiskTotals._fields),):
        yield from _of_the_risks(site, line, RiskTotals(*figures.risks.tolist()))
    if figures.slope:
        yield line("calibration_slope", *figures.slope, df=rows - 2 if loss.quadratic else math.inf)


def _of_the_risks(site: str, line: Callable[..., Line], totals: RiskTotals) -> Iterator[Line]:
    """Yield the figures at a horizon. The observed risk has Greenwood's variance, and the others take G as known."""
    rows = totals.rows
    if not (totals.events and totals.lasted):
        return
    risk = totals.events / rows
    variance = (1 - risk) ** 2 * totals.greenwood / rows**2
    yield _within_0_and_1(line("observed", risk, variance))
    if not totals.expected:
        return
    yield Line(site, "expected", totals.expected / rows)
    weight = (rows - totals.events) / totals.lasted
    brier = (totals.events_errors + weight * totals.lasted_errors) / rows
    squares = (totals.events_error_squares + weight**2 * totals.lasted_error_squares) / rows
    yield _within_0_and_1(line("brier", brier, (squares - brier**2) / max(rows - 1, 1)))
    yield _observed_over_expected(site, line, totals.events / totals.expected, variance / risk**2)


def _observed_over_expected(site: str, line: Callable[..., Line], ratio: float, variance_of_its_log: float) -> Line:
    logs = line("observed_expected", math.log(ratio), variance_of_its_log)
    return Line(site, logs.statistic, *(math.exp(each or 0.0) for each in logs[2:]))


def _of_the_errors(site: str, line: Callable[..., Line], loss: Loss, totals: Floats, centre: float) -> Iterator[Line]:
    rows, observed, expected, squares, fourth_powers, outcome_squares = totals.tolist()
    if loss.outcome.is_yes_or_no:
        brier = squares / rows
        yield _within_0_and_1(line("brier", brier, (fourth_powers / rows - brier**2) / max(rows - 1, 1)))
    else:
        yield Line(site, "rmse", math.sqrt(squares / rows))
        if (spread := outcome_squares - (observed - rows * centre) ** 2 / rows) > 1e-12 * outcome_squares:
            yield Line(site, "r2", 1 - squares / spread)
    if loss.outcome.has_events and observed > 0 and expected > 0:
        variance = (1 - observed / rows) / observed if loss.outcome.is_yes_or_no else squares / observed**2
        yield _observed_over_expected(site, line, observed / expected, variance)


def _line(
    site: str, factor: float, statistic: str, estimate: float, variance: float | None, df: float = math.inf
) -> Line:
    found = Coefficient.of(
        statistic, estimate, None if variance is None else math.sqrt(max(variance * factor, 0.0)), df
    )
    return Line(site, statistic, estimate, found.low, found.high)


def _within_0_and_1(line: Line) -> Line:
    return (
        line if line.low is None or line.high is None else line._replace(low=max(line.low, 0), high=min(line.high, 1))
    )
