"""Why a connection fails, in plain words. gRPC reports nearly every cause as UNAVAILABLE, so this asks the socket."""

import base64
import os
import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Self, cast
from urllib.parse import unquote, urlsplit

from cryptography import x509

from silofit_common.crypto.kit import AUTHORITY_NAME, CERT_FILE, KEY_FILE, Kit, is_current
from silofit_common.errors import InputError
from silofit_common.wire.transport import split_address

TIMEOUT = 3.0
# OpenSSL's verification codes.
NOT_YET_VALID = 9
EXPIRED = 10
WRONG_HOST = 62
WRONG_IP = 64


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy, through which a connection is tunnelled by CONNECT. No message ever holds its password."""

    host: str
    port: int
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme != "http" or not parts.hostname or parts.path.strip("/") or parts.query or parts.fragment:
                raise ValueError
            port = parts.port or 80
        except ValueError:
            raise InputError(
                "--proxy looks like http://proxy.example.org:3128, or http://USER:PASSWORD@proxy.example.org:3128. In "
                "a password, write / as %2F, ? as %3F, # as %23 and % as %25."
            ) from None
        if parts.username is None:
            return cls(parts.hostname, port)
        login = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
        return cls(parts.hostname, port, {"Proxy-Authorization": f"Basic {login}"})

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def hint_about_a_proxy() -> str:
    """Return a sentence on --proxy if the environment names one, for a direct connection that failed."""
    for name in ("https_proxy", "HTTPS_PROXY"):
        if os.environ.get(name):
            return (
                f' {name} is set here, and silofit does not use it by itself. To go through it, add --proxy "${name}".'
            )
    return ""


@dataclass(frozen=True)
class Diagnosis:
    text: str
    final: bool = False  # waiting will not mend it


def diagnose(address: str, kit: Kit | None, proxy: Proxy | None = None) -> Diagnosis:
    if kit is not None and not is_current(kit.certificate):
        return Diagnosis(
            f"The certificate in {kit.folder} has expired. Get a new one from `silofit provision --renew`.", True
        )
    connect = partial(_tunnel, address, proxy) if proxy else partial(_connect, address)
    try:
        found = _shake_hands(connect, address, kit)
    except _UnreachableError as error:
        found = error.diagnosis
    return found if proxy or found.final else replace(found, text=found.text + hint_about_a_proxy())


class _UnreachableError(Exception):
    def __init__(self, text: str, final: bool = False) -> None:
        self.diagnosis = Diagnosis(text, final)


def _connect(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        return socket.create_connection((host, port), TIMEOUT)
    except (socket.gaierror, UnicodeError):
        text = f"The name in {address} was not found. Check its spelling, and this machine's DNS."
    except ConnectionRefusedError:
        text = f"Nothing is listening at {address}. Start `silofit server` there, and check the port."
        if host in ("localhost", "::1", "0.0.0.0") or host.startswith("127."):
            text += f" Inside a container, {host} is the container itself: use the server's service or host name."
    except OSError:
        text = f"{address} does not answer. Check the address, and any firewall on the way."
    raise _UnreachableError(text)


def _tunnel(address: str, proxy: Proxy) -> socket.socket:
    connection = HTTPConnection(proxy.host, proxy.port, timeout=TIMEOUT)
    connection.set_tunnel(*split_address(address), proxy.headers)
    try:
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        status = re.match(r"Tunnel connection failed: (\d+)", str(error))
    else:
        return cast(socket.socket, connection.sock)
    about = f"The proxy at {proxy}"
    if status is None:
        raise _UnreachableError(f"{about} does not answer as an HTTP proxy. Check its address and its port.")
    if status[1] in ("401", "407"):
        cure = "Check them" if proxy.headers else f"Set SILOFIT_PROXY=http://USER:PASSWORD@{proxy}"
        raise _UnreachableError(f"{about} wants a right user name and password (HTTP {status[1]}). {cure}.", True)
    if status[1] in ("408", "425", "429"):
        raise _UnreachableError(f"{about} is too busy for a tunnel now (HTTP {status[1]}).")
    if status[1].startswith("4"):
        cure = "Have that address allowed. Many proxies allow only port 443, on which the server can listen too."
        raise _UnreachableError(f"{about} forbids a tunnel to {address} (HTTP {status[1]}). {cure}", True)
    raise _UnreachableError(f"{about} cannot reach {address} (HTTP {status[1]}). Check that the server is up.")


def _issuer(connect: Callable[[], socket.socket], host: str) -> str:
    """Return who issued the certificate that comes back. Nothing is sent here, so it need not be trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        with connect() as connection, context.wrap_socket(connection, server_hostname=host) as secured:
            return x509.load_der_x509_certificate(secured.getpeercert(True) or b"").issuer.rfc4514_string()
    except (OSError, ValueError):
        return AUTHORITY_NAME


def _shake_hands(connect: Callable[[], socket.socket], address: str, kit: Kit | None) -> Diagnosis:
    host, _ = split_address(address)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if kit is not None:
        context.load_verify_locations(cadata=kit.ca_pem.decode())
        context.load_cert_chain(kit.folder / CERT_FILE, kit.folder / KEY_FILE)
    try:
        with connect() as connection:
            context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if kit is None:
            text = f"The server at {address} uses TLS. Give this site's kit with --kit, not --insecure."
        elif AUTHORITY_NAME not in (issuer := _issuer(connect, host)):
            text = (
                f"A proxy on the way to {address} ends TLS: the certificate that comes back was issued by "
                f"{issuer[:200]}, and not by this federation. Have {host} exempted from TLS inspection. If nginx "
                "stands before the server, it must pass TLS through, with a `stream` block."
            )
        elif error.verify_code in (WRONG_HOST, WRONG_IP):
            text = (
                f"The certificate of the server at {address} names another host than '{host}'. Dial the name that it "
                f"was provisioned for, or run `silofit provision --host {host}` and give the server its new kit."
            )
        elif error.verify_code in (EXPIRED, NOT_YET_VALID):
            text = (
                f"The certificate of the server at {address} has expired, or this machine's clock is wrong. "
                "Renew it with `silofit provision --renew`."
            )
        else:
            text = (
                f"The server at {address} has another certificate authority (CA) than this kit: they belong to "
                "different federations. Use a kit from the same `silofit provision` folder as the server's."
            )
        return Diagnosis(text, final=True)
    except OSError as error:
        if kit is not None and getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return Diagnosis(
                f"The server at {address} does not use TLS. Give it a kit, or use --insecure on both sides.", True
            )
    return Diagnosis(
        f"Something listens at {address}, but it does not complete the connection as a silofit server would. "
        "If that is nginx, the server behind it is down."
    )
