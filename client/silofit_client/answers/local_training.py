"""A site's round of training: E epochs of mini-batches from the server's weights."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, with_gradient
from silofit_client.answers.training import hits, place_on_the_grid, residuals_below
from silofit_client.rows.matrix import Design
from silofit_client.site import Site
from silofit_client.training.descent import Descent, Trained, is_installed, train, train_in_blocks
from silofit_client.training.local_rule import train_by_rule
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.seeds import generator
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import CURVATURE_GRID, Effort, Train

LARGEST_STREAMED_BATCH = 512  # a block has at least this many rows


def _check_streamed(site: Site, request: Train) -> None:
    where = "on a table that is larger than the site's memory"
    if site.rule:
        raise FaultError("input", f"{where}, a --local rule cannot run")
    if not 0 < request.batch_size <= LARGEST_STREAMED_BATCH:
        reason = f"{where}, a batch may have {LARGEST_STREAMED_BATCH} rows"
        raise FaultError("input", f"{reason}. Lower --batch-size, or use --strategy fedsgd")


def _train_footprint(site: Site, request: Train) -> Footprint:
    def feasible() -> None:
        if site.rows(request.plan.selection).large:
            _check_streamed(site, request)

    in_batches = bool(request.batch_size) and not request.controls  # a control variate is a gradient over all the rows
    return with_gradient(site, request, in_batches, scale_is_known=not request.thresholds).but(
        feasible=feasible, by_own_strategy=request.by_own_strategy
    )


@answers(Train, _train_footprint)
def train_locally(site: Site, request: Train) -> Answer:
    design = site.design(request.plan)
    if not design.fits:
        _check_streamed(site, request)
    if request.sharing and not site.rule:
        raise FaultError("input", "the job has --local, and this site has no rule. Start it with --local FILE.py:NAME")
    trained: Trained = site.around_training(request, partial(_trained, site, design))
    rows = trained.rows
    sums = {
        "rows": rows,
        "loss": trained.loss,
        "below": residuals_below(site, request, _blocks(design)),
        "hits": hits(site, request, _blocks(design), request.loss.outcome.is_unordered),
        "coefficients": rows * trained.coefficients,
        "control": trained.control,
        "shared": rows * trained.shared if request.sharing else (),
        "steepness": rows * CURVATURE_GRID[place_on_the_grid(design.curvature(0))] if request.reach else (),
    }
    return Answer(sums, Effort(partial=trained.ran_out, metrics=trained.metrics))


def _blocks(design: Design) -> Iterable[Block]:
    return [design.whole] if design.fits else design.blocks()


def _trained(site: Site, design: Design, request: Train) -> Trained:
    loss = request.loss
    batch_size = min(request.batch_size or len(design), len(design))
    drift, control = _corrections(site, design, request)
    descent = Descent(
        loss=loss,
        step=_own_step(design, request, batch_size) if request.reach else request.step,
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
    total = sum(block.weigh(loss.value(block.y, block.eta(request.coefficients))).sum() for block in _blocks(design))
    if site.rule:
        weights, shared = train_by_rule(site, request, design.whole, descent_on(design.whole), epochs, random)
        return Trained(len(design), total, weights, control=control, shared=shared)
    backend = _backend(site, request)
    if design.fits:
        weights, ran_out = train(backend, design.whole, descent_on(design.whole), epochs, random, request.budget)
    else:
        pieces = ((block, descent_on(block)) for _ in range(epochs) for block in design.shuffled(random))
        weights, ran_out = train_in_blocks(backend, pieces, request.coefficients, random, request.budget)
    return Trained(len(design), total, weights, ran_out, control)


def _backend(site: Site, request: Train) -> str:
    if request.coefficients.ndim > 1:  # the other backends know one linear predictor
        return "numpy"
    if site.backend or not request.any_backend or is_installed(request.backend):
        return site.backend or request.backend
    return "numpy"


def _corrections(site: Site, design: Design, request: Train) -> tuple[Floats | None, Floats]:
    """Return what FedSVRG or SCAFFOLD adds to each step's gradient, and the change in SCAFFOLD's control variate."""
    controls = request.controls
    if controls is None:
        return request.pooled_gradient, np.zeros(0)

    def gradient_at(coefficients: Floats, loss: Loss) -> Floats:
        return np.asarray(sum(b.weigh(loss.gradient(b.y, b.eta(coefficients))) @ b.z for b in _blocks(design)))

    own = np.zeros_like(controls.pooled)
    if (row := controls.last.get(site.name)) is not None:
        point = controls.points[row]
        own = gradient_at(point[:-1].reshape(request.shape), request.loss.rescaled(float(point[-1]))) / len(design)
    return controls.pooled - own, gradient_at(request.coefficients, request.loss) - len(design) * own


def _own_step(design: Design, request: Train, batch_size: int) -> float:
    """Return the step with which the site travels the round's reach, or its largest safe one if that is less."""
    assert request.reach
    safe = 1 / (max(_curvature(design, request, batch_size), 1e-300) / request.step + request.mu)
    return min(safe, request.reach * request.step * batch_size / (request.epochs * len(design)))


def _curvature(design: Design, request: Train, batch_size: int) -> float:
    """Return it in units of 1/step. A family's depends on the fit, so it is taken where the round starts."""
    if not request.loss.family:
        return design.curvature(batch_size)
    total = largest = 0.0
    for block in _blocks(design):
        each = np.maximum(request.loss.information(block.y, block.eta(request.coefficients)) * request.step, 0.5)
        total += each.sum()
        largest = max(largest, block.weigh(each * np.einsum("ij,ij->i", block.z, block.z)).max(initial=0.0))
    return float(design.curvature(0) * total / len(design) + largest / batch_size)
