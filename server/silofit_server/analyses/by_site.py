"""How the centres differ: each site's own fit, their meta-analysis, and the pooled fit without each."""

from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.likelihoods.flexible import Flexible
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.maths.triangles import symmetric
from silofit_common.names import level_order, listing
from silofit_common.results.model import ModelFile
from silofit_common.results.sections import Heterogeneity
from silofit_common.spec.analyses import ExactRegression
from silofit_common.statistics.centres import LeaveOneSiteOut, OwnCoefficients, OwnEstimates
from silofit_common.statistics.performance import Horizon
from silofit_common.statistics.request import Request
from silofit_server.analyses.performance import performance_of, performance_requests
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

MOST_STEPS, MOST_VALUES = 12, 200_000  # the second bounds one answer
# Its parameters, and in the data's units the coefficients that it can tell
FitWithout = tuple[Floats, dict[str, float]]
_OBSTACLES = {
    "small": "it has too few rows for a fit of its own",
    "no events": "it has no events",
    "unsettled": "its own fit has no finite answer, as under separation",
    None: "it keeps its own figures back, by its policy or so that a small site stays hidden",
}


def _requests(analysis: ExactRegression, fit: Fit) -> tuple[OwnEstimates, LeaveOneSiteOut]:
    errors: Any = "classical" if analysis.errors in ("cluster", None) else analysis.errors
    own = OwnEstimates(**fit.at_likelihood, errors=errors)
    return own, LeaveOneSiteOut(**fit.at_likelihood, sites=("",), points=fit.parameters[None])


def by_site_requests(analysis: ExactRegression, fit: Fit) -> list[Request]:
    if not (analysis.by_site or analysis.leaves_sites_out):
        return []
    validation = performance_requests(fit.at_loss, _horizon(analysis)) if analysis.leaves_sites_out else []
    return [*_requests(analysis, fit), *validation]


def _horizon(analysis: ExactRegression) -> Horizon | None:
    """Return it for coefficients whose intercept holds the baseline at that time, if the model has one.

    Beside --exposure, the time is only that of the standardised risks.
    """
    log_hazard = None if analysis.model.likelihood.compares_within_sites else 0.0
    return Horizon(time=analysis.at, log_hazard=log_hazard) if analysis.at and not analysis.exposure else None


def _for_scoring(fit: Fit, parameters: Floats, time: float | None) -> tuple[float, ...]:
    """Return the coefficients, with the baseline at this time in the intercept."""
    coefficients = parameters[: fit.plan.width].copy()
    if time and isinstance(fit.likelihood, Flexible):
        coefficients[0] += fit.likelihood.baseline_at(time, parameters)
    return tuple(coefficients.tolist())


def add_site_by_site(analysis: ExactRegression, session: Session, survey: Survey, fit: Fit, model: ModelFile) -> None:
    """Add to the model what --by-site and --leave-site-out ask for."""
    if not (analysis.by_site or analysis.leaves_sites_out):
        return
    session.federation.stage = Stage("the sites' own fits")
    own, without = _requests(analysis, fit)
    answers: dict[str, OwnCoefficients] = session.federation.ask(own).clear
    willing = [site for site, each in answers.items() if each.estimates is not None or each.obstacle]
    l1, l2 = analysis.model.l1, analysis.model.l2
    rows_without = {site: survey.rows - survey.declared[site].rows for site in willing}
    penalties = {site: survey.penalty(fit.plan, l1 * rows, l2 * rows) for site, rows in rows_without.items()}
    fits = _fits_without(session, fit, without, penalties, len(answers))
    if analysis.by_site:
        model.heterogeneity = _heterogeneity(session, fit, answers)
        for site, (_, estimates) in fits.items():
            for name in model.heterogeneity.keys() & estimates.keys():
                model.heterogeneity[name].without[site] = estimates[name]
    if analysis.leaves_sites_out:
        # A coefficient that only the site itself can tell would be the pooled fit's, which has seen the site.
        needed = {name for name in model.terms if (model.standard_errors or {}).get(name)}
        whole = {
            site: _for_scoring(fit, point, analysis.at)
            for site, (point, known) in fits.items()
            if needed <= known.keys()
        }
        if not whole:
            session.note("No site could be left out, so there is no validation.")
            return
        centre = model.target_mean - fit.plan.target_centre
        model.performance = performance_of(
            session, fit.at_loss | {"own": whole}, centre, list(whole), _horizon(analysis)
        )


