"""Who may join. TLS has already shown that a caller holds a current kit of this federation."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import grpc
from cryptography import x509

from silofit_common.crypto.kit import REVOKED_FILE, Kit, Role, common_name, is_current, revocations, role_of
from silofit_common.errors import InputError
from silofit_common.names import site_name
from silofit_common.wire import PROTOCOL, transport


class RefusedError(Exception):
    def __init__(self, name: str, reason: str, code: grpc.StatusCode = grpc.StatusCode.PERMISSION_DENIED) -> None:
        super().__init__(reason)
        self.name = name
        self.reason = reason
        self.code = code


@dataclass(frozen=True)
class Caller:
    name: str
    process: str
    certificate: x509.Certificate | None

    @property
    def role(self) -> Role:
        return role_of(self.certificate) if self.certificate else "site"


class Admission:
    def __init__(self, kit: Kit | None, roster: Collection[str] | None) -> None:
        self._kit = kit
        self.roster = roster
        self._list = b""
        self._revoked = frozenset[int]()
        self.refresh()

    def refresh(self) -> None:
        """Read the revocation list again, so that a revocation needs no restart."""
        if self._kit is None:
            return
        path = self._kit.folder / REVOKED_FILE
        try:
            if not (text := path.read_bytes()) or text != self._list:
                self._revoked = frozenset(each.serial_number for each in revocations(text, self._kit.authority))
                self._list = text
        except (OSError, ValueError):
            if not self._list:  # later, as while a new list is copied in, the last good one stands
                raise InputError(
                    f"{path} cannot be read, or is not signed by this federation's CA. Copy the whole server kit from "
                    "`silofit provision`."
                ) from None

    def identify(self, context: grpc.ServicerContext) -> Caller:
        metadata: dict[str, Any] = dict(context.invocation_metadata())
        certificate = None
        if self._kit is not None:
            peer: Any = context.auth_context()
            certificate = x509.load_pem_x509_certificate(peer["x509_pem_cert"][0])
        claimed = metadata.get(transport.NAME_KEY, b"")
        try:
            name = site_name(common_name(certificate) if certificate else claimed.decode(errors="replace"))
        except InputError as error:
            raise RefusedError("?", str(error)) from None
        if (spoken := metadata.get(transport.PROTOCOL_KEY)) != str(PROTOCOL):
            reason = (
                f"incompatible version: it speaks protocol {str(spoken)[:9]} and the server {PROTOCOL}. "
                "Upgrade the older."
            )
            raise RefusedError(name, reason, grpc.StatusCode.FAILED_PRECONDITION)
        caller = Caller(name, str(metadata.get(transport.PROCESS_KEY, "")), certificate)
        self.refresh()
        self.check(caller)
        return caller

    def is_revoked(self, serial_number: int) -> bool:
        return serial_number in self._revoked

    def check(self, caller: Caller) -> None:
        if caller.certificate is not None:
            if self.is_revoked(caller.certificate.serial_number):
                raise RefusedError(caller.name, "its certificate is revoked. Ask the coordinator for a new kit.")
            if not is_current(caller.certificate):
                raise RefusedError(
                    caller.name, "its certificate has expired. Renew it with `silofit provision --renew`."
                )
        if self.roster is not None and caller.role == "site" and caller.name not in self.roster:
            raise RefusedError(caller.name, f"'{caller.name}' is not on this run's roster.", grpc.StatusCode.NOT_FOUND)
