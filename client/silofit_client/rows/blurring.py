"""Secret weights near 1, one for each person. NumPy draws them, from a seed that never leaves the site."""

from functools import lru_cache

import numpy as np

from silofit_client.rows.selected import Rows
from silofit_common.arrays import Floats
from silofit_common.design.blur import WEIGHTS_SD
from silofit_common.seeds import generator

DIFFERENT_WEIGHTS = 2**16  # people beyond so many share weights, which tells nothing of either


@lru_cache(maxsize=2)
def _drawn(seed: str, sd: float, count: int) -> Floats:
    """Return the first so many weights, which are the same however many follow."""
    return generator(0, "weights", seed).gamma(sd**-2, sd**2, count)


def weights_near_one(rows: Rows, seed: str, sd: float = WEIGHTS_SD) -> Floats:
    """Return a weight with a mean of 1 for each row of one part. A person has the same in every part."""
    people = rows.places if rows.person is None or not rows.identity.column else rows.person
    places = people % DIFFERENT_WEIGHTS
    return _drawn(seed, sd, 2 ** int(places.max(initial=0)).bit_length())[places]


def blurred(rows: Rows, seed: str) -> Rows:
    """Return the rows with such weights, scaled so that the training rows and the held-out ones keep their numbers."""
    totals = np.zeros(2)
    for part in rows.parts():
        weights = weights_near_one(part, seed) * part.counts_as
        totals += weights[part.train].sum(), weights[part.test].sum()
    of_training, of_held_out = np.divide(rows.counts, totals, out=np.ones(2), where=totals > 0)

    def factors(part: Rows) -> Floats:
        scales = np.full(len(part.places), of_training)
        scales[part.test] = of_held_out
        return np.asarray(weights_near_one(part, seed) * scales)

    return rows.reweighted(factors)
