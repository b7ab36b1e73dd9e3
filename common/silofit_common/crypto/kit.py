"""A kit: the folder with one party's certificate and key, and the certificate of its federation's authority."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from silofit_common.errors import InputError
from silofit_common.files import read_text

CA_FILE = "ca.pem"
CERT_FILE = "cert.pem"
KEY_FILE = "key.pem"
REVOKED_FILE = "revoked.pem"
SITES_FILE = "sites.pem"  # in the server's kit: the certificates of the sites that were provisioned
ADDRESS_FILE = "server.txt"  # HOST:PORT
AUTHORITY_NAME = "silofit federation"  # and then some letters that tell it from others
ANALYST_UNIT = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, "analyst")
WARNING_DAYS = 30
Role = Literal["server", "site", "analyst"]
_WHOSE = {"server": "the server's", "site": "a site's", "analyst": "an analyst's"}


def common_name(holder: x509.Certificate | x509.CertificateSigningRequest) -> str:
    names = holder.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if names else ""


def _usages(certificate: x509.Certificate) -> list[x509.ExtendedKeyUsage]:
    return [each.value for each in certificate.extensions if isinstance(each.value, x509.ExtendedKeyUsage)]


def may_dial(certificate: x509.Certificate) -> bool:
    return any(ExtendedKeyUsageOID.CLIENT_AUTH in usage for usage in _usages(certificate))


def role_of(certificate: x509.Certificate) -> Role:
    if not may_dial(certificate) or any(ExtendedKeyUsageOID.SERVER_AUTH in usage for usage in _usages(certificate)):
        return "server"
    return "analyst" if ANALYST_UNIT in certificate.subject else "site"


def is_current(certificate: x509.Certificate) -> bool:
    return certificate.not_valid_before_utc <= datetime.now(UTC) <= certificate.not_valid_after_utc


def expiry_warning(certificate: x509.Certificate) -> str | None:
    """Return a warning in the certificate's last days, and after them."""
    end = certificate.not_valid_after_utc
    if end - datetime.now(UTC) > timedelta(days=WARNING_DAYS):
        return None
    role = role_of(certificate)
    whose = "the server" if role == "server" else f"the {role} '{common_name(certificate)}'"
    return (
        f"The certificate of {whose} {'expires' if is_current(certificate) else 'expired'} on {end:%Y-%m-%d}. "
        "The coordinator renews it with `silofit provision --renew`."
    )


def revocations(pem: bytes, authority: x509.Certificate) -> list[x509.RevokedCertificate]:
    """Return the revoked certificates. Raises ValueError unless this authority signed the list."""
    listed = x509.load_pem_x509_crl(pem)
    public = authority.public_key()
    if (
        listed.issuer != authority.subject
        or not isinstance(public, ec.EllipticCurvePublicKey)
        or not listed.is_signature_valid(public)
    ):
        raise ValueError("its revocation list is signed by somebody else")
    return list(listed)


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


@dataclass(frozen=True)
class Kit:
    folder: Path
    ca_pem: bytes
    cert_pem: bytes
    key_pem: bytes

    @classmethod
    def load(cls, folder: Path, *roles: Role) -> Self:
        """Read the kit, which must be for one of these roles."""
        try:
            kit = cls(folder, *((folder / name).read_bytes() for name in (CA_FILE, CERT_FILE, KEY_FILE)))
            kit.certificate.verify_directly_issued_by(kit.authority)
            if kit.key.public_key() != kit.certificate.public_key():
                raise ValueError("the key is another certificate's")
        except OSError as error:
            raise InputError(
                f"{folder} is not a kit: cannot read {error.filename} ({error.strerror}). "
                "`silofit provision` writes kits in DIR/server, DIR/sites/NAME and DIR/analysts/NAME."
            ) from None
        except (ValueError, TypeError, InvalidSignature):
            raise InputError(f"The kit {folder} is damaged, or its files come from different kits.") from None
        if (role := role_of(kit.certificate)) not in roles:
            cure = " `silofit provision --analyst NAME` makes one." * (roles == ("analyst",))
            raise InputError(f"{folder} is {_WHOSE[role]} kit. Use {_WHOSE[roles[0]]}.{cure}")
        if not is_current(kit.certificate):
            start = kit.certificate.not_valid_before_utc
            end = kit.certificate.not_valid_after_utc
            if datetime.now(UTC) < start:
                raise InputError(
                    f"The certificate in {folder} is not valid until {start:%Y-%m-%d %H:%M}. Check the clock."
                )
            raise InputError(
                f"The certificate in {folder} expired on {end:%Y-%m-%d}. Get a new one from `silofit "
                "provision --renew`."
            )
        return kit

    @cached_property
    def authority(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.ca_pem)

    @cached_property
    def certificate(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.cert_pem)

    @cached_property
    def key(self) -> ec.EllipticCurvePrivateKey:
        return load_key(self.key_pem)

    @property
    def name(self) -> str:
        return common_name(self.certificate)

    @property
    def address(self) -> str | None:
        """The server's, if the kit holds it."""
        path = self.folder / ADDRESS_FILE
        return read_text(path).strip() if path.exists() else None
