"""Packets of secure aggregation. docs/security.md walks through the steps."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from silofit_common.fields import Label
from silofit_common.limits import MAX_SITES
from silofit_common.packet import Blob, Packet
from silofit_common.statistics.request import Request, Says

NEIGHBOURS = 16
SALT_BYTES = 16


class KeyShare(Packet):
    """An X25519 public key for the run, signed with the site's kit if it has one, and a salt for one sum."""

    public: bytes
    signature: bytes = b""
    certificate: bytes = b""
    salt: bytes = Field(default=bytes(SALT_BYTES), min_length=SALT_BYTES, max_length=SALT_BYTES)


class Group(Packet):
    """Rides on a request and asks for its sums to be masked."""

    nonce: Blob
    members: tuple[Label, ...] = Field(max_length=MAX_SITES)
    keys: dict[Label, KeyShare] = Field(max_length=NEIGHBOURS + 1)  # the site's own and its neighbours'
    weights: tuple[tuple[float, float, float], ...] | None = None  # the totals that `Weigh` gave for this request
    is_final: bool = False  # no other group will be asked instead, so no self-mask need hide a late answer


class Masked(Packet):
    """Replaces the sums in an answer."""

    vector: Blob
    shares: dict[Label, bytes] = Field(max_length=NEIGHBOURS)  # of the self-mask's seed, sealed for each neighbour


class NewKey(Request):
    route = "query.new_key"


class Seeds(Packet):
    seeds: Annotated[
        dict[Label, bytes],
        Field(max_length=NEIGHBOURS),
        Says("random numbers that open a masked total", from_data=False),
    ]


class Unmask(Request):
    """Sent once every member has answered. The site gives up its self-mask's seed; the pairwise masks stay."""

    route = "query.unmask"
    clear = Seeds

    nonce: Blob
    survivors: tuple[Label, ...] = Field(max_length=MAX_SITES)
    sealed: dict[Label, bytes] = Field(max_length=NEIGHBOURS)  # each neighbour's share, which proves that it answered


class Recover(Request):
    """Asks for shares of the seeds of neighbours that answered and then dropped out."""

    route = "query.recover"
    clear = Seeds

    nonce: Blob
    sealed: dict[Label, bytes] = Field(max_length=NEIGHBOURS)


@lru_cache(maxsize=8)
def circle(members: frozenset[str]) -> tuple[str, ...]:
    """Order the members by their names alone, so that the server cannot shuffle until it suits."""
    return tuple(sorted(members, key=lambda name: hashlib.sha256(name.encode()).digest()))


def neighbours(order: Sequence[str], position: int) -> list[str]:
    """Return all the others in a small group, or else the nearest on the circle, as in Bell et al. (2020)."""
    reach = range(-NEIGHBOURS // 2, NEIGHBOURS // 2 + 1)
    return sorted({order[(position + step) % len(order)] for step in reach} - {order[position]})


def threshold(holders: int) -> int:
    """Return the shares that rebuild a seed: more than half of the neighbourhood, its owner included."""
    return min(holders, (holders + 1) // 2 + 1)
