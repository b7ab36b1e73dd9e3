"""Answers of the exact strategy: least squares, and the steps and closing sums of any likelihood."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import (
    Footprint,
    at_a_fit,
    fit_weighting,
    over_own_columns,
    over_the_rows,
    predictors,
    with_gradient,
    with_products,
)
from silofit_client.answers.roughening import in_rough_parts, roughened, seed_at, with_errors_of_a_step
from silofit_client.rows.matrix import Design, added_up
from silofit_client.rules.inputs import People
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.likelihoods.exchangeable import Exchangeable
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.loss import Family, Loss
from silofit_common.likelihoods.ordinal import ProportionalOdds
from silofit_common.maths.newton import Expansion
from silofit_common.maths.triangles import upper
from silofit_common.statistics.evaluation import DevianceTotals, Information
from silofit_common.statistics.fitting import (
    Expand,
    ExpandCorrelated,
    FirstGuess,
    Gram,
    LikelihoodRequest,
    OrdinalChecks,
    Trials,
)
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
        return upper(gram_of(block if request.weighted else replace(block, row_weights=block.blur) for block in blocks))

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


def expansion_to_send(site: Site, request: LikelihoodRequest, parameters: Floats, expected: bool = False) -> Expansion:
    """Return the expansion over the request's rows, with a roughened Hessian if somebody is rare."""
    keep = site.in_fold(request.plan, request.fold)
    found = expansion_at(site.design(request.plan), request.likelihood, parameters, expected, keep)
    by_size = isinstance(request, ExpandCorrelated)
    rough = roughened(site, request.plan, parameters, "information" if expected else "hessian", by_size=by_size)
    if rough is None:
        return found
    if request.loss.hessian_parts == 1:
        hessian = expansion_at(rough, request.likelihood, parameters, expected, keep).hessian
    else:
        coefficients = request.likelihood.split(parameters)[0]
        hessian = in_rough_parts(request.loss, coefficients, partial(roughened, site, request.plan, parameters))
    return replace(found, hessian=hessian, is_rough=True)


def answer_with(total: Expansion) -> Answer:
    """Answer with the totals, or only with the fact that a fitted value is impossible."""
    sums: dict[str, Any] = {
        "rows": total.rows,
        "loss": total.value,
        "gradient": total.gradient,
        "hessian": upper(total.hessian),
    }
    if all((np.abs(each) < 1e60).all() for each in sums.values()):
        return Answer(sums | {"outside": 0}, is_rough=total.is_rough)
    return Answer({name: np.zeros_like(each) for name, each in sums.items()} | {"outside": 1})


def _expand_footprint(site: Site, request: Expand) -> Footprint:
    loss = request.loss
    if not loss.is_a_likelihood:
        return with_products(with_gradient(site, request))

    def information() -> Iterator[People]:
        for block, eta in predictors(site, request):
            is_possible = np.isfinite(loss.value(block.y, block.eta(request.coefficients)))
            yield People(block.person, np.where(is_possible, block.weigh(loss.information(block.y, eta)), np.nan))

    return with_products(over_the_rows(site, request)).weighted_by(fit_weighting(information, may_be_impossible=True))


@answers(Expand, _expand_footprint)
def expand(site: Site, request: Expand) -> Answer:
    found = expansion_to_send(site, request, request.parameters)
    if found.is_rough and request.last_step is not None and np.isfinite(found.hessian).all():
        seed = seed_at(site, request.plan, request.parameters, "gradient")
        found = with_errors_of_a_step(found, request.last_step, seed)
    return answer_with(found)


@answers(ExpandCorrelated, _expand_footprint)
def expand_correlated(site: Site, request: ExpandCorrelated) -> Answer:
    """No standard error rests on this Hessian, so the answer does not say whether it is rough."""
    answer = expand(site, request)
    moments = cast(Exchangeable, request.likelihood).moments(site.design(request.plan).whole, request.parameters)
    return Answer(answer.sums | {"moments": np.zeros(3) if answer.sums["outside"] else moments})


@answers(OrdinalChecks, lambda site, request: with_products(at_a_fit(site, request)))
def ordinal_checks(site: Site, request: OrdinalChecks) -> Answer:
    """Each threshold's sums have rough factors of their own. One factor for all would cancel in their ratios."""
    likelihood = cast(ProportionalOdds, request.likelihood)

    def over(design: Design) -> dict[str, Any]:
        def sums_of(block: Block) -> dict[str, Any]:
            scores, informations = likelihood.against_slopes_by_threshold(block, request.parameters)
            return {"scores": scores, "informations": np.array(list(map(upper, informations)))}

        return added_up(sums_of, design.blocks())

    sums = over(site.design(request.plan))
    rough = None
    for name, lines in sums.items():
        for place in range(len(lines)):
            if rough := roughened(site, request.plan, request.parameters, f"{name} {place}"):
                lines[place] = over(rough)[name][place]
    return Answer(sums, is_rough=rough is not None)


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


def _family(loss: Loss) -> Family:
    if not loss.family:
        raise FaultError("input", "this statistic is for a family, and not for that loss")
    return loss.family


def weighted_gram(z: Floats, row_weights: Floats) -> Floats:
    """Return the upper triangle, for weights that are not negative."""
    return upper(gram_with(z, row_weights))


@answers(FirstGuess, over_the_rows)
def first_guess(site: Site, request: FirstGuess) -> Answer:
    """Answer with least squares on the working response. All rows weigh alike, or the weights would hold outcomes."""
    loss = _family(request.loss)
    at_the_mean = loss.information(request.mean, np.float64(loss.start(request.mean)))

    def expand(block: Block) -> Expansion:
        around = loss.link.to_eta(loss.guess(block.y, request.mean))
        working = around - loss.gradient(block.y, around) / loss.information(block.y, around)
        row_weights = block.weigh(np.full(len(block), at_the_mean))
        return Expansion(
            value=block.weigh(loss.value(block.y, around)).sum(),
            gradient=row_weights * (block.eta(request.coefficients) - working) @ block.z,
            hessian=gram_with(block.z, row_weights),
        )

    return answer_with(total_expansion(expand, site.design(request.plan).blocks(as_built=True)))


@answers(Information, lambda site, request: with_products(at_a_fit(site, request)))
def information(site: Site, request: Information) -> Answer:
    total = expansion_to_send(site, request, request.parameters, expected=True)
    return Answer({"information": upper(total.hessian)}, is_rough=total.is_rough)


@answers(DevianceTotals, at_a_fit)
def deviance_totals(site: Site, request: DevianceTotals) -> Answer:
    loss = _family(request.loss)

    def sums_of(block: Block) -> dict[str, Any]:
        y = block.y
        row_weights = block.weigh(np.full(len(block), request.plan.mean_weight))
        mean = loss.link.to_mean(block.eta(request.coefficients))
        return {
            "pearson": row_weights @ ((y - mean) ** 2 / np.maximum(loss.variance(mean)[0], 1e-300)),
            "null": row_weights @ loss.value(y, np.full(len(y), loss.start(request.mean))),
            "saturated": block.blurred(loss.saturated(y, block.own_weights * request.plan.mean_weight)).sum(),
            "impure": loss.known_dispersion and bool((y % 1).any()),
        }

    sums = added_up(sums_of, site.design(request.plan).blocks(as_built=True))
    return Answer(sums | {"impure": bool(sums["impure"])})
