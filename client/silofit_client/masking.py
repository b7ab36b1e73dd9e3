"""The site's half of secure aggregation. A Flower mod applies it, so the code that computes the sums never sees it."""

import hashlib
import json
import os

import numpy as np

from silofit_client.policy import refusal
from silofit_client.site import Site
from silofit_common.crypto import ring
from silofit_common.crypto.keys import SEED_BYTES, agree, derive, is_signed_by, new_key, seal, split_seed
from silofit_common.protocol.masking import Group, KeyShare, Masked, circle, neighbours, threshold
from silofit_common.protocol.request import FaultError


def offer_key(site: Site) -> list[bytes]:
    """A key share for the next sum. It replaces the last one."""
    private, share = new_key(site.kit)
    site.memory.keep("key", {"private": private, "public": share.public})
    return share.pack()


def agree_with(site: Site, shares: dict[str, KeyShare], peers: list[str]) -> dict[str, bytes]:
    """A secret with each peer. This spends the site's key, so that no key serves twice."""
    key = site.memory.recall("key")
    site.memory.erase("key")
    if shares[site.name].public != key["public"]:
        raise FaultError("stale", "it no longer holds the key that the server named")
    for peer in peers:
        if site.kit is not None and not is_signed_by(peer, shares[peer], site.kit):
            raise refusal("key shares", f"the one given for site '{peer}' is not signed by that site's kit")
    return agree(key["private"], {peer: shares[peer].public for peer in peers})


class Masker:
    """Masks one answer. It is made before the site computes, and refuses a group that the policy would not."""

    def __init__(self, site: Site, group: Group, request: list[bytes]) -> None:
        members = sorted(set(group.members))
        if len(members) < 2:
            raise refusal("min_group", "a masked sum needs at least two sites")
        site.policy.check_group(len(members))
        order = circle(members, group.nonce)
        self._site, self._nonce = site, group.nonce
        self._secrets = agree_with(site, group.keys, neighbours(order, order.index(site.name)))
        # Masks cancel only between sites that were shown the same group and the same request.
        shown = hashlib.sha256(json.dumps(members).encode())
        for piece in (group.nonce, *request):
            shown.update(len(piece).to_bytes(8) + piece)
        self._shown = shown.digest()

    def mask(self, sums: bytes) -> Masked:
        site, vector, seed = self._site, np.frombuffer(sums, "<f8"), os.urandom(SEED_BYTES)
        total = ring.encode(vector) + ring.mask(derive(seed, "self"), len(vector))
        kept, sealed = {"nonce": self._nonce, "seed": seed}, {}
        shares = split_seed(seed, threshold(len(self._secrets)), len(self._secrets))
        for (peer, secret), share in zip(self._secrets.items(), shares, strict=True):
            pairwise = ring.mask(derive(secret, "pair", self._shown), len(vector))
            total += pairwise if site.name < peer else -pairwise
            sealed[peer] = seal(derive(secret, "share to", peer), share)
            kept[f"from {peer}"] = derive(secret, "share to", site.name)
        site.memory.keep("sum", kept)
        return Masked(vector=ring.to_bytes(total, len(vector)), shares=sealed)
