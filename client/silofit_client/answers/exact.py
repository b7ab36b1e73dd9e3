"""Answers of the exact strategy."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import (
    Footprint,
    fit_weighting,
    over_own_columns,
    over_the_rows,
    predictors,
    with_gradient,
)
from silofit_client.rows.matrix import Design, added_up
from silofit_client.rules.inputs import People
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.maths.newton import Expansion
from silofit_common.maths.triangles import upper
from silofit_common.statistics.fitting import Expand, Gram, Trials
from silofit_common.statistics.request import FaultError
from silofit_common.statistics.training import Fold


def gram_of(blocks: Iterable[Block]) -> Floats:
    """[Z y]'[Z y]"""

    def sums_of(block: Block) -> dict[str, Any]:
        y = block.y if block.offset is None else block.y - block.offset
        return {"zz": gram_with(block.z, block.row_weights), "yz": block.weigh(y) @ block.z, "yy": block.weigh(y) @ y}

    total = added_up(sums_of, blocks)
    return np.block([[total["zz"], total["yz"][:, None]], [total["yz"], total["yy"]]])


@answers(Gram, over_own_columns)
def gram(site: Site, request: Gram) -> Answer:
    design = site.design(request.plan)
    count = request.folds
    rows = design.rows
    if rows.selection.is_held_out and len(rows.with_known_levels(request.plan.levels, rows.train)) < len(rows.train):
        raise FaultError("input", "a held-out row has a level that training lacks. Merge levels, or try another --seed")

    def over(keep: Flags | None) -> Floats:
        blocks = design.piece_by_piece() if design.is_timed and keep is None else design.blocks(keep, as_built=True)
        return upper(gram_of(block if request.weighted else replace(block, row_weights=None) for block in blocks))

    folds = [Fold(folds=count, index=index, held_out=True) if count > 1 else None for index in range(count)]
    parts = [site.in_fold(request.plan, each) for each in folds]
    sizes = [len(design) if keep is None else keep.sum() for keep in parts]
    return Answer({"rows": sizes, "gram": list(map(over, parts))})


def total_expansion(expand: Callable[[Block], Expansion], blocks: Iterable[Block]) -> Expansion:
    return Expansion(**added_up(lambda block: vars(expand(block)) | {"rows": len(block)}, blocks))


def expansion_at(
    design: Design, likelihood: Likelihood, parameters: Floats, expected: bool = False, keep: Flags | None = None
) -> Expansion:
    expand = partial(likelihood.expand, parameters=parameters, expected=expected)
    total = total_expansion(expand, design.blocks_for(likelihood, parameters, keep))
    return replace(total, rows=len(design) if keep is None else int(keep.sum()))


def answer_with(total: Expansion) -> Answer:
    """If a fitted value is impossible, the answer says only that."""
    sums: dict[str, Any] = {
        "rows": total.rows,
        "loss": total.value,
        "gradient": total.gradient,
        "hessian": upper(total.hessian),
    }
    if all((np.abs(each) < 1e60).all() for each in sums.values()):
        return Answer(sums | {"outside": 0})
    return Answer({name: np.zeros_like(each) for name, each in sums.items()} | {"outside": 1})


def _expand_footprint(site: Site, request: Expand) -> Footprint:
    loss = request.loss
    if not loss.is_a_likelihood:
        return with_gradient(site, request)

    def information() -> Iterator[People]:
        for block, eta in predictors(site, request):
            is_possible = np.isfinite(loss.value(block.y, block.eta(request.coefficients)))
            yield People(block.person, np.where(is_possible, block.weigh(loss.information(block.y, eta)), np.nan))

    return over_the_rows(site, request).weighted_by(fit_weighting(information, may_be_impossible=True))


@answers(Expand, _expand_footprint)
def expand(site: Site, request: Expand) -> Answer:
    keep = site.in_fold(request.plan, request.fold)
    return answer_with(expansion_at(site.design(request.plan), request.likelihood, request.parameters, keep=keep))


@answers(Trials, with_gradient)
def trials(site: Site, request: Trials) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        y = block.y
        eta = block.eta(request.coefficients)
        change = block.z @ request.direction
        if request.loss.of_residual:  # then a tiny step is not lost in the rounding of a large η
            y, eta = np.zeros(1), eta - y
        return {"losses": [block.weigh(request.loss.value(y, eta + step * change)).sum() for step in request.steps]}

    return Answer(added_up(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))
