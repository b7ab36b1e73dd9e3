"""How far a fit by rounds is from the optimum, and whether one site stands apart."""

from collections.abc import Mapping

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import RunError
from silofit_common.maths.quadratic import solve_quadratic
from silofit_common.maths.triangles import symmetric
from silofit_common.names import listing
from silofit_common.results.model import ModelFile
from silofit_common.results.sites import SiteRecord
from silofit_common.statistics.request import Sums
from silofit_server.session.fit import Fit
from silofit_server.survey.survey import Survey

FAR_ERROR = 4.0  # times the median site's
FEWEST_ROWS = 10
FEW_CLUSTERS = 30


def standard_slopes(plan: Plan, coefficients: Floats, sd: Floats) -> Floats:
    """Each slope times its term's sd."""
    return plan.unrotated(coefficients)[plan.intercepts :] / plan.scale * sd


def distance_from_optimum(survey: Survey, fit: Fit, sums: Sums) -> float | None:
    """The length of one Newton step, which for squared error ends at the optimum, as a share of the slopes' length."""
    if (
        fit.penalty is None
        or "gradient" not in sums
        or sums["gradient_rows"] != survey.rows
        or not sums["total_curvature"]
    ):
        return None
    if "information" in sums:
        hessian = symmetric(sums["information"]) / survey.rows
    elif fit.hessian is not None and fit.loss.curvature_varies:
        hessian = symmetric(fit.hessian)
    else:
        hessian = symmetric(sums["gram"][0])[:-1, :-1] / survey.rows * (sums["total_curvature"] / survey.rows)
    hessian += np.diag(1e-10 * np.diag(hessian))  # along a dependence among the terms, the weights stay
    try:
        best = solve_quadratic(
            hessian, hessian @ fit.coefficients - sums["gradient"] / survey.rows, fit.penalty, fit.coefficients
        )
    except RunError:
        return None
    ours, theirs = (standard_slopes(fit.plan, each, survey.sd) for each in (fit.coefficients, best))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) if theirs.any() else None


def outlying_sites(sites: Mapping[str, SiteRecord]) -> str | None:
    errors = {name: site.metrics.rmse for name, site in sites.items() if site.metrics and site.rows >= FEWEST_ROWS}
    usual = float(np.median(list(errors.values()))) if len(errors) > 2 else 0.0
    if not usual or not (far := [name for name, error in errors.items() if error > FAR_ERROR * usual]):
        return None
    return (
        f"Warning: at {listing(map(repr, far), 5)}, the error is over {FAR_ERROR:g} times the median site's. If the "
        "data there are right, one model does not suit all the sites. --strategy exact --by-site shows how they differ."
    )


def doubt_about_clusters(model: ModelFile, survey: Survey, sums: Sums) -> str | None:
    if model.inference and (clusters := model.inference.clusters):
        few = (
            f"There are only {clusters} clusters, so the clustered errors are themselves uncertain, and may be too "
            "small."
        )
        return few if clusters < FEW_CLUSTERS else None
    used = {column for term in survey.plan.terms for column, _ in term.reads}
    varying = zip(survey.plan.selection.features, sums.get("varies", ()), strict=False)
    if not (fixed := [f"'{name}'" for name, sites in varying if not sites and name in used]):
        return None
    return (
        f"Warning: {listing(fixed)} is constant within each site, so its standard error is too small if the sites "
        "differ in other ways too. Give --cluster site."
    )
