"""The answers that close a fit: error totals, the site's own figures, and what standard errors need."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.counting import count_below
from silofit_client.answers.exact import gram_of
from silofit_client.answers.standing import far_columns
from silofit_client.design.matrix import Block, Design, fold
from silofit_client.site import Site
from silofit_common.protocol.evaluation import (
    Evaluate,
    Gradient,
    OwnFit,
    OwnSlopes,
    Sandwich,
    Slopes,
    Summary,
    far_cure,
)
from silofit_common.protocol.request import upper
from silofit_common.results.metrics import error_sums, metrics_from


@answers(Evaluate)
def evaluate(site: Site, request: Evaluate) -> Answer:
    plan, loss = request.plan, request.loss

    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.z @ request.weights
        residuals = loss.link.to_mean(eta) - block.y
        return {
            "loss": loss.value(block.y, eta).sum(),
            "train": error_sums(residuals, block.y),
        }

    rows, sums = site.rows(plan.selection), fold(sums_of, site.design(plan).blocks())
    errors = (block.y - loss.link.to_mean(block.z @ request.weights) for block in site.design(plan).blocks())
    sums["below"] = count_below(errors, request.edges, request.least)
    held_out = rows.with_known_levels(plan.levels, rows.test if request.held_out else rows.test[:0])
    sums["test"] = fold(sums_of, Design(rows, held_out, plan, site.name).blocks())["train"]
    totals = fold(
        lambda cells: {t.name: v.sum() for t, v in zip(plan.terms, plan.filled(cells), strict=True) if t.scaled},
        rows.cells(),
    )
    means = {name: float(total) / len(rows.train) for name, total in totals.items()}
    means[str(plan.selection.target)] = float(sums["train"][3]) / len(rows.train) + plan.offset
    far = far_columns(rows, plan, request.pooled) if request.pooled else ()
    for name in far:
        site.tell(f"column '{name}' lies far from the other sites' values. {far_cure(name)}")
    summary = Summary(
        metrics=metrics_from(sums["train"]), test_metrics=metrics_from(sums["test"]), means=means, far=far
    )
    return Answer(sums, summary)


@answers(Sandwich)
def sandwich(site: Site, request: Sandwich) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        weighted = block.z * block.residuals(request.weights)[:, None]
        return {"sandwich": upper(weighted.T @ weighted)}

    return Answer(fold(sums_of, site.design(request.plan).blocks()))


@answers(Gradient)
def gradient(site: Site, request: Gradient) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        block = block.take(slice(0)) if request.withheld else block
        eta = block.z @ request.weights
        return {
            "gradient": request.loss.gradient(block.y, eta) @ block.z,
            "total_curvature": request.loss.curvature(block.y, eta).sum(),
            "gradient_rows": len(block),
        }

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(Slopes)
def slopes(site: Site, request: Slopes) -> Answer:
    def sums_of(block: Block) -> dict[str, Any]:
        eta = block.z @ request.weights
        gradient = request.loss.gradient(block.y, eta)
        return {"curvature": request.loss.curvature(block.y, eta).sum(), "squared_gradient": gradient @ gradient}

    return Answer(fold(sums_of, site.design(request.plan).blocks(site.in_fold(request.plan, request.fold))))


@answers(OwnFit)
def own_fit(site: Site, request: OwnFit) -> Answer:
    """Least squares at this site alone. It is fitted to the pooled fit's residuals, which keeps more digits."""
    design = site.design(request.plan)
    gram = gram_of(Block(block.z, block.residuals(request.weights)) for block in design.blocks())
    change, _, rank, _ = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)
    lefts = (block.z @ change - block.residuals(request.weights) for block in design.blocks())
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
