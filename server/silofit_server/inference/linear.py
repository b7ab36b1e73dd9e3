"""Standard errors and tests of an exact fit with no penalty."""

from collections.abc import Collection

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.console import Say
from silofit_common.design.plan import Plan
from silofit_common.losses.family import Family
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import Basis
from silofit_common.names import listing
from silofit_common.results.coefficients import wald_test
from silofit_common.results.model import INTERCEPT, FTest, Inference, ModelFile
from silofit_common.results.model import Covariance as CovarianceRecord
from silofit_server.inference.covariance import Covariance, Evidence
from silofit_server.session.method import Fit
from silofit_server.survey.survey import Survey


def parameter_names(plan: Plan) -> list[str]:
    intercepts = [f"(intercept {site})" for site in plan.sites] or [INTERCEPT] * plan.intercepts
    return [*intercepts, *(term.name for term in plan.terms)]


def reason_for_none(fit: Fit, kind: Covariance | None, rows: int) -> str | None:
    if fit.basis is None:
        return "a penalty biases the coefficients, so the usual standard errors would not be valid"
    if kind is None:
        return fit.loss.why_no_errors
    if rows <= fit.basis.rank:
        return "there are as many terms as rows, so nothing is left to estimate the error from"
    return None


def add_inference(
    model: ModelFile,
    survey: Survey,
    fit: Fit,
    kind: Covariance | None,
    evidence: Evidence,
    note: Say,
    separated: Collection[str] = (),
) -> None:
    basis, plan, rows = fit.basis, fit.plan, survey.rows
    names = np.array(parameter_names(plan))
    as_in_r = bool(model.job.get("formula"))  # R drops an aliased column, and gives the others their errors
    if basis is not None and basis.aliased.any() and as_in_r:
        note(f"{listing(names[basis.aliased], 30)} follows from the terms before it, so its coefficient is set to 0.")
    elif basis is not None and basis.dependent.any():
        note(
            f"These columns are linearly dependent and get no standard errors: {listing(names[basis.dependent], 30)}. "
            f"The coefficient of {listing(names[basis.aliased])} is set to 0. Drop a column, or add --l2."
        )
    model.no_inference_reason = reason_for_none(fit, kind, rows)
    if kind and basis and (obstacle := kind.obstacle(fit.loss, evidence)):
        model.no_inference_reason = obstacle[0]
        note(obstacle[1])
    if model.no_inference_reason or basis is None or kind is None:
        return
    rank, first = basis.rank, plan.intercepts
    freedom = rows - rank
    whitened = kind.whitened(basis, evidence)
    centred = basis.full / np.concatenate([np.ones(first), plan.scale])[:, None]
    raw = centred.copy()
    raw[:first] -= plan.centre @ centred[first:]
    covariance = raw @ whitened @ raw.T
    errors = dict(zip(names.tolist(), np.sqrt(np.abs(np.diag(covariance))).tolist(), strict=True))
    # An intercept in the data's units takes up whatever a dependent column's mean leaves open.
    unsure = set(names[basis.dependent]) | set(
        names[:first] if basis.dependent.any() and _moves_intercept(plan, basis) else ()
    )
    unsure = (set(names[basis.aliased]) if as_in_r else unsure) | set(separated)
    model.standard_errors = {name: None if name in unsure else error for name, error in errors.items()}
    if plan.sites:
        shares = np.array([survey.declared[site].rows for site in plan.sites]) / rows
        mean_error = float(np.sqrt(abs(shares @ covariance[:first, :first] @ shares)))
        model.standard_errors = {INTERCEPT: None if unsure & set(names[:first]) else mean_error} | model.standard_errors
    model.covariance, model.df_resid = CovarianceRecord(terms=names.tolist(), matrix=covariance.tolist()), freedom
    model.inference = inference = Inference(
        kind=kind.name,
        sigma=(evidence.squares * plan.mean_weight / freedom) ** 0.5,
        normal=bool(fit.random) or (isinstance(fit.loss, Family) and fit.loss.known_dispersion),
        clusters=round(evidence.sums["clusters"][0]) if len(evidence.sums.get("clusters", ())) else None,
        centred_covariance=(centred @ whitened @ centred.T).tolist(),
    )
    for label, group in survey.groups.items():
        places = [index for index, name in enumerate(names) if name in group and not basis.aliased[index]]
        estimates = np.array([model.coefficients[name] for name in names[places]])
        test = wald_test(estimates, covariance[np.ix_(places, places)], model.test_df)
        model.tests |= {label: test} if test and not unsure & set(names[places]) else {}
    if "information" in evidence.sums:  # what follows is for fits whose basis is that of the Gram matrix
        return
    if plan.intercept and not plan.selection.weights:
        inflation = (basis.full**2).sum(axis=1)
        inference.vif = {str(names[j]): float(inflation[j]) for j in range(first, len(names)) if not basis.dependent[j]}
    # A model that can fit a constant, by an intercept or by columns of its own, is compared with the best constant.
    constant = basis.full.T @ _column_means(survey, plan)
    about_mean = inference.about_mean = bool(plan.intercept or constant @ constant > 1 - 1e-9)
    total = rows * (survey.target_sd**2 if about_mean and not plan.intercept else basis.gram[-1, -1])
    if plan.selection.weights or plan.selection.has_offset:  # the survey's means are not those of this Gram matrix
        about_mean = inference.about_mean = plan.intercept
        ones = plan.rotated(np.repeat([1.0, 0.0], [first, len(names) - first]))
        constant, total = (
            basis.step.T @ basis.gram[:-1, :-1] @ ones,
            rows * (basis.gram[-1, -1] - (ones @ basis.gram[:-1, -1]) ** 2),
        )
    if total > 0:
        inference.r2 = 1 - evidence.squares / total
        inference.adjusted_r2 = 1 - evidence.squares / freedom / (total / (rows - about_mean))
    if evidence.squares <= 1e-28 * total:
        return
    if rank > about_mean:
        others = np.linalg.qr(constant[:, None], "complete").Q[:, 1:] if about_mean else np.eye(rank)
        tested = others.T @ basis.step.T @ basis.gram[:-1, :-1] @ fit.weights
        wald = float(tested @ np.linalg.lstsq(others.T @ whitened @ others, tested)[0])
        if not inference.clusters or len(tested) < inference.clusters:
            inference.overall = _f_test(wald / len(tested), len(tested), int(model.test_df), kind.robust)
    inference.slopes_differ = _slopes_differ(evidence, basis, first, 1e-28 * total)


