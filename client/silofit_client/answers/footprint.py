"""Footprints: what stands behind an answer. The gate judges these, and knows no request by name.

Each statistic registers a function that gives its footprint. That function only describes, and is quick: whatever
takes a pass over the rows is a callable, which the gate calls if its rules need it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from silofit_client.answers.uses import BySite, Use, uses_of
from silofit_client.rows.matrix import held_out_blocks
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.likelihoods.loss import Loss
from silofit_common.statistics.evaluation import Evaluate, UnseenLoss
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.performance import Ranks, RankTotals
from silofit_common.statistics.request import PlanRequest, Request
from silofit_common.statistics.survey import Opening
from silofit_common.statistics.training import Fold, LossRequest

Fitted = tuple[Floats, Floats]  # each row's outcome, and its linear predictor


@dataclass(frozen=True)
class Weighting:
    """A sum in which each row counts by a weight that depends on the fit. One person must not hold nearly all of it."""

    what: str
    cure: str
    row_weights: Callable[[], Floats]
    spread: bool = False  # they must also amount to min_rows people, since the server could shape them around a few


@dataclass(frozen=True)
class GradientOf:
    """A gradient of a loss. With some losses, two gradients can differ by exactly one row."""

    loss: Loss
    fitted: Callable[[], Fitted]
    batch_size: int = 0  # 0 is all the rows
    scale_is_known: bool = True  # false if the loss's scale will follow the residuals


@dataclass(frozen=True)
class Headcount:
    """Some people whose number must reach min_rows."""

    count: Callable[[], int]
    too_few: str
    may_be_nobody: bool = False


@dataclass(frozen=True)
class OptionalPart:
    """A part of an answer that the site keeps back if the rules refuse it, instead of refusing the whole request."""

    footprint: "Footprint"
    without: dict[str, Any]  # the fields of the request that leave it out


@dataclass(frozen=True, kw_only=True)
class Footprint:
    # The rows
    reads: Selection | None = None  # whose columns are read
    counted: Selection | None = None  # whose counts, levels or fingerprint are told
    summed: Plan | None = None  # whose rows are summed
    folds: int = 1
    terms: int = 0  # of the whole model, if other parties add to the plan's
    by_site: BySite | None = None  # what the sums would show of this site alone
    shows: BySite = "all"  # what the answer's own figures show. A site that is too small keeps those back
    overlap: Plan | None = None  # whose rows are summed over the ids that the parties share
    labelled: Selection | None = None  # rows with an outcome of their own, which are fitted at the site
    headcounts: tuple[Headcount, ...] = ()

    # What depends on the fit
    weightings: tuple[Weighting, ...] = ()
    gradient: GradientOf | None = None
    optional: tuple[OptionalPart, ...] = ()

    # What the policy may forbid outright
    own_figures: str | None = None  # why it shows figures of this site alone
    scores_rows: bool = False
    unmaskable: bool = False  # no other party has these columns
    needs_masks: bool = False  # under guards
    for_curves: bool = False  # it may be asked of rows that were chosen for curves
    for_description: bool = False
    for_balance: bool = False

    # Its place in a run
    is_plumbing: bool = False  # it uses nothing of the table
    opening: Opening | None = None
    will_spend: float | None = None  # it opens a run with noise, whose cost this is
    noisy: Noisy | None = None
    manifest: tuple[Request, ...] = ()  # requests that will follow
    feasible: Callable[[], None] | None = None  # raises FaultError if the site will not be able to answer

    def but(self, **changes: Any) -> "Footprint":
        return replace(self, **changes)

    @cached_property
    def uses(self) -> list[Use]:
        """All the uses of rows that the answer cannot do without."""
        uses = uses_of(self.summed, self.folds, self.by_site) if self.summed else []
        if self.overlap:
            uses.append(Use.of(self.overlap.selection.but(matched=True)))
        if self.labelled:
            uses.append(Use.of(self.labelled).but(is_shrunk=True))
        return uses


def plumbing(site: Site, request: Request) -> Footprint:
    return Footprint(is_plumbing=True)


def over_the_rows(site: Site, request: PlanRequest) -> Footprint:
    """A plain sum over the plan's rows, or over each of their folds."""
    footprint = Footprint(summed=request.plan, folds=request.fold_count)
    if request.plan.sites:
        return footprint.but(by_site="means", own_figures="site effects would show this site's own means")
    return footprint


def over_own_columns(site: Site, request: PlanRequest) -> Footprint:
    """The same. In a vertical or transfer run, the server gets it from each party by itself."""
    return over_the_rows(site, request).but(unmaskable=request.plan.selection.id_column is not None)


