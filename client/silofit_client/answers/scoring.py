"""Joint scoring. The server adds the other parties' masked parts, and only the label holder can unmask the total."""

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint
from silofit_client.answers.matching import run_secret
from silofit_client.rows.matrix import Design
from silofit_client.site import Site
from silofit_common.arrays import Words
from silofit_common.crypto.keys import derive
from silofit_common.crypto.words import from_bytes, random_words
from silofit_common.files import csv_bytes, write_atomically
from silofit_common.statistics.joined import MAX_PARTIES, SCORE_BITS, Score, ScoreShare
from silofit_common.statistics.request import FaultError


def _footprint(site: Site, request: Score) -> Footprint:
    mask = None if site.name == request.receiver else ("score", request.pack())
    return Footprint(reads=request.plan.selection, scores_rows=True, one_time_mask=mask)


@answers(Score, _footprint)
def score(site: Site, request: Score) -> Answer:
    secret, parties = run_secret(site)
    rows = site.rows(request.plan.selection.with_join(matched=True))
    parts = np.concatenate(
        [block.z @ request.coefficients for block in Design(rows, rows.train, request.plan).blocks()]
    )

    def mask(party: str) -> Words:
        return random_words(derive(secret, "score", request.receiver, party), 1, len(parts))

    if site.name != request.receiver:
        steps = np.rint(parts / request.unit * 2.0**SCORE_BITS)
        if not (np.abs(steps) < 2.0**63 / MAX_PARTIES).all():
            raise FaultError("input", "a score is too large for the masking ring. Check the columns' units")
        return Answer(clear=ScoreShare(share=(steps.astype(np.int64).view(np.uint64) + mask(site.name)).tobytes()))
    if site.predictions is None:
        raise FaultError("input", "it holds the labels, so its client needs --predictions CSV")
    others = from_bytes(request.others or b"", 1, len(parts)) - sum(mask(p) for p in parties if p != site.name)
    totals = request.intercept + parts + others[0].view(np.int64) * (request.unit / 2.0**SCORE_BITS)
    id_column = str(request.plan.selection.id_column)
    ids = site.table(id_column)[id_column]
    known = dict(zip(rows.train.tolist(), totals.tolist(), strict=True))
    lines = [(ids.name, "prediction"), *((each, known.get(row)) for row, each in enumerate(ids.words.to_pylist()))]
    write_atomically(site.predictions, csv_bytes(lines))
    site.say(f"{len(known):,} of {len(ids.words):,} rows are scored in {site.predictions}.")
    return Answer(clear=ScoreShare(share=b""))
