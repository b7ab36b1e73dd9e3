"""Footprints: what stands behind an answer. The gate judges these, and knows no statistic by name.

Each statistic registers a function that gives its footprint. That function only describes, and is quick: whatever
takes a pass over the rows is a stream, which the gate reads if its rules need it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from silofit_client.rows.matrix import held_out_blocks
from silofit_client.rows.selected import Rows
from silofit_client.rules.inputs import People, Stream
from silofit_client.rules.size import Crowd
from silofit_client.rules.weights import Weighting
from silofit_client.site import Site
from silofit_client.uses.additions import FoldUse, HeldOutUse, ShapeUse, Shown, SiteAloneUse
from silofit_client.uses.bands import BandsUse
from silofit_client.uses.join import JoinUse
from silofit_client.uses.model import ModelUse
from silofit_client.uses.products import ProductsUse
from silofit_client.uses.use import Use, use_of
from silofit_common.arrays import Floats, Ints
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.likelihoods.loss import Loss
from silofit_common.statistics.evaluation import Evaluate, UnseenLoss
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.performance import Ranks, RankTotals
from silofit_common.statistics.request import FaultError, PlanRequest, Request
from silofit_common.statistics.training import Fold, LossRequest, MeasureHeldOut

AtAFit = LossRequest | LikelihoodRequest


@dataclass(frozen=True)
class GradientOf:
    """A gradient of a loss. With some losses, two gradients can differ by exactly one row."""

    loss: Loss
    fitted: Callable[[], Iterable[tuple[Floats, Floats]]]  # block by block: the outcome, and the linear predictor
    scale_is_known: bool = True  # false if the loss's scale will follow the residuals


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
    serves: tuple[type[Use], ...] = (ModelUse, JoinUse)  # what those rows may have been chosen for
    further_uses: tuple[Use, ...] = ()
    shows: Shown = "all"  # what the answer's own figures show. A site that is too small keeps those back
    crowds: tuple[Crowd, ...] = ()

    # What depends on the fit
    weightings: tuple[Weighting, ...] = ()
    gradient: GradientOf | None = None
    optional: tuple[OptionalPart, ...] = ()

    # What the policy may forbid outright
    own_figures: str | None = None  # why it shows figures of this site alone
    scores_rows: bool = False
    by_own_strategy: bool = False
    masks: Literal["usual", "needed", "impossible"] = "usual"  # the last if no other party has these columns
    one_time_mask: tuple[str, list[bytes]] | None = None  # its name, and the request whose values it hides

    is_plumbing: bool = False  # it uses nothing of the table
    feasible: Callable[[], None] | None = None  # raises FaultError if the site will not be able to answer

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def weighted_by(self, *weightings: Weighting) -> Self:
        return self.but(weightings=(*self.weightings, *weightings))

    def seen_alone(self, shows: Shown, why: str | None = None) -> Self:
        """Add that its sums show this much of the site alone. With a reason, the policy must share such figures."""
        further_uses = *self.further_uses, self.of_this_site(shows)
        return self.but(further_uses=further_uses, own_figures=why or self.own_figures)

    def of_this_site(self, shows: Shown) -> SiteAloneUse:
        """Return the use that figures of the summed rows make, if they are for this site alone."""
        bands = (use.bands for use in self.further_uses if isinstance(use, BandsUse) and shows == "all")
        horizon = next((each.cuts[0] for each in bands if each.made_for == "risks"), None)
        return SiteAloneUse(selection=self.uses[0].selection, shows=shows, horizon=horizon)

    @cached_property
    def uses(self) -> list[Use]:
        """All the uses of rows that the answer cannot do without, those of the summed rows first."""
        if self.summed is None:
            return list(self.further_uses)
        selection = self.summed.selection
        curved = tuple(term for term in self.summed.terms if not all(factor.is_plain for factor in term.factors))
        return [
            use_of(selection),
            *self.further_uses,
            *([ShapeUse(selection=selection, terms=curved)] if curved else []),
        ]


def plumbing(site: Site, request: Request) -> Footprint:
    return Footprint(is_plumbing=True)


def over_the_rows(site: Site, request: PlanRequest) -> Footprint:
    """Describe a plain sum over the plan's rows, or over each of their folds."""
    footprint = Footprint(summed=request.plan)
    if request.fold_count > 1:
        footprint = footprint.but(
            further_uses=(FoldUse(selection=footprint.uses[0].selection, folds=request.fold_count),)
        )
    if bands := request.bands_of_time:
        outcome = request.plan.selection.outcome
        if not (outcome and outcome.is_timed and bands.by in (None, *request.plan.selection.features)):
            raise FaultError("input", "bands of time need a time to event, and a feature of the analysis")
        in_bands = BandsUse.in_these(request.plan.selection, bands)
        footprint = footprint.but(further_uses=(*footprint.further_uses, in_bands))
    if request.plan.sites:
        return footprint.seen_alone("means", "site effects would show this site's own means")
    return footprint


def with_products(footprint: Footprint, of_residuals: bool = False) -> Footprint:
    """Add that the answer holds the products of the terms, weighted by the fit or by its squared residuals."""
    use = ProductsUse(selection=footprint.uses[0].selection, of_residuals=of_residuals)
    return footprint.but(further_uses=(*footprint.further_uses, use))


