"""Answers of the round-based strategies."""

from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.design.matrix import Block, Design, fold
from silofit_client.site import Site
from silofit_client.training.descent import Descent, train
from silofit_common.arrays import Floats
from silofit_common.losses.family import Family
from silofit_common.losses.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.training import CURVATURE_GRID, Controls, Curvature, Effort, Measure, Train
from silofit_common.seeds import generator


@answers(Curvature)
def curvature(site: Site, request: Curvature) -> Answer:
    bound = site.design(request.plan).curvature(request.batch_size)
    marks = np.zeros(len(CURVATURE_GRID))
    marks[min(int(np.searchsorted(CURVATURE_GRID, bound * (1 - 1e-9))), len(marks) - 1)] = 1
    return Answer({"marks": marks})


@answers(Measure)
def measure(site: Site, request: Measure) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.weights)
        return {
            "rows": len(block),
            "loss": block.weigh(request.loss.value(block.y, eta)).sum(),
            "gradient": block.weigh(request.loss.gradient(block.y, eta)) @ block.z if request.gradient else (),
            "curvature": block.weigh(request.loss.curvature(block.y, eta)).sum() if request.curvature else (),
        }

    design, keep = site.design(request.plan), site.in_fold(request.plan, request.fold)
    sizes = (np.abs(block.residuals(request.weights)) for block in design.blocks(keep))
    return Answer(fold(sums_of, design.blocks(keep)) | {"below": count_below(sizes, request.thresholds, request.least)})


@answers(Train)
def train_locally(site: Site, request: Train) -> Answer:
    design, loss = site.design(request.plan), request.loss
    rows, step = design.whole, request.step
    eta, batch_size = rows.eta(request.weights), min(request.batch_size or len(rows), len(rows))
    if request.reach:
        safe = 1 / (max(_curvature(design, loss, eta, batch_size, step), 1e-300) / step + request.mu)
        step = min(safe, request.reach * step * batch_size / (request.epochs * len(rows)))
    drift, control = request.pooled_gradient, np.zeros(0)
    if request.controls:
        own = _control_variate(rows, loss, request.controls, site.name)
        drift, control = (
            request.controls.pooled - own,
            rows.weigh(loss.gradient(rows.y, eta)) @ rows.z - len(rows) * own,
        )
    descent = Descent(
        loss=loss,
        step=step,
        batch_size=batch_size,
        penalty=Penalty.none(request.plan.width) if request.penalty is None else Penalty(*request.penalty),
        anchor=request.weights,
        mu=request.mu,
        baseline=None if request.pooled_gradient is None else loss.gradient(rows.y, eta),
        drift=drift,
        device=site.device,
    )
    random = generator(request.plan.selection.seed, "train", site.name, request.round)
    epochs = request.stragglers.get(site.name, request.epochs)
    weights, partial = train(site.backend or request.backend, rows, descent, epochs, random, request.budget)
    below = count_below([np.abs(eta - rows.y)], request.thresholds, request.least) if request.thresholds else ()
    sums = {"rows": len(rows), "loss": rows.weigh(loss.value(rows.y, eta)).sum(), "below": below, "control": control}
    return Answer(sums | {"weights": len(rows) * weights}, Effort(partial=partial))


def _curvature(design: Design, loss: Loss, eta: Floats, batch_size: int, step: float) -> float:
    """In units of 1/`step`. A family's curvature depends on the fit, so it is taken where the round starts."""
    if not isinstance(loss, Family):
        return design.curvature(batch_size)
    rows, each = design.whole, np.maximum(loss.information(design.whole.y, eta) * step, 0.5)
    largest = rows.weigh(each * np.einsum("ij,ij->i", rows.z, rows.z)).max()
    return float(design.curvature(0) * each.mean() + largest / batch_size)


def _control_variate(rows: Block, loss: Loss, controls: Controls, site: str) -> Floats:
    if site not in controls.last:
        return np.zeros_like(controls.pooled)
    *weights, scale = controls.points[controls.last[site]].tolist()
    return np.asarray(
        rows.weigh(loss.rescaled(scale).gradient(rows.y, rows.eta(np.array(weights)))) @ rows.z / len(rows)
    )
