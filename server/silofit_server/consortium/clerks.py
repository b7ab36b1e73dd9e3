"""The server's dealings with each site outside a run: proposing studies, and handing out reports.

Each site has a clerk in a thread of its own, so a site that is slow holds up no other.
"""

import gc
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from silofit_common.console import Say
from silofit_common.errors import InputError, RunError
from silofit_common.pauses import GrowingPause
from silofit_common.results.loading import finished_results
from silofit_common.spec.study import Study
from silofit_common.statistics.request import Fault, Request
from silofit_common.statistics.screening import ApprovalState, Propose
from silofit_common.statistics.standing import AskForMark, Deliver
from silofit_server.consortium.queue import Entry, Queue
from silofit_server.federation.courier import Courier
from silofit_server.grids.base import NamedGrid
from silofit_server.report.files import files_for_a_site
from silofit_server.study.run import LARGEST_FAREWELL
from silofit_server.study.screening import proposal_of

POLL_SECONDS = 0.5
PATIENCE = 3600.0  # a site reads its table for the approval sheet
LONGEST_PAUSE_OF_A_REPORT = 3600.0


def proposal_for(entry: Entry, study: Study) -> Propose:
    return proposal_of(study).but(id=entry.id, sites=tuple(entry.sites), version=entry.version)


@dataclass
class _Inquiry:
    """What a site last said of a study, and its mark then."""

    answer: ApprovalState | Fault | None = None
    mark: str = ""
    pause: GrowingPause = field(default_factory=GrowingPause)  # after a fault

    def is_due(self, mark: str) -> bool:
        return mark != self.mark or (isinstance(self.answer, Fault) and self.pause.is_over)


class Clerk:
    """A site is asked about a study again only when it says that something has changed, or after a fault."""

    def __init__(self, site: str, offices: NamedGrid, queue: Queue, is_busy: Callable[[str], bool], say: Say) -> None:
        self._site = site
        self._offices = offices
        self._queue = queue
        self._is_busy = is_busy
        self._say = say
        self._inquiries: dict[str, _Inquiry] = {}
        self._pauses: dict[str, GrowingPause] = {}  # of the reports that it could not take
        self._is_woken = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def wake(self) -> None:
        self._is_woken.set()

    def answer(self, study: str) -> ApprovalState | Fault | None:
        inquiry = self._inquiries.get(study)
        return inquiry.answer if inquiry else None

    def forget(self, study: str) -> None:
        self._inquiries.pop(study, None)

    def _work(self) -> None:
        pause = GrowingPause()
        while True:
            self._is_woken.wait(POLL_SECONDS)
            self._is_woken.clear()
            try:
                if pause.is_over and self._site in self._offices.connected():
                    self._hand_out_reports()
                    self._propose_studies()
            except OSError as error:
                self._say(f"Cannot use {error.filename}: {error.strerror}. Trying again in {pause.begin():g} s.")
            except Exception:  # the site must not be left without a clerk
                self._say(traceback.format_exc())
                pause.begin()

    def _ask(self, request: Request) -> Any:
        """Return the clear part of the site's answer, or its fault."""
        courier = Courier(self._offices, PATIENCE)
        courier.present()
        replies, faults = courier.exchange({self._site: request})
        return faults[self._site] if faults else replies[self._site].clear

    def _propose_studies(self) -> None:
        own = [each for each in self._queue.entries() if self._site in each.sites and not each.has_ended]
        for study in self._inquiries.keys() - {each.id for each in own}:
            self.forget(study)
        polled = self._ask(AskForMark()) if own else None
        mark = getattr(polled, "mark", "unknown")
        for entry in (each for each in own if self._queue.entry(each.id).state in ("waiting", "queued")):
            inquiry = self._inquiries.setdefault(entry.id, _Inquiry())
            if not inquiry.is_due(mark):
                continue
            try:
                answer = self._ask(proposal_for(entry, self._queue.study(entry)))
            except InputError as error:
                self._queue.fail(entry.id, f"The server cannot read the study: {error}")
                continue
            if isinstance(answer, Fault) and answer.kind in ("lost", "late"):
                return
            if isinstance(answer, Fault):
                inquiry.pause.begin()
            inquiry.answer = answer
            inquiry.mark = mark
            self._queue.has_news.set()

    def _hand_out_reports(self) -> None:
        for entry in (each for each in self._queue.entries() if self._site in each.undelivered):
            if entry.id in self._pauses and not self._pauses[entry.id].is_over:
                continue
            try:
                delivery = delivery_for(self._site, entry, self._queue.study(entry), self._queue.folder / entry.id)
                fault = self._ask(delivery.but(is_busy=self._is_busy(self._site)))
            except InputError as error:
                self._say(f"There is no report of study {entry.id} for '{self._site}': {error}")
                fault = None
            if fault:
                seconds = self._pauses.setdefault(entry.id, GrowingPause(LONGEST_PAUSE_OF_A_REPORT)).begin()
                trouble = f"Site '{self._site}' did not take the report of study {entry.id}: {fault.text}"
                self._say(f"{trouble}. Trying again in {seconds:g} s.")
            else:
                self._queue.delivered(entry, self._site)
                self._pauses.pop(entry.id, None)
            self._ask(AskForMark())  # this ends the stream of a site that is leaving
            gc.collect()  # a Word document is a few objects in a cycle, and megabytes that Python does not see


def delivery_for(site: str, entry: Entry, study: Study, folder: Path) -> Deliver:
    """Return what a site receives when the study has ended. One that took no part gets no report."""
    status: Literal[0, 2] = 0 if entry.state == "finished" else 2
    news = Deliver(study=entry.id, status=status, message=entry.for_sites[:2000])
    results = finished_results(folder, study.analyses) if entry.has_results else {}
    if not any(site in each.sites for each in results.values()):
        return news
    failures = {name: RunError() for name in study.analyses if name not in results}
    files = files_for_a_site(study, {name: each.as_seen_by(site) for name, each in results.items()}, failures)
    models = {name: copies[site] for name, each in results.items() if (copies := each.copies_for([site]))}
    fits = sum(map(len, (*files.values(), *models.values()))) < LARGEST_FAREWELL
    return news.but(files=files, models=models if fits else {})
