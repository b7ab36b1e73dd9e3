"""The answers that close a fit: error totals, the site's own figures, and what standard errors need."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import expansion_at, gram_of, weighted_gram
from silofit_client.answers.footprint import (
    Footprint,
    OptionalPart,
    at_a_fit,
    fit_weighting,
    over_the_rows,
    predictors,
    row_weights,
    squared_residuals,
    with_gradient,
    with_held_out_rows,
    with_products,
)
from silofit_client.answers.roughening import rare_rows, roughened
from silofit_client.answers.standing import standing
from silofit_client.rows.matrix import Design, added_up, held_out_blocks
from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import People
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats
from silofit_common.design.block import Block
from silofit_common.maths.triangles import upper
from silofit_common.results.sites import error_sums, metrics_from
from silofit_common.statistics.evaluation import (
    Densities,
    Evaluate,
    Gradient,
    OwnFit,
    OwnSlopes,
    Sandwich,
    Slopes,
    Summary,
    Varies,
    far_warning,
)

SMALL_STEP = 1e-4


@answers(Evaluate, with_held_out_rows)
def evaluate(site: Site, request: Evaluate) -> Answer:
    plan = request.plan
    loss = request.loss

    def sums_of(block: Block, eta: Floats) -> dict[str, Any]:
        residuals = loss.link.to_mean(eta) - block.y
        return {
            "loss": block.weigh(loss.value(block.y, eta)).sum(),
            "train": error_sums(residuals, block.y, block.counts),
        }

    rows = site.rows(plan.selection)
    design = site.design(plan)
    parts: list[dict[str, Any]] = []

    def errors() -> Iterator[People]:
        """Yield the errors for the histogram, and add up the totals in the same pass."""
        for block in design.blocks(as_built=True):
            parts.append(sums_of(block, eta := block.eta(request.coefficients)))
            yield People.with_values(block.person, block.y - loss.link.to_mean(eta), blur=block.blur)

    below = site.suppression.count_below(pieces := errors(), request.edges)
    deque(pieces, maxlen=0)
    held_out = held_out_blocks(rows, plan, site.name, request.held_out)
    sums: dict[str, Any] = added_up(dict, parts) | {
        "below": below,
        "test": added_up(lambda b: sums_of(b, b.eta(request.coefficients)), held_out)["train"],
    }
    means, far = standing(rows, plan, request.pooled)
    if far:
        site.announce(f"At '{site.name}', {far_warning(far)}")
    summary = Summary(
        metrics=metrics_from(sums["train"]), test_metrics=metrics_from(sums["test"]), means=means, far=far
    )
    return Answer(sums, summary)


def _score_factors(request: Sandwich, block: Block) -> Floats:
    """Return each score's factor. Squared error is halved, so that its score is the residual times z."""
    loss = request.loss
    unit = loss.steepest if loss.quadratic else 1.0
    if request.hat is None:
        return np.full(len(block), 1 / unit)
    information = request.likelihood.row_information(block, request.parameters) / unit
    leverage = information * np.square(block.z @ request.hat).sum(axis=1)
    return np.asarray(np.where(leverage < 1 - 1e-9, 1 / unit / (1 - leverage), 0.0))


def scores_of(request: Sandwich, block: Block) -> Floats:
    return np.asarray(request.likelihood.scores(block, request.parameters) * _score_factors(request, block)[:, None])


def _sandwich_footprint(site: Site, request: Sandwich) -> Footprint:
    if request.clusters == "site":  # a site's own total gradient is a plain sum
        return at_a_fit(site, request).seen_alone("means")

    def squares() -> Iterator[People]:
        for block, eta in predictors(site, request, dense=True):
            residuals = block.weigh(request.loss.gradient(block.y, eta)) * _score_factors(request, block)
            yield People(block.person, residuals**2)

    return with_products(at_a_fit(site, request), of_residuals=True).weighted_by(squared_residuals(squares))


