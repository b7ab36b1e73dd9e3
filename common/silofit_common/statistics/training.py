"""Requests of training by rounds."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.fields import Label
from silofit_common.likelihoods.loss import SentLoss
from silofit_common.limits import MAX_EPOCHS, MAX_FOLDS
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Array, Count, Packet
from silofit_common.spec.options import Backend
from silofit_common.statistics.request import ModelRequest, PlanRequest, Says, Sum

Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
Thresholds = Annotated[tuple[float, ...], Field(max_length=1024)]
NARROW_FROM = 64  # columns. For fewer, the wide ring costs nothing that matters
ROWS = Sum("a count of rows")
LOSS = Sum("a total loss")

# The entry of a Flower strategy's config that holds a packed Train request.
JOB_ENTRY = "silofit-job"

# A site marks the first of these at or above its curvature. The largest marked one bounds the step size.
CURVATURE_GRID = 2.0 ** np.concatenate([np.arange(-160, -8, 1), np.arange(-8, 16, 0.125), np.arange(16, 220, 1)])


class Fold(Packet):
    """One cross-validation fold, or all the rows but that fold."""

    folds: int = Field(ge=2, le=MAX_FOLDS)
    index: int = Field(ge=0, lt=MAX_FOLDS)
    held_out: bool = False

    def in_the_log(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class Curvature(PlanRequest):
    route = "query.curvature"

    batch_size: Count

    def sums(self) -> dict[str, Sum]:
        return {"marks": Sum("one mark on a coarse grid, to set the step size", CURVATURE_GRID.shape)}


class LossRequest(ModelRequest):
    loss: SentLoss
    fold: Fold | None = None

    @property
    def fold_count(self) -> int:
        return self.fold.folds if self.fold else 1

    @property
    def question(self) -> object:
        return type(self), self.loss.kind


class Hessian(LossRequest):
    route = "query.hessian"

    fold: None = None

    def sums(self) -> dict[str, Sum]:
        return {"hessian": Sum("a Gram matrix of the terms, weighted by the fit", (upper_size(self.plan.width),))}


class MeasuringRequest(LossRequest):
    thresholds: Thresholds = ()  # count the residuals whose size is below each

    def sums(self) -> dict[str, Sum]:
        return {"rows": ROWS, "loss": LOSS, "below": Sum("counts of residual sizes", (len(self.thresholds),))}


class Measure(MeasuringRequest):
    route = "evaluate.measure"

    gradient: bool = False
    curvature: bool = False

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {
            "gradient": Sum("a total gradient", (self.plan.width * self.gradient,)),
            "curvature": Sum("the total curvature of the loss", (int(self.curvature),)),
        }


class Effort(Packet):
    partial: Annotated[bool, Says("whether the site's time ran out", from_data=False)]


class Controls(Packet):
    """SCAFFOLD's state. A site's control variate is its gradient where it last trained, which it works out anew."""

    pooled: Array
    points: Array  # in each row, coefficients and then the loss's scale
    last: dict[Label, Count]  # the row of each site that has trained


class Train(MeasuringRequest):
    route = "train.local"
    clear = Effort

    fold: None = None
    round: Count
    epochs: Epochs
    batch_size: Count
    step: float = Field(gt=0)
    # If given, the site's step is this over its number of steps, or `step` over its own curvature if that is less.
    reach: float | None = Field(default=None, gt=0)
    controls: Controls | None = None
    penalty: Array | None = None  # each weight's l1 strength, over each weight's l2 strength
    mu: float = Field(default=0.0, ge=0)
    pooled_gradient: Array | None = None  # FedSVRG's correction
    backend: Backend = "numpy"
    any_backend: bool = False  # the job left the choice open, so a site that lacks that one may use NumPy
    budget: float | None = Field(default=None, gt=0)  # seconds, after which the site sends what it has
    stragglers: dict[Label, Epochs] = {}  # simulated: these sites stop after fewer epochs
    by_own_strategy: bool = False  # the analyst's own code sets the coefficients, and reads each site's answer

    @property
    def question(self) -> object:
        """A user's strategy may set its own batches and epochs, which a site allows by its policy."""
        return super().question, self.by_own_strategy or (self.batch_size, self.epochs)

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {
            "coefficients": Sum("the trained coefficients times the row count", (self.plan.width,)),
            "control": Sum("the change in the total gradient", (self.plan.width * bool(self.controls),)),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pooled_gradient is not None and self.pooled_gradient.shape != self.coefficients.shape:
            raise ValueError("the pooled gradient does not fit the weights")
        if (controls := self.controls) and (
            controls.pooled.shape != self.coefficients.shape
            or controls.points.shape[1:] != (len(self.coefficients) + 1,)
            or max(controls.last.values(), default=-1) >= len(controls.points)
        ):
            raise ValueError("the control variates do not fit the weights")
        if self.penalty is not None and (self.penalty.shape != (2, len(self.coefficients)) or (self.penalty < 0).any()):
            raise ValueError("the penalty is negative, or does not fit the weights")
        return self
