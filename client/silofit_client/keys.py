"""The site's single-use key, with which it agrees secrets for masks."""

from silofit_client.site import Site
from silofit_common.crypto.keys import agree, is_signed_by, key_share, new_pair
from silofit_common.protocol.masking import KeyShare
from silofit_common.protocol.request import FaultError, refusal


def offer_key(site: Site, run: bytes) -> list[bytes]:
    """A key share for the next sum. It replaces the last one."""
    if "sealing" not in site.memory or site.memory.recall("sealing")["run"] != run:
        site.memory.keep("sealing", dict(zip(("private", "public"), new_pair(), strict=True)) | {"run": run})
    private, public = new_pair()
    site.memory.keep("key", {"private": private, "public": public})
    return key_share(public, site.memory.recall("sealing")["public"], run, site.kit).pack()


def agree_with(site: Site, shares: dict[str, KeyShare], peers: list[str]) -> dict[str, bytes]:
    """A secret with each peer. This spends the site's key, so that no key serves twice."""
    key, run = site.memory.recall("key"), site.memory.recall("sealing")["run"]
    site.memory.erase("key")
    if shares[site.name].public != key["public"]:
        raise FaultError("stale", "it no longer holds the key that the server named")
    for peer in peers:
        if site.kit is not None and not is_signed_by(peer, shares[peer], run, site.kit):
            raise refusal(
                "key shares", f"the one given for site '{peer}' is not signed by that site's kit for this run"
            )
    return agree(key["private"], {peer: shares[peer].public for peer in peers})
