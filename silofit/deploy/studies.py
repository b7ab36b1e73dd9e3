"""The studies that a site has been asked for, and its custodian's decision on each.

Each is a file beside the policy.
"""

import json
import os
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Literal

import psutil
from pydantic import BaseModel, ValidationError

from silofit_common.errors import InputError
from silofit_common.files import read_text, write_atomically
from silofit_common.limits import SMALLEST_GROUP
from silofit_common.migrations.formats import APPROVAL_FORMAT, versioned
from silofit_common.names import listing
from silofit_common.spec.job import make_job
from silofit_common.spec.meaning import study_id
from silofit_common.spec.study import Study, check_name
from silofit_common.statistics.screening import StoredModel, stored_models

FOLDER = "studies"
MOST_WAITING = 100  # of one analyst
MOST_WAITING_IN_ALL = 1000


def id_of(study: Study) -> str:
    return study_id(job.analysis for job in study.analyses.values())


class Facts(BaseModel):
    """What a study would mean for one site's table."""

    data: str  # a checksum of the columns that it uses
    columns: dict[str, str]  # each with any doubt about it
    levels: dict[str, list[str]]
    seen_alone: list[str]
    verdict: list[str]
    blurred: list[str] = []  # why the site would blur some analyses
    draws: int = 0  # of the blur, that the site has answered with so far


class PastDecision(BaseModel):
    time: str
    state: Literal["approved", "denied"]
    by: str  # the account that gave the command
    reason: str = ""
    until: date | None = None
    exact: str = ""


class StudyRecord(BaseModel):
    format: int = APPROVAL_FORMAT
    id: str
    title: str = ""
    purpose: str = ""
    analyst: str = ""
    analyses: dict[str, str]  # the options of each, as JSON
    sites: tuple[str, ...] = ()  # its roster. An approval of a file has none, until the first run names one
    models: dict[str, StoredModel] = {}  # those that it validates
    exact: str = ""  # the custodian's reason to answer exactly, where the site would blur
    version: int = 1
    fingerprint: str = ""  # of its analyses, if its id is that of a submission
    state: Literal["waiting", "approved", "denied"] = "waiting"
    reason: str = ""  # why it was denied, or why it waits again
    decided: str = ""
    until: date | None = None
    facts: Facts | None = None
    history: tuple[PastDecision, ...] = ()  # every decision, the last included

    @classmethod
    def of(cls, study: Study) -> "StudyRecord":
        analyses = {name: job.options.model_dump_json(exclude_unset=True) for name, job in study.analyses.items()}
        about = {name: getattr(study, name) for name in ("title", "purpose", "analyst")}
        return cls(id=id_of(study), analyses=analyses, models=stored_models(study), **about)

    @property
    def study(self) -> Study:
        return study_in(self.analyses, title=self.title, purpose=self.purpose, analyst=self.analyst)

    @property
    def is_submitted(self) -> bool:
        return bool(self.fingerprint)

    def asks_the_same_as(self, other: "StudyRecord") -> bool:
        about = {"title", "purpose", "analyst", "sites", "fingerprint"}
        return self.model_dump(include=about) == other.model_dump(include=about)

    def what_is_new_in(self, asked: "StudyRecord") -> str:
        """Return why an approval of this does not cover the same analyses as they are asked now, if it does not."""
        if self.models != asked.models:
            return "A model that it validates is not the one that was approved."
        if self.sites and asked.sites and set(self.sites) != set(asked.sites):
            return f"It was approved for the sites {listing(self.sites, 200)}."
        is_masked = any(job.analysis.fewest_sites_for_masks == SMALLEST_GROUP for job in self.study.analyses.values())
        if is_masked and len(asked.sites) == 1 and not self.sites:
            return "It was approved with masked sums, and would now run at this site alone."
        return ""

    def with_the_decision_of(self, other: "StudyRecord") -> "StudyRecord":
        decision = {name: getattr(other, name) for name in ("state", "reason", "decided", "until", "facts", "exact")}
        return self.model_copy(update=decision | {"history": (*self.history, *other.history[-1:])})

    def decided_now(self, state: Literal["approved", "denied"], reason: str = "", exact: str = "") -> "StudyRecord":
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        account = os.environ.get("SUDO_USER") or psutil.Process().username()
        decision = PastDecision(time=now, state=state, by=account, reason=reason, until=self.until, exact=exact)
        changes = {
            "state": state,
            "reason": reason,
            "decided": now,
            "exact": exact,
            "history": (*self.history, decision),
        }
        return self.model_copy(update=changes)

    @property
    def is_in_force(self) -> bool:
        return self.state == "approved" and (self.until is None or date.today() <= self.until)


def study_in(analyses: Mapping[str, str], **about: Any) -> Study:
    """Options are only parsed here. No file that one names is opened."""
    jobs = {}
    for name, text in analyses.items():
        options = json.loads(text)
        if not isinstance(options, dict) or "config" in options:
            raise InputError("The study's options are malformed.")
        jobs[name and check_name(name)] = make_job(None, **options)
    return Study(jobs, **about)


class Studies:
    def __init__(self, home: Path) -> None:
        """Keep them beside the site's policy, which is in `home`."""
        self.folder = home / FOLDER

    def all(self) -> list[StudyRecord]:
        """Return every record, with the last to be decided last."""
        records = (self._read(path) for path in sorted(self.folder.glob("*.json")))
        return sorted(records, key=lambda record: record.decided)

    def get(self, study: str) -> StudyRecord | None:
        path = self.folder / f"{study}.json"
        return self._read(path) if re.fullmatch("[0-9a-f]+", study) and path.exists() else None

    def save(self, record: StudyRecord) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self.folder / f"{record.id}.json", record.model_dump_json(indent=1).encode())

    def drop_if_undecided(self, study: str) -> None:
        """Forget a study that has ended at the server. If it is submitted again, it is filed again."""
        if (record := self.get(study)) and not record.history:
            (self.folder / f"{study}.json").unlink(missing_ok=True)

    def newest_first(self) -> list[str]:
        paths = sorted(self.folder.glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)
        return [path.stem for path in paths]

    def stamp(self, study: str = "*") -> object:
        """Return a value that changes with every decision on this study, or by default on any."""
        paths = self.folder.glob("*.json") if study == "*" else [self.folder / f"{study}.json"]
        found = sorted((path.name, path.stat()) for path in paths if path.exists())
        return date.today(), [(name, each.st_mtime_ns, each.st_ino) for name, each in found]

    def decide(self, record: StudyRecord) -> None:
        """Save a decision. One on a study's file holds for every submission of those analyses."""
        self.save(record)
        for each in self.all():
            if each.fingerprint == record.id and not (record.state == "approved" and record.what_is_new_in(each)):
                self.save(each.with_the_decision_of(record))

    def _read(self, path: Path) -> StudyRecord:
        try:
            stored = versioned(read_text(path), str(path), "approval", APPROVAL_FORMAT)
            return StudyRecord.model_validate(stored | {"format": APPROVAL_FORMAT})
        except ValidationError:
            raise InputError(f"{path} is damaged. Remove it, and approve that study again.") from None
