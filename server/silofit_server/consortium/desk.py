"""The calls that an analyst can make. The grid has already checked that the caller holds an analyst's kit."""

import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial

from silofit_common.console import Say
from silofit_common.errors import InputError
from silofit_common.names import key, listing, suggestion
from silofit_common.wire import desk
from silofit_server.consortium.members import Members
from silofit_server.consortium.queue import Queue
from silofit_server.consortium.submissions import parse_submission
from silofit_server.grids.admission import Caller
from silofit_server.grids.grpc_grid import DeskCall

CHUNK_BYTES = 2**20


class Desk:
    def __init__(self, queue: Queue, members: Callable[[], Members], say: Say) -> None:
        self._queue = queue
        self._members = members
        self._say = say

    def calls(self) -> dict[str, DeskCall]:
        return {
            desk.SUBMIT: self.submit,
            desk.STATUS: self.status,
            desk.WITHDRAW: self.withdraw,
            desk.FETCH: self.fetch,
        }

    def submit(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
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
        before = self._queue.entries()
        entry = self._queue.add(submission, analyst.name, analyst.certificate.serial_number, list(known.values()))
        if entry not in before:
            self._say(f"{analyst.name} has submitted study {entry.id}, '{entry.title}', version {entry.version}.")
        yield from self.status(analyst, entry.id.encode())

    def status(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
        """Yield the status of one study, or of all. Only the fields of a StudyStatus are written."""
        members = self._members()
        connected = members.connected()
        entries = [self._queue.entry(request.decode(errors="replace"))] if request else self._queue.entries()
        sites = [desk.SiteStatus(name=name, connected=name in connected) for name in members.names()]
        yield desk.Status(sites=sites, studies=[*entries]).model_dump_json().encode()

    def withdraw(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
        entry = self._queue.entry(request.decode(errors="replace"), analyst.name)
        if entry.has_ended:
            raise InputError(f"Study {entry.id} has already ended.")
        reason = f"{analyst.name} withdrew it."
        self._queue.end(entry.id, state="withdrawn", message=reason, for_sites=reason)
        yield from self.status(analyst, request)

    def fetch(self, analyst: Caller, request: bytes) -> Iterator[bytes]:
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
