"""The answer that closes a fit: error totals, and the site's own figures where its policy shares them."""

import numpy as np

from silofit_client.answers.answer import Answer
from silofit_client.answers.exact import gram_of
from silofit_client.design import Design, TermReader, build_design, with_known_levels
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.maths.losses import LOSSES, huber_derivative
from silofit_common.maths.metrics import ERROR_SUMS, error_sums, metrics_from
from silofit_common.protocol.request import upper
from silofit_common.protocol.training import Evaluate, Summary


def evaluate(site: Site, request: Evaluate) -> Answer:
    plan = request.plan
    design, rows = site.design(plan), site.rows(plan.selection)
    residuals = design.residuals(request.weights)
    train, test = error_sums(residuals, design.y), np.zeros(ERROR_SUMS)
    held_out = with_known_levels(rows, plan.levels, rows.test)
    if len(held_out) >= max(site.policy.min_rows, 1):
        unseen = build_design(rows, plan, site.name, held_out)
        test = error_sums(unseen.residuals(request.weights), unseen.y)
    clipped = huber_derivative(residuals, request.delta)
    sums = {
        "loss": LOSSES[request.loss].value(residuals, request.delta).sum(),
        "train": train,
        "test": test,
        "below": np.searchsorted(np.sort(-residuals), request.thresholds),
        "huber": [np.count_nonzero(clipped == residuals), clipped @ clipped] if request.loss == "huber" else [],
        "sandwich": upper(_sandwich(design, request.weights)) if request.sandwich else [],
        "own_fit": _own_fit(Design(design.z, residuals)) if request.own_fit else [],
    }
    summary = Summary()
    if site.policy.share_summaries:
        filled = TermReader(rows.columns, plan.terms).filled(rows.train, plan.fill)
        means = {term.column: float(v.mean()) for term, v in zip(plan.terms, filled, strict=True) if term.level is None}
        means[str(plan.selection.target)] = float(design.y.mean()) + plan.offset
        summary = Summary(metrics=metrics_from(train), test_metrics=metrics_from(test), means=means)
    return Answer(sums, summary)


def _sandwich(design: Design, weights: Floats) -> Floats:
    total = np.zeros((len(weights), len(weights)))
    for block in design.blocks():
        weighted = block.z * block.residuals(weights)[:, None]
        total += weighted.T @ weighted
    return total


def _own_fit(design: Design) -> list[float]:
    """The squares and the degrees of freedom that least squares leaves at this site alone."""
    gram = gram_of(design)
    weights, _, rank, _ = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-12)
    left = design.residuals(weights.astype(np.float64))
    return [float(left @ left), len(design) - int(rank)]
