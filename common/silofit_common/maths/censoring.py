"""The Kaplan-Meier estimate of the chance of not being censored, from rows that are all in one place."""

import numpy as np

from silofit_common.arrays import Flags, Floats


def uncensored_before(ends: Floats, is_censored: Flags, counts: Floats) -> Floats:
    """Return that chance just before each row's end. At one time, the events come before the censorings."""
    places = np.unique(ends, return_inverse=True)[1]
    censored = np.bincount(places, counts * is_censored)
    leaving = np.bincount(places, counts)
    later = np.cumsum(leaving[::-1])[::-1] - leaving
    staying = np.divide(later, later + censored, out=np.ones(len(later)), where=censored > 0)
    return np.asarray(np.append(1.0, np.cumprod(staying))[places])
