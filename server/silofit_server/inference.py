"""Standard errors and tests for exact, unpenalised MSE and Huber fits, from totals alone."""

from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.job import Job
from silofit_common.model import INTERCEPT, Covariance, FTest, Inference, ModelFile
from silofit_common.names import listing
from silofit_common.protocol.plan import Plan
from silofit_common.protocol.request import symmetric
from silofit_server.session import Fit
from silofit_server.solvers.whitening import Basis
from silofit_server.survey.survey import Survey


@dataclass(frozen=True)
class Residuals:
    """Pooled totals at the fitted weights. An array is empty where the job does not need it."""

    squares: float
    huber: Floats  # rows inside ±δ, and Σψ²
    sandwich: Floats
    own_fits: Floats  # the squares and degrees of freedom that the sites' separate fits leave


def parameter_names(plan: Plan) -> list[str]:
    intercepts = [f"(intercept {site})" for site in plan.sites] or [INTERCEPT] * plan.intercepts
    return [*intercepts, *(term.name for term in plan.terms)]


def reason_for_none(job: Job, fit: Fit, rows: int) -> str | None:
    if not job.exact:
        return "these coefficients are approximate. --strategy exact gives the pooled ones, with standard errors"
    if fit.basis is None:
        return "a penalty biases the coefficients, so the usual standard errors would not be valid"
    if job.loss == "mae":
        return "for MAE they depend on the density of the residuals, which sums do not give. Huber has them"
    if rows <= fit.basis.step.shape[1]:
        return "there are as many terms as rows, so nothing is left to estimate the error from"
    return None


def add_inference(model: ModelFile, job: Job, survey: Survey, fit: Fit, residuals: Residuals, note: Say) -> None:
    basis, plan, rows = fit.basis, fit.plan, survey.rows
    names = np.array(parameter_names(plan))
    if basis is not None and basis.dependent.any():
        note(
            f"These columns are linearly dependent and get no standard errors: {listing(names[basis.dependent], 30)}. "
            f"The coefficient of {listing(names[basis.aliased])} is set to 0. Drop a column, or add --l2."
        )
    model.no_inference_reason = reason_for_none(job, fit, rows)
    if job.exact and fit.delta and (not residuals.huber[0] or fit.delta**2 < 1e-12 * residuals.squares / rows):
        model.no_inference_reason = "δ is next to nothing beside the residuals"
        note("Huber's δ is next to nothing, so this is in effect an MAE fit. If most targets are tied, give a --delta.")
    if model.no_inference_reason or basis is None:
        return
    rank, first = basis.step.shape[1], plan.intercepts
    freedom = rows - rank
    whitened = _whitened_covariance(job, basis, residuals, rows)
    centred = basis.full / np.concatenate([np.ones(first), plan.scale])[:, None]
    raw = centred.copy()
    raw[:first] -= plan.centre @ centred[first:]
    covariance = raw @ whitened @ raw.T
    errors = dict(zip(names.tolist(), np.sqrt(np.abs(np.diag(covariance))).tolist(), strict=True))
    # An intercept in the data's units takes up whatever a dependent column's mean leaves open.
    unsure = set(names[basis.dependent]) | set(
        names[:first] if basis.dependent.any() and _moves_intercept(plan, basis) else ()
    )
    model.standard_errors = {name: None if name in unsure else error for name, error in errors.items()}
    if plan.sites:
        shares = np.array([survey.declared[site].rows for site in plan.sites]) / rows
        mean_error = float(np.sqrt(abs(shares @ covariance[:first, :first] @ shares)))
        model.standard_errors = {INTERCEPT: None if unsure & set(names[:first]) else mean_error} | model.standard_errors
    model.covariance, model.df_resid = Covariance(terms=names.tolist(), matrix=covariance.tolist()), freedom
    model.inference = inference = Inference(
        kind="huber" if job.loss == "huber" else job.errors,
        sigma=(residuals.squares / freedom) ** 0.5,
        centred_covariance=(centred @ whitened @ centred.T).tolist(),
    )
    if plan.intercept:
        inflation = (basis.full**2).sum(axis=1)
        inference.vif = {str(names[j]): float(inflation[j]) for j in range(first, len(names)) if not basis.dependent[j]}
    if (total := rows * basis.gram[-1, -1]) > 0:  # about the mean, or about zero with no intercept
        inference.r2 = 1 - residuals.squares / total
        inference.adjusted_r2 = 1 - residuals.squares / freedom / (total / (rows - plan.intercept))
    if rank > first and residuals.squares > 1e-28 * total:
        # The basis is triangular with the intercepts first, so the slopes are all zero just when these are.
        slopes = (basis.step.T @ basis.gram[:-1, :-1] @ fit.weights)[first:]
        wald = float(slopes @ np.linalg.lstsq(whitened[first:, first:], slopes)[0])
        inference.overall = _f_test(wald / len(slopes), len(slopes), freedom)
    if len(residuals.own_fits):
        squares, left = float(residuals.own_fits[0]), round(residuals.own_fits[1])
        if 0 < left < freedom and squares > 1e-28 * total:
            inference.slopes_differ = _f_test(
                (residuals.squares - squares) / (freedom - left) / (squares / left), freedom - left, left
            )


def _moves_intercept(plan: Plan, basis: Basis) -> bool:
    """Whether the dependence involves a constant, as when two indicators sum to 1."""
    first = plan.intercepts
    shifts = basis.nulls[:, :first] - (basis.nulls[:, first:] @ (plan.centre / plan.scale))[:, None]
    bulk = np.abs(basis.nulls[:, first:]) @ (1 + np.abs(plan.centre) / plan.scale)
    return bool((np.abs(shifts) > 1e-6 * bulk[:, None]).any())


def _whitened_covariance(job: Job, basis: Basis, residuals: Residuals, rows: int) -> Floats:
    rank = basis.step.shape[1]
    if job.errors == "hc1":
        return np.asarray(basis.step.T @ symmetric(residuals.sandwich) @ basis.step / rows / (rows - rank))
    variance = residuals.squares / (rows - rank)
    if job.loss == "huber":  # Huber's H1 form, the default of statsmodels' RLM
        inside = residuals.huber[0] / rows
        correction = 1 + rank / rows * (1 - inside) / inside
        variance = (correction / inside) ** 2 * residuals.huber[1] / (rows - rank)
    return np.diag(np.full(rank, variance / rows))


def _f_test(f: float, numerator: int, denominator: int) -> FTest:
    from scipy.special import fdtrc

    return FTest(f=max(f, 0.0), df=(numerator, denominator), p=float(fdtrc(numerator, denominator, max(f, 0.0))))
