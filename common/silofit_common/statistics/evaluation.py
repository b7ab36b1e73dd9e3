"""Requests about a finished fit: its errors, and the statistics that its standard errors need."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from silofit_common.fields import Label
from silofit_common.maths.triangles import upper_size
from silofit_common.names import listing
from silofit_common.packet import Array, Count, Packet
from silofit_common.results.sites import ERROR_SUMS, Metrics
from silofit_common.statistics.fitting import OUTSIDE, LikelihoodRequest
from silofit_common.statistics.request import ModelRequest, PlanRequest, Request, Says, SentRequest, Sum
from silofit_common.statistics.training import LOSS, ROWS, LossRequest, Thresholds

_OWN_ERROR = Says("the site's own error", summary=True)


class Summary(Packet):
    metrics: Annotated[Metrics | None, _OWN_ERROR] = None
    test_metrics: Annotated[Metrics | None, _OWN_ERROR] = None
    means: Annotated[dict[Label, float] | None, Says("the site's own column means", summary=True)] = None
    far: Annotated[tuple[Label, ...] | None, Says("the columns that lie far from the other sites'", summary=True)] = (
        None
    )


def far_warning(columns: Sequence[str], where: str = "") -> str:
    """Return a warning of one line, however many columns there are."""
    named = listing((f"'{name}'" for name in columns), 5)
    finding = f"column {named}{where} lies" if len(columns) == 1 else f"the columns {named}{where} lie"
    return (
        f"{finding} far from the other sites' values. If a unit or a coding differs, give that site's client "
        f"--multiply {columns[0]}=FACTOR or --recode."
    )


class Pooled(Packet):
    """Of each term and then the target. With these, a site can tell for itself whether it stands apart."""

    rows: Count
    mean: Array
    sd: Array


class Evaluate(LossRequest):
    route = "evaluate.final"
    clear = Summary

    fold: None = None
    edges: Thresholds = ()  # of a histogram of y minus its prediction
    held_out: bool = True  # if false, the totals over the held-out rows are zero
    pooled: Pooled | None = None
    also: tuple[SentRequest, ...] = Field(default=(), max_length=8)  # further sums over the same plan
    by_site: bool = True

    @property
    def asks_for_own_figures(self) -> bool:
        return self.by_site

    @property
    def parts(self) -> tuple[Request, ...]:
        return (self, *self.also)

    def sums(self) -> dict[str, Sum]:
        return {
            "loss": LOSS,
            "train": Sum("error totals", (ERROR_SUMS,)),
            "test": Sum("error totals", (ERROR_SUMS,)),
            "below": Sum("a histogram of the residuals", (len(self.edges),)),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        for part in self.also:
            if part.about is None or part.clear or part.about.wire != self.plan.wire:
                raise ValueError("only sums over the same plan can share the exchange")
        if len(self.all_sums) < sum(len(part.sums()) for part in self.parts):
            raise ValueError("two sums have one name")
        return self


class UnseenLoss(LikelihoodRequest):
    """Minus the log-likelihood of rows that the fit has not seen: those of a fold, or those that are held out.

    Where rows are compared with each other, a fold's is that of all the rows less that of the other folds (Verweij and
    van Houwelingen 1993), and held-out rows are compared among themselves.
    """

    route = "evaluate.unseen_loss"
    held_out: bool = False  # with neither this nor a fold, the totals are zero

    def sums(self) -> dict[str, Sum]:
        pairs = "counts of the pairs of held-out people whom the fit ranks rightly, wrongly and alike"
        ranks_pairs = self.likelihood.compares_within_sites and self.fold is None
        return {"rows": ROWS, "loss": LOSS, "outside": OUTSIDE, "pairs": Sum(pairs, (3 * ranks_pairs,))}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fold and (self.held_out or not self.fold.held_out):
            raise ValueError("the rows are those of one fold, or those that are held out")
        return self


class Sandwich(LikelihoodRequest):
    """Σ s·s' over the rows, or over their clusters, where s is the gradient. For squared error s is r·z."""

    route = "evaluate.sandwich"
    clusters: Literal["site", "column"] | None = None
    hat: Array | None = None  # for HC3: a row's leverage is its information times the squared length of z·hat

    def sums(self) -> dict[str, Sum]:
        says = (
            f"the {'HC1' if self.hat is None else 'HC3'} matrix: a Gram matrix of the terms, weighted by squared "
            "residuals"
        )
        if self.clusters:
            says = "the squares of each cluster's total gradient"
        count = Sum("a count of clusters", (int(bool(self.clusters)),))
        return {"sandwich": Sum(says, (upper_size(self.count),)), "clusters": count}


