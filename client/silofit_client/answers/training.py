"""Answers of the round-based strategies."""

from collections.abc import Iterable
from dataclasses import replace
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
)
from silofit_client.answers.roughening import RARE_SD, seed_at
from silofit_client.rows.blurring import weights_near_one
from silofit_client.rows.matrix import Design, added_up
from silofit_client.rules.inputs import People
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_client.training.descent import Descent, is_installed, train, train_in_blocks
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block, gram_with
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import upper
from silofit_common.seeds import generator
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import CURVATURE_GRID, Curvature, Effort, Hessian, Measure, Train

LARGEST_STREAMED_BATCH = 512  # a block has at least this many rows


@answers(Curvature, over_the_rows)
def curvature(site: Site, request: Curvature) -> Answer:
    bound = site.design(request.plan).curvature(request.batch_size)
    marks = np.zeros(len(CURVATURE_GRID))
    marks[min(int(np.searchsorted(CURVATURE_GRID, bound * (1 - 1e-9))), len(marks) - 1)] = 1
    return Answer({"marks": marks})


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
        return {"hessian": upper(gram_with(block.z, block.weigh(_curvatures(request, block))))}

    design = site.design(request.plan)
    if site.suppression.is_in_force:  # it only sets the steps, so it can be rough whether or not anybody is rare
        seed = seed_at(site, request.plan, request.coefficients, "steps")
        design = replace(design, rows=design.rows.reweighted(lambda part: weights_near_one(part, seed, RARE_SD)))
    return Answer(added_up(sums_of, design.blocks(as_built=True)))


def _residuals_below(site: Site, request: Measure | Train, blocks: Iterable[Block]) -> Ints:
    sizes = (
        People.with_values(block.person, np.abs(block.residuals(request.coefficients)), blur=block.blur)
        for block in blocks
    )
    return site.suppression.count_below(sizes, request.thresholds)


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
            "gradient": block.weigh(request.loss.gradient(block.y, eta)) @ block.z if request.gradient else (),
            "curvature": block.weigh(request.loss.curvature(block.y, eta)).sum() if request.curvature else (),
        }

    design = site.design(request.plan)
    keep = site.in_fold(request.plan, request.fold)
    return Answer(
        added_up(sums_of, design.blocks(keep, as_built=design.has_codes))
        | {"below": _residuals_below(site, request, design.blocks(keep, as_built=design.has_codes))}
    )


def check_streamed_batch(request: Train) -> None:
    if not 0 < request.batch_size <= LARGEST_STREAMED_BATCH:
        reason = f"on a table that is larger than the site's memory, a batch may have {LARGEST_STREAMED_BATCH} rows"
        raise FaultError("input", f"{reason}. Lower --batch-size, or use --strategy fedsgd")


def _train_footprint(site: Site, request: Train) -> Footprint:
    def feasible() -> None:
        if site.rows(request.plan.selection).large:
            check_streamed_batch(request)

    in_batches = bool(request.batch_size) and not request.controls  # a control variate is a gradient over all the rows
    return with_gradient(site, request, in_batches, scale_is_known=not request.thresholds).but(
        feasible=feasible, by_own_strategy=request.by_own_strategy
    )


@answers(Train, _train_footprint)
def train_locally(site: Site, request: Train) -> Answer:
    design = site.design(request.plan)
    loss = request.loss
    step = request.step
    rows = len(design)
    batch_size = min(request.batch_size or len(design), len(design))
    if not design.fits:
        check_streamed_batch(request)

    def blocks() -> Iterable[Block]:
        return [design.whole] if design.fits else design.blocks()

    def gradient_at(coefficients: Floats, at: Loss) -> Floats:
        return np.asarray(sum(b.weigh(at.gradient(b.y, b.eta(coefficients))) @ b.z for b in blocks()))

    if request.reach:
        safe = 1 / (max(_curvature(design, blocks(), request, batch_size), 1e-300) / step + request.mu)
        step = min(safe, request.reach * step * batch_size / (request.epochs * rows))
    drift = request.pooled_gradient
    control = np.zeros(0)
    if controls := request.controls:
        own = np.zeros_like(controls.pooled)
        if site.name in controls.last:
            point = controls.points[controls.last[site.name]]
            own = gradient_at(point[:-1], loss.rescaled(float(point[-1]))) / rows
        drift = controls.pooled - own
        control = gradient_at(request.coefficients, loss) - rows * own
    descent = Descent(
        loss=loss,
        step=step,
        batch_size=batch_size,
        penalty=Penalty.none(request.plan.width) if request.penalty is None else Penalty(*request.penalty),
        anchor=request.coefficients,
        mu=request.mu,
        drift=drift,
        device=site.device,
    )

    def descent_on(block: Block) -> Descent:
        own = descent.in_equal_batches(len(block)) if site.suppression.is_in_force and len(block) else descent
        if request.pooled_gradient is None:
            return own
        return replace(own, baseline=loss.gradient(block.y, block.eta(request.coefficients)))

    # A server that knew the order of the batches could solve the rounds for the rows.
    secret = [design.rows.secret_label] if site.suppression.is_in_force else []
    random = generator(request.plan.selection.seed, "train", site.name, request.round, *secret)
    epochs = min(request.stragglers.get(site.name, request.epochs), request.epochs)
    backend = site.backend or request.backend
    if request.any_backend and not site.backend and not is_installed(backend):
        backend = "numpy"
    if design.fits:
        coefficients, ran_out = train(backend, design.whole, descent_on(design.whole), epochs, random, request.budget)
    else:
        pieces = ((block, descent_on(block)) for _ in range(epochs) for block in design.shuffled(random))
        coefficients, ran_out = train_in_blocks(backend, pieces, request.coefficients, random, request.budget)
    sums = {
        "rows": rows,
        "loss": sum(block.weigh(loss.value(block.y, block.eta(request.coefficients))).sum() for block in blocks()),
        "below": _residuals_below(site, request, blocks()),
        "control": control,
    }
    return Answer(sums | {"coefficients": rows * coefficients}, Effort(partial=ran_out))


def _curvature(design: Design, blocks: Iterable[Block], request: Train, batch_size: int) -> float:
    """Return it in units of 1/step. A family's depends on the fit, so it is taken where the round starts."""
    if not request.loss.family:
        return design.curvature(batch_size)
    total = largest = 0.0
    for block in blocks:
        each = np.maximum(request.loss.information(block.y, block.eta(request.coefficients)) * request.step, 0.5)
        total += each.sum()
        largest = max(largest, block.weigh(each * np.einsum("ij,ij->i", block.z, block.z)).max(initial=0.0))
    return float(design.curvature(0) * total / len(design) + largest / batch_size)