@answers(Sandwich, _sandwich_footprint)
def sandwich(site: Site, request: Sandwich) -> Answer:
    design = site.design(request.plan)
    if request.clusters == "site":
        total = sum(scores_of(request, block).sum(axis=0) for block in _blocks_of_scores(design, request))
        return Answer({"sandwich": upper(np.outer(total, total)), "clusters": 1})
    rough = roughened(site, request.plan, request.parameters, "sandwich", of_residuals=True)
    if rough is None:
        return Answer(_sandwich_of(design, request, np.ones(len(design))))

    # A rare person's residual gives way to what the model expects of it.
    is_rare = np.concatenate([rare_rows(site, part, True)[part.train] for part in design.rows.parts()])
    jitter = np.concatenate(
        [new.counts / old.counts for old, new in zip(design.row_blocks(), rough.row_blocks(), strict=True)]
    )
    sums = _sandwich_of(design, request, ~is_rare * np.sqrt(jitter))
    sums["sandwich"] += _dispersion(site, design, request, ~is_rare) * upper(
        _expected_of_the_rare(site, rough, request)
    )
    return Answer(sums, is_rough=True)


def _blocks_of_scores(design: Design, request: Sandwich) -> Iterator[Block]:
    if request.likelihood.needs_every_row:
        return iter([design.whole])
    is_by_row = request.loss.outcome.is_timed and not request.likelihood.compares_within_sites
    return design.piece_by_piece() if is_by_row else design.blocks()


def _sandwich_of(design: Design, request: Sandwich, factors: Floats) -> dict[str, Any]:
    """Return the sums, with each row's score multiplied by its factor."""

    def scores() -> Iterator[tuple[slice, Floats]]:
        start = 0
        for block in _blocks_of_scores(design, request):
            rows = slice(start, start := start + len(block))
            yield rows, scores_of(request, block) * factors[rows, None]

    if request.clusters is None:
        return added_up(lambda each: {"sandwich": upper(each[1].T @ each[1])}, scores()) | {"clusters": ()}
    names, codes = np.unique(design.rows.clusters[design.chosen], return_inverse=True)
    totals = np.zeros((len(names), request.count))
    for rows, part in scores():
        np.add.at(totals, codes[rows], part)
    return {"sandwich": upper(totals.T @ totals), "clusters": len(names)}


def _expected_of_the_rare(site: Site, design: Design, request: Sandwich) -> Floats:
    """Return the rare people's information, with each row's weight squared as it is in a sandwich."""

    def information(step: float) -> Floats:
        def factors(part: Rows) -> Floats:
            weights = 1.0 if part.row_weights is None else np.nan_to_num(part.row_weights) / request.plan.mean_weight
            return np.asarray(1 + step * weights * rare_rows(site, part, True))

        changed = replace(design, rows=design.rows.reweighted(factors))
        return expansion_at(changed, request.likelihood, request.parameters, expected=True).hessian

    return (information(SMALL_STEP) - information(0.0)) / SMALL_STEP


def _dispersion(site: Site, design: Design, request: Sandwich, is_common: Flags) -> float:
    """Return the factor that turns information into a sandwich, as the site's other rows show it."""
    loss = request.loss
    if request.likelihood.has_baseline or loss.outcome.is_yes_or_no:
        return 1.0
    squares = information = 0.0
    for block, eta in design.predictors(request.likelihood, request.parameters, is_common):
        squares += float(np.square(block.weigh(loss.gradient(block.y, eta))).sum())
        information += float(block.weigh(block.own_weights * loss.information(block.y, eta)).sum())
    if site.suppression.is_few(is_common.sum()) or not information:
        return float(loss.known_dispersion)
    return squares / information / (loss.steepest if loss.quadratic else 1.0) ** 2


def densities_of(request: Densities, block: Block) -> Floats:
    return block.weigh(1 / np.maximum(block.z @ request.gap, request.smallest))


def _densities_footprint(site: Site, request: Densities) -> Footprint:
    weights = row_weights(site, request.plan, partial(densities_of, request))
    return with_products(over_the_rows(site, request)).weighted_by(fit_weighting(weights))


@answers(Densities, _densities_footprint)
def densities(site: Site, request: Densities) -> Answer:
    """Each sum has rough factors of its own, or else one would give the other's away."""
    weights: dict[str, Callable[[Block], Floats]] = {
        "information": partial(densities_of, request),
        "spread": lambda block: block.weigh(np.ones(len(block))) ** 2,
    }
    sums = {}
    for name, weights_of in weights.items():
        rough = roughened(site, request.plan, request.gap, name)
        blocks = (rough or site.design(request.plan)).blocks()
        sums[name] = sum(weighted_gram(block.z, weights_of(block)) for block in blocks)
    return Answer(sums, is_rough=rough is not None)


