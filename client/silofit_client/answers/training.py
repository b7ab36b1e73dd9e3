"""Answers of the round-based strategies."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.design.matrix import Block, fold
from silofit_client.site import Site
from silofit_client.training.descent import Descent, train
from silofit_common.arrays import Floats
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.training import CURVATURE_GRID, Curvature, Effort, Measure, MeasuringRequest, Train
from silofit_common.seeds import generator


@answers(Curvature)
def curvature(site: Site, request: Curvature) -> Answer:
    """The top eigenvalue of Z'Z/n, plus what the largest row adds to a mini-batch."""
    design = site.design(request.plan)
    bound = np.linalg.eigvalsh(sum(block.z.T @ block.z for block in design.blocks()) / np.float64(len(design)))[-1]
    if 0 < request.batch_size < len(design):
        bound += max(np.einsum("ij,ij->i", block.z, block.z).max() for block in design.blocks()) / request.batch_size
    marks = np.zeros(len(CURVATURE_GRID))
    marks[min(int(np.searchsorted(CURVATURE_GRID, bound * (1 - 1e-9))), len(marks) - 1)] = 1
    return Answer({"marks": marks})


def _loss_sums(request: MeasuringRequest, y: Floats, eta: Floats) -> dict[str, Any]:
    below = np.searchsorted(np.sort(np.abs(eta - y)), request.thresholds) if request.thresholds else ()
    return {"rows": len(y), "loss": request.loss.value(y, eta).sum(), "below": below}


@answers(Measure)
def measure(site: Site, request: Measure) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.z @ request.weights
        return _loss_sums(request, block.y, eta) | {
            "gradient": request.loss.gradient(block.y, eta) @ block.z if request.gradient else (),
            "curvature": request.loss.curvature(block.y, eta).sum() if request.curvature else (),
        }

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(Train)
def train_locally(site: Site, request: Train) -> Answer:
    rows = site.design(request.plan).whole
    eta = rows.z @ request.weights
    descent = Descent(
        loss=request.loss,
        step=request.step,
        batch_size=min(request.batch_size or len(rows), len(rows)),
        penalty=Penalty.none(request.plan.width) if request.penalty is None else Penalty(*request.penalty),
        anchor=request.weights,
        mu=request.mu,
        baseline=None if request.pooled_gradient is None else request.loss.gradient(rows.y, eta),
        drift=request.pooled_gradient,
        device=site.device,
    )
    random = generator(request.plan.selection.seed, "train", site.name, request.round)
    epochs = request.stragglers.get(site.name, request.epochs)
    weights, partial = train(site.backend or request.backend, rows, descent, epochs, random, request.budget)
    return Answer(_loss_sums(request, rows.y, eta) | {"weights": len(rows) * weights}, Effort(partial=partial))
