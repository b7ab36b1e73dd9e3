"""Times to event: their ties, and the cells of a grid.

As in R, times that differ only by rounding error are tied, as 45.2 − 43.7 and 74.6 − 73.1 do. Cell j of a grid runs
from edge j to edge j + 1, and includes its end. Edge 0 is time 0, and the last edge stands for infinity.
"""

import numpy as np

from silofit_common.arrays import Floats, Ints

TOLERANCE = 1.5e-8  # of the mean time


def with_ties_joined(times: Floats) -> Floats:
    """Make each time the smallest of those that it is tied with."""
    distinct, places = np.unique(times, return_inverse=True)
    known = distinct[np.isfinite(distinct)]
    is_tied = np.diff(distinct, prepend=-np.inf) <= TOLERANCE * np.abs(known).sum() / max(len(known), 1)
    if not is_tied.any():
        return times
    return np.asarray(distinct[np.maximum.accumulate(np.where(is_tied, 0, np.arange(len(distinct))))][places])


def to_digits(values: Floats, digits: int) -> Floats:
    """Rounded to so many significant digits."""
    with np.errstate(divide="ignore", invalid="ignore"):
        shifts = np.nan_to_num(digits - 1 - np.floor(np.log10(np.abs(values))), posinf=0.0)
    up, down = 10.0 ** np.maximum(shifts, 0), 10.0 ** np.maximum(-shifts, 0)  # both are exact, as 0.1 is not
    return np.asarray(np.round(values * up / down) * down / up)


CENSORING, ENTRY = 0, -1  # their places among the kinds of passage. Each cause of an event lies between them


def cells_of(grid: tuple[float, ...], times: Floats) -> Ints:
    return np.searchsorted(grid, times * (1 - 1e-9))
