"""What both ends of the gRPC stream agree on. Framing, TLS, keepalive and back-off are grpcio's work."""

from silofit_common.errors import InputError
from silofit_common.limits import MAX_MESSAGE_BYTES

SERVICE = "silofit.Grid"
JOIN = "Join"  # a stream on which the server sends a Message and the site answers it, in turn
OFFICE = "Office"  # a second such stream to a standing server, so that a long answer holds up no proposal or report
PROBE = "Probe"  # would this site be admitted?
WELCOME = "silofit-welcome"
STANDING = "standing"  # the welcome of a server that wants the second stream
PROTOCOL_KEY = "silofit-protocol"
NAME_KEY = "silofit-name-bin"  # read without TLS only; otherwise the name is the certificate's
PROCESS_KEY = "silofit-process"  # lets a site replace its own broken stream

KEEPALIVE = 5.0


def channel_options(keepalive: float) -> list[tuple[str, int]]:
    """Return options that ping a peer after `keepalive` silent seconds, and drop it after twice as long again.

    Any bytes count as a sign of life. On a slow link the answer to a ping waits behind a large message, so the ping
    itself has no limit to speak of.
    """
    period = int(keepalive * 1000)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", period),
        ("grpc.keepalive_timeout_ms", 2 * period),
        ("grpc.http2.ping_timeout_ms", 2**30),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
    ]


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"'{address}' is not an address. Write HOST:PORT, such as fl.example.org:7443.")
    return host.strip("[]"), int(port)
