"""The site's key for a run, and the secrets that it agrees with it for one sum."""

import os

from silofit_client.site import Site
from silofit_common.crypto.keys import agree, is_signed_by, key_share, new_pair
from silofit_common.statistics.masking import SALT_BYTES, KeyShare
from silofit_common.statistics.request import FaultError, refusal


def offer_key(site: Site, run: bytes) -> list[bytes]:
    """Return a key share for the next sum. Its salt replaces the last one."""
    if "keys" not in site.memory or site.memory.recall("keys")["run"] != run:
        private, public = new_pair()
        [share] = key_share(public, run, site.kit).pack()
        site.memory.keep("keys", {"run": run, "private": private, "share": share})
    site.memory.keep("salt", {"salt": (salt := os.urandom(SALT_BYTES))})
    return KeyShare.unpack([site.memory.recall("keys")["share"]]).but(salt=salt).pack()


def agree_with(site: Site, shares: dict[str, KeyShare], peers: list[str]) -> dict[str, bytes]:
    """Return a secret with each peer, from which a key is derived for each purpose.

    This spends the site's salt, so that no secret serves twice, whatever salts the server gives for the peers.
    """
    keys = site.memory.recall("keys")
    salt = site.memory.recall("salt")["salt"]
    site.memory.erase("salt")
    if shares[site.name].salt != salt:
        raise FaultError("stale", "it no longer holds the key that the server named")
    secrets = {}
    for peer in peers:
        share = shares[peer]
        if site.kit is not None and not is_signed_by(peer, share, keys["run"], site.kit):
            raise refusal(
                "key shares", f"the one given for site '{peer}' is not signed by that site's kit for this run"
            )
        salts = salt + share.salt if site.name < peer else share.salt + salt
        secrets[peer] = agree(keys["private"], share.public) + salts
    return secrets
