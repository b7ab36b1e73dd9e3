"""The submitted studies, in order of arrival. Every change is on disk before anybody hears of it.

DIR/ID                       a study's results
DIR/ID.attempt-N             what it had when it started over
DIR/queue/ID.json            its state
DIR/queue/ID.submitted.json  what the analyst sent
"""

import hashlib
import itertools
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from silofit_common.console import Say, one_line, stay_quiet
from silofit_common.errors import InputError
from silofit_common.files import read_text, write_atomically
from silofit_common.limits import MAX_QUEUE
from silofit_common.migrations.formats import SUBMISSION_FORMAT, versioned
from silofit_common.spec.study import Study
from silofit_common.wire.desk import StudyStatus, Submission
from silofit_server.consortium.submissions import fingerprint_of, parse_submission, study_in
from silofit_server.session.store import STUDY_FILE

MOST_EARLIER_VERSIONS = 20
WAY_ON = "Amend the study and submit it. Or, if the cause lies at a site and is mended, use `silofit submit --again`."


class Entry(StudyStatus):
    format: int = SUBMISSION_FORMAT
    number: int  # in order of arrival
    fingerprint: str
    certificate: int = 0  # the serial number of the one that it was submitted with
    is_from_scratch: bool = False  # it takes no analysis over from an earlier version
    for_sites: str = ""  # what they are told of a failure
    undelivered: list[str] = []  # the sites that have not heard of its end


