"""A natural cubic spline through given values at its knots. It is straight beyond the outer ones."""

import numpy as np

from silofit_common.arrays import Floats


def spline_basis(knots: Floats, x: Floats, slope: bool = False) -> Floats:
    """Return a row for each x. Its product with the values at the knots is the spline there, or the spline's slope."""
    width = knots[-1] - knots[0]
    places = (knots - knots[0]) / width
    powers = _truncated_powers(places, (x - knots[0]) / width, slope)
    return np.asarray(powers @ np.linalg.inv(_truncated_powers(places, places, False)) / (width if slope else 1.0))


def _truncated_powers(knots: Floats, x: Floats, slope: bool) -> Floats:
    """Return the basis for knots from 0 to 1."""
    beyond = np.maximum(x[:, None] - knots, 0.0)
    cubes = 3 * beyond**2 if slope else beyond**3
    inner = knots[1:-1]
    bends = cubes[:, 1:-1] - cubes[:, :1] * (1 - inner) - cubes[:, -1:] * inner
    line = (np.zeros(len(x)), np.ones(len(x))) if slope else (np.ones(len(x)), x)
    return np.column_stack([*line, bends])
