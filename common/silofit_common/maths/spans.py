"""The cells of a grid of times, and the ways in which a person passes out of a survival curve or into it.

Cell j runs from edge j to edge j + 1, and includes its end. Edge 0 is time 0, and the last edge stands for infinity.
"""

import numpy as np

from silofit_common.arrays import Floats, Ints

CENSORING, ENTRY = 0, -1  # their places among the kinds of passage. Each cause of an event lies between them


def cells_of(grid: tuple[float, ...], times: Floats) -> Ints:
    return np.searchsorted(grid, times * (1 - 1e-9))
