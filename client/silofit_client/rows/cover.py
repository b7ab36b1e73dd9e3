"""What a screening decided about the small groups of an analysis. An answer asks this what it may name and count."""

import hmac
import json

from silofit_common.packet import Packet

Name = tuple[str, ...]  # of a group of people or of a vector. Every site gives the same thing the same name


def tag_of(salt: bytes, name: Name) -> bytes:
    return hmac.digest(salt, json.dumps(name).encode(), "sha256")[:16]


class Cover(Packet):
    """By default every level is named, and nothing is suppressed."""

    salt: bytes = b""
    suppressed: frozenset[bytes] = frozenset()  # the tags of the parts of a table that are too small
    named: frozenset[bytes] | None = None  # the tags of the levels that this site may name
    # For curves: the people in each cell that has a row, up to the `need` of a span. By the cell's tag, in hex
    tallies: dict[str, int] | None = None
    need: int = 1

    def tally(self, *name: str) -> int | None:
        return (self.tallies or {}).get(tag_of(self.salt, name).hex())

    def suppresses(self, *name: str) -> bool:
        return bool(self.suppressed) and tag_of(self.salt, name) in self.suppressed

    def names(self, *name: str) -> bool:
        return self.named is None or tag_of(self.salt, name) in self.named
