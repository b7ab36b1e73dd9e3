"""Requests of vertical and transfer runs, where parties hold different columns about the same people."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from silofit_common.design.plan import Plan, SentPlan
from silofit_common.design.selection import Selection
from silofit_common.fields import Label
from silofit_common.limits import MAX_IDS, MAX_MESSAGE_BYTES, MAX_TERMS
from silofit_common.packet import Array, Blob, Count, Packet
from silofit_common.statistics.masking import KeyShare
from silofit_common.statistics.request import PlanRequest, Request, Says
from silofit_common.statistics.survey import ROW_COUNTS
from silofit_common.statistics.training import Fold

MAX_PARTIES = 16
HASH_BYTES = 16
HASHES_PER_CHUNK = 2**20
CHUNK_BYTES = MAX_MESSAGE_BYTES // 4
CROSS_BITS = 31  # for columns of norm 1, so that a product of two fits a 64-bit ring
SCORE_BITS = 36  # for scores in units of the target's sd

IdStyle = Literal["leading zeros", "decimal points", "capitals"]


class Sealed(Packet):
    secrets: Annotated[
        dict[Label, Blob],
        Field(max_length=MAX_PARTIES),
        Says("a secret, sealed for the other parties", from_data=False),
    ]


class Agree(Request):
    """The first party by name draws the run's secret and seals it for each of the others."""

    route = "query.agree"
    clear = Sealed

    keys: dict[Label, KeyShare] = Field(min_length=2, max_length=MAX_PARTIES)


class IdHashes(Packet):
    count: Annotated[int, Field(ge=0, le=MAX_IDS), ROW_COUNTS]
    hashes: Annotated[Blob, Says("sorted keyed hashes of the ids")]
    spelling: Annotated[
        tuple[IdStyle, ...], Says("whether the ids have leading zeros, decimal points or capitals")
    ] = ()


class Hashes(Request):
    route = "query.hashes"
    clear = IdHashes

    selection: Selection
    levels: dict[Label, tuple[Label, ...]] = {}  # in scoring, rows with other levels are left out
    sealed: Blob
    chunk: Count


class Match(Request):
    route = "query.match"

    shared: Blob  # a bit for each hash that the party sent
    to_score: bool = False  # and not to fit


class MaskedBlock(Packet):
    block: Annotated[Blob, Says("columns under one-time masks")]
    corrections: Annotated[dict[Label, Blob], Field(max_length=MAX_PARTIES), Says("masked correction terms")]


def marks_of(plan: Plan) -> list[tuple[str, str | bool]]:
    """Return the yes/no columns whose products show where two parties' columns set few people apart.

    Each is a variable with one of its levels, or with whether a number has its commonest value. A row of ones follows.
    """
    selection = plan.selection
    numbers = [name for name in (*selection.features, selection.target) if name and name not in selection.categorical]
    levels = [(name, level) for name, own in plan.levels.items() for level in own]
    return [*levels, *((name, is_usual) for name in numbers for is_usual in (True, False))]


class Cross(PlanRequest):
    """One chunk of the matched rows under a one-time mask, with terms that let only the cross products out."""

    route = "query.cross"
    clear = MaskedBlock

    nonce: Blob
    widths: dict[Label, int] = Field(min_length=2, max_length=MAX_PARTIES)
    norms: Array  # at least the norm of each of the party's columns
    chunks: int = Field(ge=1, le=10**6)
    chunk: Count
    fold: Fold | None = None
    teacher: bool = False  # send the scores of the party's own model, and its labels, instead of its columns
    marks: bool = False  # or send the `marks_of` its plan

    @property
    def fold_count(self) -> int:
        return self.fold.folds if self.fold else 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chunk >= self.chunks or self.norms.ndim != 1 or not (self.norms > 0).all():
            raise ValueError("the chunk or the norms are out of range")
        if min(self.widths.values()) < 1 or sum(self.widths.values()) > 2 * (MAX_TERMS + MAX_PARTIES + 1):
            raise ValueError("the widths are out of range")
        return self


class Teaching(Packet):
    mean: Annotated[float, Says("the mean of the labels on the overlap")]
    norms: Annotated[tuple[float, float], Says("the spread of the source model's scores and of the labels there")]


class Teach(PlanRequest):
    route = "query.teach"
    clear = Teaching


class Lesson(Packet):
    intercept: Annotated[float, Says("the fitted weights")]
    coefficients: Annotated[Array, Says("the fitted weights")]
    labels: Annotated[Count, Says("the number of own labels")]
    trust: Annotated[float, Says("how far the source is trusted")]
    rmse: Annotated[float | None, Says("validation errors", summary=True)]  # leave-one-out, with the source
    rmse_alone: Annotated[float | None, Says("validation errors", summary=True)]


class Learn(PlanRequest):
    route = "train.learn"
    clear = Lesson

    target: Label
    teaching: Teaching
    cross: Array  # the terms times the source's scores and times its labels, summed over the overlap
    own_labels: bool = True  # weigh the source against the learner's own labels


class ScoreShare(Packet):
    share: Annotated[Blob, Says("masked parts of the predictions")]


class Score(Request):
    """A party's part of each matched row's prediction. The label holder also gets the others' masked total."""

    route = "query.score"
    clear = ScoreShare

    plan: SentPlan
    coefficients: Array
    unit: float = Field(gt=0)
    receiver: Label
    intercept: float = 0.0
    others: Blob | None = None
