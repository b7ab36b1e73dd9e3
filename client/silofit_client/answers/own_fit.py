"""A site's own fit of the pooled model's terms, and its part in the fits that leave one site out."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.evaluation import scores
from silofit_client.answers.exact import gram_of
from silofit_client.answers.glm import weighted_gram
from silofit_client.design.matrix import Block, Design, fold
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.losses.family import Family
from silofit_common.losses.loss import Loss
from silofit_common.maths.triangles import symmetric, upper_size
from silofit_common.protocol.centres import Estimates, OwnEstimates, Without
from silofit_common.protocol.evaluation import Sandwich

MOST_STEPS = 30
FEWEST_ROWS, FEWEST_PER_TERM = 10, 3


def _expansion(design: Design, loss: Loss, weights: Floats, expected: bool = False) -> dict[str, Any]:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(weights)
        curvature = loss.information if expected or not getattr(loss, "convex", True) else loss.curvature
        return {
            "loss": block.weigh(loss.value(block.y, eta)).sum(),
            "gradient": block.weigh(loss.gradient(block.y, eta)) @ block.z,
            "hessian": weighted_gram(block.z, block.weigh(curvature(block.y, eta))),
        }

    return fold(sums_of, design.blocks())


def _settled(design: Design, loss: Loss, weights: Floats, span: Floats) -> Floats | None:
    """Newton's method within the directions that the site's rows can tell. None if it finds no finite fit."""
    here, size = _expansion(design, loss, weights), np.abs(weights).max()
    for _ in range(MOST_STEPS):
        move = (
            -span @ np.linalg.lstsq(span.T @ symmetric(here["hessian"]) @ span, span.T @ here["gradient"], rcond=0.0)[0]
        )
        if loss.quadratic or np.abs(move).max() <= 1e-8 * size:
            return np.asarray(weights + move)
        for _halving in range(MOST_STEPS):
            if (there := _expansion(design, loss, weights + move))["loss"] <= here["loss"] * (1 + 1e-12):
                break
            move = move / 2
        else:
            return None
        weights, here = weights + move, there
    return None


@answers(OwnEstimates)
def own_estimates(site: Site, request: OwnEstimates) -> Answer:
    plan, loss, design = request.plan, request.loss, site.design(request.plan)
    values, vectors = np.linalg.eigh(gram_of(design.blocks())[:-1, :-1])
    span, unknown = vectors[:, (useful := values > 1e-11 * values[-1])], vectors[:, ~useful]
    rows, rank = len(design), span.shape[1]
    if rows < max(FEWEST_ROWS, FEWEST_PER_TERM * (rank - 1)):
        return Answer(clear=Estimates(obstacle="small"))
    if (weights := _settled(design, loss, request.weights, span)) is None:
        return Answer(clear=Estimates(obstacle="unsettled"))
    unit = loss.steepest if loss.quadratic else 1.0
    values, vectors = np.linalg.eigh(
        span.T @ symmetric(_expansion(design, loss, weights, True)["hessian"]) @ span / unit
    )
    root = span @ vectors / np.sqrt(values)
    sandwich = Sandwich(plan=plan, weights=weights, loss=loss, hat=root if request.errors == "hc3" else None)

    def sums_of(block: Block) -> dict[str, Any]:
        each, information = scores(sandwich, block), block.weigh(loss.information(block.y, block.eta(weights))) / unit
        return {"meat": (part := block.z @ root * each[:, None]).T @ part, "pearson": (each**2 / information).sum()}

    sums = fold(sums_of, design.blocks())
    if request.errors != "classical":
        middle = sums["meat"] * (rows / (rows - rank) if request.errors == "hc1" else 1.0)
    else:
        known = isinstance(loss, Family) and loss.known_dispersion
        middle = np.eye(rank) * (1 / plan.mean_weight if known else sums["pearson"] / (rows - rank))
    to_data = plan.to_data_units()
    errors = np.sqrt(np.abs(np.diag(to_data @ root @ middle @ root.T @ to_data.T)))
    errors[np.abs(to_data @ unknown).sum(axis=1) > 1e-7 * np.abs(to_data).sum(axis=1)] = 0.0
    estimates = to_data @ weights + plan.offset * (np.arange(len(to_data)) < plan.intercepts)
    return Answer(clear=Estimates(estimates=estimates * (errors > 0), errors=errors))


@answers(Without)
def without(site: Site, request: Without) -> Answer:
    width, design = request.plan.width, site.design(request.plan)
    nothing = {"gradient": np.zeros(width), "hessian": np.zeros(upper_size(width))}
    each = [
        nothing if name == site.name else _expansion(design, request.loss, point)
        for name, point in zip(request.sites, request.points, strict=True)
    ]
    return Answer({"gradients": [sums["gradient"] for sums in each], "hessians": [sums["hessian"] for sums in each]})
