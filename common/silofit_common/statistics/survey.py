"""Requests that open a run, agree on its columns and its scaler, and close it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from silofit_common.design.schema import ColumnKind, Vocabulary
from silofit_common.design.selection import LATE_ROWS, Cleaning, Levels, Selection
from silofit_common.fields import Label
from silofit_common.limits import MAX_COLUMNS
from silofit_common.packet import Array, Blob, Count, Packet
from silofit_common.results.sites import SiteRecord
from silofit_common.statistics.request import PlanRequest, Request, Says, SentRequest, Sum

ROW_COUNTS = Says("counts of rows and missing cells")
LIMITS = Says("the limits that the policy sets", from_data=False, from_policy=True)
FINGERPRINT = Says("a fingerprint of the data", from_data=False)
ROUGHNESS = Says("whether the site added slight noise to the sums behind the standard errors", from_data=False)


class Identity(Packet):
    name: Annotated[Label, Says("the site's name", from_data=False)]


class Identify(Request):
    """For runtimes whose nodes have no names."""

    route = "query.identify"
    clear = Identity


class Columns(Packet):
    kinds: Annotated[dict[Label, ColumnKind], Field(max_length=MAX_COLUMNS), Says("column names and kinds")]
    # The columns that spell a number in two ways: as 0389 and 389 ("padded"), or otherwise, as 1 and 1.0 ("twice").
    # "stored" marks those whose file holds numbers, with no spelling.
    spellings: Annotated[
        dict[Label, Literal["padded", "twice", "stored"]], Field(max_length=MAX_COLUMNS), Says("column names and kinds")
    ] = {}
    min_group: Annotated[Count, LIMITS] = 0


class Opening(Request):
    """The first request of a run, or of a run that resumes."""

    secure: bool  # whether its sums will be masked
    why_unmasked: Label = ""
    meaning: Label = ""  # of its analysis, for a site that serves only an approved study
    job: dict[Label, str] = Field(default={}, max_length=200)  # its options in words, for the audit log


class Hello(Opening):
    route = "query.hello"
    clear = Columns
    anchor: Label  # a column that must be there, which shows that the header was found
    cleaning: Cleaning = Cleaning()
    joined: bool = False
    scoring: bool = False


class ColumnNames(Packet):
    names: Annotated[tuple[Label, ...], Field(max_length=MAX_COLUMNS), Says("column names")]
    min_group: Annotated[Count, LIMITS] = 0
    min_honest_sites: Annotated[Count | None, LIMITS] = None


class PrivateHello(Opening):
    """Opens a run with noise. Its answer depends on no row."""

    route = "query.private_hello"
    clear = ColumnNames
    anchor: Label
    columns: tuple[Label, ...] = Field(default=(), max_length=MAX_COLUMNS)  # an unreadable one fails before any cost
    cost: float = Field(ge=0, le=1e6)  # of all that the run will still ask of one site


class Declaration(Packet):
    """A count of people who are left out or filled in is 0 if it is under `min_count`."""

    rows: Annotated[Count, ROW_COUNTS]
    held_out: Annotated[Count, ROW_COUNTS]
    dropped: Annotated[Count, ROW_COUNTS]
    missing: Annotated[dict[Label, Count], ROW_COUNTS]
    levels: Annotated[dict[Label, Levels], Says("the levels of each category")]
    digest: Annotated[Label, FINGERPRINT]
    orders: Annotated[dict[Label, Levels], Says("the levels of each category")] = {}  # where the file stores one
    vocabularies: Annotated[dict[Label, Vocabulary], Says("each column's kind, its common levels and their codes")] = {}
    filled: Annotated[dict[Label, Count], ROW_COUNTS] = {}
    merged: Annotated[tuple[Label, ...], Says("the columns in which spellings were merged")] = ()
    unmatched_codes: Annotated[
        tuple[Label, ...], Says("which of the job's own missing codes and filter words match few or no cells")
    ] = ()
    labels: Annotated[dict[Label, Label], Says("variable labels")] = {}
    excluded: Annotated[Count, ROW_COUNTS] = 0
    undefined: Annotated[dict[Label, Count], ROW_COUNTS] = {}
    min_count: Annotated[Count, LIMITS] = 1
    withdrawn: Annotated[bool, ROW_COUNTS] = False  # the server shows none of its counts, to hide another site's


# What a job will ask: one request of each kind that it makes, on a plan that has no terms yet.
Manifest = Annotated[tuple[SentRequest, ...], Field(max_length=200)]


class Declare(Request):
    """A site judges the manifest before it answers, so that it refuses a job before it has sent any sum."""

    route = "query.declare"
    clear = Declaration

    selection: Selection
    manifest: Manifest = ()
    secure: bool = False  # a masked sum follows, so the site offers a key for it

    @property
    def to_screen(self) -> tuple[Request, ...]:
        return self.manifest


class Verify(Opening):
    """Asked on resume. Every answer about selected rows carries their fingerprint, so this one is otherwise empty."""

    route = "query.verify"
    selection: Selection


class Means(PlanRequest):
    route = "query.means"

    with_flow: bool = False  # also the rows that are left out, of which a site may have too few to declare

    @property
    def steps(self) -> list[str]:
        """As the flow table names them."""
        if not self.with_flow:
            return []
        selection = self.plan.selection
        expressions = dict.fromkeys(
            [*selection.trees, *dict(selection.needed), *[LATE_ROWS] * selection.evens_clusters]
        )
        causes = [*(f"missing {name}" for name in selection.sources), *(f"undefined {name}" for name in expressions)]
        return ["excluded", "dropped", *causes]

    def sums(self) -> dict[str, Sum]:
        each = Sum("a count and a sum for each term and the target", (len(self.plan.terms) + 1,))
        selection = self.plan.selection
        weighted = Sum(
            "totals of the weights and the offset, and whether some weight or some outcome is no whole number",
            (5 * bool(selection.row_weights or selection.has_offset),),
        )
        flow = Sum("counts of the rows and people that are left out, by cause", (2, len(self.steps)))
        return {"counts": each, "totals": each, "weighted": weighted, "flow": flow}


class Spread(PlanRequest):
    """Sums of deviations from the plan's fill values and target centre, which are the pooled means."""

    route = "query.spread"

    def sums(self) -> dict[str, Sum]:
        each = Sum("a sum of deviations and of their squares for each term and the target", (len(self.plan.terms) + 1,))
        return {"totals": each, "squares": each}


class CountsBelow(PlanRequest):
    route = "query.below"

    thresholds: Array  # one row for each term that the scaler applies to
    fills_gaps: bool = True  # if not, a missing cell is below no threshold

    def sums(self) -> dict[str, Sum]:
        return {"counts": Sum("counts of values below shared thresholds", self.thresholds.shape)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.thresholds.ndim != 2 or len(self.thresholds) != sum(term.scaled for term in self.plan.terms):
            raise ValueError("the thresholds do not fit the terms")
        return self


class Finish(Request):
    route = "query.finish"

    status: Literal[0, 1, 2]
    message: str = ""
    analysis: Label | None = None  # it ends this analysis of a study, and the site stays
    stays: bool = False  # a standing server ends its studies with another request
    model: Blob | None = None  # JSON, with no site's own figures
    own: SiteRecord | None = None  # the figures of the site that gets this
