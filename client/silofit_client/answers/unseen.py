"""The likelihood of rows that a fit has not seen: a cross-validation fold, or the held-out rows."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.exact import expansion_at, total_expansion
from silofit_client.answers.footprint import Footprint, OptionalPart, weights_in, with_held_out_rows
from silofit_client.answers.pairs import pairs_in
from silofit_client.rows.by_time import ByTime
from silofit_client.rows.matrix import held_out_blocks
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.statistics.evaluation import UnseenLoss


def _held_out(site: Site, request: UnseenLoss) -> Iterable[Block]:
    """Yield the held-out rows with the table's own weights, since Cox's likelihood is no multiple of those."""
    plan = request.plan
    for block in held_out_blocks(site.rows(plan.selection), plan, site.name, request.held_out):
        yield replace(block, row_weights=block.weigh(np.full(len(block), plan.mean_weight)))


def _footprint(site: Site, request: UnseenLoss) -> Footprint:
    """Return the footprint of the fold or of the held-out rows. Over one event, a hazard model's total is hers."""
    footprint = with_held_out_rows(site, request)
    if request.fold or not request.loss.outcome.is_timed:
        return footprint
    among_the_held_out = weights_in(partial(_held_out, site, request), lambda block: block.weigh(block.y))
    held_out = Footprint(weightings=(Weighting("the held-out events", "Hold more rows out", among_the_held_out),))
    return footprint.but(optional=(*footprint.optional, OptionalPart(held_out, {"held_out": False})))


@answers(UnseenLoss, _footprint)
def unseen_loss(site: Site, request: UnseenLoss) -> Answer:
    rows, loss, pairs = _of_a_fold(site, request) if request.fold else _of_held_out_rows(site, request)
    is_possible = abs(loss) < 1e60
    return Answer({"rows": rows, "loss": loss if is_possible else 0.0, "outside": not is_possible, "pairs": pairs})


def _of_a_fold(site: Site, request: UnseenLoss) -> tuple[float, float, Floats]:
    design = site.design(request.plan)
    in_fold = np.asarray(site.in_fold(request.plan, request.fold))
    whole, others = (
        expansion_at(design, request.likelihood, request.parameters, keep=each) for each in (None, ~in_fold)
    )
    return whole.rows - others.rows, whole.value - others.value, np.zeros(0)


def _of_held_out_rows(site: Site, request: UnseenLoss) -> tuple[float, float, Floats]:
    """Return the totals. The pairs of a large table are estimated from a sample, as those of its training rows are."""
    expand = partial(request.likelihood.expand, parameters=request.parameters)
    blocks = _held_out(site, request)
    if not request.likelihood.compares_within_sites:
        total = total_expansion(expand, blocks)
        return total.rows, total.value, np.zeros(0)
    rows = sum(map(len, blocks))
    design = site.design(request.plan)
    step = rows // max(len(design.sample), 1) + 1 if design.rows.large else 1
    sample = Block.stacked([each.take(slice(None, None, step)) for each in _held_out(site, request)])
    blocks = [sample] if step == 1 else ByTime(_held_out(site, request), sample, rows).blocks(request.parameters)
    return rows, total_expansion(expand, blocks).value, pairs_in(sample, request.parameters) * step**2
