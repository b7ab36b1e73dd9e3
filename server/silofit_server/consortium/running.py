"""Running one submitted study. It may be interrupted, start over, or end."""

import traceback
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime

from flwr.app import Message

from silofit_common.console import Say, stay_quiet
from silofit_common.errors import RunError, SilofitError
from silofit_common.pauses import GrowingPause
from silofit_common.results.provenance import Export, Provenance
from silofit_server.consortium.clerks import proposal_for
from silofit_server.consortium.queue import Entry, Queue
from silofit_server.federation.federation import AbsenceError, ChangedError
from silofit_server.grids.base import NamedGrid, Relay
from silofit_server.grids.grpc_grid import GrpcGrid
from silofit_server.session.progress import Progress, round_line
from silofit_server.study.folders import StudyFolder
from silofit_server.study.screening import UnapprovedError
from silofit_server.study.sites import ConnectedSites

ABSENCE_SECONDS = 10.0  # after that, a study that has lost a site lets the others go first
MOST_INTERRUPTIONS = 50
_CANNOT_WRITE = "The server cannot write its results, as when its disk is full. It tries again by itself."


class WithdrawnError(Exception):
    """The study that is running has been withdrawn."""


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

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        self.connected()
        return super().send_and_receive(messages, timeout=timeout)


@dataclass
class _InTheLog(Progress):
    """Several studies run at once, so each line names its own."""

    study: str
    log: Say

    def say(self, message: str) -> None:
        self.log(f"Study {self.study}: {message}")

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        if line := round_line(done, total, loss, name):
            self.say(line)


@dataclass
class Runner:
    """It lasts from a study's first attempt to its end."""

    study: str
    grid: GrpcGrid
    queue: Queue
    say: Say
    pause: GrowingPause = field(default_factory=GrowingPause)
    _interruptions: int = 0

    @property
    def is_withdrawn(self) -> bool:
        """It is also if it has been submitted again since, and so waits for its next attempt."""
        return self.queue.entry(self.study).state != "running"

    def run(self, exports: dict[str, Export]) -> None:
        """Make one attempt, on the tables that the sites have approved it for."""
        try:
            self._run(exports)
        except OSError as error:
            self.say(f"Study {self.study}: cannot write {error.filename or 'a file'}: {error.strerror}.")
            self._try_later()
        except WithdrawnError:
            pass

    def _try_later(self) -> None:
        self.say(f"Study {self.study} is tried again in {self.pause.begin():g} s.")
        self.queue.note(self.study, _CANNOT_WRITE)

    def _run(self, exports: dict[str, Export]) -> None:
        entry = self.queue.entry(self.study)
        folder = self.queue.folder / entry.id
        if any(exports.get(site, each).mark != each.mark for site, each in entry.exports.items()):
            self._start_over("a site has a new export")
        entry = self.queue.advance(entry.id, exports=exports)
        is_resumed = folder.is_dir() and any(folder.glob("[!.]*"))
        before = self.grid.callers()
        error: SilofitError | None
        try:
            error = self._attempt(entry)
        except (AbsenceError, UnapprovedError):
            return
        except (WithdrawnError, OSError):
            raise
        except SilofitError as raised:
            error = raised
        except Exception:  # one study must not end the service
            self.say(traceback.format_exc())
            error = RunError("The server met an error of its own. Its log has the details.")
        if self.is_withdrawn:
            return
        if error is None:
            self.queue.end(entry.id, state="finished", message="", has_results=True)
            return
        if error.can_pass:
            self.say(f"Study {entry.id}: {error}")
            self._try_later()
            return
        after = self.grid.callers()
        was_interrupted = any(before.get(site) is not after.get(site) for site in entry.sites)
        self._interruptions += 1
        is_changed = isinstance(error, ChangedError)
        if self._interruptions >= MOST_INTERRUPTIONS or not (is_changed or was_interrupted or is_resumed):
            cause = "A site's table changed each time that it ran." if is_changed else str(error)
            self.queue.fail(entry.id, cause, error.for_sites, has_results=(folder / "report.html").exists())
        elif is_changed or not was_interrupted:  # its checkpoint may be the cause
            self._start_over("a site's table has changed" if is_changed else "it could not go on from where it was")

    def _start_over(self, why: str) -> None:
        if kept := self.queue.set_aside(self.study):
            self.say(f"Study {self.study} starts over, since {why}. What it had is kept in {kept}.")

    def _attempt(self, entry: Entry) -> SilofitError | None:
        """Run the study once, and return the failure of any of its analyses."""
        study = self.queue.study(entry)
        grid = RosterGrid(self.grid, entry.sites, lambda: self.is_withdrawn)
        progress = _InTheLog(entry.id, self.say)
        sites = ConnectedSites(grid, len(entry.sites), tuple(entry.sites), ABSENCE_SECONDS, progress)
        sites.submitted = proposal_for(entry, study)
        sites.provenance = Provenance(ran=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", exports=entry.exports)
        with closing(StudyFolder(self.queue.folder / entry.id, study, resume=True)) as folder:
            if folder.earlier_outcome(stay_quiet):
                return None
            folder.earlier_versions = self.queue.earlier_versions(entry)
            outcome = folder.run(sites, lambda job: None)
        self.queue.advance(entry.id, exports=sites.provenance.exports)
        return outcome.error("`silofit submit --again`")
