"""Answers of the round-based strategies."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.design.matrix import Block, fold
from silofit_client.site import Site
from silofit_client.training.descent import Descent, train
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.training import CURVATURE_GRID, Curvature, Effort, Measure, Train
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


@answers(Measure)
def measure(site: Site, request: Measure) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.z @ request.weights
        return {
            "rows": len(block),
            "loss": request.loss.value(block.y, eta).sum(),
            "gradient": request.loss.gradient(block.y, eta) @ block.z if request.gradient else (),
            "curvature": request.loss.curvature(block.y, eta).sum() if request.curvature else (),
        }

    design, keep = site.design(request.plan), site.in_fold(request.plan, request.fold)
    sizes = (np.abs(block.residuals(request.weights)) for block in design.blocks(keep))
    return Answer(fold(sums_of, design.blocks(keep)) | {"below": count_below(sizes, request.thresholds, request.least)})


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
    below = count_below([np.abs(eta - rows.y)], request.thresholds, request.least) if request.thresholds else ()
    sums = {"rows": len(rows), "loss": request.loss.value(rows.y, eta).sum(), "below": below}
    return Answer(sums | {"weights": len(rows) * weights}, Effort(partial=partial))
