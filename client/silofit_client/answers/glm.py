"""Answers for generalised linear models."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import answer_with, expansion_at, total_expansion
from silofit_client.answers.footprint import (
    Footprint,
    at_a_fit,
    fit_weighting,
    over_the_rows,
    row_weights,
)
from silofit_client.rows.matrix import added_up
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.likelihoods.loss import Family, Loss
from silofit_common.maths.newton import Expansion
from silofit_common.maths.triangles import upper
from silofit_common.statistics.evaluation import DevianceTotals, Information
from silofit_common.statistics.fitting import FirstGuess
from silofit_common.statistics.request import FaultError


def _family(loss: Loss) -> Family:
    if not loss.family:
        raise FaultError("input", "this statistic is for a family, and not for that loss")
    return loss.family


def weighted_gram(z: Floats, row_weights: Floats) -> Floats:
    """Return the upper triangle, for weights that are not negative."""
    return upper(gram_with(z, row_weights))


def _guessed(request: FirstGuess, block: Block) -> tuple[Floats, Floats]:
    """Return the η around which each row is expanded, and its weight in the step."""
    loss = _family(request.loss)
    around = loss.link.to_eta(loss.guess(block.y, request.mean))
    return around, block.weigh(loss.information(block.y, around))


def _first_guess_footprint(site: Site, request: FirstGuess) -> Footprint:
    weights = row_weights(site, request.plan, lambda block: _guessed(request, block)[1])
    return over_the_rows(site, request).weighted_by(fit_weighting(weights, may_be_impossible=True))


@answers(FirstGuess, _first_guess_footprint)
def first_guess(site: Site, request: FirstGuess) -> Answer:
    def expand(block: Block) -> Expansion:
        around, row_weights = _guessed(request, block)
        slopes = block.weigh(request.loss.gradient(block.y, around))
        return Expansion(
            value=block.weigh(request.loss.value(block.y, around)).sum(),
            gradient=(slopes + row_weights * (block.eta(request.coefficients) - around)) @ block.z,
            hessian=gram_with(block.z, row_weights),
        )

    return answer_with(total_expansion(expand, site.design(request.plan).blocks(as_built=True)))


@answers(Information, at_a_fit)
def information(site: Site, request: Information) -> Answer:
    total = expansion_at(site.design(request.plan), request.likelihood, request.parameters, expected=True)
    return Answer({"information": upper(total.hessian)})


@answers(DevianceTotals, at_a_fit)
def deviance_totals(site: Site, request: DevianceTotals) -> Answer:
    loss = _family(request.loss)

    def sums_of(block: Block) -> dict[str, Any]:
        y = block.y
        row_weights = block.weigh(np.full(len(block), request.plan.mean_weight))
        mean = loss.link.to_mean(block.eta(request.coefficients))
        return {
            "pearson": row_weights @ ((y - mean) ** 2 / np.maximum(loss.variance(mean)[0], 1e-300)),
            "null": row_weights @ loss.value(y, np.full(len(y), loss.start(request.mean))),
            "saturated": loss.saturated(y, row_weights).sum(),
            "impure": loss.known_dispersion and bool((y % 1).any()),
        }

    sums = added_up(sums_of, site.design(request.plan).blocks(as_built=True))
    return Answer(sums | {"impure": bool(sums["impure"])})
