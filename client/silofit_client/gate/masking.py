"""The site's half of secure aggregation. The gate applies it, so the code that computes the sums never sees it."""

import hashlib
import json
import os

import numpy as np

from silofit_client.keys import agree_with
from silofit_client.site import Site
from silofit_common.crypto.keys import SEED_BYTES, derive, seal, split_seed
from silofit_common.crypto.ring import Ring
from silofit_common.statistics.masking import Group, Masked, circle, neighbours, threshold


class Masker:
    """Masks one answer. It is made before the site computes, so that a bad group costs no work."""

    def __init__(self, site: Site, group: Group, request: list[bytes], mark: bytes | None, ring: Ring) -> None:
        members = sorted(set(group.members))
        order = circle(frozenset(members))
        self._site = site
        self._ring = ring
        self._kept = {"nonce": group.nonce, "members": json.dumps(members).encode(), "mark": mark or b""}
        self._secrets = agree_with(site, group.keys, neighbours(order, order.index(site.name)))
        # Masks cancel only between sites that were shown the same group and the same request.
        shown = hashlib.sha256(self._kept["members"])
        for piece in (group.nonce, *request):
            shown.update(len(piece).to_bytes(8) + piece)
        self._shown = shown.digest()

    def mask(self, sums: bytes) -> Masked:
        site = self._site
        vector = np.frombuffer(sums, "<f8")
        seed = os.urandom(SEED_BYTES)
        total = self._ring.encode(vector) + self._ring.mask(derive(seed, "self"), len(vector))
        kept = self._kept | {"seed": seed}
        sealed = {}
        shares = split_seed(seed, threshold(len(self._secrets)), len(self._secrets))
        for (peer, secret), share in zip(self._secrets.items(), shares, strict=True):
            pairwise = self._ring.mask(derive(secret, "pair", self._shown), len(vector))
            total += pairwise if site.name < peer else -pairwise
            kept[f"with {peer}"] = derive(secret, "shares", self._shown)
            sealed[peer] = seal(kept[f"with {peer}"], share, site.name)
        site.memory.keep("sum", kept)
        return Masked(vector=self._ring.to_bytes(total, len(vector)), shares=sealed)
