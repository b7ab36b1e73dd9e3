"""What an analyst and a standing server say to each other. Each message is JSON, and results come as a zip file."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from silofit_common.fields import Label
from silofit_common.limits import MAX_ANALYSES, MAX_SITES
from silofit_common.migrations.formats import SUBMISSION_FORMAT
from silofit_common.results.provenance import Export

SUBMIT, SUBMIT_AGAIN, STATUS, WITHDRAW, FETCH = "Submit", "SubmitAgain", "Status", "Withdraw", "Fetch"
StudyId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
State = Literal["waiting", "queued", "running", "finished", "failed", "denied", "withdrawn"]


class Submission(BaseModel):
    """It is only data: the server opens no path and runs no code that it names."""

    model_config = ConfigDict(extra="forbid")

    format: int = SUBMISSION_FORMAT
    study: str  # the text of its TOML file
    models: dict[Label, str] = Field(default={}, max_length=MAX_ANALYSES)  # each model.json that it validates
    sites: tuple[Label, ...] = Field(default=(), max_length=MAX_SITES)  # none stands for every provisioned site


class StudyStatus(BaseModel):
    id: StudyId
    title: str
    analyst: str
    version: int  # from 1, among that analyst's studies of this title
    sites: list[str]
    submitted: str
    state: State = "waiting"
    waiting_for: list[str] = []
    reasons: dict[str, str] = {}  # why each of those is awaited
    message: str = ""  # why it was denied, or failed
    has_results: bool = False
    exports: dict[str, Export] = {}  # the table of each site, when it last ran
    ended: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "queued", "running")


class SiteStatus(BaseModel):
    name: str
    connected: bool


class Status(BaseModel):
    sites: list[SiteStatus]
    studies: list[StudyStatus]
    warnings: list[str] = []
