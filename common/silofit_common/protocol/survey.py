"""Requests that open a run, agree on its columns and its scaler, and close it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from silofit_common.job import Job, LossName
from silofit_common.limits import MAX_COLUMNS, MAX_FOLDS
from silofit_common.protocol.packet import Array, Count, Label, Packet
from silofit_common.protocol.plan import Levels, Selection
from silofit_common.protocol.request import PlanRequest, Request, Shapes

ColumnKind = Literal["number", "text", "date", "empty"]


class Identity(Packet):
    name: Label


class Identify(Request):
    """For runtimes whose nodes have no names."""

    route = "query.identify"
    sends = "the site's name"
    clear = Identity


class Columns(Packet):
    kinds: dict[Label, ColumnKind] = Field(max_length=MAX_COLUMNS)
    min_group: Count


class Hello(Request):
    route = "query.hello"
    sends = "column names and kinds"
    clear = Columns

    anchor: Label  # a column that must be there, which shows that the header was found
    na: tuple[Label, ...] = ()
    secure: bool
    joined: bool = False
    scoring: bool = False


class Intent(Packet):
    """What the job will ask later, so that a site can refuse before it has sent any sum."""

    loss: LossName = "mse"
    gradient_rows: Count = 0
    folds: int = Field(default=1, ge=1, le=MAX_FOLDS)
    site_effects: bool = False

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(loss=job.loss, gradient_rows=job.gradient_rows, folds=job.cv or 1, site_effects=job.site_effects)


class Declaration(Packet):
    rows: Count
    held_out: Count
    dropped: Count
    missing: dict[Label, Count]
    levels: dict[Label, Levels]
    digest: Label


class Declare(Request):
    route = "query.declare"
    sends = "counts of rows and missing cells, category levels, and a fingerprint of the data"
    clear = Declaration

    selection: Selection
    intent: Intent = Intent()


class Verify(Request):
    """Asked on resume. Every answer about selected rows carries their fingerprint, so this one is otherwise empty."""

    route = "query.verify"
    sends = "a fingerprint of the data"

    selection: Selection
    secure: bool


class Means(PlanRequest):
    route = "query.means"
    sends = "a count and a sum for each term and the target"

    def shapes(self) -> Shapes:
        return {"counts": (len(self.plan.terms) + 1,), "totals": (len(self.plan.terms) + 1,)}


class Spread(PlanRequest):
    """Sums of deviations from the plan's fill values and offset, which are the pooled means."""

    route = "query.spread"
    sends = "a sum of squares for each term and the target"

    def shapes(self) -> Shapes:
        return {"totals": (len(self.plan.terms) + 1,), "squares": (len(self.plan.terms) + 1,)}


class Below(PlanRequest):
    route = "query.below"
    sends = "counts of values below shared thresholds"

    thresholds: Array  # one row for each numeric term

    def shapes(self) -> Shapes:
        return {"counts": self.thresholds.shape}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.thresholds.ndim != 2 or len(self.thresholds) != sum(term.level is None for term in self.plan.terms):
            raise ValueError("the thresholds do not fit the terms")
        return self


class Finish(Request):
    route = "query.finish"
    sends = "nothing"

    status: Literal[0, 1, 2]
    message: str = ""
    model: str | None = None
