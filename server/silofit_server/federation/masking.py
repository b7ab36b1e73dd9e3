"""The server's half of secure aggregation, after Bonawitz et al. (2017).

Each answer carries pairwise masks, which cancel if every member answers. If one does not, the sum starts over with new
salts, so a pairwise key is never shared or rebuilt. If it may start over with another group, each answer also carries a
self-mask, which a second exchange opens. An answer that comes late then stays under its self-mask for good.
"""

import os
from collections.abc import Mapping, Sequence

from silofit_common.crypto.keys import SEED_BYTES, derive, join_seed
from silofit_common.crypto.ring import ring_of
from silofit_common.errors import RunError
from silofit_common.names import listing
from silofit_common.statistics.masking import Group, Masked, NewKey, Recover, Unmask, circle, neighbours, threshold
from silofit_common.statistics.request import Fault, Request
from silofit_server.federation.courier import Courier, Faults
from silofit_server.federation.totals import Total


class HalfOpenError(Exception):
    """Too few shares came to open a sum. A late seed could still open it, so only the same group may repeat it."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults


def sum_under_masks(
    courier: Courier,
    request: Request,
    group: Sequence[str],
    weights: tuple[tuple[float, float, float], ...] | None = None,
    is_final: bool = False,
) -> tuple[Total | None, Faults]:
    """Return the total over the whole group, or None and the faults that prevented it.

    With `is_final`, the caller promises to ask no other group for this sum.
    """
    if keyless := [site for site in group if site not in courier.keys]:
        _, faults = courier.exchange(dict.fromkeys(keyless, NewKey()))
        if unready := [site for site in keyless if site not in courier.keys]:
            return None, dict.fromkeys(unready, Fault(kind="error", text="it sent no key share")) | faults
    nonce = os.urandom(16)
    keys = {site: courier.keys.pop(site) for site in group}
    order = circle(frozenset(group))
    peers = {site: neighbours(order, position) for position, site in enumerate(order)}
    groups = {
        site: Group(
            nonce=nonce,
            members=tuple(group),
            keys={each: keys[each] for each in (site, *peers[site])},
            weights=weights,
            is_final=is_final,
        )
        for site in group
    }
    replies, faults = courier.exchange(dict.fromkeys(group, request), groups)
    if faults:
        return None, faults
    answers = {site: reply.masked for site, reply in replies.items() if reply.masked is not None}
    total = sum(int.from_bytes(answer.vector) for answer in answers.values())
    if not is_final:
        seeds, faults = _open_self_masks(courier, nonce, answers, peers)
        if len(seeds) < len(group):
            raise HalfOpenError(faults)
        total -= sum(ring_of(request).mask(derive(seed, "self"), request.size) for seed in seeds.values())
    try:
        vector = ring_of(request).decode(total, request.size, len(group))
    except ValueError:
        raise RunError(f"The masks of {listing(group)} do not cancel: one of them sent a corrupt answer.") from None
    return Total(request.split(vector), {site: reply.clear for site, reply in replies.items()}), {}


def _open_self_masks(
    courier: Courier, nonce: bytes, answers: Mapping[str, Masked], peers: Mapping[str, list[str]]
) -> tuple[dict[str, bytes], Faults]:
    proofs = {site: {peer: answers[peer].shares.get(site, b"") for peer in peers[site]} for site in answers}
    replies, faults = courier.exchange(
        {site: Unmask(nonce=nonce, survivors=tuple(answers), sealed=sealed) for site, sealed in proofs.items()}
    )
    seeds = {
        site: seed for site, reply in replies.items() if len(seed := reply.clear.seeds.get(site, b"")) == SEED_BYTES
    }
    gone = [site for site in answers if site not in seeds]
    if not gone:
        return seeds, faults
    faults = dict.fromkeys(gone, Fault(kind="error", text="it sent no seed")) | faults
    sealed = {
        holder: {site: answers[site].shares[holder] for site in gone if holder in answers[site].shares}
        for holder in seeds
    }
    replies, _ = courier.exchange(
        {holder: Recover(nonce=nonce, sealed=boxes) for holder, boxes in sealed.items() if boxes}
    )
    for site in gone:
        offered = (reply.clear.seeds.get(site, b"") for reply in replies.values())
        shares = list({share[0]: share for share in offered if len(share) == SEED_BYTES + 1}.values())
        if len(shares) >= (needed := threshold(len(peers[site]))):
            seeds[site] = join_seed(shares[:needed])
    return seeds, faults
