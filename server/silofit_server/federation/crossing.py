"""The server's half of the masked cross products. silofit_client/answers/crossing.py has the algebra."""

import itertools
import math
import os
from collections.abc import Mapping

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.crypto.words import chunk_bounds, from_bytes, product
from silofit_common.design.plan import Plan
from silofit_common.errors import RunError
from silofit_common.statistics.joined import CHUNK_BYTES, CROSS_BITS, Cross
from silofit_common.statistics.training import Fold
from silofit_server.federation.federation import Federation, Stage

# The error of a cross product of two columns of norm 1, with room to spare.
CROSS_NOISE = 3e-9


def cross_products(
    federation: Federation,
    plans: Mapping[str, Plan],
    norms: Mapping[str, Floats],
    rows: int,
    fold: Fold | None = None,
    teacher: str | None = None,
    marks: bool = False,
) -> dict[tuple[str, str], Floats]:
    """Return A'B for each pair of parties, in order of name."""
    federation.stage = Stage("the cross products")
    norms = {party: np.where(each > 0, each, 1.0) for party, each in norms.items()}
    widths = {party: len(each) for party, each in sorted(norms.items())}
    chunks = max(math.ceil(8 * rows * max(widths.values()) / CHUNK_BYTES), 1)
    nonce = os.urandom(16)
    totals = {(a, b): np.zeros((widths[a], widths[b]), np.uint64) for a, b in itertools.combinations(widths, 2)}
    for chunk in range(chunks):
        start, stop = chunk_bounds(rows, chunks, chunk)
        requests = {
            party: Cross(
                plan=plans[party],
                nonce=nonce,
                widths=widths,
                norms=norms[party],
                chunks=chunks,
                chunk=chunk,
                fold=fold,
                teacher=party == teacher,
                marks=marks,
            )
            for party in widths
        }
        answers = federation.ask_each(requests).clear
        for (a, b), total in totals.items():
            try:
                total += product(*(from_bytes(answers[party].block, widths[party], stop - start) for party in (a, b)))
                total -= from_bytes(answers[a].corrections[b], *total.shape) + from_bytes(
                    answers[b].corrections[a], *total.shape
                )
            except (ValueError, KeyError):
                raise RunError(f"Site '{a}' or '{b}' sent a masked block of the wrong shape.") from None
    products = {pair: total.view(np.int64) / 4.0**CROSS_BITS for pair, total in totals.items()}
    if any(np.abs(each).max() > 1.01 for each in products.values()):
        raise RunError("The masks of the cross products do not cancel: a party sent a corrupt answer.")
    return {(a, b): each * np.outer(norms[a], norms[b]) for (a, b), each in products.items()}


def crossing_request(plan: Plan, folds: int = 1) -> Cross:
    """Return a request that stands for the cross products in a manifest."""
    fold = Fold(folds=folds, index=0) if folds > 1 else None
    return Cross(plan=plan, nonce=b"", widths={"a": 1, "b": 1}, norms=np.ones(1), chunks=1, chunk=0, fold=fold)
