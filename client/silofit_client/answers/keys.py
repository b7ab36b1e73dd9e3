"""Answers that finish a masked sum. The masking itself is in the release gate."""

from silofit_client.answers.answer import Answer, answers
from silofit_client.site import Site
from silofit_common.crypto.keys import unseal
from silofit_common.protocol.masking import NewKey, Recover, Seeds, Unmask
from silofit_common.protocol.request import FaultError


@answers(NewKey)
def new_key(site: Site, request: NewKey) -> Answer:
    return Answer(offer_key=True)


def _last_sum(site: Site, nonce: bytes) -> dict[str, bytes]:
    kept = site.memory.recall("sum")
    if kept["nonce"] != nonce:
        raise FaultError("stale", "it has moved on from that sum")
    return kept


@answers(Unmask)
def unmask(site: Site, request: Unmask) -> Answer:
    return Answer(clear=Seeds(seeds={site.name: _last_sum(site, request.nonce)["seed"]}))


@answers(Recover)
def recover(site: Site, request: Recover) -> Answer:
    kept = _last_sum(site, request.nonce)
    return Answer(clear=Seeds(seeds={name: unseal(kept[f"from {name}"], box) for name, box in request.sealed.items()}))
