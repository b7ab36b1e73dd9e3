"""What training by rounds measures at a site, beside the training itself."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import (
    Footprint,
    at_a_fit,
    fit_weighting,
    over_the_rows,
    row_weights,
    with_gradient,
    with_held_out_rows,
)
from silofit_client.answers.roughening import RARE_SD, in_rough_parts, seed_at
from silofit_client.rows.blurring import weights_near_one
from silofit_client.rows.matrix import Design, added_up, held_out_blocks
from silofit_client.rules.inputs import People
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.maths.triangles import upper
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import (
    CURVATURE_GRID,
    Curvature,
    Hessian,
    Measure,
    MeasureHeldOut,
    Train,
)


@answers(Curvature, over_the_rows)
def curvature(site: Site, request: Curvature) -> Answer:
    marks = np.zeros(len(CURVATURE_GRID))
    marks[place_on_the_grid(site.design(request.plan).curvature(request.batch_size))] = 1
    return Answer({"marks": marks})


def place_on_the_grid(curvature: float) -> int:
    return min(int(np.searchsorted(CURVATURE_GRID, curvature * (1 - 1e-9))), len(CURVATURE_GRID) - 1)


def _curvatures(request: Hessian, block: Block) -> Floats:
    return np.asarray(request.loss.broad_curvature(block.y, block.eta(request.coefficients)))


def _hessian_footprint(site: Site, request: Hessian) -> Footprint:
    def weights(block: Block) -> Floats:
        return block.weigh(_curvatures(request, block))

    def shortfalls(block: Block) -> Floats:
        """Return what the sum lacks beside the plain Gram matrix."""
        return block.weigh(1 - _curvatures(request, block))

    weightings = [fit_weighting(row_weights(site, request.plan, weights))]
    if request.loss.is_squared_near_zero:
        lacking = row_weights(site, request.plan, shortfalls)
        weightings.append(Weighting("the large residuals", "Give a smaller --delta", lacking))
    return over_the_rows(site, request).weighted_by(*weightings)


@answers(Hessian, _hessian_footprint)
def hessian(site: Site, request: Hessian) -> Answer:
    if not request.loss.curvature_varies:
        raise FaultError("input", f"it sends no weighted Gram matrix for {request.loss.title}")

    def sums_of(block: Block) -> dict[str, Any]:
        return {"hessian": upper(request.loss.broad_hessian(block, request.coefficients))}

    def rough_for(purpose: str) -> Design:
        seed = seed_at(site, request.plan, request.coefficients, purpose)
        return replace(design, rows=design.rows.reweighted(lambda part: weights_near_one(part, seed, RARE_SD)))

    design = site.design(request.plan)
    if site.suppression.is_in_force:  # it only sets the steps, so it can be rough whether or not anybody is rare
        return Answer({"hessian": upper(in_rough_parts(request.loss, request.coefficients, rough_for))})
    return Answer(added_up(sums_of, design.blocks(as_built=True)))


def residuals_below(site: Site, request: Measure | Train, blocks: Iterable[Block]) -> Ints:
    sizes = (
        People.with_values(block.person, np.abs(block.residuals(request.coefficients)), blur=block.blur)
        for block in blocks
    )
    return site.suppression.count_below(sizes, request.thresholds)


def hits(site: Site, request: Measure | Train, blocks: Iterable[Block], is_asked: bool) -> Ints:
    """Count the rows whose class is the likeliest. Under the guards that is right to within a few people."""
    misjudgements = (
        People.with_values(
            each.person, request.loss.misjudgement(each.y, each.eta(request.coefficients)), blur=each.blur
        )
        for each in blocks
    )
    return site.suppression.count_below(misjudgements, (0.0,) * is_asked)


def _measure_footprint(site: Site, request: Measure) -> Footprint:
    if not request.gradient:
        return at_a_fit(site, request)
    return with_gradient(site, request, scale_is_known=not request.thresholds)


@answers(Measure, _measure_footprint)
def measure(site: Site, request: Measure) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.coefficients)
        return {
            "rows": len(block),
            "loss": block.weigh(request.loss.value(block.y, eta)).sum(),
            "gradient": block.totals_with(request.loss.gradient(block.y, eta)) if request.gradient else (),
            "curvature": block.weigh(request.loss.curvature(block.y, eta)).sum() if request.curvature else (),
        }

    design = site.design(request.plan)
    keep = site.in_fold(request.plan, request.fold)
    blocks = partial(design.blocks, keep, as_built=design.has_codes)
    counts = {
        "below": residuals_below(site, request, blocks()),
        "hits": hits(site, request, blocks(), request.loss.outcome.is_unordered),
    }
    return Answer(added_up(sums_of, blocks()) | counts)


def _held_out_footprint(site: Site, request: MeasureHeldOut) -> Footprint:
    return _measure_footprint(site, request).but(optional=with_held_out_rows(site, request).optional)


@answers(MeasureHeldOut, _held_out_footprint)
def measure_held_out(site: Site, request: MeasureHeldOut) -> Answer:
    loss = request.loss

    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.coefficients)
        return {
            "test_rows": block.counts.sum(),
            "test_loss": block.blurred(loss.value(block.y, eta)).sum(),
            "test_squares": () if request.has_classes else block.blurred((loss.link.to_mean(eta) - block.y) ** 2).sum(),
        }

    blocks = partial(held_out_blocks, site.rows(request.plan.selection), request.plan, site.name, request.held_out)
    counted = {"test_hits": hits(site, request, blocks(), request.has_classes)}
    return Answer({**measure(site, request).sums, **added_up(sums_of, blocks()), **counted})
