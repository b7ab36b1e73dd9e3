"""The answers that close a fit: error totals, the site's own figures, and what standard errors need."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.answers.exact import gram_of
from silofit_client.answers.glm import weighted_gram
from silofit_client.answers.standing import standing
from silofit_client.design.matrix import Block, fold, held_out_blocks
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.maths.triangles import upper
from silofit_common.protocol.evaluation import (
    Densities,
    Evaluate,
    Gradient,
    OwnFit,
    OwnSlopes,
    Sandwich,
    Slopes,
    Summary,
    Varies,
    far_cure,
)
from silofit_common.results.metrics import error_sums, metrics_from


@answers(Evaluate)
def evaluate(site: Site, request: Evaluate) -> Answer:
    plan, loss = request.plan, request.loss

    def sums_of(block: Block, eta: Floats) -> dict[str, Any]:
        residuals = loss.link.to_mean(eta) - block.y
        return {
            "loss": block.weigh(loss.value(block.y, eta)).sum(),
            "train": error_sums(residuals, block.y),
        }

    rows, design = site.rows(plan.selection), site.design(plan)
    parts: list[dict[str, Any]] = []

    def errors() -> Iterator[Floats]:
        """One pass serves the totals and the histogram."""
        for block in design.blocks(as_built=True):
            parts.append(sums_of(block, eta := block.eta(request.weights)))
            yield block.y - loss.link.to_mean(eta)

    below = count_below(pieces := errors(), request.edges, request.least)
    deque(pieces, maxlen=0)
    held_out = held_out_blocks(rows, plan, site.name, request.held_out)
    sums: dict[str, Any] = fold(dict, parts) | {
        "below": below,
        "test": fold(lambda b: sums_of(b, b.eta(request.weights)), held_out)["train"],
    }
    means, far = standing(rows, plan, request.pooled)
    for name in far:
        site.tell(f"column '{name}' lies far from the other sites' values. {far_cure(name)}")
    summary = Summary(
        metrics=metrics_from(sums["train"]), test_metrics=metrics_from(sums["test"]), means=means, far=far
    )
    return Answer(sums, summary)


def scores(request: Sandwich, block: Block) -> Floats:
    """What each row's z is multiplied by."""
    loss, eta = request.loss, block.eta(request.weights)
    unit = loss.steepest if loss.quadratic else 1.0
    found = block.weigh(loss.gradient(block.y, eta)) / unit
    if request.hat is None:
        return np.asarray(found)
    leverage = block.weigh(loss.information(block.y, eta)) / unit * np.square(block.z @ request.hat).sum(axis=1)
    return np.asarray(np.where(leverage < 1 - 1e-9, found / (1 - leverage), 0.0))


@answers(Sandwich)
def sandwich(site: Site, request: Sandwich) -> Answer:
    design = site.design(request.plan)
    parts = (block.z * scores(request, block)[:, None] for block in design.blocks())
    if request.clusters is None:
        return Answer(fold(lambda part: {"sandwich": upper(part.T @ part)}, parts) | {"clusters": ()})
    if request.clusters == "site":
        total = sum(part.sum(axis=0) for part in parts)
        return Answer({"sandwich": upper(np.outer(total, total)), "clusters": 1})
    names, codes = np.unique(design.rows.clusters[design.chosen], return_inverse=True)
    totals, start = np.zeros((len(names), request.plan.width)), 0
    for part in parts:
        np.add.at(totals, codes[start : (start := start + len(part))], part)
    return Answer({"sandwich": upper(totals.T @ totals), "clusters": len(names)})


def densities_of(request: Densities, block: Block) -> Floats:
    return block.weigh(1 / np.maximum(block.z @ request.gap, request.smallest))


@answers(Densities)
def densities(site: Site, request: Densities) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        spread = weighted_gram(block.z, block.weigh(np.ones(len(block))) ** 2)
        return {"information": weighted_gram(block.z, densities_of(request, block)), "spread": spread}

    return Answer(fold(sums_of, site.design(request.plan).blocks()))


@answers(Varies)
def varies(site: Site, request: Varies) -> Answer:
    rows, found = site.rows(selection := request.plan.selection), []
    for name in selection.features:
        if name in selection.categorical:
            found.append(len(rows.levels[name]) > 1)
        else:
            samples = (rows.columns[name].numbers[chosen] for chosen in (rows.train[:100], rows.train))
            found.append(any(np.fmin.reduce(each) < np.fmax.reduce(each) for each in samples))
    return Answer({"varies": found})


@answers(Gradient)
def gradient(site: Site, request: Gradient) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        block = block.take(slice(0)) if request.withheld else block
        eta = block.eta(request.weights)
        return {
            "gradient": block.weigh(request.loss.gradient(block.y, eta)) @ block.z,
            "total_curvature": block.weigh(request.loss.curvature(block.y, eta)).sum(),
            "gradient_rows": len(block),
        }

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(Slopes)
def slopes(site: Site, request: Slopes) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.eta(request.weights)
        gradient = block.weigh(request.loss.gradient(block.y, eta))
        return {
            "curvature": block.weigh(request.loss.curvature(block.y, eta)).sum(),
            "squared_gradient": gradient @ gradient,
        }

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(OwnFit)
def own_fit(site: Site, request: OwnFit) -> Answer:
    """Least squares at this site alone. It is fitted to the pooled fit's residuals, which keeps more digits."""
    design = site.design(request.plan)
    gram = gram_of(Block(block.z, block.residuals(request.weights), block.w) for block in design.blocks())
    change, _, rank, _ = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)
    plain = map(Block.as_plain, design.blocks())
    lefts = (block.z @ change - block.residuals(request.weights) for block in plain)
    return Answer({"own_squares": sum(left @ left for left in lefts), "own_freedom": len(design) - int(rank)})


@answers(OwnSlopes)
def own_slopes(site: Site, request: OwnSlopes) -> Answer:
    """Centring within the site takes its intercept out. b is measured from the pooled fit."""
    design = site.design(request.plan)
    means = fold(lambda block: {"z": block.z.sum(axis=0), "r": block.residuals(request.weights).sum()}, design.blocks())

    def centred() -> Iterator[Block]:
        for block in design.blocks():
            yield Block(block.z - means["z"] / len(design), block.residuals(request.weights) - means["r"] / len(design))

    gram = gram_of(centred())
    values, vectors = np.linalg.eigh(gram[:-1, :-1])
    useful = values > 1e-10 * len(design)
    white = vectors[:, useful] / np.sqrt(values[useful])  # the site's own slopes are `score` in this basis
    score = white.T @ gram[:-1, -1]
    weighted = (block.z @ white * block.residuals(white @ score)[:, None] for block in centred())
    precision, back = np.linalg.pinv(sum(each.T @ each for each in weighted), hermitian=True), gram[:-1, :-1] @ white
    sums = {"precision": upper(back @ precision @ back.T), "pull": back @ precision @ score}
    return Answer(sums | {"distance": score @ precision @ score, "own_slopes": len(score)})
