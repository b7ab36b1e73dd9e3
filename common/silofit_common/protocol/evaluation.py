"""Requests about a finished fit: its errors, and the statistics that its standard errors need."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from silofit_common.packet import Array, Count, Label, Packet
from silofit_common.protocol.request import (
    Least,
    ModelRequest,
    PlanRequest,
    Request,
    Says,
    SentRequest,
    Sum,
    upper_size,
)
from silofit_common.protocol.training import LOSS, ROWS, LossRequest, Thresholds
from silofit_common.results.metrics import ERROR_SUMS
from silofit_common.results.model import Metrics

_OWN_ERROR = Says("the site's own error", summary=True)


class Summary(Packet):
    metrics: Annotated[Metrics | None, _OWN_ERROR] = None
    test_metrics: Annotated[Metrics | None, _OWN_ERROR] = None
    means: Annotated[dict[Label, float] | None, Says("the site's own column means", summary=True)] = None
    far: Annotated[tuple[Label, ...] | None, Says("the columns that lie far from the other sites'", summary=True)] = (
        None
    )


def far_cure(column: str) -> str:
    return f"If its unit or its coding differs, give that site's client --multiply {column}=FACTOR or --recode."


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
    least: Least = 1
    held_out: bool = True  # if false, the totals over the held-out rows are zero
    pooled: Pooled | None = None
    also: tuple[SentRequest, ...] = Field(default=(), max_length=8)  # further sums over the same plan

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
            if not isinstance(part, PlanRequest) or part.clear or part.plan.wire != self.plan.wire:
                raise ValueError("only sums over the same plan can share the exchange")
        if len(self.all_sums) < sum(len(part.sums()) for part in self.parts):
            raise ValueError("two sums have one name")
        return self


class Sandwich(ModelRequest):
    """Σ r²·zz'"""

    route = "evaluate.sandwich"

    def sums(self) -> dict[str, Sum]:
        says = "the HC1 matrix: a Gram matrix of the terms, weighted by squared residuals"
        return {"sandwich": Sum(says, (upper_size(self.plan.width),))}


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
        says, width = "the site's own slopes, weighted by their robust precision, and that precision", self.plan.width
        shapes = {"precision": (upper_size(width),), "pull": (width,), "distance": (), "own_slopes": ()}
        return {name: Sum(says, shape) for name, shape in shapes.items()}


class OwnFit(ModelRequest):
    route = "evaluate.own_fit"

    def sums(self) -> dict[str, Sum]:
        each = Sum("the squared error and the degrees of freedom that the site's own fit leaves")
        return {"own_squares": each, "own_freedom": each}