def over_own_columns(site: Site, request: PlanRequest) -> Footprint:
    """Describe a plain sum that, in a vertical or transfer run, the server gets from each party by itself."""
    return over_the_rows(site, request).but(masks="impossible" if request.plan.selection.id_column else "usual")


def over_the_rows_of(*uses: type[Use]) -> Callable[[Site, PlanRequest], Footprint]:
    return lambda site, request: over_the_rows(site, request).but(serves=uses)


def weights_in(blocks: Callable[[], Iterable[Block]], of: Callable[[Block], Floats]) -> Stream:
    return lambda: (People(block.person, of(block)) for block in blocks())


def row_weights(site: Site, plan: Plan, of: Callable[[Block], Floats], fold: Fold | None = None) -> Stream:
    """Return the stream of a weight for each row of the design, or of one side of a fold."""
    return weights_in(lambda: site.design(plan).row_blocks(site.in_fold(plan, fold)), of)


def people_among(rows: Callable[[], Rows], chosen: Callable[[Rows], Ints]) -> Stream:
    """Return the stream of some rows of each part, each with a weight of 1."""

    def stream() -> Iterator[People]:
        for part in rows().parts():
            own = chosen(part)
            yield People(part.person_of(own), np.ones(len(own), bool))

    return stream


def fit_weighting(stream: Stream, may_be_impossible: bool = False) -> Weighting:
    cure = "That happens under separation, or with an extreme value of a feature. Use fewer terms, or --l2"
    return Weighting("the fit's weights", cure, stream, must_spread=True, may_be_impossible=may_be_impossible)


def squared_residuals(stream: Stream) -> Weighting:
    cure = "Look into that person's values, or take the logarithm of the outcome"
    return Weighting("the squared residuals, by which robust errors weigh the rows", cure, stream)


def predictors(site: Site, request: AtAFit, dense: bool = False) -> Iterator[tuple[Block, Floats]]:
    """Yield each block of the request's rows, with its linear predictor."""
    design = site.design(request.plan)
    keep = site.in_fold(request.plan, request.fold)
    if isinstance(request, LikelihoodRequest):
        return design.predictors(request.likelihood, request.parameters, keep, dense)
    return ((block, block.eta(request.coefficients)) for block in design.row_blocks(keep, dense))


def at_a_fit(site: Site, request: AtAFit) -> Footprint:
    """Describe a sum over the plan's rows at given coefficients. A family weighs each row by its fitted value."""
    footprint = over_the_rows(site, request)
    loss = request.loss
    if not loss.is_a_likelihood:
        return footprint

    def information() -> Iterator[People]:
        for block, eta in predictors(site, request):
            yield People(block.person, block.weigh(loss.information(block.y, eta)))

    return footprint.weighted_by(fit_weighting(information, may_be_impossible="outside" in request.all_sums))


def with_gradient(site: Site, request: AtAFit, in_batches: bool = False, scale_is_known: bool = True) -> Footprint:
    """Describe a sum at given coefficients that also holds a gradient."""
    footprint = at_a_fit(site, request)
    loss = request.loss
    if loss.quadratic or loss.is_a_likelihood:  # its gradient changes smoothly with the fit
        return footprint
    gradient = GradientOf(loss, lambda: ((block.y, eta) for block, eta in predictors(site, request)), scale_is_known)
    if in_batches or not loss.is_squared_near_zero:
        return footprint.but(gradient=gradient)

    def beyond() -> Iterator[People]:
        """Yield the rows by which the gradient differs from that of least squares."""
        for block, eta in predictors(site, request):
            yield People(block.person, eta - block.y - loss.gradient(block.y, eta))

    weighting = Weighting("the residuals beyond δ", "Give a smaller --delta", beyond)
    return footprint.but(gradient=gradient).weighted_by(weighting)


def with_held_out_rows(site: Site, request: Evaluate | Ranks | RankTotals | UnseenLoss | MeasureHeldOut) -> Footprint:
    """Describe a sum at given coefficients, with an optional part over the held-out rows."""
    footprint = at_a_fit(site, request).but(shows="means")
    plan = request.plan
    if not (request.held_out and plan.selection.test_fraction):
        return footprint

    def rows() -> Rows:
        return site.rows(plan.selection)

    def scored(part: Rows) -> Ints:
        return part.with_known_levels(plan.levels, part.test)

    def deviations() -> Iterator[People]:
        count, total = np.sum([(len(block), block.y.sum()) for block in held_out_blocks(rows(), plan, site.name)], 0)
        for block in held_out_blocks(rows(), plan, site.name):
            yield People(block.person, (block.y - total / count) ** 2)

    # Other fits score the rows with a level that this one lacks, so the totals of errors would differ by just those.
    unscored = people_among(rows, lambda part: np.setdiff1d(part.test, scored(part)))
    held_out = Footprint(
        further_uses=(HeldOutUse(selection=footprint.uses[0].selection),),
        crowds=(
            Crowd(people_among(rows, scored), "too few rows are held out"),
            Crowd(unscored, "a few held-out rows have a level that the fit lacks", may_be_nobody=True),
        ),
        weightings=(squared_residuals(deviations),),
    )
    return footprint.but(optional=(OptionalPart(held_out, {"held_out": False}),))
