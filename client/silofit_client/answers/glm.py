"""Answers for generalised linear models."""

from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.design.matrix import Block, fold, gram_with, held_out_blocks
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.losses.family import Family
from silofit_common.losses.loss import Loss
from silofit_common.maths.triangles import upper
from silofit_common.protocol.evaluation import Information, Likelihood, Ranks
from silofit_common.protocol.request import FaultError
from silofit_common.protocol.training import Irls


def _family(loss: Loss) -> Family:
    if not isinstance(loss, Family):
        raise FaultError("input", "this statistic is for a family, and not for that loss")
    return loss


def weighted_gram(z: Floats, weights: Floats) -> Floats:
    """The upper triangle. The weights are not negative."""
    return upper(gram_with(z, weights))


def working_weights(request: Irls, block: Block, eta: Floats) -> tuple[Floats, Floats]:
    """The η around which each row is expanded, and its weight in the step."""
    loss = _family(request.loss)
    if request.guess is None:
        return eta, block.weigh((loss.curvature if loss.convex else loss.information)(block.y, eta))
    around = loss.link.to_eta(loss.guess(block.y, request.guess))
    return around, block.weigh(loss.information(block.y, around))


@answers(Irls)
def irls(site: Site, request: Irls) -> Answer:
    loss = _family(request.loss)

    def sums_of(block: Block) -> dict[str, Any]:
        around, weights = working_weights(request, block, eta := block.eta(request.weights))
        return {
            "rows": len(block),
            "loss": block.weigh(loss.value(block.y, around)).sum(),
            "gradient": (block.weigh(loss.gradient(block.y, around)) + weights * (eta - around)) @ block.z,
            "hessian": weighted_gram(block.z, weights),
        }

    sums = fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold), as_built=True))
    if all((np.abs(each) < 1e60).all() for each in sums.values()):
        return Answer(sums | {"outside": 0})
    return Answer({name: np.zeros_like(each) for name, each in sums.items()} | {"outside": 1})


@answers(Information)
def information(site: Site, request: Information) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        weights = _family(request.loss).information(block.y, block.eta(request.weights))
        return {"information": weighted_gram(block.z, block.weigh(weights))}

    return Answer(fold(sums_of, site.design(request.plan).blocks(as_built=True)))


@answers(Likelihood)
def likelihood(site: Site, request: Likelihood) -> Answer:
    loss = _family(request.loss)

    def sums_of(block: Block) -> dict[str, Any]:
        y, weights = block.y, block.weigh(np.full(len(block), request.plan.mean_weight))
        mean = loss.link.to_mean(block.eta(request.weights))
        return {
            "pearson": weights @ ((y - mean) ** 2 / np.maximum(loss.variance(mean)[0], 1e-300)),
            "null": weights @ loss.value(y, np.full(len(y), loss.start(request.mean))),
            "saturated": loss.saturated(y, weights).sum(),
            "impure": loss.known_dispersion and bool((y % 1).any()),
        }

    sums = fold(sums_of, site.design(request.plan).blocks(as_built=True))
    return Answer(sums | {"impure": bool(sums["impure"])})


@answers(Ranks)
def ranks(site: Site, request: Ranks) -> Answer:
    plan, rows, counts = request.plan, site.rows(request.plan.selection), np.zeros((2, 2, len(request.thresholds)))
    sources = (
        partial(site.design(plan).blocks, as_built=True),
        partial(held_out_blocks, rows, plan, site.name, request.held_out),
    )
    for part, blocks in zip(counts, sources, strict=True):
        for outcome in (0, 1):
            fitted = (request.loss.link.to_mean(b.eta(request.weights)[b.y == outcome]) for b in blocks())
            part[outcome] = count_below(fitted, request.thresholds, request.least)
        part *= not any(0 < each < request.least for each in part.max(axis=1))
    return Answer({"ranks": counts})
