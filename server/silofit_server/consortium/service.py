"""The standing server's one loop: ask for approvals, run the first study that is ready, and hand out reports."""

import gc
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from silofit_common.console import stay_quiet
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError, RunError, SilofitError
from silofit_common.names import listing
from silofit_common.results.loading import finished_results
from silofit_common.spec.study import Study
from silofit_common.statistics.screening import Propose
from silofit_common.statistics.standing import AskForMark, Deliver
from silofit_server.consortium.desk import Desk
from silofit_server.consortium.members import PATIENCE, Approvals, Members
from silofit_server.consortium.queue import Entry, Queue
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import AbsenceError
from silofit_server.grids.base import NamedGrid, Relay
from silofit_server.grids.grpc_grid import GrpcGrid
from silofit_server.report.files import files_for_a_site
from silofit_server.session.progress import Progress
from silofit_server.session.store import locked
from silofit_server.study.folders import StudyFolder
from silofit_server.study.run import LARGEST_FAREWELL
from silofit_server.study.screening import UnapprovedError, proposal_of
from silofit_server.study.sites import ConnectedSites

POLL_SECONDS = 0.5
ABSENCE_SECONDS = 10.0  # after that, a study that has lost a site lets the others go first
MOST_INTERRUPTIONS = 50


def keep_serving(listen: str, kit: Kit, folder: Path, keepalive: float, progress: Progress) -> None:
    """Serve the consortium. It never returns."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder):
        queue = Queue(folder)
        desk = Desk(queue, lambda: members, progress.say)
        grid = GrpcGrid(listen, kit, None, keepalive, progress.say, desk.calls())
        members = Members(kit, folder, grid)
        with grid:
            progress.say(
                f"Listening on {listen.rpartition(':')[0]}:{grid.port} with mutual TLS, for sites and analysts."
            )
            service = Service(grid, queue, members, Approvals(grid), progress)
            while True:
                queue.has_news.clear()
                service.take_a_turn()
                queue.has_news.wait(POLL_SECONDS)


@dataclass
class Service:
    grid: GrpcGrid
    queue: Queue
    members: Members
    approvals: Approvals
    progress: Progress
    _interruptions: Counter[str] = field(default_factory=Counter)
    _connected: set[str] = field(default_factory=set)

    def take_a_turn(self) -> None:
        self._log_who_came_and_went()
        self._deliver()
        open_entries = [each for each in self.queue.entries() if not each.has_ended]
        sites = {site for each in open_entries for site in each.sites}
        self.approvals.look([each.id for each in open_entries], sites)
        ready = [entry for each in open_entries if (entry := self._review(each)).state == "queued"]
        if ready:
            self._run(ready[0])
            self.approvals.forget(ready[0].id)
            gc.collect()

    def _log_who_came_and_went(self) -> None:
        connected = set(self.members.connected())
        for site in sorted(connected ^ self._connected):
            self.progress.say(f"Site '{site}' has {'connected' if site in connected else 'gone'}.")
        self._connected = connected

    def _proposal(self, entry: Entry, study: Study) -> Propose:
        return proposal_of(study).but(id=entry.id, sites=tuple(entry.sites), version=entry.version)

    def _review(self, entry: Entry) -> Entry:
        if self.grid.admission.is_revoked(entry.certificate):
            reason = f"The kit of its analyst, {entry.analyst}, is revoked."
            return self._end(entry, state="withdrawn", message=reason, for_sites=reason)
        if outdated := self.approvals.outdated(entry.id, entry.sites):
            try:
                study = self.queue.study(entry)
            except (InputError, OSError) as error:
                return self._end(entry, state="failed", message=f"The server cannot read the study: {error}")
            self.approvals.ask(self._proposal(entry, study), outdated)
            denials = self.approvals.denials(entry.id)
            may_skip = all(job.analysis.skip_refusing_sites for job in study.analyses.values())
            if denials and not (may_skip and len(denials) < len(entry.sites)):
                message = " ".join(f"Site '{site}': {reason.rstrip('.')}." for site, reason in denials.items())
                self.approvals.forget(entry.id)
                return self._end(entry, state="denied", message=message, for_sites="A site has denied it.")
        awaited = self.approvals.awaited(entry.id, entry.sites)
        if awaited and (revoked := awaited.keys() - self.members.names()):
            reason = f"The kit of {listing(sorted(revoked))} is revoked."
            message = f"{reason} Submit the study again, and the other sites will be asked to approve it without."
            return self._end(entry, state="failed", message=message, for_sites=reason)
        if awaited and list(awaited) != entry.waiting_for:
            self.progress.say(f"Study {entry.id} waits for {listing(awaited, 50)}.")
        state = "waiting" if awaited else "queued"
        return self.queue.advance(entry.id, state=state, waiting_for=list(awaited), reasons=awaited)

    def _run(self, entry: Entry) -> None:
        """Run the study. One that was interrupted goes on from its checkpoint, when its sites are back."""
        self.queue.advance(entry.id, state="running")
        self.progress.say(f"Study {entry.id}, '{entry.title}', is running.")
        before = self.grid.callers()
        error: SilofitError | None
        try:
            error = self._attempt(entry)
        except (AbsenceError, UnapprovedError):
            self.queue.advance(entry.id, state="waiting")
            return
        except WithdrawnError:
            return
        except SilofitError as raised:
            error = raised
        except Exception:  # one study must not end the service
            self.progress.say(traceback.format_exc())
            error = RunError("The server met an error of its own. Its log has the details.")
        finally:
            self.progress.close()
        after = self.grid.callers()
        was_interrupted = any(before.get(site) is not after.get(site) for site in entry.sites)
        self._interruptions[entry.id] += 1
        has_results = (self.queue.folder / entry.id / "report.html").exists()
        if error is None:
            self._end(entry, state="finished", has_results=True)
        elif was_interrupted and self._interruptions[entry.id] < MOST_INTERRUPTIONS:
            self.queue.advance(entry.id, state="waiting")
        else:
            told = error.for_sites or str(error)
            self._end(entry, state="failed", message=str(error), for_sites=told, has_results=has_results)

    def _attempt(self, entry: Entry) -> SilofitError | None:
        """Run the study once, and return the failure of any of its analyses."""
        study = self.queue.study(entry)

        def is_withdrawn() -> bool:
            return self.queue.entry(entry.id).state == "withdrawn" or self.grid.admission.is_revoked(entry.certificate)

        grid = RosterGrid(self.grid, entry.sites, is_withdrawn)
        sites = ConnectedSites(grid, len(entry.sites), tuple(entry.sites), ABSENCE_SECONDS, self.progress)
        sites.submitted = self._proposal(entry, study)
        with closing(StudyFolder(self.queue.folder / entry.id, study, resume=True)) as folder:
            if folder.earlier_outcome(stay_quiet):
                return None
            folder.earlier_versions = self.queue.earlier_versions(entry)
            return folder.run(sites, lambda job: None).error()

    def _end(self, entry: Entry, **changes: object) -> Entry:
        del self._interruptions[entry.id]
        entry = self.queue.end(entry.id, **changes)
        self.progress.say(f"Study {entry.id} has ended: {entry.state}. {entry.message}".rstrip())
        return entry

    def _deliver(self) -> None:
        """Hand out the reports. A site that is away gets its own later. One that cannot save it is not asked again."""
        connected = self.members.connected()
        for entry in self.queue.entries():
            for site in (each for each in entry.undelivered if each in connected):
                courier = Courier(self.grid, PATIENCE)
                courier.present()
                try:
                    delivery = delivery_for(site, entry, self.queue.study(entry), self.queue.folder / entry.id)
                    _, faults = courier.exchange({site: delivery})
                except (InputError, OSError) as error:
                    self.progress.say(f"There is no report of study {entry.id} for '{site}': {error}")
                    faults = {}
                if site in faults:
                    self.progress.say(
                        f"Site '{site}' did not take the report of study {entry.id}: {faults[site].text}."
                    )
                if site not in faults or faults[site].kind not in ("lost", "late"):
                    self.queue.delivered(entry.id, site)
                courier.exchange({site: AskForMark()})  # this ends the stream of a site that is leaving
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


class WithdrawnError(Exception):
    """The analyst has withdrawn the study that is running."""


class RosterGrid(Relay[NamedGrid]):
    """The part of the server's grid that one study may use."""

    def __init__(self, grid: NamedGrid, roster: Collection[str], is_withdrawn: Callable[[], bool]) -> None:
        super().__init__(grid)
        self._roster = roster
        self._is_withdrawn = is_withdrawn

    def connected(self) -> dict[str, int]:
        if self._is_withdrawn():
            raise WithdrawnError
        return {site: node for site, node in self._grid.connected().items() if site in self._roster}
