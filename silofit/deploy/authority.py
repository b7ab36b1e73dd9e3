"""A federation's certificate authority, and the kits that it issues.

DIR/ca             the CA's certificate and key, what it issued, the revocation list and the server's address
DIR/server         the server's kit
DIR/sites/NAME     a site's kit
DIR/analysts/NAME  an analyst's kit
"""

import ipaddress
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from silofit_common.crypto.kit import (
    ANALYST_UNIT,
    AUTHORITY_NAME,
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    REVOKED_FILE,
    SITES_FILE,
    common_name,
    load_key,
    revocations,
    role_of,
)
from silofit_common.errors import InputError
from silofit_common.files import write_atomically

CA_DAYS = 20 * 365
CLOCK_SKEW = timedelta(hours=1)
TLS_CURVES = ("secp256r1", "secp384r1")
SUPERNODE_KEY = "supernode.key"


def _subject(name: str, is_analyst: bool = False) -> x509.Name:
    return x509.Name([*[ANALYST_UNIT] * is_analyst, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _write_key(path: Path, form: PrivateFormat) -> ec.EllipticCurvePrivateKey:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    key = ec.generate_private_key(ec.SECP256R1())
    write_atomically(path, key.private_bytes(Encoding.PEM, form, NoEncryption()), mode=0o600)
    return key


def new_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    return _write_key(folder / KEY_FILE, PrivateFormat.PKCS8)


def new_site_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    """Write a site's key, and the pair by which Flower's SuperLink knows a SuperNode."""
    public = _write_key(folder / SUPERNODE_KEY, PrivateFormat.OpenSSH).public_key()
    write_atomically(
        (folder / SUPERNODE_KEY).with_suffix(".pub"), public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    )
    return new_key(folder)


def signing_request(name: str, key: ec.EllipticCurvePrivateKey) -> bytes:
    return (
        x509.CertificateSigningRequestBuilder()
        .subject_name(_subject(name))
        .sign(key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host or not host.isascii() or not all(c.isalnum() or c in "-._" for c in host):
            raise InputError(
                f"--host takes a host name or an IP address, without a port. '{host}' is neither."
            ) from None
        return x509.DNSName(host)


class Authority:
    def __init__(self, root: Path) -> None:
        """Open the CA in root/ca, or make one if there is none. An existing CA is never replaced."""
        self.root = root
        self.folder = root / "ca"
        if not (self.folder / CA_FILE).exists():
            if (root / "server").exists() or (root / "sites").exists():
                raise InputError(
                    f"{root} holds kits but not their CA. Put {self.folder} back, or choose another --out."
                )
            self._create()
        try:
            self.key = load_key((self.folder / KEY_FILE).read_bytes())
            self.certificate = x509.load_pem_x509_certificate((self.folder / CA_FILE).read_bytes())
            self.revoked = revocations((self.folder / REVOKED_FILE).read_bytes(), self.certificate)
        except (OSError, ValueError) as error:
            raise InputError(f"The CA in {self.folder} is damaged ({error}). Restore it from a backup.") from None

    def _create(self) -> None:
        self.key = new_key(self.folder)
        name = _subject(f"{AUTHORITY_NAME} {secrets.token_hex(4)}")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        builder = self._builder(name, name, self.key.public_key(), CA_DAYS)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True).add_extension(usage, True)
        self.certificate = builder.sign(self.key, hashes.SHA256())
        self.revoked = []
        self._publish_revocations(self.folder)
        write_atomically(self.folder / CA_FILE, self.certificate.public_bytes(Encoding.PEM))

    def _builder(
        self, subject: x509.Name, issuer: x509.Name, public: ec.EllipticCurvePublicKey, days: float
    ) -> x509.CertificateBuilder:
        end = datetime.now(UTC) + timedelta(days=days)
        start = min(datetime.now(UTC), end) - CLOCK_SKEW
        builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), start, end)
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
        return builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), False)

    def issue(
        self,
        folder: Path,
        name: str,
        public: object,
        days: float,
        hosts: Sequence[x509.GeneralName] = (),
        is_analyst: bool = False,
    ) -> None:
        """Write the certificates of a kit: the server's if there are hosts, and otherwise a site's or an analyst's."""
        if not isinstance(public, ec.EllipticCurvePublicKey) or public.curve.name not in TLS_CURVES:
            raise InputError(
                f"gRPC's TLS cannot use the key of '{name}', which is not P-256 or P-384. "
                "Make it with `silofit provision --request`."
            )
        # The coordinator dials with the server's. It has an analyst's unit, so no version takes it for a site's.
        usages = [*[ExtendedKeyUsageOID.SERVER_AUTH] * bool(hosts), ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = self._builder(_subject(name, is_analyst or bool(hosts)), self.certificate.subject, public, days)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), False)
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), False)
            self._publish_revocations(folder)
        certificate = builder.sign(self.key, hashes.SHA256())
        write_atomically(
            self.folder / "issued" / f"{certificate.serial_number:x}.pem", certificate.public_bytes(Encoding.PEM)
        )
        write_atomically(folder / CA_FILE, self.certificate.public_bytes(Encoding.PEM))
        write_atomically(folder / CERT_FILE, certificate.public_bytes(Encoding.PEM))

    def publish_sites(self) -> None:
        """List the sites in the server's kit, so that a standing server knows those that have not yet connected."""
        sites = (each for each in self.issued() if role_of(each) == "site")
        write_atomically(self.root / "server" / SITES_FILE, b"".join(each.public_bytes(Encoding.PEM) for each in sites))

    def issued(self, revoked_too: bool = False) -> list[x509.Certificate]:
        """Return the certificates that were issued, oldest first."""
        gone = set() if revoked_too else {entry.serial_number for entry in self.revoked}
        certificates = (x509.load_pem_x509_certificate(path.read_bytes()) for path in self.folder.glob("issued/*.pem"))
        kept = (each for each in certificates if each.serial_number not in gone)
        return sorted(kept, key=lambda each: (each.not_valid_before_utc, each.serial_number))

    def revoke(self, name: str) -> None:
        """Revoke every certificate that the site or the analyst has had."""
        for each in self.issued():
            if role_of(each) != "server" and common_name(each) == name:
                self.revoked.append(x509.RevokedCertificateBuilder(each.serial_number, datetime.now(UTC)).build())
        self._publish_revocations(self.folder)
        self._publish_revocations(self.root / "server")

    def _publish_revocations(self, folder: Path) -> None:
        now = datetime.now(UTC)
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, now, now + timedelta(days=CA_DAYS), [], self.revoked
        )
        write_atomically(folder / REVOKED_FILE, builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM))
