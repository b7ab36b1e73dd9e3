"""The standing server's loop. It starts each study that its sites have approved, as soon as those are free."""

import gc
import threading
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from silofit_common.console import Say, one_line
from silofit_common.crypto.kit import Kit
from silofit_common.errors import InputError
from silofit_common.names import listing
from silofit_common.pauses import GrowingPause
from silofit_common.statistics.request import Fault
from silofit_common.statistics.screening import ApprovalState
from silofit_server.consortium.clerks import POLL_SECONDS, Clerk
from silofit_server.consortium.desk import Desk
from silofit_server.consortium.members import Members
from silofit_server.consortium.queue import Entry, Queue
from silofit_server.consortium.running import Runner
from silofit_server.grids.grpc_grid import GrpcGrid
from silofit_server.session.store import locked
from silofit_server.study.screening import exports_in


def keep_serving(listen: str, kit: Kit, folder: Path, keepalive: float, say: Say) -> None:
    """Serve the consortium. It never returns."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with locked(folder):
        queue = Queue(folder, say)
        desk = Desk(queue, lambda: members, lambda: grid.offices, say)
        grid = GrpcGrid(listen, kit, None, keepalive, say, desk.calls())
        members = Members(kit, folder, grid)
        with grid:
            say(f"Listening on {listen.rpartition(':')[0]}:{grid.port} with mutual TLS, for sites and analysts.")
            service = Service(grid, queue, members, say)
            pause = GrowingPause()
            while True:
                queue.has_news.clear()
                try:
                    if pause.is_over:
                        service.take_a_turn()
                        pause = GrowingPause()
                except OSError as error:
                    say(f"Cannot write {error.filename}: {error.strerror}. Trying again in {pause.begin():g} s.")
                if queue.has_news.wait(POLL_SECONDS):
                    service.wake_the_clerks()


@dataclass
class Service:
    grid: GrpcGrid
    queue: Queue
    members: Members
    say: Say
    _clerks: dict[str, Clerk] = field(default_factory=dict)
    _runners: dict[str, Runner] = field(default_factory=dict)  # of the studies that have begun and not ended
    _threads: dict[str, threading.Thread] = field(default_factory=dict)  # of those that hold their sites now
    _connected: set[str] = field(default_factory=set)
    _warned: set[tuple[date, str]] = field(default_factory=set)

    def take_a_turn(self) -> None:
        self._look_at_the_sites()
        self._look_at_the_runs()
        for entry in self.queue.entries():
            if entry.has_ended:
                if entry.id not in self._threads:
                    self._runners.pop(entry.id, None)
            elif self.grid.admission.is_revoked(entry.certificate):
                reason = f"The kit of its analyst, {entry.analyst}, is revoked."
                self.queue.end(entry.id, state="withdrawn", message=reason, for_sites=reason)
            elif entry.id not in self._threads and self._review(entry).state == "queued":
                self._start_if_free(entry)

    def wake_the_clerks(self) -> None:
        for clerk in self._clerks.values():
            clerk.wake()

    def _look_at_the_sites(self) -> None:
        connected = set(self.members.connected())
        changed = connected ^ self._connected
        for site in sorted(changed):
            self.say(f"Site '{site}' has {'connected' if site in connected else 'gone'}.")
        self._connected = connected
        for site in connected - self._clerks.keys():
            self._clerks[site] = Clerk(site, self.grid.offices, self.queue, self._is_busy, self.say)
        if changed or (date.today(), "") not in self._warned:
            due = [(date.today(), text) for text in self.members.warnings()]
            for _, text in (each for each in due if each not in self._warned):
                self.say(f"Warning: {text}")
            self._warned = {(date.today(), ""), *due}

    def _look_at_the_runs(self) -> None:
        for study, thread in list(self._threads.items()):
            if not thread.is_alive():
                del self._threads[study]
                self._ask_anew(study)
                gc.collect()
            elif self._runners[study].is_withdrawn:
                self.grid.interrupt(self.queue.entry(study).sites)

    def _is_busy(self, site: str) -> bool:
        return any(each.state == "running" and site in each.sites for each in self.queue.entries())

    def _ask_anew(self, study: str) -> None:
        for clerk in self._clerks.values():
            clerk.forget(study)

    def _answers(self, entry: Entry) -> dict[str, ApprovalState | Fault | None]:
        return {site: self._clerks[site].answer(entry.id) if site in self._clerks else None for site in entry.sites}

    def _review(self, entry: Entry) -> Entry:
        answers = self._answers(entry)
        decisions = {site: each for site, each in answers.items() if isinstance(each, ApprovalState)}
        denials = {site: each.reason for site, each in decisions.items() if each.state == "refused"}
        if denials and not (len(denials) < len(entry.sites) and self._may_skip_sites(entry)):
            reasons = " ".join(f"Site '{site}': {one_line(reason).rstrip('.')}." for site, reason in denials.items())
            message = f"{reasons} Amend the study, or submit it again once its custodian has approved it."
            entry = self.queue.end(entry.id, state="denied", message=message, for_sites="A site has denied it.")
            self._ask_anew(entry.id)
            return entry
        awaited = {site: why for site, each in answers.items() if (why := _why_awaited(each, site in self._connected))}
        if awaited and (revoked := awaited.keys() - self.members.names()):
            reason = f"The kit of {listing(sorted(revoked))} is revoked."
            message = f"{reason} Submit the study again, and the other sites will be asked to approve it without."
            return self.queue.end(entry.id, state="failed", message=message, for_sites=reason)
        if awaited and list(awaited) != entry.waiting_for and any(answers.values()):
            self.say(f"Study {entry.id} waits for {listing(awaited, 50)}.")
        state = "waiting" if awaited else "queued"
        return self.queue.advance(entry.id, state=state, waiting_for=list(awaited), reasons=awaited)

    def _may_skip_sites(self, entry: Entry) -> bool:
        try:
            return all(job.analysis.skip_refusing_sites for job in self.queue.study(entry).analyses.values())
        except InputError:
            return False

    def _start_if_free(self, entry: Entry) -> None:
        held = {site for study in self._threads for site in self.queue.entry(study).sites}
        runner = self._runners.setdefault(entry.id, Runner(entry.id, self.grid, self.queue, self.say))
        if held.intersection(entry.sites) or not runner.pause.is_over:
            return
        answers = {site: each for site, each in self._answers(entry).items() if isinstance(each, ApprovalState)}
        if self.queue.advance(entry.id, state="running", message="").state == "running":
            self.say(f"Study {entry.id}, '{entry.title}', is running.")
            self._threads[entry.id] = threading.Thread(target=runner.run, args=[exports_in(answers)], daemon=True)
            self._threads[entry.id].start()


def _why_awaited(answer: ApprovalState | Fault | None, is_connected: bool) -> str:
    has_decided = isinstance(answer, ApprovalState) and answer.state != "waiting"
    if not is_connected:
        return "it has decided, and is not connected now" if has_decided else "it is not connected"
    if answer is None:
        return "it has not answered yet"
    if isinstance(answer, Fault):
        return f"{answer.text}, and it is asked again after a pause"
    return "" if has_decided else "its custodian has not approved it yet"