@answers(Varies, over_the_rows)
def varies(site: Site, request: Varies) -> Answer:
    rows = site.rows(selection := request.plan.selection)
    found = []
    for name in selection.features:
        if name in selection.categorical:
            found.append(len(rows.levels[name]) > 1)
        else:
            samples = (rows.columns[name].numbers[chosen] for chosen in (rows.train[:100], rows.train))
            found.append(any(np.fmin.reduce(each) < np.fmax.reduce(each) for each in samples))
    return Answer({"varies": found})


def _gradient_footprint(site: Site, request: Gradient) -> Footprint:
    footprint = at_a_fit(site, request)
    gradient = with_gradient(site, request)
    if gradient.gradient is None:
        return footprint
    part = Footprint(gradient=gradient.gradient, weightings=gradient.weightings)
    return footprint.but(optional=(OptionalPart(part, {"withheld": True}),))


@answers(Gradient, _gradient_footprint)
def gradient(site: Site, request: Gradient) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        block = block.take(slice(0)) if request.withheld else block
        eta = block.eta(request.coefficients)
        return {
            "gradient": block.weigh(request.loss.gradient(block.y, eta)) @ block.z,
            "total_curvature": block.weigh(request.loss.curvature(block.y, eta)).sum(),
            "gradient_rows": len(block),
        }

    return Answer(added_up(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(Slopes, at_a_fit)
def slopes(site: Site, request: Slopes) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.coefficients)
        gradient = block.weigh(request.loss.gradient(block.y, eta))
        return {
            "curvature": block.weigh(request.loss.curvature(block.y, eta)).sum(),
            "squared_gradient": gradient @ gradient,
        }

    return Answer(added_up(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(OwnFit, over_the_rows)
def own_fit(site: Site, request: OwnFit) -> Answer:
    """Fit least squares at this site alone, to the pooled fit's residuals, which keeps more digits."""
    design = site.design(request.plan)
    gram = gram_of(
        Block(block.z, block.residuals(request.coefficients), block.row_weights) for block in design.blocks()
    )
    change, _, rank, _ = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)
    plain = map(Block.as_plain, design.blocks())
    lefts = (block.z @ change - block.residuals(request.coefficients) for block in plain)
    return Answer({"own_squares": sum(left @ left for left in lefts), "own_freedom": len(design) - int(rank)})


def _own_slopes_footprint(site: Site, request: OwnSlopes) -> Footprint:
    squares = row_weights(site, request.plan, lambda block: block.residuals(request.coefficients) ** 2)
    return over_the_rows(site, request).weighted_by(squared_residuals(squares))


@answers(OwnSlopes, _own_slopes_footprint)
def own_slopes(site: Site, request: OwnSlopes) -> Answer:
    """Fit the site's own slopes b, as a change from the pooled fit. Centring takes its intercept out."""
    design = site.design(request.plan)
    means = added_up(
        lambda block: {"z": block.counts @ block.z, "r": block.counts @ block.residuals(request.coefficients)},
        design.blocks(),
    )

    def centred() -> Iterator[Block]:
        for block in design.blocks():
            yield Block(
                block.z - means["z"] / len(design),
                block.residuals(request.coefficients) - means["r"] / len(design),
                block.blur,
            )

    gram = gram_of(centred())
    values, vectors = np.linalg.eigh(gram[:-1, :-1])
    useful = values > 1e-10 * len(design)
    white = vectors[:, useful] / np.sqrt(values[useful])  # the site's own slopes are `score` in this basis
    score = white.T @ gram[:-1, -1]
    weighted = (block.z @ white * block.weigh(block.residuals(white @ score))[:, None] for block in centred())
    precision = np.linalg.pinv(sum(each.T @ each for each in weighted), hermitian=True)
    back = gram[:-1, :-1] @ white
    sums = {"precision": upper(back @ precision @ back.T), "pull": back @ precision @ score}
    return Answer(sums | {"distance": score @ precision @ score, "own_slopes": len(score)})
