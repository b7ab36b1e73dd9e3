"""Packets inside a Flower Message: one ConfigRecord whose values are lists of bytes.

A request has the parts `protocol`, `request` and, under masking, `group`. An answer has `fault`, or any of `clear`,
`digest` and `sums`. Under masking `masked` takes the place of `sums`, and `key` brings the next sum's key share.
"""

from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict

from silofit_common.protocol import PROTOCOL
from silofit_common.protocol.request import Request

RECORD = "silofit"
Parts = dict[str, list[bytes]]


def content(parts: Parts) -> RecordDict:
    values: dict[str, Any] = parts
    return RecordDict({RECORD: ConfigRecord(values)})


def request_parts(request: Request) -> Parts:
    return {"protocol": [str(PROTOCOL).encode()], "request": request.pack()}


def reply(parts: Parts, to: Message) -> Message:
    return Message(content(parts), reply_to=to)


def parts_of(message: Message) -> Parts:
    """Raises ValueError if the message is not one of ours."""
    record = message.content.get(RECORD) if message.has_content() else None
    if not isinstance(record, ConfigRecord):
        raise ValueError("the message holds no silofit record")
    parts: dict[str, Any] = dict(record.items())
    # A ConfigRecord's lists hold one type, so the first item speaks for the rest.
    if not all(isinstance(value, list) and value and isinstance(value[0], bytes) for value in parts.values()):
        raise ValueError("the message holds a malformed part")
    return parts


def size_of(parts: Parts) -> int:
    return sum(len(piece) for pieces in parts.values() for piece in pieces)
