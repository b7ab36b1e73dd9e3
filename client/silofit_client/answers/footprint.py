"""Footprints: what stands behind an answer. The gate judges these, and knows no request by name.

Each statistic registers a function that gives its footprint. That function only describes, and is quick: whatever
takes a pass over the rows is a callable, which the gate calls if its rules need it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_client.site import Site
from silofit_common.arrays import Floats
from silofit_common.design.block import Block
from silofit_common.design.plan import Plan
from silofit_common.design.selection import Selection
from silofit_common.likelihoods.loss import Loss
from silofit_common.statistics.evaluation import Evaluate, Ranks
from silofit_common.statistics.fitting import LikelihoodRequest
from silofit_common.statistics.noisy import Noisy
from silofit_common.statistics.request import PlanRequest, Request
from silofit_common.statistics.survey import Opening
from silofit_common.statistics.training import Fold, LossRequest

Fitted = tuple[Floats, Floats]  # each row's outcome, and its linear predictor


@dataclass(frozen=True)
class Weighting:
    """A sum in which each row counts by a weight that depends on the fit. One row must not hold most of them."""

    what: str
    cure: str
    row_weights: Callable[[], Floats]


@dataclass(frozen=True)
class Squares:
    """A sum in which each row counts by its squared residual."""

    residuals: Callable[[], Floats]
    by_least_squares: bool  # so the site's own fit can stand in for the pooled one, before there is one


@dataclass(frozen=True)
class GradientOf:
    """A gradient of a loss. With some losses, two gradients can differ by exactly one row."""

    loss: Loss
    fitted: Callable[[], Fitted]
    batch_size: int = 0  # 0 is all the rows
    # Where the first one will be taken: at a least-squares fit or at the mean, or at a scale that is not yet known.
    first_at: Literal["fit", "mean", "unknown"] = "mean"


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
    overlap: Plan | None = None  # whose rows are summed over the ids that the parties share
    held_out: Plan | None = None  # whose held-out rows are summed
    labelled: Callable[[], Rows | None] | None = None  # rows with an outcome of their own, which are fitted at the site
    headcounts: tuple[Headcount, ...] = ()

    # What depends on the fit
    weightings: tuple[Weighting, ...] = ()
    squares: Squares | None = None
    gradient: GradientOf | None = None
    optional: tuple[OptionalPart, ...] = ()

    # What the policy may forbid outright
    own_figures: str | None = None  # why it shows figures of this site alone
    scores_rows: bool = False
    unmaskable: bool = False  # no other party has these columns
    for_description: bool = False
    for_imputation: bool = False

    # Its place in a run
    is_plumbing: bool = False  # it uses nothing of the table
    opening: Opening | None = None
    will_spend: float | None = None  # it opens a run with noise, whose cost this is
    noisy: Noisy | None = None
    manifest: tuple[Request, ...] = ()  # requests that will follow
    feasible: Callable[[], None] | None = None  # raises FaultError if the site will not be able to answer

    def but(self, **changes: Any) -> "Footprint":
        return replace(self, **changes)


def plumbing(site: Site, request: Request) -> Footprint:
    return Footprint(is_plumbing=True)


def over_the_rows(site: Site, request: PlanRequest) -> Footprint:
    """A plain sum over the plan's rows, or over each of their folds."""
    own_figures = "site effects would show this site's own means" if request.plan.sites else None
    return Footprint(summed=request.plan, folds=request.fold_count, own_figures=own_figures)


def over_own_columns(site: Site, request: PlanRequest) -> Footprint:
    """The same. In a vertical or transfer run, the server gets it from each party by itself."""
    return over_the_rows(site, request).but(unmaskable=request.plan.selection.id_column is not None)


def for_description(site: Site, request: PlanRequest) -> Footprint:
    return over_the_rows(site, request).but(for_description=True)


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
    return Weighting("the fit's weights", cure, row_weights)


def at_a_fit(site: Site, request: LossRequest | LikelihoodRequest) -> Footprint:
    """A sum over the plan's rows at given coefficients. A family weighs each row by its fitted value."""
    footprint = over_the_rows(site, request)
    loss = request.loss
    if not loss.family:
        return footprint

    def information(block: Block) -> Floats:
        return block.weigh(loss.information(block.y, block.eta(request.coefficients)))

    return footprint.but(weightings=(fit_weighting(partial(each_row, site, request.plan, information, request.fold)),))


def gradient_of(site: Site, request: LossRequest | LikelihoodRequest, **details: Any) -> GradientOf | None:
    """None for a loss whose gradient changes smoothly with the fit."""
    if request.loss.quadratic or request.loss.family:
        return None

    def fitted() -> Fitted:
        y = each_row(site, request.plan, lambda block: block.y, request.fold)
        return y, each_row(site, request.plan, lambda block: block.eta(request.coefficients), request.fold)

    return GradientOf(request.loss, fitted, **details)


def with_gradient(site: Site, request: LossRequest | LikelihoodRequest, **details: Any) -> Footprint:
    return at_a_fit(site, request).but(gradient=gradient_of(site, request, **details))


def with_held_out_rows(site: Site, request: Evaluate | Ranks) -> Footprint:
    optional = OptionalPart(Footprint(held_out=request.plan), {"held_out": False})
    return at_a_fit(site, request).but(optional=(optional,) if request.held_out else ())