def _heterogeneity(session: Session, fit: Fit, answers: dict[str, OwnCoefficients]) -> dict[str, Heterogeneity]:
    names = fit.plan.coefficient_names
    by_term: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in names[fit.likelihood.has_baseline :]}
    passed: dict[str | None, list[str]] = {}
    for site, each in sorted(answers.items(), key=lambda item: level_order(item[0])):
        if (
            each.estimates is None
            or each.errors is None
            or not each.estimates.shape == each.errors.shape == (len(names),)
        ):
            passed.setdefault(each.obstacle, []).append(site)
            continue
        for name, estimate, error in zip(names, each.estimates.tolist(), each.errors.tolist(), strict=True):
            if error > 0 and name in by_term:
                by_term[name][site] = estimate, error
    for obstacle, sites in passed.items():
        session.note(f"The sites' own fits pass over {listing(map(repr, sites), 100)}: {_OBSTACLES[obstacle]}.")
    fitted = [site for site in answers if not any(site in each for each in passed.values())]
    for site in fitted:
        if lacking := [name for name, sites in by_term.items() if site not in sites and len(sites) > 1]:
            session.note(
                f"The rows of '{site}' alone give no estimate of {listing(lacking)}: it lacks a level, or a "
                "term is constant there."
            )
    found = {name: meta_analysis(sites) for name, sites in by_term.items() if len(sites) > 1}
    if lone := [name for name in by_term if name not in found]:
        session.note(f"Fewer than two sites can estimate {listing(lone)} alone, so there is no meta-analysis of it.")
    return found


def _fits_without(
    session: Session, fit: Fit, request: LeaveOneSiteOut, penalties: dict[str, Penalty], sites: int
) -> dict[str, FitWithout]:
    """Fit without each of the willing sites. `penalties` has, for each, that on the other sites' total loss."""
    willing = list(penalties)
    if session.federation.secure and sites - len(willing) == 1 and willing:
        session.note(
            "No fit leaves a site out: with only one site keeping its figures back, those fits would show them."
        )
        return {}
    found: dict[str, FitWithout] = {}
    size = max(MOST_VALUES // fit.plan.width**2, 1)
    for start in range(0, len(willing) if sites > 1 else 0, size):
        found |= _left_out(session.federation.ask, fit, request, willing[start : start + size], penalties)
    return found


def _left_out(
    ask: Ask, fit: Fit, request: LeaveOneSiteOut, sites: list[str], penalties: dict[str, Penalty]
) -> dict[str, FitWithout]:
    """Take Newton's steps from the pooled fit, for all these fits at once. One that does not settle is not given."""
    plan = fit.plan
    to_data = plan.to_data_units()
    size = np.abs(fit.parameters).max()
    points = dict.fromkeys(sites, fit.parameters)
    found = {}
    for _ in range(MOST_STEPS):
        total = ask(request.but(sites=tuple(points), points=np.array(list(points.values()))))
        for site, gradient, hessian in zip(list(points), total["gradients"], total["hessians"], strict=True):
            values, vectors = np.linalg.eigh(symmetric(hessian))
            known = values > 1e-11 * values[-1]
            move = -vectors[:, known] @ (gradient @ vectors[:, known] / values[known])
            if (penalty := penalties[site].extended(len(fit.extra))).active:
                curvature = vectors[:, known] * values[known] @ vectors[:, known].T
                move = (
                    solve_quadratic(curvature, curvature @ points[site] - gradient, penalty, points[site])
                    - points[site]
                )
            length = np.abs(move[: plan.width]).max()
            if not fit.loss.quadratic:
                move /= max(1.0, np.abs(move).max() / size)
            points[site] = points[site] + move
            if fit.loss.quadratic or length < 1e-5 * size:
                parameters = points.pop(site)
                estimates = plan.in_data_units(parameters[: plan.width]).tolist()
                unknown = to_data @ vectors[: plan.width, ~known]
                sure = np.abs(unknown).sum(axis=1) < 1e-7 * np.abs(to_data).sum(axis=1)
                named = zip(plan.coefficient_names, estimates, sure, strict=True)
                found[site] = parameters, {name: estimate for name, estimate, is_sure in named if is_sure}
        if not points:
            break
    return found


def meta_analysis(sites: dict[str, tuple[float, float]]) -> Heterogeneity:
    from scipy.optimize import minimize_scalar
    from scipy.special import chdtrc

    estimates, errors = np.array(list(sites.values())).T
    count = len(sites)
    precisions = errors**-2

    def pooled(tau2: float) -> tuple[float, Floats]:
        weights = 1 / (errors**2 + tau2)
        return float(weights @ estimates / weights.sum()), weights

    def criterion(tau: float) -> float:
        mean, weights = pooled(tau**2)
        return float(np.log(weights.sum()) - np.log(weights).sum() + weights @ (estimates - mean) ** 2)

    # The criterion may have several minima, so a grid finds the lowest before it is refined.
    grid = np.append(0.0, np.geomspace(errors.min() / 1e3, 2 * (np.ptp(estimates) + errors.min()), 100))
    best = int(np.argmin([criterion(each) for each in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(criterion, bounds=bounds, method="bounded", options={"xatol": 1e-10 * bounds[1]})
    tau2 = float(found.x) ** 2 if best else 0.0
    (mean, weights) = pooled(tau2)
    q = float(precisions @ (estimates - pooled(0.0)[0]) ** 2)
    typical = (count - 1) * precisions.sum() / (precisions.sum() ** 2 - precisions @ precisions)
    return Heterogeneity(
        estimate=mean,
        se=(weights @ (estimates - mean) ** 2 / (count - 1) / weights.sum()) ** 0.5,
        df=count - 1,
        tau2=tau2,
        q=q,
        q_p=float(chdtrc(count - 1, q)),
        i2=tau2 / (tau2 + typical),
        sites=sites,
    )
