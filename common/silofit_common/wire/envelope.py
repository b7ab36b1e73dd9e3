"""Packets inside a Flower Message: one ConfigRecord whose values are lists of bytes.

A request has the parts `protocol`, `request`, `run`, `lane` if analyses share their round trips, and `group` under
masking. An answer has `fault`, or any of `clear`, `digest` and `sums`.
Under masking `masked` takes the place of `sums`, and `key` brings the next key share.
"""

from flwr.app import Message

from silofit_common.statistics.request import Request
from silofit_common.wire import PROTOCOL
from silofit_common.wire.flower import Parts, parts_in


def request_parts(request: Request) -> Parts:
    return {"protocol": [str(PROTOCOL).encode()], "request": request.pack()}


def parts_of(message: Message) -> Parts:
    """Return the message's parts. Raises ValueError if it is not one of ours."""
    if (parts := parts_in(message)) is None:
        raise ValueError("the message holds no well-formed silofit record")
    return parts


def size_of(parts: Parts) -> int:
    return sum(len(piece) for pieces in parts.values() for piece in pieces)
