"""A site's own fit of the pooled model's terms, and its part in the fits that leave one site out."""

from itertools import chain

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.evaluation import scores_of
from silofit_client.answers.exact import expansion_at, expansion_to_send, gram_of
from silofit_client.answers.footprint import Footprint, at_a_fit, over_the_rows, with_products
from silofit_client.rows.matrix import Design
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.design.blur import variance_factor
from silofit_common.likelihoods.likelihood import profile_matrix, with_identity
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.newton import Expansion, Newton
from silofit_common.maths.triangles import upper, upper_size
from silofit_common.statistics.centres import LeaveOneSiteOut, OwnCoefficients, OwnEstimates
from silofit_common.statistics.evaluation import Sandwich
from silofit_common.statistics.request import FaultError

FEWEST_ROWS = 10
FEWEST_PER_TERM = 3


def _check_loss(loss: Loss) -> None:
    if not (loss.quadratic or loss.is_a_likelihood):
        raise FaultError("input", "a site's own fit is for squared error or a family")


def _own_parameters(design: Design, request: OwnEstimates, span: Floats) -> Floats | None:
    """Search from the pooled fit, in the directions that the site's rows can tell. Return None if it is not finite."""
    likelihood = request.likelihood
    start = span.T @ request.parameters
    fixed = request.parameters - span @ start

    def expand(point: Floats) -> Expansion | None:
        found = expansion_at(design, likelihood, fixed + span @ point)
        if not np.isfinite(found.value):
            return None
        return Expansion(found.value, span.T @ found.gradient, span.T @ found.hessian @ span)

    found = Newton(
        expand=expand,
        unit=float(np.abs(request.parameters).max()) or 1.0,
        exact_hessian=request.loss.convex,
        convex=likelihood.convex,
        log_likelihood=request.loss.known_dispersion,
        may_be_unbounded=True,
    ).minimise(start)
    if found is None:
        return None
    if found.unbounded and found.unbounded.runs_off(span[: request.plan.width]).any():
        return None
    return np.asarray(fixed + span @ found.point)


def _covariance(design: Design, request: OwnEstimates, parameters: Floats, span: Floats) -> Floats:
    """Return the coefficients' covariance. `span` holds the directions among them that the site's rows can tell."""
    likelihood = request.likelihood
    loss = likelihood.loss_at(parameters)
    width = request.plan.width
    rows = len(design)
    rank = span.shape[1]
    unit = loss.steepest if loss.quadratic else 1.0
    information = expansion_at(design, likelihood, parameters, expected=True).hessian / unit
    profile = profile_matrix(information, width)
    values, vectors = np.linalg.eigh(span.T @ profile @ information @ profile.T @ span)
    root = span @ vectors / np.sqrt(values)

    if request.errors != "classical":
        hat = root if request.errors == "hc3" else None
        sandwich = Sandwich(plan=request.plan, likelihood=likelihood, parameters=parameters, hat=hat)
        scores = (scores_of(sandwich, block) @ profile.T @ root for block in design.blocks())
        middle = sum(each.T @ each for each in scores) * (rows / (rows - rank) if request.errors == "hc1" else 1.0)
        return np.asarray(root @ middle @ root.T)
    root = root * variance_factor(request.plan.selection) ** 0.5
    if loss.known_dispersion:
        return np.asarray(root @ root.T / request.plan.mean_weight)

    def pearson(block: Block) -> float:
        eta = block.eta(parameters[:width])
        return float(block.weigh(loss.gradient(block.y, eta) ** 2 / loss.information(block.y, eta)).sum()) / unit

    return np.asarray(root @ root.T * sum(map(pearson, design.blocks())) / (rows - rank))


@answers(OwnEstimates, over_the_rows)
def own_estimates(site: Site, request: OwnEstimates) -> Answer:
    _check_loss(request.loss)
    plan = request.plan
    design = site.design(plan)
    has_events = request.loss.outcome.has_events
    if (
        has_events
        and len(design) >= FEWEST_ROWS
        and not any(part.target(part.train).any() for part in design.rows.parts())
    ):
        return Answer(clear=OwnCoefficients(obstacle="no events"))
    if request.likelihood.compares_within_sites:
        told = expansion_at(design, request.likelihood, request.parameters).hessian
    else:
        told = gram_of(design.blocks())[:-1, :-1]
    values, vectors = np.linalg.eigh(told)
    useful = values > max(1e-11 * values[-1], 0.0)
    span = vectors[:, useful]
    if not useful.any() or len(design) < max(FEWEST_ROWS, FEWEST_PER_TERM * (span.shape[1] - 1)):
        return Answer(clear=OwnCoefficients(obstacle="small"))
    parameters = _own_parameters(design, request, with_identity(span, len(request.likelihood.extra)))
    if parameters is None:
        return Answer(clear=OwnCoefficients(obstacle="unsettled"))

    to_data = plan.to_data_units()
    errors = np.sqrt(np.abs(np.diag(to_data @ _covariance(design, request, parameters, span) @ to_data.T)))
    unknown = np.abs(to_data @ vectors[:, ~useful]).sum(axis=1) > 1e-7 * np.abs(to_data).sum(axis=1)
    errors[unknown] = 0.0
    estimates = plan.in_data_units(parameters[: plan.width])
    return Answer(clear=OwnCoefficients(estimates=estimates * (errors > 0), errors=errors))


def _leaving_out_footprint(site: Site, request: LeaveOneSiteOut) -> Footprint:
    weightings = [at_a_fit(site, request.but(parameters=point)).weightings for point in request.points]
    footprint = over_the_rows(site, request).weighted_by(*chain(*weightings))
    if not request.loss.quadratic:
        footprint = with_products(footprint)
    if site.name in request.sites:
        return footprint.seen_alone("all", "the fit without this site would show its own sums")
    return footprint


@answers(LeaveOneSiteOut, _leaving_out_footprint)
def leave_one_site_out(site: Site, request: LeaveOneSiteOut) -> Answer:
    _check_loss(request.loss)
    gradients = np.zeros((len(request.sites), request.count))
    hessians = np.zeros((len(request.sites), upper_size(request.count)))
    for place, (name, point) in enumerate(zip(request.sites, request.points, strict=True)):
        if name != site.name:
            found = expansion_to_send(site, request, point)
            gradients[place] = found.gradient
            hessians[place] = upper(found.hessian)
    return Answer({"gradients": gradients, "hessians": hessians})
