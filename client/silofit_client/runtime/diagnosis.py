"""Why a connection fails, in plain words. gRPC reports nearly every cause as UNAVAILABLE, so this asks the socket."""

import socket
import ssl
from dataclasses import dataclass

from silofit_common.crypto.kit import CERT_FILE, KEY_FILE, Kit, is_current
from silofit_common.wire.transport import split_address

TIMEOUT = 3.0
# OpenSSL's verification codes.
NOT_YET_VALID = 9
EXPIRED = 10
WRONG_HOST = 62
WRONG_IP = 64


@dataclass(frozen=True)
class Diagnosis:
    text: str
    final: bool = False  # waiting will not mend it


def diagnose(address: str, kit: Kit | None) -> Diagnosis:
    host, port = split_address(address)
    if kit is not None and not is_current(kit.certificate):
        return Diagnosis(
            f"The certificate in {kit.folder} has expired. Get a new one from `silofit provision --renew`.", True
        )
    try:
        connection = socket.create_connection((host, port), TIMEOUT)
    except (socket.gaierror, UnicodeError):
        return Diagnosis(f"The name in {address} was not found. Check its spelling, and this machine's DNS.")
    except ConnectionRefusedError:
        text = f"Nothing is listening at {address}. Start `silofit server` there, and check the port."
        if host in ("localhost", "::1", "0.0.0.0") or host.startswith("127."):
            text += f" Inside a container, {host} is the container itself: use the server's service or host name."
        return Diagnosis(text)
    except OSError:
        return Diagnosis(f"{address} does not answer. Check the address, and any firewall on the way.")
    with connection:
        return _shake_hands(connection, address, host, kit)


def _shake_hands(connection: socket.socket, address: str, host: str, kit: Kit | None) -> Diagnosis:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if kit is not None:
        context.load_verify_locations(cadata=kit.ca_pem.decode())
        context.load_cert_chain(kit.folder / CERT_FILE, kit.folder / KEY_FILE)
    try:
        context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        if kit is None:
            return Diagnosis(
                f"The server at {address} uses TLS. Give this site's kit with --kit, not --insecure.", True
            )
        if error.verify_code in (WRONG_HOST, WRONG_IP):
            return Diagnosis(
                f"The certificate of the server at {address} names another host than '{host}'. Dial the name that it "
                f"was provisioned for, or run `silofit provision --host {host}` and give the server its new kit.",
                True,
            )
        if error.verify_code in (EXPIRED, NOT_YET_VALID):
            return Diagnosis(
                f"The certificate of the server at {address} has expired, or this machine's clock is wrong. "
                "Renew it with `silofit provision --renew`.",
                True,
            )
        return Diagnosis(
            f"The server at {address} has another certificate authority (CA) than this kit: they belong to different "
            "federations. Use a kit from the same `silofit provision` folder as the server's.",
            True,
        )
    except OSError as error:
        if kit is not None and getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return Diagnosis(
                f"The server at {address} does not use TLS. Give it a kit, or use --insecure on both sides.", True
            )
    return Diagnosis(
        f"Something listens at {address}, but it does not complete the connection as a silofit server would."
    )