def _column_means(survey: Survey, plan: Plan) -> Floats:
    shares = [survey.declared[site].rows / survey.rows for site in plan.sites] or [1.0] * plan.intercepts
    return np.concatenate([shares, (plan.fill - plan.centre) / plan.scale])


def _slopes_differ(evidence: Evidence, basis: Basis, intercepts: int, floor: float) -> FTest | None:
    """Against the model in which each site has its own slopes too."""
    sums, freedom = evidence.sums, evidence.rows - basis.rank
    if "own_squares" in sums:
        squares, left = float(sums["own_squares"]), round(float(sums["own_freedom"]))
        if 0 < left < freedom and squares > floor:
            return _f_test((evidence.squares - squares) / (freedom - left) / (squares / left), freedom - left, left)
    if "precision" in sums:
        left = evidence.rows - intercepts - round(float(sums["own_slopes"]))
        common = np.linalg.lstsq(symmetric(sums["precision"]), sums["pull"], rcond=1e-12)[0]
        if 0 < left < freedom:
            wald = float(sums["distance"] - sums["pull"] @ common) * left / evidence.rows
            return _f_test(wald / (freedom - left), freedom - left, left, robust=True)
    return None


def _moves_intercept(plan: Plan, basis: Basis) -> bool:
    """Whether the dependence involves a constant, as when two indicators sum to 1."""
    first = plan.intercepts
    shifts = basis.nulls[:, :first] - (basis.nulls[:, first:] @ (plan.centre / plan.scale))[:, None]
    bulk = np.abs(basis.nulls[:, first:]) @ (1 + np.abs(plan.centre) / plan.scale)
    return bool((np.abs(shifts) > 1e-6 * bulk[:, None]).any())


def _f_test(f: float, numerator: int, denominator: int, robust: bool = False) -> FTest:
    from scipy.special import fdtrc

    return FTest(
        f=max(f, 0.0), df=(numerator, denominator), p=float(fdtrc(numerator, denominator, max(f, 0.0))), robust=robust
    )
