"""The AUC and the calibration curve of pooled rows, with no count of events by site or by score.

The sites first count their scores below shared thresholds, whatever the outcome. That gives each score its pooled rank.
They then total the ranks for each outcome, and the AUC is one half plus the difference between the two mean ranks. The
totals of a few smooth functions of the rank give the chance of the event at each score. DeLong's variance and the
calibration plot come from that curve.
"""

from dataclasses import dataclass, replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.links import LOGIT
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.ranking import auc_of, mid_ranks
from silofit_common.statistics.performance import MOST_FUNCTIONS, Ranks, RankTotals, RiskTotals
from silofit_server.federation.totals import Ask

# Log odds about the mean's. A bin is 1.5% of its distance from that, so a weak model's rows are ranked as finely.
GRID = 0.02 * np.sinh(np.linspace(-7.2, 7.2, 998))
BEYOND_ALL = 1e300
PEOPLE_PER_FUNCTION = 3  # with the rarer outcome. More totals than that could be solved for their ranks
RISK_THRESHOLDS = np.arange(1, 100) / 100
MOST_DOUBT = 5e-4
RIDGE = 0.02  # holds the curve to the predictions where the totals say nothing


@dataclass(frozen=True)
class Ranking:
    auc: float | None = None
    variance: float | None = None
    calibration: tuple[tuple[float, float, int], ...] = ()  # by tenth of the rows: predicted, observed, rows
    held_out_auc: float | None = None
    decision_curve: tuple[tuple[float, float, float], ...] = ()


def thresholds_about(mean: float) -> tuple[float, ...]:
    return *(LOGIT.to_eta(min(max(mean, 1e-9), 1 - 1e-9)) + GRID).tolist(), BEYOND_ALL