class Information(LikelihoodRequest):
    route = "evaluate.information"

    def sums(self) -> dict[str, Sum]:
        return {"information": Sum("a Gram matrix of the terms, weighted by the fit", (upper_size(self.count),))}


class Densities(PlanRequest):
    """For a quantile's errors (Hendricks and Koenker 1992). A row's density is 1/(z·gap), so no residual is used."""

    route = "evaluate.densities"
    gap: Array
    smallest: float = Field(gt=0)  # of z·gap, where the two neighbouring fits meet or cross

    def sums(self) -> dict[str, Sum]:
        each = Sum("Gram matrices of the terms, weighted by a fitted density", (upper_size(self.plan.width),))
        return {"information": each, "spread": each}


class DevianceTotals(LossRequest):
    route = "evaluate.likelihood"
    mean: float  # of the model that has only an intercept

    def sums(self) -> dict[str, Sum]:
        each = Sum("totals for the deviance, the dispersion and the AIC")
        return dict.fromkeys(("pearson", "null", "saturated", "impure"), each)


class Varies(PlanRequest):
    route = "evaluate.varies"

    def sums(self) -> dict[str, Sum]:
        return {"varies": Sum("whether each feature varies within the site", (len(self.plan.selection.features),))}


class Gradient(LossRequest):
    """For judging how far a fit is from the optimum. A site whose policy would refuse it sends zeros instead."""

    route = "evaluate.gradient"

    withheld: bool = False

    def sums(self) -> dict[str, Sum]:
        curvature = Sum("the total curvature of the loss")
        return {
            "gradient": Sum("a total gradient", (self.plan.width,)),
            "total_curvature": curvature,
            "gradient_rows": ROWS,
        }


class Slopes(LossRequest):
    route = "evaluate.slopes"

    def sums(self) -> dict[str, Sum]:
        each = Sum("totals of the loss's curvature and squared gradient")
        return {"curvature": each, "squared_gradient": each}


class OwnSlopes(ModelRequest):
    """For a robust test of equal slopes: P, P·b and b'·P·b, where the site's own slopes b have the precision P."""

    route = "evaluate.own_slopes"

    def sums(self) -> dict[str, Sum]:
        says = "the site's own slopes, weighted by their robust precision, and that precision"
        width = self.plan.width
        shapes = {"precision": (upper_size(width),), "pull": (width,), "distance": (), "own_slopes": ()}
        return {name: Sum(says, shape) for name, shape in shapes.items()}


class OwnFit(ModelRequest):
    route = "evaluate.own_fit"

    def sums(self) -> dict[str, Sum]:
        each = Sum("the squared error and the degrees of freedom that the site's own fit leaves")
        return {"own_squares": each, "own_freedom": each}


class LevelCounts(PlanRequest):
    """For a paper's table: the rows that have each level of each category, in the plan's order, and their events."""

    route = "evaluate.level_counts"

    def sums(self) -> dict[str, Sum]:
        levels = sum(map(len, self.plan.levels.values()))
        if getattr(self.plan.selection.outcome, "start", None):
            return {"level_counts": Sum("counts of rows, of events and of people at each level", (levels, 3))}
        return {"level_counts": Sum("counts of rows and of events at each level", (levels, 2))}