def for_description(site: Site, request: PlanRequest) -> Footprint:
    return over_the_rows(site, request).but(for_description=True)


def for_curves(site: Site, request: PlanRequest) -> Footprint:
    return over_the_rows(site, request).but(for_curves=True)


def for_balance(site: Site, request: PlanRequest) -> Footprint:
    return over_the_rows(site, request).but(for_balance=True)


def with_noise(site: Site, request: Noisy) -> Footprint:
    return Footprint(reads=request.plan.selection, noisy=request)


def each_row(
    site: Site, plan: Plan, of: Callable[[Block], Floats], fold: Fold | None = None, dense: bool = False
) -> Floats:
    """A value for each row of the design. For a table larger than memory, the rows are a sample."""
    design = site.design(plan)
    if design.rows.large:
        blocks = replace(design, sampled=True).blocks(hold=False)
    else:
        blocks = design.blocks(
            site.in_fold(plan, fold), as_built=not dense and (design.has_codes or not design.is_whole)
        )
    return np.concatenate([of(block) for block in blocks])


def fit_weighting(row_weights: Callable[[], Floats]) -> Weighting:
    cure = "That happens under separation, or with an extreme value of a feature. Use fewer terms, or --l2"
    return Weighting("the fit's weights", cure, row_weights, spread=True)


def squared_residuals(residuals: Callable[[], Floats]) -> Weighting:
    cure = "Look into that person's values, or take the logarithm of the outcome"
    return Weighting("the squared residuals, by which robust errors weigh the rows", cure, lambda: residuals() ** 2)


def at_a_fit(site: Site, request: LossRequest | LikelihoodRequest) -> Footprint:
    """A sum over the plan's rows at given coefficients. A family weighs each row by its fitted value."""
    footprint = over_the_rows(site, request)
    loss = request.loss
    if not loss.is_a_likelihood:
        return footprint
    weights = partial(each_row, site, request.plan, request.row_information, request.fold)
    return footprint.but(weightings=(fit_weighting(weights),))


def gradient_of(site: Site, request: LossRequest | LikelihoodRequest, **details: Any) -> GradientOf | None:
    """None for a loss whose gradient changes smoothly with the fit."""
    if request.loss.quadratic or request.loss.is_a_likelihood:
        return None

    def fitted() -> Fitted:
        y = each_row(site, request.plan, lambda block: block.y, request.fold)
        return y, each_row(site, request.plan, lambda block: block.eta(request.coefficients), request.fold)

    return GradientOf(request.loss, fitted, **details)


def with_gradient(site: Site, request: LossRequest | LikelihoodRequest, **details: Any) -> Footprint:
    footprint = at_a_fit(site, request)
    gradient = gradient_of(site, request, **details)
    if gradient is None or gradient.batch_size or not gradient.loss.is_squared_near_zero:
        return footprint.but(gradient=gradient)

    def beyond() -> Floats:
        """The gradient differs from that of least squares by just these rows."""
        y, eta = gradient.fitted()
        return np.asarray(np.abs(eta - y - gradient.loss.gradient(y, eta)))

    weighting = Weighting("the residuals beyond δ", "Leave --delta automatic, or make it smaller", beyond)
    return footprint.but(gradient=gradient, weightings=(weighting,))


def with_held_out_rows(site: Site, request: Evaluate | Ranks | RankTotals | UnseenLoss) -> Footprint:
    footprint = at_a_fit(site, request).but(shows="means")
    plan = request.plan
    if not (request.held_out and plan.selection.test_fraction):
        return footprint

    def scored() -> int:
        rows = site.rows(plan.selection)
        return sum(len(part.with_known_levels(plan.levels, part.test)) for part in rows.parts())

    def unscored() -> int:
        """Other fits score them, so the totals of errors would differ by just these."""
        return site.rows(plan.selection).counts[1] - scored()

    def deviations() -> Floats:
        blocks = held_out_blocks(site.rows(plan.selection), plan, site.name)
        y = np.concatenate([block.y for block in blocks])
        return np.asarray(y - y.mean())

    held_out = Footprint(
        headcounts=(
            Headcount(scored, "too few rows are held out"),
            Headcount(unscored, "a few held-out rows have a level that the fit lacks", may_be_nobody=True),
        ),
        weightings=(squared_residuals(deviations),),
    )
    return footprint.but(optional=(OptionalPart(held_out, {"held_out": False}),))
