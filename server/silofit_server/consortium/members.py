"""What the standing server knows of its sites: who they are, and when their certificates end."""

import threading
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from silofit_common.crypto.kit import SITES_FILE, Kit, common_name, expiry_warning
from silofit_common.files import write_atomically
from silofit_server.grids.grpc_grid import GrpcGrid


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
        self._own = kit.certificate
        self._lock = threading.Lock()

    def connected(self) -> list[str]:
        """Return the sites that are connected, and remember them, so that one that is off at night is still known."""
        callers = self._grid.callers()
        with self._lock:
            if new := {each.certificate for each in callers.values() if each.certificate} - self._seen:
                self._seen = self._seen | new
                with suppress(OSError):  # the next new one writes them all
                    write_atomically(self._path, b"".join(each.public_bytes(Encoding.PEM) for each in self._seen))
        return list(callers)

    def names(self) -> list[str]:
        """Return the names of the sites that are not revoked."""
        self.connected()
        known = (*_certificates_in(self._listed), *self._seen)
        return sorted({common_name(each) for each in known if not self._grid.admission.is_revoked(each.serial_number)})

    def warnings(self) -> list[str]:
        """Return one for each certificate in use that ends soon. An absent site is taken to have its latest."""
        known = sorted((*_certificates_in(self._listed), *self._seen), key=lambda each: each.not_valid_after_utc)
        in_use = {common_name(each): each for each in known if not self._grid.admission.is_revoked(each.serial_number)}
        in_use |= {name: each.certificate for name, each in self._grid.callers().items() if each.certificate}
        return list(filter(None, map(expiry_warning, [self._own, *in_use.values()])))
