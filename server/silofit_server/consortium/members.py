"""What the standing server knows of its sites: who they are, and who has approved which study."""

import threading
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from silofit_common.crypto.kit import SITES_FILE, Kit, common_name
from silofit_common.files import write_atomically
from silofit_common.statistics.request import Fault
from silofit_common.statistics.screening import ApprovalState, Propose
from silofit_common.statistics.standing import AskForMark
from silofit_server.federation.courier import Courier
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.grpc_grid import GrpcGrid

PATIENCE = 600.0  # a site reads its table for the approval sheet


def _certificates_in(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError):
        return []


class Members:
    """The sites that the server's kit lists, and those that have connected since."""

    def __init__(self, kit: Kit, folder: Path, grid: GrpcGrid) -> None:
        self._listed = kit.folder / SITES_FILE
        self._path = folder / "queue" / SITES_FILE
        self._seen = set(_certificates_in(self._path))
        self._grid = grid
        self._lock = threading.Lock()

    def connected(self) -> list[str]:
        """Return the sites that are connected, and remember them, so that one that is off at night is still known."""
        callers = self._grid.callers()
        with self._lock:
            if new := {each.certificate for each in callers.values() if each.certificate} - self._seen:
                self._seen = self._seen | new
                write_atomically(self._path, b"".join(each.public_bytes(Encoding.PEM) for each in self._seen))
        return list(callers)

    def names(self) -> list[str]:
        """Return the names of the sites that are not revoked."""
        self.connected()
        known = (*_certificates_in(self._listed), *self._seen)
        return sorted({common_name(each) for each in known if not self._grid.admission.is_revoked(each.serial_number)})


class Approvals:
    """A site is asked again only when it says that something has changed."""

    def __init__(self, grid: NamedGrid) -> None:
        self._grid = grid
        self._marks: dict[str, str] = {}  # of the sites that are connected
        # Each answer by study and site, with the site's mark then.
        self._known: dict[str, dict[str, tuple[str, ApprovalState | Fault]]] = {}

    def look(self, studies: Sequence[str], sites: set[str]) -> None:
        """Ask each of these sites whether anything has changed there, and forget every study but these."""
        self._known = {study: self._known.get(study, {}) for study in studies}
        courier = Courier(self._grid, PATIENCE)
        present = sites & courier.present().keys()
        replies, _ = courier.exchange(dict.fromkeys(present, AskForMark())) if present else ({}, {})
        self._marks = {site: reply.clear.mark for site, reply in replies.items()}

    def forget(self, study: str) -> None:
        self._known[study] = {}

    def outdated(self, study: str, sites: Sequence[str]) -> list[str]:
        known = self._known[study]
        return [site for site in sites if site in self._marks and known.get(site, ("",))[0] != self._marks[site]]

    def ask(self, proposal: Propose, sites: Sequence[str]) -> None:
        courier = Courier(self._grid, PATIENCE)
        courier.present()
        replies, faults = courier.exchange(dict.fromkeys(sites, proposal))
        answers: dict[str, ApprovalState | Fault] = {site: reply.clear for site, reply in replies.items()}
        answers |= {site: fault for site, fault in faults.items() if fault.kind not in ("lost", "late")}
        self._known[proposal.id] |= {site: (self._marks[site], answer) for site, answer in answers.items()}

    def denials(self, study: str) -> dict[str, str]:
        decisions = ((site, each) for site, (_, each) in self._known[study].items() if isinstance(each, ApprovalState))
        return {site: each.reason for site, each in decisions if each.state == "refused"}

    def awaited(self, study: str, sites: Sequence[str]) -> dict[str, str]:
        """Return the sites that the study still waits for, with the reason for each."""
        reasons = {}
        for site in sites:
            _, answer = self._known[study].get(site, ("", None))
            has_decided = isinstance(answer, ApprovalState) and answer.state != "waiting"
            if site not in self._marks:
                reasons[site] = "it has decided, and is not connected now" if has_decided else "it is not connected"
            elif isinstance(answer, Fault):
                reasons[site] = answer.text
            elif not has_decided:
                reasons[site] = "its custodian has not approved it yet"
        return reasons
