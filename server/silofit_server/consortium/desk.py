"""The calls of an analyst or the coordinator. The grid has already checked that the caller is no site."""

import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from silofit_common.console import Say
from silofit_common.crypto.kit import expiry_warning
from silofit_common.errors import InputError
from silofit_common.names import key, listing, suggestion
from silofit_common.statistics.standing import AskForExport
from silofit_common.wire import desk
from silofit_server.consortium.members import Members
from silofit_server.consortium.queue import Entry, Queue
from silofit_server.consortium.submissions import parse_submission
from silofit_server.federation.courier import Courier
from silofit_server.federation.federation import describe
from silofit_server.grids.admission import Caller
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.grpc_grid import DeskCall

CHUNK_BYTES = 2**20
EXPORT_SECONDS = 30.0


def _check_is_an_analyst(caller: Caller) -> None:
    if caller.role != "analyst":
        raise InputError("The server's kit may see and withdraw studies. For anything else, use an analyst's.")


class Desk:
    def __init__(
        self, queue: Queue, members: Callable[[], Members], offices: Callable[[], NamedGrid], say: Say
    ) -> None:
        self._queue = queue
        self._members = members
        self._offices = offices
        self._say = say

    def calls(self) -> dict[str, DeskCall]:
        return {
            desk.SUBMIT: self.submit,
            desk.SUBMIT_AGAIN: partial(self.submit, again=True),
            desk.STATUS: self.status,
            desk.WITHDRAW: self.withdraw,
            desk.FETCH: self.fetch,
        }

    def submit(self, analyst: Caller, request: bytes, again: bool = False) -> Iterator[bytes]:
        _check_is_an_analyst(analyst)
        submission = parse_submission(request)
        known = {key(name): name for name in self._members().names()}
        if not known:
            raise InputError("The consortium has no site yet.")
        for name in submission.sites:
            if key(name) not in known:
                nearest = suggestion(name, known.values())
                raise InputError(f"There is no site '{name}'.{nearest} The sites are {listing(known.values(), 50)}.")
        submission.sites = tuple(sorted({known[key(name)] for name in submission.sites}))
        assert analyst.certificate
        provisioned = list(known.values())
        same = self._queue.same_as(submission, analyst.name, provisioned)
        outdated, remarks = self._check_exports(same, again) if same and same.state == "finished" else ("", [])
        entry = self._queue.add(
            submission, analyst.name, analyst.certificate.serial_number, provisioned, outdated, again
        )
        if same is None or same.id != entry.id or same.has_ended != entry.has_ended:
            self._say(f"{analyst.name} has submitted study {entry.id}, '{entry.title}', version {entry.version}.")
        yield self._status(analyst, [entry], remarks)

    def _check_exports(self, finished: Entry, again: bool) -> tuple[str, list[str]]:
        """Return the study's id if it must run anew, and what the analyst should know."""
        if again:
            return finished.id, []
        sites = list(finished.exports or finished.sites)
        courier = Courier(self._offices(), EXPORT_SECONDS)
        courier.present()
        replies, faults = courier.exchange(dict.fromkeys(sites, AskForExport()))
        marks = {site: each.mark for site, each in finished.exports.items()}
        if changed := [site for site, reply in replies.items() if reply.clear.export != marks.get(site)]:
            return finished.id, [
                f"The table of {listing(changed, 50)} is not the one that it last ran on, so it runs anew."
            ]
        if faults:
            return "", [
                "These are the results of an earlier run, and it is not known whether the table of "
                f"{listing(faults, 50)} has changed since. {describe(faults)} To wait for every site and run it anew, "
                "use `silofit submit --again`."
            ]
        return "", ["No site's table has changed since it ran, so these are the same results."]

    def status(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
        """Yield the status of one study, or of all."""
        yield self._status(
            analyst, [self._queue.entry(request.decode(errors="replace"))] if request else self._queue.entries()
        )

    def _status(self, caller: Caller, entries: Sequence[Entry], remarks: Sequence[str] = ()) -> bytes:
        """Only the fields of a StudyStatus are written."""
        members = self._members()
        connected = members.connected()
        sites = [desk.SiteStatus(name=name, connected=name in connected) for name in members.names()]
        own = expiry_warning(caller.certificate) if caller.certificate else None
        warnings = list(dict.fromkeys(filter(None, [*remarks, own, *members.warnings()])))
        return desk.Status(sites=sites, studies=[*entries], warnings=warnings).model_dump_json().encode()

    def withdraw(self, caller: Caller, request: bytes) -> Iterator[bytes]:
        is_coordinator = caller.role == "server"
        entry = self._queue.entry(request.decode(errors="replace"), None if is_coordinator else caller.name)
        if entry.has_ended:
            raise InputError(f"Study {entry.id} has already ended.")
        reason = f"{'The coordinator' if is_coordinator else caller.name} withdrew it."
        message = f"{reason} To let it go on, submit it again."
        self._queue.end(entry.id, state="withdrawn", message=message, for_sites=reason)
        yield from self.status(caller, request)

    def fetch(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
        _check_is_an_analyst(analyst)
        entry = self._queue.entry(request.decode(errors="replace"), analyst.name)
        if not (entry.has_ended and entry.has_results):
            raise InputError(f"Study {entry.id} has no results yet.")
        folder = self._queue.folder / entry.id
        with tempfile.TemporaryFile() as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                for path in sorted(folder.rglob("[!.]*")):
                    if path.is_file() and path.name != "checkpoint.json":
                        archive.write(path, path.relative_to(folder))
            file.seek(0)
            yield from iter(partial(file.read, CHUNK_BYTES), b"")