class Queue:
    """Analysts' calls, the clerks and the running studies all use it, from their own threads."""

    def __init__(self, folder: Path, say: Say = stay_quiet) -> None:
        self.folder = folder
        self._say = say
        self._lock = threading.RLock()
        self.has_news = threading.Event()
        paths = (path for path in folder.glob("queue/*.json") if "." not in path.stem)
        self._entries = {each.id: each for each in sorted(map(_read, paths), key=lambda each: each.number)}

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries.values())

    def entry(self, study: str, analyst: str | None = None) -> Entry:
        """Return the study's entry. With `analyst`, it must be theirs."""
        entry = self._entries.get(study)
        if entry is None:
            raise InputError(f"The server has no study {study[:20]!r}.")
        if analyst not in (None, entry.analyst):
            raise InputError(f"Study {study} is {entry.analyst}'s.")
        return entry

    def study(self, entry: Entry) -> Study:
        return study_in(parse_submission(read_text(self._path(entry.id, ".submitted")).encode()), entry.analyst)

    def same_as(self, submission: Submission, analyst: str, provisioned: Sequence[str]) -> Entry | None:
        """Return the last entry of this very study. One that can never finish, since a site is revoked, is none."""
        fingerprint = fingerprint_of(submission, analyst)
        same = [each for each in self.entries() if each.fingerprint == fingerprint]
        same = [each for each in same if each.state == "finished" or set(each.sites) <= set(provisioned)]
        return next((each for each in reversed(same) if list(submission.sites) in ([], each.sites)), None)

    def add(
        self,
        submission: Submission,
        analyst: str,
        certificate: int,
        provisioned: Sequence[str],
        outdated: str = "",
        again: bool = False,
    ) -> Entry:
        """Queue a study. The same one again is the same entry, with its roster, and is tried again if it went wrong.

        A finished one stays as it is, and gets a next version if its id is `outdated`.
        """
        title = one_line(study_in(submission, analyst).title)
        with self._lock:
            entry = self.same_as(submission, analyst, provisioned)
            if entry and entry.id != outdated and (entry.state == "finished" or not entry.has_ended):
                return entry
            if sum(not each.has_ended and each.analyst == analyst for each in self.entries()) >= MAX_QUEUE:
                raise InputError(
                    f"Your part of the queue is full: {MAX_QUEUE} of your studies have not ended. Wait, or use "
                    "`silofit withdraw` on one."
                )
            if entry is None or entry.id == outdated:
                sites = sorted(submission.sites or provisioned)
                entry = self._new_entry(title, analyst, sites, fingerprint_of(submission, analyst))
                entry.is_from_scratch = again
            if not entry.has_results:  # for an earlier entry, that mends a copy that was damaged
                write_atomically(self._path(entry.id, ".submitted"), submission.model_dump_json().encode())
            awaited = {"waiting_for": entry.sites, "reasons": dict.fromkeys(entry.sites, "it has not been asked yet")}
            anew = {"state": "waiting", "message": "", "for_sites": "", "undelivered": [], "ended": ""}
            return self._save(entry.model_copy(update=awaited | anew | {"certificate": certificate}))

    def _new_entry(self, title: str, analyst: str, sites: list[str], fingerprint: str) -> Entry:
        earlier = [each.id for each in self.entries() if (each.fingerprint, each.sites) == (fingerprint, sites)]
        return Entry(
            id=hashlib.sha256(repr((fingerprint, sites, *earlier)).encode()).hexdigest()[:16],
            title=title,
            analyst=analyst,
            version=1 + sum((each.title, each.analyst) == (title, analyst) for each in self.entries()),
            sites=sites,
            submitted=_now(),
            number=1 + max((each.number for each in self.entries()), default=0),
            fingerprint=fingerprint,
        )

    def advance(self, study: str, **changes: Any) -> Entry:
        """Change the study's entry, unless it has ended meanwhile, as by a withdrawal."""
        with self._lock:
            entry = self._entries[study]
            return entry if entry.has_ended else self._save(entry.model_copy(update=changes))

    def note(self, study: str, message: str) -> None:
        """Give the study a message that `status` shows, even if nothing can be written."""
        with self._lock:
            if not self._entries[study].has_ended:
                self._entries[study] = self._entries[study].model_copy(update={"message": message})

    def end(self, study: str, **changes: Any) -> Entry:
        with self._lock:
            entry = self._entries[study]
            if not entry.has_ended:
                entry = self.advance(
                    study, waiting_for=[], reasons={}, undelivered=entry.sites, ended=_now(), **changes
                )
                self._say(f"Study {study} has ended: {entry.state}. {entry.message}".rstrip())
            return entry

    def fail(self, study: str, cause: str, for_sites: str | None = None, has_results: bool = False) -> None:
        self.end(
            study, state="failed", message=f"{cause}\n{WAY_ON}", for_sites=for_sites or cause, has_results=has_results
        )

    def delivered(self, ended: Entry, site: str) -> None:
        with self._lock:
            entry = self._entries[ended.id]
            if (entry.state, entry.ended) == (ended.state, ended.ended):  # or it has been submitted again since
                self._save(
                    entry.model_copy(update={"undelivered": [each for each in entry.undelivered if each != site]})
                )

    def set_aside(self, study: str) -> Path | None:
        """Move what the study has so far out of its way, and return where to."""
        if not (self.folder / study).exists():
            return None
        self.advance(study, has_results=False)
        names = (self.folder / f"{study}.attempt-{number}" for number in itertools.count(1))
        return (self.folder / study).rename(next(each for each in names if not each.exists()))

    def earlier_versions(self, entry: Entry) -> list[Path]:
        """Return the folders of the study's earlier attempts and versions, the latest first."""
        alike = (each for each in self.entries() if (each.title, each.analyst) == (entry.title, entry.analyst))
        folders = [self.folder / each.id for each in alike if each.id != entry.id and not entry.is_from_scratch]
        folders += sorted(self.folder.glob(f"{entry.id}.attempt-*"))
        return [each for each in reversed(folders) if (each / STUDY_FILE).exists()][:MOST_EARLIER_VERSIONS]

    def _path(self, study: str, kind: str = "") -> Path:
        return self.folder / "queue" / f"{study}{kind}.json"

    def _save(self, entry: Entry) -> Entry:
        if entry != self._entries.get(entry.id):
            write_atomically(self._path(entry.id), entry.model_dump_json(indent=1).encode())
            self._entries[entry.id] = entry
            self.has_news.set()
        return entry


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _read(path: Path) -> Entry:
    try:
        return Entry.model_validate(versioned(read_text(path), str(path), "queue entry", SUBMISSION_FORMAT))
    except ValidationError:
        raise InputError(f"{path} is damaged. Remove it, and submit that study again.") from None
