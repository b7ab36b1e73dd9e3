"""What is said of a generalised linear model: its deviance, AIC and dispersion."""

import math

import numpy as np

from silofit_common.console import Say
from silofit_common.design.outcome import is_binary
from silofit_common.errors import InputError
from silofit_common.likelihoods.loss import Family, Loss
from silofit_common.maths.triangles import upper_size
from silofit_common.results.sections import GlmRecord
from silofit_common.statistics.request import Sums
from silofit_server.session.fit import Fit
from silofit_server.survey.survey import Survey

OVERDISPERSED = 1.25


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
    weights = plan.selection.trees.get(plan.selection.row_weights or "")
    has_aic = not (weights and weights.op == "*")  # the sums cannot tell a row's trials from its weight
    if fit.random:
        fit.random.criterion = record.deviance = fit.random.criterion - 2 * float(sums["saturated"])
        record.aic = record.deviance + 2 * (rank + upper_size(len(fit.random.sd))) if has_aic else None
        record.events = float(round(survey.outcome_mean * weight, 6))
        return record
    if plan.intercept and not plan.selection.has_offset:
        record.null_deviance = 2 * float(sums["null"])
    if plan.selection.propensity_weights:
        # Such weights make no likelihood, so there is no AIC. And a paper counts people's events, not their weights.
        record.events = float(round(survey.target_mean * survey.rows, 6)) if loss.known_dispersion else None
        return record
    if loss.known_dispersion:
        record.events = float(round(survey.outcome_mean * survey.rows * plan.mean_weight, 6))
    if rows > rank:
        record.dispersion = float(sums["pearson"]) / (rows - rank)
    # An outcome of 0 or 1 cannot be overdispersed. Over unequal times at risk, Pearson's figure only makes it seem so.
    counts = loss.outcome.is_count and not is_binary(survey.target_mean, survey.target_sd)
    counts = counts or bool(sums["impure"] and plan.selection.row_weights)
    if sums["impure"] and not (loss.outcome.is_yes_or_no and plan.selection.row_weights):
        advice = "" if robust else " Consider --errors hc1."
        note(f"Warning: the outcome is not a whole number in every row, so there is no AIC.{advice}")
    elif has_aic and fit.basis and record.deviance > 0:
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
    return record
