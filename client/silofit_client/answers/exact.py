"""Answers of the exact strategy."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.design.matrix import Block, fold, gram_with
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.maths.triangles import upper
from silofit_common.protocol.request import FaultError
from silofit_common.protocol.training import Fold, Gram, Newton, Trials


def gram_of(blocks: Iterable[Block]) -> Floats:
    """[Z y]'[Z y]"""

    def sums_of(block: Block) -> dict[str, Any]:
        y = block.y if block.offset is None else block.y - block.offset
        return {"zz": gram_with(block.z, block.w), "yz": block.weigh(y) @ block.z, "yy": block.weigh(y) @ y}

    total = fold(sums_of, blocks)
    return np.block([[total["zz"], total["yz"][:, None]], [total["yz"], total["yy"]]])


@answers(Gram)
def gram(site: Site, request: Gram) -> Answer:
    design, count = site.design(request.plan), request.folds
    rows = design.rows
    if rows.selection.held_out and len(rows.with_known_levels(request.plan.levels, rows.train)) < len(rows.train):
        raise FaultError("input", "a held-out row has a level that training lacks. Merge levels, or try another --seed")
    folds = [Fold(folds=count, index=index, held_out=True) if count > 1 else None for index in range(count)]
    parts = [site.in_fold(request.plan, each) for each in folds]
    sums = {
        "rows": [len(design) if keep is None else keep.sum() for keep in parts],
        "gram": [
            upper(gram_of(b if request.weighted else replace(b, w=None) for b in design.blocks(keep, as_built=True)))
            for keep in parts
        ],
    }
    return Answer(sums)


@answers(Newton)
def newton(site: Site, request: Newton) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.weights)
        return {
            "rows": len(block),
            "gradient": block.weigh(request.loss.gradient(block.y, eta)) @ block.z,
            "hessian": upper((block.z.T * block.weigh(request.loss.curvature(block.y, eta))) @ block.z),
        }

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(Trials)
def trials(site: Site, request: Trials) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        y, eta, change = block.y, block.eta(request.weights), block.z @ request.direction
        if request.loss.of_residual:  # then a tiny step is not lost in the rounding of a large η
            y, eta = np.zeros(1), eta - y
        return {"losses": [block.weigh(request.loss.value(y, eta + step * change)).sum() for step in request.steps]}

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))
