"""How the centres differ: each site's own fit, their meta-analysis, and the pooled fit without each."""

from typing import Any

import numpy as np

from silofit_common.job import Job
from silofit_common.maths.triangles import symmetric
from silofit_common.names import level_order, listing
from silofit_common.protocol.centres import Estimates, OwnEstimates, Without
from silofit_common.results.model import Heterogeneity
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Ask
from silofit_server.inference.linear import parameter_names
from silofit_server.inference.meta import meta_analysis
from silofit_server.session.method import Fit
from silofit_server.session.session import Session

MOST_STEPS, MOST_VALUES = 12, 200_000  # the second bounds one answer
_OBSTACLES = {
    "small": "it has too few rows for a fit of its own",
    "unsettled": "its own fit has no finite answer, as under separation",
    None: "its policy keeps its own figures back",
}


def by_site_requests(job: Job, fit: Fit) -> tuple[OwnEstimates, Without]:
    at: dict[str, Any] = {"plan": fit.plan, "weights": fit.weights, "loss": fit.loss}
    return OwnEstimates(**at, errors=job.errors), Without(**at, sites=("",), points=fit.weights[None])


def heterogeneity(session: Session, fit: Fit) -> dict[str, Heterogeneity]:
    session.federation.stage, names = Stage("the sites' own fits"), parameter_names(fit.plan)
    own, without = by_site_requests(session.job, fit)
    by_term: dict[str, dict[str, tuple[float, float]]] = {name: {} for name in names}
    passed: dict[str | None, list[str]] = {}
    answers: dict[str, Estimates] = session.federation.ask(own).clear
    for site, each in sorted(answers.items(), key=lambda item: level_order(item[0])):
        if (
            each.estimates is None
            or each.errors is None
            or not each.estimates.shape == each.errors.shape == (len(names),)
        ):
            passed.setdefault(each.obstacle, []).append(site)
            continue
        for name, estimate, error in zip(names, each.estimates.tolist(), each.errors.tolist(), strict=True):
            by_term[name] |= {site: (estimate, error)} if error > 0 else {}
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
    if lone := [name for name in names if name not in found]:
        session.note(f"Fewer than two sites can estimate {listing(lone)} alone, so there is no meta-analysis of it.")
    willing = [site for site in answers if site not in passed.get(None, ())]
    if session.federation.secure and len(answers) - len(willing) == 1 and willing:
        session.note(
            "No fit leaves a site out: with only one site keeping its figures back, those fits would show them."
        )
        return found
    size = max(MOST_VALUES // fit.plan.width**2, 1)
    for start in range(0, len(willing) * (len(answers) > 1), size):
        for site, estimates in _left_out(session.federation.ask, fit, without, willing[start : start + size]).items():
            for name in found.keys() & estimates.keys():
                found[name].without[site] = estimates[name]
    return found


def _left_out(ask: Ask, fit: Fit, request: Without, sites: list[str]) -> dict[str, dict[str, float]]:
    """Newton's method for all these fits at once, from the pooled one. A fit that does not settle is not given."""
    plan, points, found = fit.plan, dict.fromkeys(sites, fit.weights), {}
    to_data, names = plan.to_data_units(), parameter_names(plan)
    for _ in range(MOST_STEPS):
        total = ask(request.but(sites=tuple(points), points=np.array(list(points.values()))))
        for site, gradient, hessian in zip(list(points), total["gradients"], total["hessians"], strict=True):
            values, vectors = np.linalg.eigh(symmetric(hessian))
            known = values > 1e-11 * values[-1]
            move = -vectors[:, known] @ (gradient @ vectors[:, known] / values[known])
            points[site] = points[site] + move / max(
                1.0, 0.0 if fit.loss.quadratic else np.abs(move).max() / np.abs(fit.weights).max()
            )
            if fit.loss.quadratic or np.abs(move).max() < 1e-5 * np.abs(fit.weights).max():
                estimates = to_data @ points.pop(site) + plan.offset * (np.arange(len(names)) < plan.intercepts)
                sure = np.abs(to_data @ vectors[:, ~known]).sum(axis=1) < 1e-7 * np.abs(to_data).sum(axis=1)
                found[site] = {name: float(estimates[index]) for index, name in enumerate(names) if sure[index]}
        if not points:
            break
    return found