def totals_request(ranks: Ranks, counts: Floats, fewest: float) -> RankTotals:
    """Return the request, given each bin's training and held-out rows, and the `fewest` who have one outcome."""
    functions = np.array([_functions(ranks, each) for each in counts])
    functions[1, :, 2:] = 0.0
    width = int(np.clip(1 + fewest // PEOPLE_PER_FUNCTION, 2, MOST_FUNCTIONS))
    return RankTotals(**{name: getattr(ranks, name) for name in Ranks.model_fields}, functions=functions[:, :, :width])


def ranking_of(ask: Ask, ranks: Ranks, below: Floats, fewest: float, by_then: RiskTotals | None = None) -> Ranking:
    """Return the AUC and the curves. `below` is the total of `ranks`, and `by_then` is for those with a horizon."""
    if finer := _finer_bins(ranks, np.diff(below, prepend=0.0)):
        ranks, below = finer, ask(finer)["ranks"]
    counts = np.pad(np.diff(below, prepend=0.0), ((0, 0), (0, 1)))
    request = totals_request(ranks, counts, fewest)
    training, held_out = ask(request)["rank_totals"]
    if by_then:
        return _at_a_horizon(ranks, request.functions[0], counts[0], training, by_then)
    auc = _auc(training) if counts[0].any() else None
    held_out_auc = _auc(held_out) if counts[1].any() else None
    if auc is None or request.functions.shape[-1] <= 2:
        return Ranking(auc, held_out_auc=held_out_auc)
    rows = counts[0] * training[:, 0].sum() / counts[0].sum()
    scores = _bin_scores(ranks)
    yes = rows * _chances(request.functions[0], scores, rows, training)
    chances = LOGIT.to_mean(scores)
    variance = auc_of(rows - yes, yes)[1]
    return Ranking(auc, variance, _by_tenth(rows, chances, yes), held_out_auc, _net_benefits(rows, chances, yes))


def _at_a_horizon(ranks: Ranks, functions: Floats, counts: Floats, totals: Floats, by_then: RiskTotals) -> Ranking:
    """Return the same for weighted rows. Those who lasted share the weight that the events leave over.

    The ranks are among all the people. So the AUC needs a small correction, to the ranks among the weighted ones.
    """
    totals = totals * [[(by_then.rows - by_then.events) / by_then.lasted], [1.0]]
    everybody = counts * by_then.rows / counts.sum()
    lacking = totals.sum(axis=0) - everybody @ functions
    rows = everybody * np.maximum(1 + functions @ np.linalg.lstsq(functions.T * everybody @ functions, lacking)[0], 0)
    scores = _bin_scores(ranks)
    yes = rows * _chances(functions, scores, rows, totals)
    no = rows - yes
    auc = (_auc(totals) or 0.0) + (mid_ranks(rows) - mid_ranks(everybody)) @ (yes / yes.sum() - no / no.sum())
    worth = by_then.events**2 / by_then.squared_weights
    ranking = Ranking(
        min(max(float(auc), 0.0), 1.0), auc_of(no * by_then.lasted / no.sum(), yes * worth / yes.sum())[1]
    )
    if functions.shape[1] <= 2 or ranks.horizon is None or ranks.horizon.log_hazard is None:
        return ranking
    chances = LOGIT.to_mean(scores)
    return replace(ranking, calibration=_by_tenth(rows, chances, yes), decision_curve=_net_benefits(rows, chances, yes))


def _net_benefits(rows: Floats, predicted: Floats, events: Floats) -> tuple[tuple[float, float, float], ...]:
    """Return Vickers and Elkin's (2006) decision curve, up to the threshold that hardly anybody's risk is above."""
    odds = RISK_THRESHOLDS / (1 - RISK_THRESHOLDS)
    benefits = (events - np.outer(odds, rows - events)) / rows.sum()
    is_above = predicted > RISK_THRESHOLDS[:, None]
    curve = np.column_stack([RISK_THRESHOLDS, (benefits * is_above).sum(axis=1), benefits.sum(axis=1)])
    return tuple(map(tuple, curve[is_above @ rows >= 0.01 * rows.sum()].tolist()))


def _finer_bins(ranks: Ranks, both: Floats) -> Ranks | None:
    """Return the request with its crowded bins cut up, if their rows' unknown order could show in the AUC.

    That happens where a number has hardly any effect beside the levels. With levels alone, such rows are truly tied.
    `both` has each bin's training and held-out rows. The edges between empty bins make room for the new ones.
    """
    counts = both[0]
    doubt = np.sqrt(counts @ (counts**2 - 1) / 3) / max(counts.sum(), 1) ** 2  # the sd that it adds
    if doubt < MOST_DOUBT or not any(term.scaled for term in ranks.plan.terms):
        return None
    edges = np.array(ranks.thresholds[:-1])
    occupied = np.flatnonzero(both[:, 1:-1].any(axis=0))  # of the bins between two edges
    spare = len(edges) - len(np.union1d(occupied, occupied + 1))
    cuts = (counts[occupied + 1] / counts.sum() * spare).astype(int)
    finer = [np.linspace(edges[place], edges[place + 1], more + 2) for place, more in zip(occupied, cuts, strict=True)]
    return ranks.but(thresholds=(*np.unique(np.concatenate([edges[[0, -1]], *finer])).tolist(), BEYOND_ALL))


def _bin_scores(ranks: Ranks) -> Floats:
    edges = np.array(ranks.thresholds[:-1])
    return np.concatenate([edges[:1], (edges[1:] + edges[:-1]) / 2, edges[-1:], edges[-1:]])


def _functions(ranks: Ranks, counts: Floats) -> Floats:
    """Return a constant, the rank from −1 to 1, the score, and Legendre's further polynomials of the rank."""
    polynomials = np.polynomial.legendre.legvander(2 * mid_ranks(counts) - 1, MOST_FUNCTIONS - 2)
    return np.insert(polynomials, 2, _bin_scores(ranks), axis=1)


def _auc(totals: Floats) -> float | None:
    (no, ranks_of_no), (yes, ranks_of_yes) = totals[:, :2].tolist()
    return min(max(0.5 + (ranks_of_yes / yes - ranks_of_no / no) / 2, 0.0), 1.0) if no and yes else None


def _chances(functions: Floats, scores: Floats, rows: Floats, totals: Floats) -> Floats:
    """Return each bin's chance, by a logistic regression on the functions. It needs only the events' totals."""
    no, yes = totals
    of_events = yes + yes[0] / (no[0] + yes[0]) * (rows @ functions - no - yes)  # the counts by bin are only rough

    def expand(point: Floats) -> Expansion:
        eta = scores + functions @ point
        value = rows @ np.logaddexp(0.0, eta) - of_events @ point + RIDGE * point @ point / 2
        gradient = rows * LOGIT.to_mean(eta) @ functions - of_events + RIDGE * point
        return Expansion(
            value, gradient, functions.T * (rows * LOGIT.slope(eta)) @ functions + RIDGE * np.eye(len(point))
        )

    start = np.zeros(functions.shape[1])
    found = Newton(expand=expand, log_likelihood=True).minimise(start)
    return np.asarray(LOGIT.to_mean(scores + functions @ (found.point if found else start)))


def _by_tenth(rows: Floats, predicted: Floats, events: Floats) -> tuple[tuple[float, float, int], ...]:
    tenth = np.minimum(10 * mid_ranks(rows), 9).astype(int)
    totals = zip(*(np.bincount(tenth, each).tolist() for each in (rows * predicted, events, rows)), strict=True)
    return tuple((expected / count, observed / count, round(count)) for expected, observed, count in totals if count)
