"""The leverage rule: no person may stand out among the vectors that a column is summed with.

A person's leverage is 1 if some mixture of the vectors is 0 for everybody else, and is near 0 for one of a crowd. This
one test finds a huge value, a rare combination, a contrived formula, a trimmed weight, and filters that differ by a
few people.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats, Ints

MOST_LEVERAGE = 0.9
ROUNDING = 1e-13  # a direction this much smaller than the largest is rounding error, which no sum shows
_BUCKETS = 2**20  # of people


@dataclass(frozen=True)
class Slab:
    """Some rows of the vectors, side by side."""

    values: Floats
    places: Ints  # in the file
    people: Ints | None


@dataclass(frozen=True)
class Standout:
    rows: Floats  # all of one person's
    place: int


def stacked(root: Floats, rows: Floats) -> Floats:
    """A square matrix with the same Gram matrix as both together. It comes by QR, which keeps tiny directions."""
    return np.asarray(np.linalg.qr(np.vstack([root, rows]), mode="r"))


def whitener(root: Floats) -> Floats:
    """W, such that |row·W|² is a row's leverage among the rows behind `root`.

    It is huge for a row unlike all of them.
    """
    sizes = np.maximum(np.linalg.norm(root, axis=0), 1e-150)
    _, values, directions = np.linalg.svd(root / sizes)
    return np.asarray(directions.T / np.maximum(values, ROUNDING * max(values[0], 1.0)) / sizes[:, None])


def leverage_of(whitened: Floats) -> float:
    """Of a person with these rows: the largest eigenvalue of their block."""
    return float(np.linalg.norm(whitened, 2) ** 2) if np.isfinite(whitened).all() else np.inf


def mixture_of(rows: Floats, white: Floats, sizes: Floats) -> Floats:
    """How much each vector, of these sizes, counts in the mixture that sets this person apart."""
    mixtures, gains, directions = np.linalg.svd(white * sizes[:, None], full_matrices=False)
    whitened = np.nan_to_num(rows @ white) @ directions.T
    # A tiny direction would outweigh all others, though the person's part in it may be only rounding error.
    is_noise = (gains > 1e4) & (np.abs(whitened) < 0.3 * np.abs(whitened).max())
    return np.asarray(np.abs(np.where(is_noise, 0.0, whitened) * gains @ mixtures.T).max(axis=0))


def _row_leverages(rows: Floats, white: Floats) -> Floats:
    whitened = rows @ white
    return np.asarray(np.nan_to_num(np.einsum("ij,ij->i", whitened, whitened), nan=np.inf))


def root_of(slabs: Callable[[], Iterator[Slab]], width: int) -> Floats:
    root = np.zeros((width, width))
    for slab in slabs():
        root = stacked(root, slab.values)
    return root


def who_stands_out(slabs: Callable[[], Iterator[Slab]], width: int) -> list[Standout]:
    """Those whose leverage at this site alone is over the limit."""
    if not width or _surely_nobody(slabs(), width):
        return []
    white = whitener(root_of(slabs, width))
    totals = np.zeros(_BUCKETS)  # the sum over a person's rows is a bound on their leverage
    for slab in slabs():
        if slab.people is not None:
            np.add.at(totals, slab.people % _BUCKETS, _row_leverages(slab.values, white))
    rows: dict[int, list[tuple[Floats, int]]] = {}
    for slab in slabs():
        bounds = _row_leverages(slab.values, white) if slab.people is None else totals[slab.people % _BUCKETS]
        for row in np.flatnonzero((bounds > MOST_LEVERAGE) & slab.values.any(axis=1)):
            person = int(slab.places[row] if slab.people is None else slab.people[row])
            rows.setdefault(person, []).append((slab.values[row].copy(), int(slab.places[row])))
    suspects = (Standout(np.array([values for values, _ in each]), each[0][1]) for each in rows.values())
    return [each for each in suspects if leverage_of(each.rows @ white) > MOST_LEVERAGE]


def _surely_nobody(slabs: Iterator[Slab], width: int) -> bool:
    """A quick pass. Further rows only lower a leverage, so a row that is hidden among some of the rows is hidden."""
    root = np.zeros((width, width))
    white = whitener(root)
    suspects = np.zeros((0, width))
    for slab in slabs:
        if slab.people is not None:
            return False
        unlike = slab.values[_row_leverages(slab.values, white) > MOST_LEVERAGE / 2]
        if len(unlike):
            root = stacked(root, unlike)
            white = whitener(root)
            suspects = np.vstack([suspects, unlike])
            suspects = suspects[_row_leverages(suspects, white) > MOST_LEVERAGE]
    return not len(suspects)
