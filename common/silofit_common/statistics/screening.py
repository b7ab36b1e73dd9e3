"""Requests by which the sites approve and screen a study, before any of its sums is opened.

The gate answers these itself. docs/disclosure.md says what each step shows, and to whom.
"""

import hashlib
from typing import Annotated, Any, Literal

from pydantic import Field

from silofit_common.design.plan import INTERCEPT
from silofit_common.fields import Label
from silofit_common.limits import MAX_ANALYSES, MAX_SITES, MAX_WEIGHTINGS
from silofit_common.maths.triangles import upper_size
from silofit_common.packet import Array, Count, Packet
from silofit_common.results.loading import parse_model
from silofit_common.spec.study import Study
from silofit_common.statistics.masking import KeyShare
from silofit_common.statistics.request import Request, Says, SentRequest, Sum
from silofit_common.statistics.survey import FINGERPRINT, LIMITS, Manifest

Text = Annotated[str, Field(max_length=2000)]
Sites = Annotated[tuple[Label, ...], Field(max_length=MAX_SITES)]
Tag = bytes  # a keyed hash that stands for a group of people or for a column. The server lacks the key

POWER = 8  # the sum of this power of some shares shows about how large the largest is

_EXPORT = Says("for a submitted study, a keyed mark of its table and when that was saved")
_DECISION = Says("whether the study is approved", from_data=False)
_VERDICT = Says("the site's verdict, and its reasons")
_TAGS = Says("scrambled names of groups and of columns, which the server cannot read")


class Exported(Packet):
    """Which export a site serves. Only a standing server is told."""

    export: Annotated[str, _EXPORT] = Field(default="", pattern="^([0-9a-f]{12})?$")
    saved: Annotated[str, _EXPORT] = Field(default="", pattern="^[-0-9 :UTC]{0,20}$")


class ApprovalState(Exported):
    state: Annotated[Literal["approved", "waiting", "refused"], _DECISION]
    study: Annotated[Label, _DECISION] = ""  # its id, which `silofit approve` takes
    reason: Annotated[Text, _DECISION] = ""
    guards: Annotated[bool, LIMITS] = False
    min_group: Annotated[Count, LIMITS] = 0
    has_room: Annotated[bool, Says("whether it has the memory for several analyses at once")] = False

    def in_the_log(self) -> dict[str, Any]:
        return {"study": self.study, "decision": self.state, "reason": self.reason, "export": self.export}


class StoredModel(Packet):
    """A model in a file, as a site is asked to approve its validation."""

    coefficients: dict[str, float]  # with the intercept first
    terms: Label  # a fingerprint of how each is worked out


def stored_models(study: Study) -> dict[str, StoredModel]:
    found = {}
    for name, text in study.models.items():
        model = parse_model(text, name)
        terms = hashlib.sha256(model.model_dump_json(include={"terms", "derived"}).encode()).hexdigest()[:16]
        found[name] = StoredModel(coefficients={INTERCEPT: model.intercept} | model.coefficients, terms=terms)
    return found


class Propose(Request):
    """The first request of a study. It holds no code and no path, only options and coefficients."""

    route = "query.propose"
    clear = ApprovalState

    title: Text = ""
    purpose: Text = ""
    analyst: Text = ""
    analyses: dict[str, str] = Field(max_length=MAX_ANALYSES)  # the options of each, as JSON
    models: dict[str, StoredModel] = Field(default={}, max_length=MAX_ANALYSES)  # those that it validates
    id: str = Field(default="", pattern="^([0-9a-f]{16})?$")  # a submitted study has one of its own
    sites: tuple[Label, ...] = Field(default=(), max_length=MAX_SITES)
    version: Count = 1
    continues: bool = (
        False  # it follows other analyses over one connection, so the site keeps the table that it has read
    )


class Reason(Packet):
    """Why a site refuses. It names a rule, columns and a cure, and holds no count or value from the data."""

    analyses: tuple[str, ...] = ()
    text: Text
    lifted_by: Literal["blur", "evening"] | None = None  # the server then asks again, and nothing is refused


class Verdict(Packet):
    reasons: Annotated[tuple[Reason, ...], _VERDICT] = ()
    has_doubts: Annotated[bool, _VERDICT] = False  # somebody is not hidden by the site's own rows alone
    shows_own: Annotated[tuple[str, ...], _VERDICT] = ()  # the analyses in which it would give figures for itself alone
    doubted_columns: Annotated[tuple[Tag, ...], _TAGS] = ()
    digests: Annotated[dict[str, Label], FINGERPRINT] = {}

    def in_the_log(self) -> dict[str, Any]:
        reasons: dict[str, Any] = {}
        for each in self.reasons:
            heading = f"needs {each.lifted_by}" if each.lifted_by else "refusals"
            reasons.setdefault(heading, []).append(each.model_dump(exclude={"lifted_by"}))
        return reasons


class Screened(Packet):
    name: str = Field(max_length=200)
    requests: Manifest
    pooled: bool  # each of its sums is masked, and has every site in it
    keep_back: Sites = ()  # these give no figures for themselves alone, so that they can hide a small site


