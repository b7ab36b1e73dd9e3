"""Requests of vertical and transfer runs, where parties hold different columns about the same people."""

from typing import Self

from pydantic import Field, model_validator

from silofit_common.limits import MAX_IDS, MAX_MESSAGE_BYTES, MAX_TERMS
from silofit_common.protocol.masking import KeyShare
from silofit_common.protocol.packet import Array, Blob, Count, Label, Packet
from silofit_common.protocol.plan import Selection, SentPlan
from silofit_common.protocol.request import PlanRequest, Request
from silofit_common.protocol.training import Fold

MAX_PARTIES = 16
HASH_BYTES = 16
HASHES_PER_CHUNK = 2**20
CHUNK_BYTES = MAX_MESSAGE_BYTES // 4
CROSS_BITS = 31  # for columns of norm 1, so that a product of two fits a 64-bit ring
SCORE_BITS = 36  # for scores in units of the target's sd


class Sealed(Packet):
    secrets: dict[Label, Blob] = Field(max_length=MAX_PARTIES)


class Agree(Request):
    """The first party by name draws the run's secret and seals it for each of the others."""

    route = "query.agree"
    sends = "a secret, sealed for the other parties"
    clear = Sealed

    keys: dict[Label, KeyShare] = Field(min_length=2, max_length=MAX_PARTIES)


class IdHashes(Packet):
    count: int = Field(ge=0, le=MAX_IDS)
    dropped: Count
    missing: dict[Label, Count]
    hashes: Blob


class Hashes(Request):
    route = "query.hashes"
    sends = "sorted keyed hashes of the ids, and counts of rows and missing cells"
    clear = IdHashes

    selection: Selection
    levels: dict[Label, tuple[Label, ...]] = {}  # in scoring, rows with other levels are left out
    sealed: Blob
    chunk: Count


class Match(Request):
    route = "query.match"
    sends = "nothing"

    shared: Blob  # a bit for each hash that the party sent


class MaskedBlock(Packet):
    block: Blob
    corrections: dict[Label, Blob] = Field(max_length=MAX_PARTIES)


class Cross(PlanRequest):
    """One chunk of the matched rows under a one-time mask, with terms that let only the cross products out."""

    route = "query.cross"
    sends = "masked columns and masked correction terms"
    clear = MaskedBlock

    nonce: Blob
    widths: dict[Label, int] = Field(min_length=2, max_length=MAX_PARTIES)
    norms: Array  # at least the norm of each of the party's columns
    chunks: int = Field(ge=1, le=10**6)
    chunk: Count
    fold: Fold | None = None
    teacher: bool = False  # send the scores of the party's own model, and its labels, instead of its columns

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chunk >= self.chunks or self.norms.ndim != 1 or not (self.norms > 0).all():
            raise ValueError("the chunk or the norms are out of range")
        if min(self.widths.values()) < 1 or sum(self.widths.values()) > MAX_TERMS + 1:
            raise ValueError("the widths are out of range")
        return self


class Teaching(Packet):
    mean: float  # of the source's labels on the overlap
    norms: tuple[float, float]  # of its scores and of those labels, both centred


class Teach(PlanRequest):
    route = "query.teach"
    sends = "the mean of the labels on the overlap, and the spread of those and of the source model's scores"
    clear = Teaching


class Lesson(Packet):
    intercept: float
    weights: Array
    labels: Count
    trust: float
    rmse: float | None  # leave-one-out, with the source
    rmse_alone: float | None


class Learn(PlanRequest):
    route = "train.learn"
    sends = "the fitted weights, the number of own labels, and validation errors if the policy allows"
    clear = Lesson

    target: Label
    teaching: Teaching
    cross: Array  # the terms times the source's scores and times its labels, summed over the overlap


class ScoreShare(Packet):
    share: Blob


class Score(Request):
    """A party's part of each matched row's prediction. The label holder also gets the others' masked total."""

    route = "query.score"
    sends = "masked parts of the predictions"
    clear = ScoreShare

    plan: SentPlan
    weights: Array
    unit: float = Field(gt=0)
    receiver: Label
    intercept: float = 0.0
    others: Blob | None = None
