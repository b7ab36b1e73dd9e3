"""Cross products under masks.

For parties holding A and B, the server multiplies A + Ra by B + Rb and subtracts two corrections, (A + Ra)·Rb' + M + N
and Ra·B' − M. M hides each correction. N telescopes over the chunks, so that only the product over all rows comes out.
"""

import json

import numpy as np

from silofit_client.answers.answer import Answer, answers
from silofit_client.answers.footprint import Footprint, over_the_rows, people_among
from silofit_client.answers.matching import run_secret
from silofit_client.answers.teaching import teacher_columns
from silofit_client.rows.cells import RowCells
from silofit_client.rows.selected import Rows
from silofit_client.rules.size import Crowd
from silofit_client.site import Site
from silofit_common.arrays import Flags, Floats, Words
from silofit_common.crypto.keys import derive
from silofit_common.crypto.words import chunk_bounds, product, random_words
from silofit_common.design.plan import Plan
from silofit_common.limits import MAX_MESSAGE_BYTES
from silofit_common.seeds import generator
from silofit_common.statistics.joined import CROSS_BITS, Cross, MaskedBlock, marks_of


def _footprint(site: Site, request: Cross) -> Footprint:
    terms = 0 if request.marks else sum(request.widths.values()) - 1
    shared = people_among(lambda: site.rows(request.plan.selection), lambda rows: rows.train)
    return over_the_rows(site, request).but(
        crowds=(Crowd(shared, f"too few shared rows for the model's {terms} terms", terms),),
        one_time_mask=(f"cross {request.nonce.hex()}", request.but(chunk=0).pack()),
    )


@answers(Cross, _footprint)
def cross(site: Site, request: Cross) -> Answer:
    secret, parties = run_secret(site)
    if not request.plan.selection.is_matched or sorted(request.widths) != parties:
        raise ValueError("cross products are for the matched rows of the agreed parties")
    own = _quantised(site, request)
    shape = json.dumps([sorted(request.widths.items()), request.chunks])

    def mask(rows: int, columns: int, *labels: str | int) -> Words:
        return random_words(derive(secret, "cross", request.nonce, shape, *labels), rows, columns)

    def columns_mask(party: str) -> Words:
        return mask(request.widths[party], own.shape[1], "columns", party, request.chunk)

    masked = own + columns_mask(site.name)
    corrections = {}
    for peer in set(parties) - {site.name}:
        first, second = sorted((site.name, peer))
        size = request.widths[first], request.widths[second]
        hiding = mask(*size, "correction", first, second, request.chunk)
        if site.name == second:
            corrections[peer] = (product(columns_mask(peer), own) - hiding).tobytes()
            continue
        this, following = (
            mask(*size, "chain", first, second, c % request.chunks) for c in (request.chunk, request.chunk + 1)
        )
        corrections[peer] = (product(masked, columns_mask(peer)) + hiding + this - following).tobytes()
    clear = MaskedBlock(block=masked.tobytes(), corrections=corrections)
    return Answer(clear=clear, digest=site.rows(request.plan.selection).digest)


def _marks(rows: Rows, plan: Plan, summed: Flags) -> Floats:
    cells = RowCells(rows.columns, rows.train)
    marks = []
    for name, which in marks_of(plan):
        if isinstance(which, str):
            marks.append(cells.is_level(name, which) == 1)
        else:
            values, counts = np.unique(cells.numbers(name)[summed], return_counts=True)
            marks.append((cells.numbers(name) == values[counts.argmax()]) == which)
    return np.array([*marks, np.ones(len(cells))], np.float64)


def _quantised(site: Site, request: Cross) -> Words:
    """Return the chunk's columns at norm 1, as integers. Random rounding keeps indicators from erring one way."""
    plan = request.plan
    design = site.design(request.plan).whole
    keep = site.in_fold(plan, request.fold)
    rows = np.arange(len(design)) if keep is None else np.flatnonzero(keep)
    rows = rows[slice(*chunk_bounds(len(rows), request.chunks, request.chunk))]
    if 8 * len(rows) * max(request.widths.values()) > MAX_MESSAGE_BYTES:
        raise ValueError("a chunk is over the message limit")
    values: Floats
    if request.teacher:
        values = teacher_columns(site, design)[:, rows]
    elif request.marks:
        values = _marks(site.rows(plan.selection), plan, np.ones(len(design), bool) if keep is None else keep)[:, rows]
    else:
        target = design.y[None, rows] if plan.selection.target else np.zeros((0, len(rows)))
        values = np.vstack([design.z[rows, plan.intercepts :].T, target])
    if request.norms.shape != (len(values),) or len(values) != request.widths[site.name]:
        raise ValueError("the widths do not fit the columns")
    values = np.ascontiguousarray(values / request.norms[:, None])
    if (np.einsum("ij,ij->i", values, values) > 1.001).any():
        raise ValueError("a column is outside the ring's range")
    values *= 2.0**CROSS_BITS
    values += generator(plan.selection.seed, "rounding", site.name, request.chunk).random(values.shape)
    return np.floor(values).astype(np.int64).view(np.uint64)
