"""What is said of a generalised linear model: deviance, AIC, dispersion, and for a yes/no outcome how well it ranks."""

import math
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.losses.family import Family
from silofit_common.losses.links import LOGIT
from silofit_common.losses.loss import Loss
from silofit_common.maths.triangles import upper_size
from silofit_common.protocol.evaluation import Likelihood, Ranks
from silofit_common.protocol.request import Request, Sums
from silofit_common.results.model import GlmRecord
from silofit_server.inference.linear import parameter_names
from silofit_server.session.method import Fit
from silofit_server.survey.survey import Survey

OVERDISPERSED = 1.25
GRID = np.sinh(np.linspace(-3.3, 3.3, 800))  # log odds about the mean's: fine near it, and coarse far out


def glm_requests(survey: Survey | None, fit: Fit) -> list[Request]:
    """A manifest has no survey."""
    if not isinstance(fit.loss, Family):
        return []
    at: dict[str, Any] = {"plan": fit.plan, "weights": fit.weights, "loss": fit.loss}
    mean = survey.flat_mean if survey else 0.5
    if fit.loss.domain != "share":
        return [Likelihood(**at, mean=mean)]
    return [Likelihood(**at, mean=mean), Ranks(**at, thresholds=(*_thresholds(mean).tolist(), 2.0))]


def _thresholds(mean: float) -> Floats:
    return np.asarray(LOGIT.to_mean(LOGIT.to_eta(mean) + GRID))


def check_outcome(survey: Survey, loss: Loss) -> None:
    with np.errstate(all="ignore"):
        if isinstance(loss, Family) and not (
            survey.target_sd and np.isfinite(loss.link.to_eta(np.float64(survey.flat_mean)))
        ):
            problem = (
                "is the same in every row"
                if not survey.target_sd
                else f"has a mean that the {loss.link.name} link cannot give"
            )
            raise InputError(f"The outcome '{survey.plan.selection.target}' {problem}, so there is nothing to fit.")


def glm_record(survey: Survey, fit: Fit, loss: Family, sums: Sums, note: Say) -> GlmRecord:
    plan, rows = fit.plan, round(float(sums["train"][0]))
    weight, rank = rows * plan.mean_weight, fit.basis.rank if fit.basis else plan.width
    record = GlmRecord(deviance=2 * float(sums["loss"]) * plan.mean_weight)
    if fit.random:
        fit.random.criterion = record.deviance = fit.random.criterion - 2 * float(sums["saturated"])
        record.aic = record.deviance + 2 * (rank + upper_size(len(fit.random.sd)))
        record.events = float(round(survey.flat_mean * weight, 6))
        return record
    if plan.intercept and not plan.selection.has_offset:
        record.null_deviance = 2 * float(sums["null"])
    if loss.known_dispersion:
        record.events = float(round(survey.flat_mean * survey.rows * plan.mean_weight, 6))
    if rows > rank:
        record.dispersion = float(sums["pearson"]) / (rows - rank)
    counts = loss.domain == "count" or bool(sums["impure"] and plan.selection.weights)
    if sums["impure"] and not (loss.domain == "share" and plan.selection.weights):
        note("Warning: the outcome is not a whole number in every row, so there is no AIC. Consider --errors hc1.")
    elif fit.basis and record.deviance > 0:
        likelihood = loss.log_likelihood(record.deviance, float(sums["saturated"]), rows, weight)
        record.aic = 2 * (rank + (not loss.known_dispersion) - likelihood)
    if counts and (record.dispersion or 0) > max(OVERDISPERSED, 1 + 3 * math.sqrt(2 / max(rows - rank, 1))):
        note(
            f"Warning: overdispersion. The outcome varies {record.dispersion:.3g} times as much as the family expects, "
            "so classical standard errors are too small. --errors hc1 allows for it."
        )
    if "ranks" in sums and not sums["impure"]:
        train, test = np.diff(sums["ranks"], prepend=0.0)
        record.auc, record.test_auc = _auc(*train), _auc(*test)
        record.calibration = _calibration(train[0], train[1], _thresholds(survey.flat_mean))
    return record


def _auc(no: Floats, yes: Floats) -> float | None:
    """From the rows in each bin of the fitted probability. A pair within one bin counts half."""
    return float(yes @ (np.cumsum(no) - no / 2) / no.sum() / yes.sum()) if no.any() and yes.any() else None


def _calibration(no: Floats, yes: Floats, edges: Floats) -> list[tuple[float, float, int]]:
    rows, middles = no + yes, (np.append(0.0, edges) + np.append(edges, 1.0)) / 2
    tenth = np.minimum(10 * (np.cumsum(rows) - rows / 2) // max(rows.sum(), 1), 9).astype(int)
    totals = zip(*(np.bincount(tenth, each).tolist() for each in (rows * middles, yes, rows)), strict=True)
    return [(fitted / count, events / count, round(count)) for fitted, events, count in totals if count]


def separated_terms(fit: Fit) -> list[str]:
    """Those whose coefficients have no finite estimate, the intercept included."""
    if fit.runaway is None:
        return []
    plan, move = fit.plan, fit.plan.unrotated(fit.runaway).copy()
    move[: plan.intercepts] -= move[plan.intercepts :] @ (plan.centre / plan.scale)
    least = 1e-3 * np.abs(move).max()
    return [name for name, each in zip(parameter_names(plan), move.tolist(), strict=True) if abs(each) > least]
