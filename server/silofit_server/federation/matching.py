"""Finding the shared ids, from hashes whose key the server does not have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from silofit_common.design.selection import Selection
from silofit_common.errors import InputError, RunError
from silofit_common.names import listing
from silofit_common.spec.analyses import Joined
from silofit_common.spec.job import Job
from silofit_common.spec.meaning import meaning_of
from silofit_common.statistics.joined import HASH_BYTES, HASHES_PER_CHUNK, Agree, Hashes, IdHashes, Match
from silofit_common.statistics.request import Request
from silofit_common.statistics.survey import Columns, Hello
from silofit_server.federation.federation import Federation, Stage


@dataclass(frozen=True)
class Overlap:
    rows: int
    offered: dict[str, IdHashes]  # each party's counts

    def doubts(self, analysis: Joined) -> list[str]:
        everywhere = set.intersection(*(set(each.spelling) for each in self.offered.values()))
        own = [
            f"'{party}' has {style}"
            for party, each in self.offered.items()
            for style in each.spelling
            if style not in everywhere
        ]
        if not own or analysis.match_ids != "strict" or self.rows == min(each.count for each in self.offered.values()):
            return []
        return [
            f"Warning: the ids in column '{analysis.id_column}' are spelled differently: {listing(own)}. "
            "To match them as "
            "numbers and without letter case, give --match-ids loose."
        ]


def greet(federation: Federation, job: Job, scoring: bool = False) -> dict[str, Columns]:
    federation.stage = Stage("the matching of ids")
    analysis = job.analysis
    hello = Hello(
        anchor="",
        cleaning=analysis.cleaning,
        secure=True,
        joined=True,
        scoring=scoring,
        job=job.options.in_words(),
        meaning=meaning_of(analysis),
    )
    return federation.ask_each({party: hello.but(anchor=analysis.id_of(party)) for party in federation.roster}).clear


def match_ids(
    federation: Federation,
    selections: Mapping[str, Selection],
    levels: Mapping[str, dict[str, tuple[str, ...]]] | None = None,
    to_score: bool = False,
) -> Overlap:
    parties = federation.roster
    if keyless := [party for party in parties if party not in federation.courier.keys]:
        raise RunError(f"No key share came from {listing(keyless)}.")
    sealed = (
        federation.ask(Agree(keys={party: federation.courier.keys.pop(party) for party in parties}))
        .clear[parties[0]]
        .secrets
    )

    def chunk(number: int) -> dict[str, IdHashes]:
        requests = {
            party: Hashes(
                selection=selections[party].but(test_fraction=0.0),  # rows are held out after the match
                levels=(levels or {}).get(party, {}),
                sealed=sealed.get(party, b""),
                chunk=number,
            )
            for party in parties
        }
        return federation.ask_each(requests).clear

    chunks = [chunk(0)]
    chunks += [chunk(n) for n in range(1, math.ceil(max(each.count for each in chunks[0].values()) / HASHES_PER_CHUNK))]
    hashes = {}
    for party in parties:
        data = b"".join(each[party].hashes for each in chunks)
        if len(data) != HASH_BYTES * chunks[0][party].count:
            raise RunError(f"Site '{party}' sent the wrong number of hashes.")
        hashes[party] = np.frombuffer(data, f"S{HASH_BYTES}")
    shared = hashes[parties[0]]
    for party in parties[1:]:
        shared = shared[_among(shared, hashes[party])]
    if not len(shared):
        raise InputError(
            f"The overlap is empty: {listing(parties)} share no id among their complete rows. Ids are "
            "compared as text, so 007 is not 7, unless the job has --match-ids loose."
        )
    federation.ask_each(
        {
            party: Match(shared=np.packbits(_among(hashes[party], shared)).tobytes(), to_score=to_score)
            for party in parties
        }
    )
    return Overlap(len(shared), {party: each.but(hashes=b"") for party, each in chunks[0].items()})


def matching_requests(selection: Selection) -> list[Request]:
    """Return what a party answers while the ids are matched."""
    hello = Hello(anchor=str(selection.id_column), secure=True, joined=True)
    return [hello, Hashes(selection=selection, sealed=b"", chunk=0)]


def _among(wanted: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(wanted), bool)
    return np.asarray(ordered[np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)] == wanted)
