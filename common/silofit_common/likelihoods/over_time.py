"""What fitted hazards add up to by some time: the first cause's cumulative incidence, and the mean time without any."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.limits import MAX_BASELINE_DF
from silofit_common.maths.natural_spline import spline_basis
from silofit_common.packet import Array, Packet

NODES = 80
POWER = 4  # a node's time is the end's times this power of its place, which puts most nodes near the start


class FittedHazard(Packet):
    """A flexible model of one cause."""

    knots: tuple[float, ...] = Field(min_length=2, max_length=MAX_BASELINE_DF + 1)  # in the unit of the time
    values: Array  # the log cumulative hazard at each knot, and then the coefficients

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(low < high for low, high in pairwise((0, *self.knots))) or self.values.ndim != 1:
            raise ValueError("the knots of a hazard do not rise")
        return self


class ByThen(NamedTuple):
    """A figure for each row, and its derivatives in the hazards' values, one hazard after the other."""

    values: Floats
    gradients: Floats


def over_time(hazards: Sequence[FittedHazard], z: Floats, offset: Floats | float, time: float) -> tuple[ByThen, ByThen]:
    """Return the incidence and the restricted mean, by Gauss's rule. `z` has a column for each coefficient."""
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    places = (nodes + 1) / 2
    times = time * places**POWER
    in_log_time = POWER * weights / 2 / places
    bases = [spline_basis(np.log(each.knots), np.log(times)) for each in hazards]
    cumulative = []
    for hazard, basis in zip(hazards, bases, strict=True):
        baseline, coefficients = np.split(hazard.values, [len(hazard.knots)])
        cumulative.append(np.exp(np.minimum((z @ coefficients + offset)[:, None] + basis @ baseline, 300.0)))
    survival = np.exp(-np.sum(cumulative, axis=0))

    def added_up(terms: Floats, own_power: int) -> ByThen:
        """Add up terms that hold the survival, and this power of the first cause's cumulative hazard."""
        gradients = []
        for cause, (basis, hazard) in enumerate(zip(bases, cumulative, strict=True)):
            slopes = terms * (own_power * (cause == 0) - hazard)
            gradients += [slopes @ basis, z * slopes.sum(axis=1)[:, None]]
        return ByThen(terms.sum(axis=1), np.hstack(gradients))

    first = hazards[0]
    rising = spline_basis(np.log(first.knots), np.log(times), slope=True)
    per_slope = survival * cumulative[0] * in_log_time
    incidence = added_up(per_slope * (rising @ first.values[: len(first.knots)]), own_power=1)
    incidence.gradients[:, : len(first.knots)] += per_slope @ rising
    return incidence, added_up(survival * times * in_log_time, own_power=0)
