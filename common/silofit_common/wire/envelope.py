"""Packets inside a Flower Message: one ConfigRecord whose values are lists of bytes.

A request has the parts `protocol`, `request`, `run`, `lane` if analyses share their round trips, and `group` under
masking. `standing` names those pieces of the request that a site keeps, which are empty once it has them.

An answer has `fault`, or any of `clear`, `digest` and `sums`. Under masking `masked` takes the place of `sums`, and
`key` brings the next key share.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

from flwr.app import Message

from silofit_common.statistics.request import Request
from silofit_common.wire import PROTOCOL
from silofit_common.wire.flower import Parts, parts_in

NAME_BYTES = 12


def request_parts(request: Request) -> Parts:
    return {"protocol": [str(PROTOCOL).encode()], "request": request.pack()}


def with_names(parts: Parts, standing: Sequence[bytes], left_out: bool) -> Parts:
    """Return the parts with a name for each standing piece: its place, and a digest. It may take the piece's place."""
    pieces = parts["request"]
    places = [pieces.index(each) for each in standing]
    return parts | {
        "standing": [bytes([place]) + _digest(pieces[place]) for place in places],
        "request": [b"" if left_out and place in places else piece for place, piece in enumerate(pieces)],
    }


@lru_cache(maxsize=8)
def _digest(piece: bytes) -> bytes:
    return hashlib.sha256(piece).digest()[:NAME_BYTES]


def made_whole(parts: Parts, kept: Mapping[str, bytes]) -> tuple[Parts, dict[str, bytes]]:
    """Return the parts with each named piece in its place, and those pieces. Raises KeyError if one is lacking."""
    pieces = list(parts["request"])
    standing = {}
    for entry in parts.get("standing", ()):
        place, name = entry[0], entry[1:].hex()
        pieces[place] = standing[name] = pieces[place] or kept[name]
    return parts | {"request": pieces}, standing


def parts_of(message: Message) -> Parts:
    """Return the message's parts. Raises ValueError if it is not one of ours."""
    if (parts := parts_in(message)) is None:
        raise ValueError("the message holds no well-formed silofit record")
    return parts


def size_of(parts: Parts) -> int:
    return sum(len(piece) for pieces in parts.values() for piece in pieces)
