"""Answers that finish a masked sum. The masking itself is in the release gate."""

import json

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import plumbing
from silofit_client.site import Site
from silofit_common.crypto.keys import unseal
from silofit_common.statistics.masking import NewKey, Recover, Seeds, Unmask
from silofit_common.statistics.request import FaultError, refusal


@answers(NewKey, plumbing)
def new_key(site: Site, request: NewKey) -> Answer:
    return Answer(offer_key=True)


def _last_sum(site: Site, nonce: bytes) -> dict[str, bytes]:
    kept = site.memory.recall("sum")
    if kept["nonce"] != nonce:
        raise FaultError("stale", "it has moved on from that sum")
    return kept


def _opened(kept: dict[str, bytes], sealed: dict[str, bytes]) -> dict[str, bytes]:
    """A share opens only if its sender was shown the same group and the same request."""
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
    if mark := kept["mark"]:
        opened = site.memory.recall("opened") if "opened" in site.memory else {}
        site.memory.keep("opened", opened | {mark[:32].hex(): mark[32:]})
    site.memory.keep("sum", kept | {"open": b"yes"})
    return Answer(clear=Seeds(seeds={site.name: kept["seed"]}))


@answers(Recover, plumbing)
def recover(site: Site, request: Recover) -> Answer:
    if "open" not in (kept := _last_sum(site, request.nonce)):
        raise refusal("masks", "the server asked for shares of a sum that is not being opened")
    return Answer(clear=Seeds(seeds=_opened(kept, request.sealed)))
