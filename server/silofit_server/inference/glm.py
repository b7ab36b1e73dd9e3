"""What is said of a generalised linear model: deviance, AIC, dispersion, and for a yes/no outcome how well it ranks."""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.likelihoods.links import LOGIT
from silofit_common.likelihoods.loss import Family, Loss
from silofit_common.maths.triangles import upper_size
from silofit_common.results.sections import GlmRecord
from silofit_common.statistics.evaluation import DevianceTotals, Ranks
from silofit_common.statistics.request import Request, Sums
from silofit_server.session.fit import Fit
from silofit_server.survey.survey import Survey

OVERDISPERSED = 1.25
GRID = np.sinh(np.linspace(-3.3, 3.3, 800))  # log odds about the mean's: fine near it, and coarse far out


def deviance_requests(fit: Fit, mean: float, ranks: bool) -> list[Request]:
    """`mean` is the pooled outcome's. `ranks` asks for a yes/no outcome's AUC and calibration too."""
    if not fit.loss.family:
        return []
    totals = DevianceTotals(**fit.at_loss, mean=mean)
    if not (ranks and fit.loss.outcome.is_yes_or_no):
        return [totals]
    return [totals, Ranks(**fit.at_loss, thresholds=(*_thresholds(mean).tolist(), 2.0))]


def _thresholds(mean: float) -> Floats:
    return np.asarray(LOGIT.to_mean(LOGIT.to_eta(mean) + GRID))


def check_outcome(survey: Survey, loss: Loss) -> None:
    if not loss.family:
        return
    name = survey.plan.selection.target
    if not survey.target_sd:
        raise InputError(f"The outcome '{name}' is the same in every row, so there is nothing to fit.")
    with np.errstate(all="ignore"):
        eta = loss.link.to_eta(np.float64(survey.outcome_mean))
    if not np.isfinite(eta):
        raise InputError(
            f"The outcome '{name}' has a mean that the {loss.link.name} link cannot give, so there is nothing to fit."
        )


def glm_record(survey: Survey, fit: Fit, loss: Family, sums: Sums, note: Say, robust: bool) -> GlmRecord:
    plan = fit.plan
    rows = round(float(sums["train"][0]))
    weight = rows * plan.mean_weight
    rank = fit.basis.rank if fit.basis else plan.width
    record = GlmRecord(deviance=2 * float(sums["loss"]) * plan.mean_weight)
    if fit.random:
        fit.random.criterion = record.deviance = fit.random.criterion - 2 * float(sums["saturated"])
        record.aic = record.deviance + 2 * (rank + upper_size(len(fit.random.sd)))
        record.events = float(round(survey.outcome_mean * weight, 6))
        return record
    if plan.intercept and not plan.selection.has_offset:
        record.null_deviance = 2 * float(sums["null"])
    if loss.known_dispersion:
        record.events = float(round(survey.outcome_mean * survey.rows * plan.mean_weight, 6))
    if rows > rank:
        record.dispersion = float(sums["pearson"]) / (rows - rank)
    counts = loss.outcome.is_count or bool(sums["impure"] and plan.selection.row_weights)
    if sums["impure"] and not (loss.outcome.is_yes_or_no and plan.selection.row_weights):
        advice = "" if robust else " Consider --errors hc1."
        note(f"Warning: the outcome is not a whole number in every row, so there is no AIC.{advice}")
    elif fit.basis and record.deviance > 0:
        likelihood = loss.log_likelihood(record.deviance, float(sums["saturated"]), rows, weight)
        estimated = rank + len(fit.extra) + (0 if loss.known_dispersion else 1)
        record.aic = 2 * (estimated - likelihood)
    if (
        counts
        and not robust
        and (record.dispersion or 0) > max(OVERDISPERSED, 1 + 3 * math.sqrt(2 / max(rows - rank, 1)))
    ):
        note(
            f"Warning: overdispersion. The outcome varies {record.dispersion:.3g} times as much as the family expects, "
            "so classical standard errors are too small. --errors hc1 allows for it."
        )
    if "ranks" in sums and not sums["impure"]:
        train, test = np.diff(sums["ranks"], prepend=0.0)
        record.auc = _auc(*train)
        record.test_auc = _auc(*test)
        record.calibration = _calibration(train[0], train[1], _thresholds(survey.outcome_mean))
    return record


def _auc(no: Floats, yes: Floats) -> float | None:
    """From the rows in each bin of the fitted probability. A pair within one bin counts half."""
    return float(yes @ (np.cumsum(no) - no / 2) / no.sum() / yes.sum()) if no.any() and yes.any() else None


def _calibration(no: Floats, yes: Floats, edges: Floats) -> list[tuple[float, float, int]]:
    rows = no + yes
    middles = (np.append(0.0, edges) + np.append(edges, 1.0)) / 2
    tenth = np.minimum(10 * (np.cumsum(rows) - rows / 2) // max(rows.sum(), 1), 9).astype(int)
    totals = zip(*(np.bincount(tenth, each).tolist() for each in (rows * middles, yes, rows)), strict=True)
    return [(fitted / count, events / count, round(count)) for fitted, events, count in totals if count]


def separated_terms(fit: Fit) -> list[str]:
    """Those whose coefficients have no finite estimate, the intercept included."""
    if fit.separation is None:
        return []
    plan = fit.plan
    move = fit.plan.unrotated(fit.separation).copy()
    move[: plan.intercepts] -= move[plan.intercepts :] @ (plan.centre / plan.scale)
    least = 1e-3 * np.abs(move).max()
    return [name for name, each in zip(plan.coefficient_names, move.tolist(), strict=True) if abs(each) > least]
