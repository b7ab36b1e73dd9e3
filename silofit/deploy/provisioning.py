"""What `silofit provision` does. Each step returns a line for the user."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509

from silofit.deploy.authority import Authority, host_name, new_key, new_site_key, signing_request
from silofit_common.crypto.kit import (
    ADDRESS_FILE,
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    REVOKED_FILE,
    common_name,
    load_key,
    role_of,
)
from silofit_common.errors import InputError
from silofit_common.files import read_text, write_atomically
from silofit_common.names import key, listing, site_name, suggestion
from silofit_common.wire.transport import split_address

SERVER_NAME = "silofit server"
DEFAULT_PORT = 7443
_NOT_ON_WINDOWS = re.compile(r'^(con|prn|aux|nul|com\d|lpt\d) *(\.|$)|[<>:"|?*]|\.$', re.IGNORECASE)


def kit_name(name: str) -> str:
    name = site_name(name)
    if name.startswith(".") or "/" in name or "\\" in name:
        raise InputError(f"'{name}' cannot name a kit's folder. Leave out slashes and a leading dot.")
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(name):
        raise InputError(f"Windows cannot have a folder named '{name}'. Give the site another name.")
    return name


def _add_policy(kit: Path) -> None:
    if not (path := kit / "policy.toml").exists():
        write_atomically(path, Path(__file__).with_name(path.name).read_bytes())


class Provisioner:
    def __init__(self, root: Path, days: int, create: bool) -> None:
        if not create and not (root / "ca" / CA_FILE).exists():
            raise InputError(f"{root} holds no federation. Make one with `silofit provision --host HOST --site NAME`.")
        self.authority = Authority(root)
        self.root = root
        self.days = days

    def members(self, revoked_too: bool = False) -> dict[str, x509.Certificate]:
        """Return the latest certificate of each site and each analyst."""
        return {common_name(each): each for each in self.authority.issued(revoked_too) if role_of(each) != "server"}

    def _folder(self, name: str, is_analyst: bool) -> Path:
        return self.root / ("analysts" if is_analyst else "sites") / name

    def publish(self, host: str | None, port: int | None) -> None:
        """Put the server's address into every kit, and the list of sites into the server's. A host stays the first."""
        path = self.authority.folder / ADDRESS_FILE
        earlier = (
            split_address(read_text(path).strip()) if path.exists() else (host or self._hosts()[0].value, DEFAULT_PORT)
        )
        host = str(earlier[0]).strip("[]")
        address = f"{f'[{host}]' if ':' in host else host}:{port or earlier[1]}\n".encode()
        kits = (self._folder(name, role_of(each) == "analyst") for name, each in self.members().items())
        for folder in (self.authority.folder, self.root / "server", *(each for each in kits if each.is_dir())):
            if not (folder / ADDRESS_FILE).exists() or (folder / ADDRESS_FILE).read_bytes() != address:
                write_atomically(folder / ADDRESS_FILE, address)
        self.authority.publish_sites()

    def _hosts(self) -> list[x509.GeneralName]:
        """Return the hosts that the server's certificates name."""
        servers = (each for each in self.authority.issued() if role_of(each) == "server")
        named = (each.extensions.get_extension_for_class(x509.SubjectAlternativeName).value for each in servers)
        return [name for each in named for name in each]

    def _known(self, name: str) -> x509.Certificate:
        if name not in (sites := self.members()):
            if name in self.members(revoked_too=True):
                raise InputError(f"'{name}' is revoked. Use --add to give it a new kit.")
            raise InputError(
                f"No site or analyst '{name}' has a valid kit.{suggestion(name, sites)} These do: {listing(sites)}."
            )
        return sites[name]

    def server(self, hosts: Sequence[str], renew: bool = False) -> str:
        """Write the server's kit. New hosts are added to those that its certificate already names."""
        folder = self.root / "server"
        names = [host_name(host) for host in hosts]
        named = self._hosts()
        if (folder / CERT_FILE).exists() and not renew and set(names) <= set(named):
            return f"Kept {folder}."
        names = list(dict.fromkeys([*named, *names]))
        private = load_key((folder / KEY_FILE).read_bytes()) if (folder / KEY_FILE).exists() else new_key(folder)
        self.authority.issue(folder, SERVER_NAME, private.public_key(), self.days, names)
        return f"Wrote {folder}, for {listing(str(name.value) for name in names)}."

    def ensure(self, name: str, is_analyst: bool = False) -> str:
        """Write the kit if there never was one. So a rerun keeps what exists, and brings no revoked kit back."""
        if (held := self.members().get(name)) and (role_of(held) == "analyst") == is_analyst:
            return f"Kept the kit of '{name}'."
        if not held and name in self.members(revoked_too=True):
            return f"'{name}' stays revoked. Use --add to let it back in."
        return self.add(name, is_analyst)

    def _check_free(self, name: str) -> None:
        if twin := next((site for site in self.members() if key(site) == key(name)), None):
            raise InputError(f"'{twin}' already has a kit. Use --renew, or --revoke it first.")

    def add(self, name: str, is_analyst: bool = False) -> str:
        """Write a new kit. A revoked analyst comes back as an analyst."""
        self._check_free(name)
        revoked = self.members(revoked_too=True).get(name)
        if is_analyst := is_analyst or (revoked is not None and role_of(revoked) == "analyst"):
            folder = self._folder(name, is_analyst)
            self.authority.issue(folder, name, new_key(folder).public_key(), self.days, is_analyst=True)
            return f"Wrote {folder}. Hand it to that analyst alone."
        folder = self.root / "sites" / name
        self.authority.issue(folder, name, new_site_key(folder).public_key(), self.days)
        _add_policy(folder)
        doubt = " Windows cannot have a folder of that name, so rename it there." * bool(_NOT_ON_WINDOWS.search(name))
        return f"Wrote {folder}. Hand it to that site alone.{doubt}"

    def renew(self, name: str) -> str:
        held = self._known(name)
        is_analyst = role_of(held) == "analyst"
        folder = self._folder(name, is_analyst)
        self.authority.issue(folder, name, held.public_key(), self.days, is_analyst=is_analyst)
        return f"Wrote {folder / CERT_FILE}. Send it to the {role_of(held)}, whose key stays as it is."

    def revoke(self, name: str) -> str:
        self._known(name)
        self.authority.revoke(name)
        return (
            f"Revoked '{name}'. Copy {self.root / 'server' / REVOKED_FILE} into the server's kit; it needs no restart."
        )

    def sign(self, path: Path) -> str:
        try:
            request = x509.load_pem_x509_csr(read_text(path).encode())
        except ValueError as error:
            raise error if isinstance(error, InputError) else InputError(f"{path} is not a signing request.") from None
        if not request.is_signature_valid:
            raise InputError(f"The signature of {path} is not valid.")
        name = kit_name(common_name(request))
        self._check_free(name)
        folder = self.root / "sites" / name
        self.authority.issue(folder, name, request.public_key(), self.days)
        (folder / KEY_FILE).unlink(missing_ok=True)  # that of a revoked kit of the same name
        return f"Signed for '{name}'. Send the files in {folder} back, to lie beside the site's key."


def request_signature(folder: Path, name: str) -> str:
    """Run at the site, so that its key never leaves it."""
    if (folder / KEY_FILE).exists():
        raise InputError(f"{folder} already holds a key. Choose another --out.")
    write_atomically(folder / f"{name}.csr", signing_request(name, new_site_key(folder)))
    _add_policy(folder)
    return f"Send {folder / f'{name}.csr'} to whoever holds the CA. The key stays in {folder}."
