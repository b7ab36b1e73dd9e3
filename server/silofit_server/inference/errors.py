"""Standard errors and tests of an exact fit with no penalty.

They are worked out in a basis in which the pooled curvature at the fit is the identity.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.blur import variance_factor
from silofit_common.design.plan import INTERCEPT, Plan
from silofit_common.likelihoods.likelihood import profile_matrix
from silofit_common.maths.triangles import symmetric, upper
from silofit_common.maths.whitening import Basis
from silofit_common.names import listing
from silofit_common.results.estimates import Estimates
from silofit_common.results.inference import CovarianceMatrix, FTest, Inference
from silofit_common.results.model import ModelFile
from silofit_common.statistics.request import Sums
from silofit_server.inference.covariance import Covariance, Evidence
from silofit_server.session.fit import Fit
from silofit_server.survey.survey import Survey

PENALISED = "a penalty biases the coefficients, so the usual standard errors would not be valid"


def reason_for_none(fit: Fit, kind: Covariance | None, rows: int) -> str | None:
    if fit.basis is None:
        return PENALISED
    if kind is None:
        return fit.loss.why_no_errors
    if rows <= fit.basis.rank:
        return "there are as many terms as rows, so nothing is left to estimate the error from"
    return None


def centred(fit: Fit, directions: Floats) -> Floats:
    """Turn each column, which is over the unrotated parameters, into one over the model's `centred_values`.

    Beside a baseline, a site's intercept is how far it lies from the mean of those that are finite. That mean
    has no weights, since a site's rows are as many as its follow-up happens to be split into.
    """
    plan = fit.plan
    intercepts, slopes, extra = np.split(directions, [plan.intercepts, plan.intercepts + len(plan.terms)])
    slopes = slopes / plan.scale[:, None]
    if not fit.likelihood.has_baseline:
        return np.vstack([intercepts, slopes])
    is_finite = ~np.isin(plan.coefficient_names[: plan.intercepts], fit.separated)
    typical = intercepts[is_finite if is_finite.any() else ~is_finite].mean(axis=0)
    baseline = fit.likelihood.to_baseline() @ np.vstack([typical, extra])
    return np.vstack([baseline, (intercepts - typical)[: len(plan.sites)], slopes])


def add_inference(
    model: ModelFile, survey: Survey, fit: Fit, kind: Covariance | None, evidence: Evidence, note: Say
) -> None:
    """Give the model its standard errors and tests. As in R, a term that follows from those before it gets none."""
    basis = fit.basis
    plan = fit.plan
    names = plan.coefficient_names
    aliased = [name for name, left_out in zip(names, basis.aliased, strict=True) if left_out] if basis else []
    if following := [name for name in aliased if name not in fit.flat]:
        note(f"{listing(following, 30)} follows from the terms before it, so its coefficient is set to 0.")
    model.no_inference_reason = reason_for_none(fit, kind, survey.rows)
    if kind and basis and (obstacle := kind.obstacle(fit.loss, evidence)):
        model.no_inference_reason, advice = obstacle
        note(advice)
    if model.no_inference_reason or basis is None or kind is None:
        return

    whitened = kind.whitened(basis, evidence) * (1.0 if kind.robust else variance_factor(plan.selection))
    to_centred = centred(fit, basis.full)
    values = model.values
    names = [name for name in names if name in values]
    to_data = to_centred[len(to_centred) - len(names) :].copy()
    if model.has_intercept:
        to_data[: plan.intercepts] -= plan.centre @ to_data[plan.intercepts :]
    covariance = to_data @ whitened @ to_data.T
    clusters = evidence.sums.get("clusters", np.zeros(0))
    model.df_resid = survey.rows - basis.rank
    model.inference = Inference(
        kind=kind.name,
        sigma=(evidence.squares * plan.mean_weight / model.df_resid) ** 0.5,
        normal=fit.loss.known_dispersion or kind.is_normal,
        freedom=fit.freedom,
        clusters=round(clusters[0]) if len(clusters) else None,
        centred_covariance=(to_centred @ whitened @ to_centred.T).tolist(),
    )
    estimates = Estimates(
        names,
        np.array([values[name] for name in names]),
        covariance,
        model.test_df,
        frozenset([*aliased, *fit.separated]),
        fit.freedom,
    )
    model.covariance = CovarianceMatrix(terms=names, matrix=covariance.tolist())
    model.standard_errors = estimates.errors
    if plan.sites and model.has_intercept:
        model.standard_errors = {INTERCEPT: _mean_intercept_error(survey, plan, estimates)} | estimates.errors
    model.tests = estimates.tests_of(
        {label: group for label, group in survey.groups.items() if set(group).isdisjoint(fit.separated)}
    )
    if "information" not in evidence.sums:  # so the basis is still that of the Gram matrix
        _add_least_squares_figures(model.inference, survey, fit, evidence, whitened, model.test_df, kind.robust)


def _mean_intercept_error(survey: Survey, plan: Plan, estimates: Estimates) -> float | None:
    """Return the error of the mean of the sites' intercepts, weighted by their rows."""
    own = estimates.only(estimates.names[: plan.intercepts])
    shares = np.array([survey.share([site]) for site in plan.sites])
    return float(np.sqrt(abs(shares @ own.covariance @ shares))) if len(own.names) == len(shares) else None


