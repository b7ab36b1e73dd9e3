"""Answers of the exact strategy."""

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.design import Design
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats
from silofit_common.protocol.request import upper
from silofit_common.protocol.training import Fold, Gram, Newton, Trials


def gram_of(design: Design, keep: Flags | None = None) -> Floats:
    """[Z y]'[Z y]"""
    width = design.z.shape[1]
    total = np.zeros((width + 1, width + 1))
    for block in design.blocks(keep):
        total[:width, :width] += block.z.T @ block.z
        total[:width, width] += block.y @ block.z
        total[width, width] += block.y @ block.y
    total[width, :width] = total[:width, width]
    return total


def gram(site: Site, request: Gram) -> Answer:
    design, count = site.design(request.plan), request.folds
    folds = [Fold(folds=count, index=index, held_out=True) if count > 1 else None for index in range(count)]
    parts = [site.in_fold(request.plan, fold) for fold in folds]
    sums = {
        "rows": [len(design) if keep is None else keep.sum() for keep in parts],
        "gram": [upper(gram_of(design, keep)) for keep in parts],
    }
    return Answer(sums)


def newton(site: Site, request: Newton) -> Answer:
    site.policy.check_full_batch_mae()
    width = request.plan.width
    rows, gradient, hessian = 0, np.zeros(width), np.zeros((width, width))
    for block in site.design(request.plan).blocks(site.in_fold(request.plan, request.fold)):
        residuals = block.residuals(request.weights)
        sizes = np.hypot(residuals, request.smoothing)
        rows += len(block)
        gradient += residuals / sizes @ block.z
        hessian += (block.z.T * ((request.smoothing / sizes) ** 2 / sizes)) @ block.z
    sums = {"rows": rows, "gradient": gradient, "hessian": upper(hessian)}
    return Answer(sums)


def trials(site: Site, request: Trials) -> Answer:
    site.policy.check_full_batch_mae()
    design, keep = site.design(request.plan), site.in_fold(request.plan, request.fold)
    chosen = slice(None) if keep is None else keep
    residuals, change = design.residuals(request.weights)[chosen], (design.z @ request.direction)[chosen]
    losses = [np.hypot(residuals + step * change, request.smoothing).sum() for step in request.steps]
    return Answer({"losses": losses})
