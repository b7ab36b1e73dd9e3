"""The site's half of secure aggregation, and its rules. The code that computes the sums never sees a mask."""

import hashlib
import json
import os

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import plumbing
from silofit_client.gate.policy import Policy
from silofit_client.keys import agree_with
from silofit_client.site import Site
from silofit_common.crypto.keys import SEED_BYTES, derive, seal, split_seed, unseal
from silofit_common.crypto.ring import Ring
from silofit_common.statistics.masking import (
    Group,
    Masked,
    NewKey,
    Recover,
    Seeds,
    Unmask,
    circle,
    neighbours,
    threshold,
)
from silofit_common.statistics.request import FaultError, refusal


def check_unmasked(policy: Policy) -> None:
    if policy.require_secure:
        raise refusal("require_secure = true", "the sums would not be masked")


def check_group_size(policy: Policy, members: int) -> None:
    if members < 2:
        raise refusal("min_group", "a masked sum needs at least two sites")
    if members < policy.min_group:
        raise refusal(f"min_group = {policy.min_group}", f"a masked sum would have only {members} sites")


def check_reopening(site: Site, policy: Policy, packed: list[bytes], group: Group) -> bytes:
    """Refuse the same sum over a second group, which would show the sites between the two.

    Returns a mark to keep once this one is opened.
    """
    question = hashlib.sha256(b"\0".join(packed)).digest()
    members = hashlib.sha256("\0".join(sorted(group.members)).encode()).digest()
    opened = site.memory.recall("opened") if "opened" in site.memory else {}
    if opened.get(question.hex(), members) != members:
        reason = "this sum was already opened over another group of sites. Start a new run with the sites that remain"
        if policy.guards:
            raise refusal("one group", reason, "The difference would show the sites that left or joined.")
    return question + members


def _note_opened(site: Site, mark: bytes) -> None:
    if mark:
        opened = site.memory.recall("opened") if "opened" in site.memory else {}
        site.memory.keep("opened", opened | {mark[:32].hex(): mark[32:]})


def use_once(site: Site, mask: str, request: list[bytes]) -> None:
    """Refuse to hide different values under one mask of a join. It may hide the same again, as in a retry."""
    used = site.memory.recall("used") if "used" in site.memory else {}
    digest = hashlib.sha256(b"".join(request)).digest()
    if used.setdefault(mask, digest) != digest:
        raise refusal("masks", "the server asked for different values under a mask that was already used")
    site.memory.keep("used", used)


class Masker:
    """Masks one answer. It is made before the site computes, so that a bad group costs no work."""

    def __init__(self, site: Site, group: Group, request: list[bytes], mark: bytes | None, ring: Ring) -> None:
        members = sorted(set(group.members))
        order = circle(frozenset(members))
        self._site = site
        self._ring = ring
        self._is_final = group.is_final
        self._kept = {"nonce": group.nonce, "members": json.dumps(members).encode(), "mark": mark or b""}
        self._secrets = agree_with(site, group.keys, neighbours(order, order.index(site.name)))
        # Masks cancel only between sites that were shown the same group and the same request.
        shown = hashlib.sha256(self._kept["members"])
        for piece in (group.nonce, *request):
            shown.update(len(piece).to_bytes(8) + piece)
        self._shown = shown.digest()

    def mask(self, sums: bytes) -> Masked:
        vector = np.frombuffer(sums, "<f8")
        total = self._ring.encode(vector)
        for peer, secret in self._secrets.items():
            pairwise = self._ring.mask(derive(secret, "pair", self._shown), len(vector))
            total += pairwise if self._site.name < peer else -pairwise
        if self._is_final:  # the server has the total as soon as the last member answers
            _note_opened(self._site, self._kept["mark"])
            return Masked(vector=self._ring.to_bytes(total, len(vector)), shares={})
        seed = os.urandom(SEED_BYTES)
        total += self._ring.mask(derive(seed, "self"), len(vector))
        return Masked(vector=self._ring.to_bytes(total, len(vector)), shares=self._shared(seed))

    def _shared(self, seed: bytes) -> dict[str, bytes]:
        """Keep the self-mask's seed until the sum is opened, and return a sealed share of it for each neighbour."""
        kept = self._kept | {"seed": seed}
        sealed = {}
        shares = split_seed(seed, threshold(len(self._secrets)), len(self._secrets))
        for (peer, secret), share in zip(self._secrets.items(), shares, strict=True):
            kept[f"with {peer}"] = derive(secret, "shares", self._shown)
            sealed[peer] = seal(kept[f"with {peer}"], share, self._site.name)
        self._site.memory.keep("sum", kept)
        return sealed


@answers(NewKey, plumbing)
def new_key(site: Site, request: NewKey) -> Answer:
    return Answer(offer_key=True)


def _last_sum(site: Site, nonce: bytes) -> dict[str, bytes]:
    kept = site.memory.recall("sum")
    if kept["nonce"] != nonce:
        raise FaultError("stale", "it has moved on from that sum")
    return kept


def _opened(kept: dict[str, bytes], sealed: dict[str, bytes]) -> dict[str, bytes]:
    """Open the shares. One opens only if its sender was shown the same group and the same request."""
    try:
        return {name: unseal(kept[f"with {name}"], box, name) for name, box in sealed.items()}
    except (KeyError, ValueError):
        raise refusal("masks", "a neighbour's share is not for this sum") from None


@answers(Unmask, plumbing)
def unmask(site: Site, request: Unmask) -> Answer:
    kept = _last_sum(site, request.nonce)
    unproven = {name for name in kept if name.startswith("with ")} - {
        f"with {name}" for name in _opened(kept, request.sealed)
    }
    if unproven or sorted(request.survivors) != json.loads(kept["members"]):
        raise refusal("masks", "the server asked to open a sum that not all its members have answered")
    _note_opened(site, kept["mark"])
    site.memory.keep("sum", kept | {"open": b"yes"})
    return Answer(clear=Seeds(seeds={site.name: kept["seed"]}))


@answers(Recover, plumbing)
def recover(site: Site, request: Recover) -> Answer:
    if "open" not in (kept := _last_sum(site, request.nonce)):
        raise refusal("masks", "the server asked for shares of a sum that is not being opened")
    return Answer(clear=Seeds(seeds=_opened(kept, request.sealed)))