def _add_least_squares_figures(
    inference: Inference, survey: Survey, fit: Fit, evidence: Evidence, whitened: Floats, df: float, robust: bool
) -> None:
    """Add variance inflation, R², the test of all the slopes, and that of whether they differ between sites."""
    basis = fit.basis
    assert basis
    plan = fit.plan
    rows = survey.rows
    first = plan.intercepts
    if plan.intercept and not plan.selection.row_weights:
        inflation = (basis.full**2).sum(axis=1)[first:].tolist()
        factors = zip(plan.terms, inflation, basis.dependent[first:], strict=True)
        inference.vif = {term.name: factor for term, factor, dependent in factors if not dependent}

    # A model that can fit a constant, by an intercept or by columns of its own, is compared with the best constant.
    if plan.selection.row_weights or plan.selection.has_offset:  # the survey's means are not those of this Gram matrix
        about_mean = plan.intercept
        ones = plan.rotated(np.repeat([1.0, 0.0], [first, len(plan.terms)]))
        constant = basis.step.T @ basis.gram[:-1, :-1] @ ones
        total = rows * (basis.gram[-1, -1] - (ones @ basis.gram[:-1, -1]) ** 2)
    else:
        constant = basis.full.T @ _column_means(survey, plan)
        about_mean = bool(plan.intercept or constant @ constant > 1 - 1e-9)
        total = rows * (survey.target_sd**2 if about_mean and not plan.intercept else basis.gram[-1, -1])
    inference.about_mean = about_mean
    if total > 0:
        inference.r2 = 1 - evidence.squares / total
        inference.adjusted_r2 = 1 - evidence.squares / (rows - basis.rank) / (total / (rows - about_mean))
    if evidence.squares <= 1e-28 * total:
        return

    if basis.rank > about_mean:
        others = np.linalg.qr(constant[:, None], "complete").Q[:, 1:] if about_mean else np.eye(basis.rank)
        tested = others.T @ basis.step.T @ basis.gram[:-1, :-1] @ fit.coefficients
        wald = float(tested @ np.linalg.lstsq(others.T @ whitened @ others, tested)[0])
        if not inference.clusters or len(tested) < inference.clusters:
            inference.overall = _f_test(wald / len(tested), len(tested), int(df), robust)
    inference.slopes_differ = _slopes_differ(evidence, basis, plan, 1e-28 * total)


def _column_means(survey: Survey, plan: Plan) -> Floats:
    shares = [survey.declared[site].rows / survey.rows for site in plan.sites] or [1.0] * plan.intercepts
    return np.concatenate([shares, (plan.fill - plan.centre) / plan.scale])


def _slopes_differ(evidence: Evidence, basis: Basis, plan: Plan, floor: float) -> FTest | None:
    """Test the model against that in which each site has its own slopes too."""
    sums = evidence.sums
    freedom = evidence.rows - basis.rank
    if "own_squares" in sums:
        squares = float(sums["own_squares"])
        left = round(float(sums["own_freedom"]))
        if 0 < left < freedom and squares > floor:
            f = (evidence.squares - squares) / (freedom - left) / (squares / left)
            return _f_test(f / variance_factor(plan.selection), freedom - left, left)
    if "precision" in sums:
        left = evidence.rows - plan.intercepts - round(float(sums["own_slopes"]))
        common = np.linalg.lstsq(symmetric(sums["precision"]), sums["pull"], rcond=1e-12)[0]
        if 0 < left < freedom:
            wald = float(sums["distance"] - sums["pull"] @ common) * left / evidence.rows
            return _f_test(wald / (freedom - left), freedom - left, left, robust=True)
    return None


def _f_test(f: float, numerator: int, denominator: int, robust: bool = False) -> FTest:
    from scipy.special import fdtrc

    return FTest(
        f=max(f, 0.0), df=(numerator, denominator), p=float(fdtrc(numerator, denominator, max(f, 0.0))), robust=robust
    )


def rebased(fit: Fit, sums: Mapping[str, Floats]) -> Fit:
    if fit.basis is None or "information" not in sums:
        return fit
    step = fit.basis.step
    values, vectors = np.linalg.eigh(step.T @ symmetric(sums["information"]) @ step / fit.rows)
    return replace(fit, basis=replace(fit.basis, step=step @ vectors / np.sqrt(np.maximum(values, 1e-16 * values[-1]))))


def for_the_coefficients(fit: Fit, sums: Sums) -> Sums:
    """Return the sums, with the extra parameters profiled out of the information and the sandwich."""
    if not fit.own_parameters or "information" not in sums:
        return sums
    profile = profile_matrix(symmetric(sums["information"]), fit.plan.width)
    matrices = sums.keys() & {"information", "sandwich"}
    return sums | {name: upper(profile @ symmetric(sums[name]) @ profile.T) for name in matrices}


def extra_errors(fit: Fit, sums: Sums) -> dict[str, float | None]:
    """Return the classical standard errors of the extra parameters, on the scale that users know."""
    likelihood = fit.likelihood
    if not fit.own_parameters or fit.extra_is_unbounded or "information" not in sums:
        return dict.fromkeys(fit.own_parameters)
    inverse = np.linalg.pinv(symmetric(sums["information"]) * fit.plan.mean_weight, hermitian=True)
    steps = 1e-5 * np.eye(len(fit.extra))
    slopes = (
        np.array([likelihood.natural(fit.extra + each) - likelihood.natural(fit.extra - each) for each in steps]) / 2e-5
    )
    variances = np.diag(slopes.T @ inverse[fit.plan.width :, fit.plan.width :] @ slopes)
    return dict(
        zip(likelihood.extra, np.sqrt(np.abs(variances) * variance_factor(fit.plan.selection)).tolist(), strict=True)
    )
