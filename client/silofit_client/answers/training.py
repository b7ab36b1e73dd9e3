"""Answers of the round-based strategies."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.site import Site
from silofit_client.training.descent import Descent, train
from silofit_common.arrays import Floats
from silofit_common.maths.losses import LOSSES
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.training import CURVATURE_GRID, Curvature, Effort, LossRequest, Measure, Train
from silofit_common.seeds import generator


def curvature(site: Site, request: Curvature) -> Answer:
    """The top eigenvalue of Z'Z/n, plus what the largest row adds to a mini-batch."""
    z = site.design(request.plan).z
    bound = np.linalg.eigvalsh(z.T @ z / len(z))[-1]
    if 0 < request.batch_size < len(z):
        bound += np.einsum("ij,ij->i", z, z).max() / request.batch_size
    marks = np.zeros(len(CURVATURE_GRID))
    marks[min(int(np.searchsorted(CURVATURE_GRID, bound * (1 - 1e-9))), len(marks) - 1)] = 1
    return Answer({"marks": marks})


def _loss_sums(request: LossRequest, residuals: Floats) -> dict[str, Any]:
    below = np.searchsorted(np.sort(np.abs(residuals)), request.thresholds) if request.thresholds else ()
    return {"rows": len(residuals), "loss": LOSSES[request.loss].value(residuals, request.delta).sum(), "below": below}


def measure(site: Site, request: Measure) -> Answer:
    design, keep = site.design(request.plan), site.in_fold(request.plan, request.fold)
    residuals = design.residuals(request.weights)
    counted = residuals if keep is None else residuals[keep]
    gradient = np.zeros(0)
    if request.gradient:
        site.policy.check_full_gradient(request.loss, request.delta, counted)
        slopes = LOSSES[request.loss].derivative(residuals, request.delta)
        gradient = (slopes if keep is None else slopes * keep) @ design.z
    return Answer(_loss_sums(request, counted) | {"gradient": gradient})


def train_locally(site: Site, request: Train) -> Answer:
    design = site.design(request.plan)
    residuals = design.residuals(request.weights)
    batch_size = min(request.batch_size or len(design), len(design))
    if batch_size == len(design):
        site.policy.check_full_gradient(request.loss, request.delta, residuals)
    corrected = request.pooled_gradient is not None
    descent = Descent(
        request.loss,
        request.delta,
        request.step,
        batch_size,
        Penalty.none(request.plan.width) if request.penalty is None else Penalty(*request.penalty),
        anchor=request.weights,
        mu=request.mu,
        baseline=LOSSES[request.loss].derivative(residuals, request.delta) if corrected else None,
        drift=request.pooled_gradient,
        device=site.device,
    )
    random = generator(request.plan.selection.seed, "train", site.name, request.round)
    epochs = request.stragglers.get(site.name, request.epochs)
    weights, partial = train(site.backend or request.backend, design, descent, epochs, random, request.budget)
    sums = _loss_sums(request, residuals) | {"weights": len(design) * weights}
    return Answer(sums, Effort(partial=partial))
