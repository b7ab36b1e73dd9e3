"""Requests that train and evaluate."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.job import Backend, LossName
from silofit_common.limits import MAX_EPOCHS, MAX_FOLDS
from silofit_common.maths.metrics import ERROR_SUMS
from silofit_common.model import Metrics
from silofit_common.protocol.packet import Array, Count, Label, Packet
from silofit_common.protocol.request import ModelRequest, PlanRequest, Shapes, upper_size

Epochs = Annotated[int, Field(ge=1, le=MAX_EPOCHS)]
Thresholds = Annotated[tuple[float, ...], Field(max_length=1024)]

# The entry of a Flower strategy's config that holds a packed Train request.
JOB_ENTRY = "silofit-job"

# A site marks the first of these at or above its curvature. The largest marked one bounds the step size.
CURVATURE_GRID = 2.0 ** np.concatenate([np.arange(-160, -8, 1), np.arange(-8, 16, 0.125), np.arange(16, 220, 1)])


class Fold(Packet):
    """One cross-validation fold, or all the rows but that fold."""

    folds: int = Field(ge=2, le=MAX_FOLDS)
    index: int = Field(ge=0, lt=MAX_FOLDS)
    held_out: bool = False


class Curvature(PlanRequest):
    route = "query.curvature"
    sends = "one mark on a coarse grid, to set the step size"

    batch_size: Count

    def shapes(self) -> Shapes:
        return {"marks": CURVATURE_GRID.shape}


class LossRequest(ModelRequest):
    loss: LossName
    delta: float = Field(default=1.0, gt=0)
    thresholds: Thresholds = ()  # count the residuals whose size is below each


class Measure(LossRequest):
    route = "evaluate.measure"
    sends = "a total loss, counts of residual sizes, and a total gradient where asked"

    gradient: bool = False
    fold: Fold | None = None

    def shapes(self) -> Shapes:
        gradient = self.plan.width if self.gradient else 0
        return {"rows": (), "loss": (), "below": (len(self.thresholds),), "gradient": (gradient,)}


class Effort(Packet):
    partial: bool


class Train(LossRequest):
    route = "train.local"
    sends = "the trained weights times the row count, a total loss, and counts of residual sizes"
    clear = Effort

    round: Count
    epochs: Epochs
    batch_size: Count
    step: float = Field(gt=0)
    penalty: Array | None = None  # each weight's l1 strength, over each weight's l2 strength
    mu: float = Field(default=0.0, ge=0)
    pooled_gradient: Array | None = None  # FedSVRG's correction
    backend: Backend = "numpy"
    budget: float | None = Field(default=None, gt=0)  # seconds, after which the site sends what it has
    stragglers: dict[Label, Epochs] = {}  # simulated: these sites stop after fewer epochs

    def shapes(self) -> Shapes:
        return {"rows": (), "loss": (), "below": (len(self.thresholds),), "weights": (self.plan.width,)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pooled_gradient is not None and self.pooled_gradient.shape != self.weights.shape:
            raise ValueError("the pooled gradient does not fit the weights")
        if self.penalty is not None and (self.penalty.shape != (2, len(self.weights)) or (self.penalty < 0).any()):
            raise ValueError("the penalty is negative, or does not fit the weights")
        return self


class Gram(PlanRequest):
    route = "query.gram"
    sends = "the Gram matrix of the terms and the target"

    folds: int = Field(default=1, ge=1, le=MAX_FOLDS)

    def shapes(self) -> Shapes:
        return {"rows": (self.folds,), "gram": (self.folds, upper_size(self.plan.width + 1))}


class SmoothedRequest(ModelRequest):
    """About the loss sqrt(r² + smoothing²), which tends to MAE. A policy must allow it, as it must full-batch MAE."""

    smoothing: float = Field(gt=0)
    fold: Fold | None = None


class Newton(SmoothedRequest):
    route = "query.newton"
    sends = "a gradient and a Hessian that depend on the residuals"

    def shapes(self) -> Shapes:
        return {"rows": (), "gradient": (self.plan.width,), "hessian": (upper_size(self.plan.width),)}


class Trials(SmoothedRequest):
    route = "query.trials"
    sends = "total losses at trial weights"

    direction: Array
    steps: Thresholds

    def shapes(self) -> Shapes:
        return {"losses": (len(self.steps),)}


class Summary(Packet):
    """A site's own figures. Each is left out unless its policy allows it."""

    metrics: Metrics | None = None
    test_metrics: Metrics | None = None
    means: dict[Label, float] | None = None


class Evaluate(LossRequest):
    """Here the thresholds are the edges of a histogram of signed residuals."""

    route = "evaluate.final"
    sends = "error totals, a residual histogram, and the site's own error and column means if its policy allows"
    clear = Summary

    sandwich: bool = False  # Σ r²·zz', for HC1 standard errors
    own_fit: bool = False  # the squares and degrees of freedom left by the site's own fit

    def shapes(self) -> Shapes:
        return {
            "loss": (),
            "train": (ERROR_SUMS,),
            "test": (ERROR_SUMS,),
            "below": (len(self.thresholds),),
            "huber": (2 * (self.loss == "huber"),),  # rows inside ±δ, and Σψ²
            "sandwich": (upper_size(self.plan.width) * self.sandwich,),
            "own_fit": (2 * self.own_fit,),
        }
