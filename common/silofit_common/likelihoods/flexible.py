"""Royston and Parmar's (2002) proportional hazards model: log H(t) = s(log t) + z·β, with s a natural spline.

All the sites share s, and the likelihood is a plain sum over rows. The design's intercept is s at the middle knot, and
the extra parameters are s at each other knot, less that.
"""

from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.outcome import PositiveTimeToEvent
from silofit_common.likelihoods.hazard import Hazard, log_of
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.limits import MAX_BASELINE_DF
from silofit_common.maths.natural_spline import spline_basis
from silofit_common.maths.newton import Expansion


class FlexibleHazard(Hazard):
    kind = "flexible-log"
    title = "a flexible parametric survival model"
    outcome = PositiveTimeToEvent


class Flexible(Likelihood):
    kind = "flexible-log"
    options = {"baseline_df": "df"}
    has_baseline = True
    convex = False  # with late entry

    df: int = Field(default=4, ge=1, le=MAX_BASELINE_DF)
    knots: tuple[float, ...] = ()  # in log time, once the events have been surveyed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.knots) not in (0, self.df + 1) or any(low >= high for low, high in pairwise(self.knots)):
            raise ValueError("the knots do not fit the spline")
        return self

    @property
    def _knots(self) -> Floats:
        return np.array(self.knots or range(self.df + 1), np.float64)

    @property
    def middle(self) -> int:
        return (self.df + 1) // 2

    @property
    def extra(self) -> tuple[str, ...]:
        return tuple(f"knot {place}" for place in range(self.df + 1) if place != self.middle)

    def start(self) -> Floats:
        """Return the parameters of a constant hazard."""
        return np.delete(self._knots - self._knots[self.middle], self.middle)

    def to_baseline(self) -> Floats:
        """Return the matrix that gives s at each knot: the intercept, plus that knot's extra parameter."""
        of_extra = np.delete(np.eye(self.df + 1), self.middle, axis=1)
        return np.column_stack([np.ones(len(of_extra)), of_extra])

    def row_loss(self, **extra: float) -> FlexibleHazard:
        return FlexibleHazard()

    def _basis(self, times: Floats, slope: bool = False) -> Floats:
        logs = np.log(np.where(times > 0, times, 1.0))
        return np.delete(spline_basis(self._knots, logs, slope), self.middle, axis=1)

    def _at(self, block: Block, times: Floats, parameters: Floats) -> tuple[Floats, Floats]:
        """Return each row's design at these times, and its cumulative hazard."""
        design = np.hstack([block.z, self._basis(times)])
        logs = design @ parameters + (0.0 if block.offset is None else block.offset)
        return design, np.where(times > 0, np.exp(logs), 0.0)

    def _slopes(self, block: Block, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the basis of s′ at each row's end, and s′ there. It matters only for an event, and is otherwise 1."""
        basis = np.hstack([np.zeros_like(block.z), self._basis(block.at_risk.stop, slope=True)])
        return basis, np.where(block.y > 0, basis @ parameters, 1.0)

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        times = block.at_risk
        events = block.weigh(block.y)
        design, hazards = self._at(block, times.stop, parameters)
        basis, slopes = self._slopes(block, parameters)
        densities = np.where(block.y > 0, hazards * slopes / np.where(block.y > 0, times.stop, 1.0), 1.0)
        value = block.weigh(hazards).sum() - events @ np.log(densities)  # NaN if the hazard is negative
        hessian = gram_with(design, block.weigh(hazards)) + gram_with(basis, events / slopes**2)
        if times.start is not None:
            design, hazards = self._at(block, times.start, parameters)
            value -= block.weigh(hazards).sum()
            hessian -= gram_with(design, block.weigh(hazards))
        return Expansion(value, self.scores(block, parameters).sum(axis=0), hessian)

    def scores(self, block: Block, parameters: Floats) -> Floats:
        times = block.at_risk
        design, hazards = self._at(block, times.stop, parameters)
        basis, slopes = self._slopes(block, parameters)
        scores = design * (hazards - block.y)[:, None] - basis * (block.y / slopes)[:, None]
        if times.start is not None:
            design, hazards = self._at(block, times.start, parameters)
            scores -= design * hazards[:, None]
        return np.asarray(scores * block.weigh(np.ones(len(block)))[:, None])

    def baseline_at(self, time: float, parameters: Floats) -> float:
        """Return what the extra parameters add to the log cumulative hazard at this time."""
        return float(self._basis(np.array([time]))[0] @ self.split(parameters)[1])

    def baseline(self, block: Block, parameters: Floats) -> Floats:
        def up_to(times: Floats) -> Floats:
            return np.where(times > 0, np.exp(self._basis(times) @ self.split(parameters)[1]), 0.0)

        times = block.at_risk
        return np.asarray(log_of(up_to(times.stop) - (0.0 if times.start is None else up_to(times.start))))