class Screen(Request):
    """Each site judges all that a study will ask, on its own rows."""

    route = "query.screen"
    clear = Verdict

    analyses: tuple[Screened, ...] = Field(max_length=MAX_ANALYSES)
    roster: Sites
    adds: bool = False  # it adds to the last screening, as a spline does once its knots are known

    @property
    def concerns(self) -> tuple[Request, ...]:
        return tuple(part for each in self.analyses for request in each.requests for part in request.parts)


class RowMarks(Packet):
    marks: Annotated[dict[str, Label], FINGERPRINT]  # by analysis


class MarkRows(Request):
    """Asks for a fingerprint of each screened analysis's rows. Its secret weights follow from all of them."""

    route = "query.mark_rows"
    clear = RowMarks


class Envelopes(Packet):
    sealed: Annotated[dict[Label, bytes], Says("a secret, sealed for each other site", from_data=False)]


class MakeSecret(Request):
    """Asked of the roster's first site."""

    route = "query.make_secret"
    clear = Envelopes
    keys: dict[Label, KeyShare] = Field(max_length=MAX_SITES)


class Doubt(Packet):
    """A group of people that is too small at some site."""

    group: Tag
    need: int = Field(ge=1)  # the people that it must hold
    hides: Tag = b""  # the part of a table to suppress if it is too small. Without one, the study is refused
    is_tallied: bool = False  # or neither: the sites are told how many people it has, up to the need


class Doubts(Packet):
    doubts: Annotated[tuple[Doubt, ...], _TAGS]


class NameLargeGroups(Request):
    """Hands a site the secret, and asks for the groups that are large enough there by themselves."""

    route = "query.name_large_groups"
    clear = Doubts

    keys: dict[Label, KeyShare] = Field(max_length=2)  # the site's own and the first site's
    sealed: bytes
    relying: Sites  # those that have doubts


class NameDoubts(Request):
    """Asks for a site's small groups, less those that are large at two sites. They would tell who its people are."""

    route = "query.name_doubts"
    clear = Doubts

    large_enough: tuple[Doubt, ...]


class CountDoubted(Request):
    """Each site adds the share of each group's need that it meets, up to 1, and a power of the share that it knows.

    A group is large enough if the total, less the largest share that one site could subtract, is still 1.
    """

    route = "query.count_doubted"
    follows_a_fit = True
    doubts: tuple[Doubt, ...]

    @property
    def is_narrow(self) -> bool:
        return True

    def sums(self) -> dict[str, Sum]:
        return {"shares": Sum("capped counts of groups that the server cannot name", (len(self.doubts), 2))}


class JudgeCounts(Request):
    route = "query.judge_counts"
    clear = Verdict

    large_enough: tuple[Doubt, ...]
    too_small: tuple[Doubt, ...]
    tallies: tuple[tuple[Doubt, Count], ...] = ()


class Matrix(Packet):
    """The vectors that one column is summed with, and the size of each as a power of 2, shifted by a secret amount."""

    column: Tag
    vectors: tuple[Tag, ...]
    sizes: tuple[int, ...]

    @property
    def by_vector(self) -> dict[Tag, int]:
        return dict(zip(self.vectors, self.sizes, strict=True))


class Matrices(Packet):
    matrices: Annotated[tuple[Matrix, ...], _TAGS]


class ListVectors(Request):
    route = "query.list_vectors"
    clear = Matrices
    columns: tuple[Tag, ...]


class OnMatrices(Request):
    """Each step of the pooled test of leverage repeats what the server has worked out so far."""

    matrices: tuple[Matrix, ...]
    rough: tuple[Array, ...] = ()  # for each matrix, what whitens a distorted copy of the total
    exact: tuple[Array, ...] = ()  # and what then whitens the total of the sites' second matrices

    def whiteners(self, place: int) -> list[Array]:
        return [each[place] for each in (self.rough, self.exact) if each]


class SumMatrices(OnMatrices):
    """The Gram matrices, under a secret transform. With `rough` they are whitened, and with `exact` also squared."""

    route = "query.sum_matrices"
    follows_a_fit = True

    @property
    def is_narrow(self) -> bool:
        return True

    def sums(self) -> dict[str, Sum]:
        says = "Gram matrices under a transform that the server does not know"
        return {str(place): Sum(says, (upper_size(len(each.vectors)),)) for place, each in enumerate(self.matrices)}


class JudgeLeverage(OnMatrices):
    """Against `rough` alone, or, once they are known, against bounds on the totals less any one site."""

    route = "query.judge_leverage"
    clear = Verdict
    bounds: tuple[Array, ...] = ()


class Weigh(Request):
    """The pooled totals of the weights that the rows would have in another request's sums."""

    route = "query.weigh"
    follows_a_fit = True
    request: SentRequest
    weightings: Count = Field(le=MAX_WEIGHTINGS)

    @property
    def concerns(self) -> tuple[Request, ...]:
        return self.request.parts

    def sums(self) -> dict[str, Sum]:
        return {"totals": Sum("totals of the rows' weights in a sum, and of their squares", (self.weightings, 3))}
