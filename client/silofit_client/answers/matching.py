"""Private id matching. The parties share a secret that the server lacks, and it sees only hashes keyed by that."""

import hashlib
import json
import os

import numpy as np
import pyarrow.compute as pc

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, people_among, plumbing
from silofit_client.keys import agree_with
from silofit_client.rows.ids import comparable_ids, distinct_ids, id_styles
from silofit_client.rules.size import Crowd
from silofit_client.site import Site
from silofit_common.arrays import Ints
from silofit_common.crypto.keys import derive, seal, unseal
from silofit_common.design.selection import Selection
from silofit_common.limits import MAX_IDS
from silofit_common.statistics.joined import HASH_BYTES, HASHES_PER_CHUNK, Agree, Hashes, IdHashes, Match, Sealed
from silofit_common.statistics.request import FaultError


@answers(Agree, plumbing)
def agree_on_secret(site: Site, request: Agree) -> Answer:
    site.memory.erase("secret", "hashes", "matched", "teacher", "used")
    site.rematch()
    parties = sorted(request.keys)
    secrets = agree_with(site, request.keys, [name for name in parties if name != site.name])
    roster = json.dumps(parties).encode()
    openers = {peer: derive(each, "run", roster) for peer, each in secrets.items()}
    if site.name != parties[0]:
        site.memory.keep("secret", {"parties": roster, "opener": openers[parties[0]]})
        return Answer(clear=Sealed(secrets={}))
    secret = os.urandom(32)
    site.memory.keep("secret", {"parties": roster, "secret": secret})
    return Answer(clear=Sealed(secrets={peer: seal(opener, secret) for peer, opener in openers.items()}))


def run_secret(site: Site) -> tuple[bytes, list[str]]:
    """Return the secret of this attempt, and the parties that hold it."""
    kept = site.memory.recall("secret")
    return kept["secret"], json.loads(kept["parties"])


@answers(Hashes, lambda site, request: Footprint(reads=request.selection))
def hashes(site: Site, request: Hashes) -> Answer:
    kept = site.memory.recall("secret")
    if "secret" not in kept:
        site.memory.keep("secret", kept | {"secret": unseal(kept["opener"], request.sealed)})
    rows = site.rows(request.selection)
    if "hashes" not in site.memory:
        _hash_ids(site, request.selection, rows.with_known_levels(request.levels, rows.train))
    id_column = request.selection.join.id_column
    spelling = id_styles(site.table(id_column), id_column) if not request.chunk else ()
    everything = site.memory.recall("hashes")["sorted"]
    size = HASH_BYTES * HASHES_PER_CHUNK
    chunk = everything[request.chunk * size : (request.chunk + 1) * size]
    return Answer(clear=IdHashes(count=len(everything) // HASH_BYTES, hashes=chunk, spelling=spelling))


def _hash_ids(site: Site, selection: Selection, rows: Ints) -> None:
    id_column = selection.join.id_column
    if len(rows) > MAX_IDS:
        raise FaultError("input", f"it has more than the limit of {MAX_IDS:,} ids")
    ids = distinct_ids(site.table(id_column), id_column, selection.join.match_ids)
    keyed = hashlib.blake2b(key=derive(run_secret(site)[0], "ids"), digest_size=HASH_BYTES)
    digests = bytearray()
    for start in range(0, len(rows), 2**16):
        for text in ids.take(rows[start : start + 2**16]).cast("binary").to_pylist():
            one = keyed.copy()
            one.update(text)
            digests += one.digest()
    halves = np.frombuffer(digests, ">u8").reshape(-1, 2)
    order = np.argsort(halves[:, 0])
    kept = {"sorted": halves[order].tobytes(), "rows": rows[order].tobytes(), "selection": selection.pack()[0]}
    site.memory.keep("hashes", kept)


def shared_rows(site: Site, request: Match) -> Ints:
    rows = np.frombuffer(site.memory.recall("hashes")["rows"], np.int64)
    return rows.compress(np.unpackbits(np.frombuffer(request.shared, np.uint8), count=len(rows)))


def _hashed_selection(site: Site) -> Selection:
    return Selection.unpack([site.memory.recall("hashes")["selection"]])


def _match_footprint(site: Site, request: Match) -> Footprint:
    """Describe a match. Each score is about one person, so scoring needs a permission and no crowd."""
    shared = people_among(lambda: site.rows(_hashed_selection(site)), lambda rows: shared_rows(site, request))
    crowds = () if request.to_score else (Crowd(shared, "the overlap is too small"),)
    return Footprint(scores_rows=request.to_score, crowds=crowds, one_time_mask=("match", [request.shared]))


@answers(Match, _match_footprint)
def match(site: Site, request: Match) -> Answer:
    rows = shared_rows(site, request)
    selection = _hashed_selection(site)
    ids = comparable_ids(site.table(selection.id_column), selection.join.id_column, selection.join.match_ids)
    by_id = pc.sort_indices(ids.take(rows)).to_numpy()
    site.memory.keep("matched", {"rows": rows[by_id].tobytes()})
    site.rematch()
    return Answer()
