"""What fitted hazards add up to by some time: the first cause's cumulative incidence, and the mean time without any."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.limits import MAX_BASELINE_DF
from silofit_common.maths.natural_spline import spline_basis
from silofit_common.packet import Array, Packet


class Rule(NamedTuple):
    """Gauss's. A node's time is the end's times a power of its place, which puts most nodes near the start."""

    nodes: int
    power: int


FOR_AN_INCIDENCE = Rule(nodes=80, power=4)  # a hazard may be infinite at the start
FOR_A_MEAN = Rule(nodes=60, power=2)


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


Figure = Callable[[Sequence[FittedHazard], Floats, Floats | float, float], ByThen]  # one of the two below


class _Nodes:
    """Each row's cumulative hazards and survival at the nodes of a rule."""

    def __init__(
        self, rule: Rule, hazards: Sequence[FittedHazard], z: Floats, offset: Floats | float, time: float
    ) -> None:
        nodes, weights = np.polynomial.legendre.leggauss(rule.nodes)
        places = (nodes + 1) / 2
        self.times = time * places**rule.power
        self.in_log_time = rule.power * weights / 2 / places
        self._z = z
        self._bases = [spline_basis(np.log(each.knots), np.log(self.times)) for each in hazards]
        self.cumulative = []
        for hazard, basis in zip(hazards, self._bases, strict=True):
            baseline, coefficients = np.split(hazard.values, [len(hazard.knots)])
            self.cumulative.append(np.exp(np.minimum((z @ coefficients + offset)[:, None] + basis @ baseline, 300.0)))
        self.survival = np.exp(-np.sum(self.cumulative, axis=0))

    def added_up(self, terms: Floats, own_power: int) -> ByThen:
        """Add up terms that hold the survival, and this power of the first cause's cumulative hazard."""
        gradients = []
        for cause, (basis, hazard) in enumerate(zip(self._bases, self.cumulative, strict=True)):
            slopes = terms * (own_power * (cause == 0) - hazard)
            gradients += [slopes @ basis, self._z * slopes.sum(axis=1)[:, None]]
        return ByThen(terms.sum(axis=1), np.hstack(gradients))


def incidence_by(hazards: Sequence[FittedHazard], z: Floats, offset: Floats | float, time: float) -> ByThen:
    """Return the first cause's cumulative incidence. `z` has a column for each coefficient."""
    first = hazards[0]
    nodes = _Nodes(FOR_AN_INCIDENCE, hazards, z, offset, time)
    rising = spline_basis(np.log(first.knots), np.log(nodes.times), slope=True)
    per_slope = nodes.survival * nodes.cumulative[0] * nodes.in_log_time
    incidence = nodes.added_up(per_slope * (rising @ first.values[: len(first.knots)]), own_power=1)
    incidence.gradients[:, : len(first.knots)] += per_slope @ rising
    return incidence


def restricted_mean(hazards: Sequence[FittedHazard], z: Floats, offset: Floats | float, time: float) -> ByThen:
    """Return the mean time without any cause, up to this time."""
    nodes = _Nodes(FOR_A_MEAN, hazards, z, offset, time)
    return nodes.added_up(nodes.survival * nodes.times * nodes.in_log_time, own_power=0)
