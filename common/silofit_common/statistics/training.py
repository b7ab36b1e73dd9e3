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
HITS = "a count of the rows whose class the model gets right"

# The fields of Train that a Flower config sets, as Flower's strategies and examples spell them.
CONFIG_FIELDS = {
    "server-round": "round",
    "lr": "step",
    "proximal-mu": "mu",
    "local-epochs": "epochs",
    "batch-size": "batch_size",
}
# What a Flower config or a record of metrics may hold.
Entry = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]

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
    def shape(self) -> tuple[int, ...]:
        return self.loss.shape_of(self.plan.width)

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
        return {
            "hessian": Sum("a Gram matrix of the terms, weighted by the fit", (upper_size(self.coefficients.size),))
        }


class MeasuringRequest(LossRequest):
    leaves_out_none = True

    thresholds: Thresholds = ()  # count the residuals whose size is below each

    @property
    def standing(self) -> tuple[bytes, ...]:
        return (self.plan.wire,)

    def may_go_to(self, site: str) -> bool:
        """Return whether it holds all that this site would need, to step in for another."""
        return True

    def sums(self) -> dict[str, Sum]:
        return {
            "rows": ROWS,
            "loss": LOSS,
            "below": Sum("counts of residual sizes", (len(self.thresholds),)),
            "hits": Sum(HITS, (int(self.loss.outcome.is_unordered),)),
        }


class Measure(MeasuringRequest):
    route = "evaluate.measure"

    gradient: bool = False
    curvature: bool = False

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {
            "gradient": Sum("a total gradient", self.shape if self.gradient else (0,)),
            "curvature": Sum("the total curvature of the loss", (int(self.curvature),)),
        }


class MeasureHeldOut(Measure):
    """Also of the held-out rows. A site whose guards keep those back adds zeros."""

    route = "evaluate.held_out"

    held_out: bool = True

    @property
    def has_classes(self) -> bool:
        outcome = self.loss.outcome
        return outcome.is_unordered or (outcome.is_yes_or_no and not self.plan.selection.row_weights)

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {
            "test_rows": Sum("a count of held-out rows"),
            "test_loss": Sum("their total loss"),
            "test_squares": Sum("their total squared error", (int(not self.has_classes),)),
            "test_hits": Sum(HITS, (int(self.has_classes),)),
        }


class Effort(Packet):
    leaves_out_none = True

    partial: Annotated[bool, Says("whether the site's time ran out", from_data=False)]
    metrics: Annotated[dict[Label, Entry] | None, Says("what its own Flower mods add", from_data=False)] = None


class Controls(Packet):
    """SCAFFOLD's state. A site's control variate is its gradient where it last trained, which it works out anew."""

    pooled: Array
    points: Array  # in each row, the coefficients and then the loss's scale
    last: dict[Label, Count | None]  # for each site that may be asked, its row if it has trained


class Sharing(Packet):
    """For a site's own local rule, which may keep a state and share one vector."""

    pooled: Array  # the mean of what all the sites last shared
    last: dict[Label, Count]  # for each site that may be asked, the last round that counted it, or 0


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
    sharing: Sharing | None = None
    penalty: Array | None = None  # each term's l1 strength, over each term's l2 strength
    mu: float = Field(default=0.0, ge=0)
    pooled_gradient: Array | None = None  # FedSVRG's correction
    backend: Backend = "numpy"
    any_backend: bool = False  # the job left the choice open, so a site that lacks that one may use NumPy
    budget: float | None = Field(default=None, gt=0)  # seconds, after which the site sends what it has
    stragglers: dict[Label, Epochs] = {}  # simulated: these sites stop after fewer epochs
    by_own_strategy: bool = False  # the analyst's own code sets the coefficients
    config: dict[Label, Entry] | None = None  # the rest of a Flower strategy's config, for a site's own mods

    @property
    def question(self) -> object:
        """A user's strategy may set its own batches and epochs, which a site allows by its policy."""
        return super().question, self.by_own_strategy or (self.batch_size, self.epochs)

    @property
    def standing(self) -> tuple[bytes, ...]:
        return (*super().standing, *([] if self.penalty is None else [self.penalty.astype("<f8").tobytes()]))

    def may_go_to(self, site: str) -> bool:
        return all(site in each.last for each in (self.controls, self.sharing) if each)

    def sums(self) -> dict[str, Sum]:
        return super().sums() | {
            "coefficients": Sum("the trained coefficients times the row count", self.shape),
            "control": Sum("the change in the total gradient", self.shape if self.controls else (0,)),
            "shared": Sum("the change in what its own rule shares", self.shape if self.sharing else (0,)),
            "steepness": Sum("its curvature on a coarse grid, times the row count", (int(bool(self.reach)),)),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        pooled = [self.pooled_gradient, *(each.pooled for each in (self.controls, self.sharing) if each)]
        if any(each is not None and each.shape != self.shape for each in pooled):
            raise ValueError("a pooled vector does not fit the weights")
        if (controls := self.controls) and (
            controls.points.shape[1:] != (self.coefficients.size + 1,)
            or any(row is not None and row >= len(controls.points) for row in controls.last.values())
        ):
            raise ValueError("the control variates do not fit the weights")
        if self.config and not self.by_own_strategy:
            raise ValueError("only a strategy of the analyst's own has a config")
        if self.penalty is not None and (self.penalty.shape != (2, self.plan.width) or (self.penalty < 0).any()):
            raise ValueError("the penalty is negative, or does not fit the weights")
        return self
