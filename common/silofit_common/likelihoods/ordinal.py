"""Proportional odds: logit P(y ≤ k) = τ_k − η, where y is the place of a row's level, from 0.

The design's intercept stands for the first threshold, so τ_0 is 0 and the others are the extra parameters.
"""

from typing import Any

import numpy as np
from pydantic import Field

from silofit_common.arrays import Floats
from silofit_common.design.block import Block, gram_with
from silofit_common.design.outcome import OrderedLevel
from silofit_common.likelihoods.likelihood import Likelihood
from silofit_common.likelihoods.links import LOGIT
from silofit_common.likelihoods.loss import Loss
from silofit_common.limits import MAX_ORDERED_LEVELS
from silofit_common.maths.newton import Expansion


def _logistic(x: Any) -> Any:
    return np.exp(-np.logaddexp(0.0, -x))


class OrdinalLoss(Loss):
    """A row's chance is F(upper) − F(lower), which is F(upper)·F(−lower)·(1 − exp(−gap))."""

    kind = "ordinal-logit"
    title = "ordinal regression (proportional odds)"
    outcome = OrderedLevel
    link = LOGIT
    ratio = "odds ratio"
    solver = "newton"
    known_dispersion = True
    covariance = "classical"

    thresholds: tuple[float, ...] = (0.0,)

    def ends(self, y: Any, eta: Any) -> tuple[Any, Any]:
        """Return the thresholds below and above each row's level, less its η."""
        edges = np.array([-np.inf, *self.thresholds, np.inf])
        places = np.asarray(y, np.int64)
        return edges[places] - eta, edges[places + 1] - eta

    def value(self, y: Any, eta: Any) -> Any:
        lower, upper = self.ends(y, eta)
        return np.logaddexp(0.0, -upper) + np.logaddexp(0.0, lower) - np.log(-np.expm1(lower - upper))

    def gradient(self, y: Any, eta: Any) -> Any:
        lower, upper = self.ends(y, eta)
        return _logistic(-upper) - _logistic(lower)

    def curvature(self, y: Any, eta: Any) -> Any:
        return sum(_logistic(end) * _logistic(-end) for end in self.ends(y, eta))

    def start(self, mean: float) -> float:
        return mean - 0.5


class ProportionalOdds(Likelihood):
    kind = "ordinal-logit"
    has_baseline = True

    levels: int = Field(default=2, ge=2, le=MAX_ORDERED_LEVELS)

    @property
    def extra(self) -> tuple[str, ...]:
        return tuple(f"threshold {place}" for place in range(1, self.levels - 1))

    def start(self) -> Floats:
        return np.arange(1.0, self.levels - 1)

    def to_baseline(self) -> Floats:
        """Return the matrix that gives each threshold, less the intercept."""
        rows = np.eye(self.levels - 1)
        rows[:, 0] = -1.0
        return rows

    def row_loss(self, **extra: float) -> OrdinalLoss:
        return OrdinalLoss(thresholds=(0.0, *extra.values()))

    def _parts(self, block: Block, parameters: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each row's two ends, and for each a design that gives it: minus z, and 1 for its threshold."""
        coefficients, extra = self.split(parameters)
        lower, upper = OrdinalLoss(thresholds=(0.0, *extra.tolist())).ends(block.y, block.eta(coefficients))
        z = np.asarray(block.z @ np.eye(len(coefficients)))
        thresholds = np.arange(1, self.levels - 1)
        below, above = (np.hstack([-z, place[:, None] == thresholds]) for place in (block.y - 1, block.y))
        return lower, upper, below, above

    def expand(self, block: Block, parameters: Floats, expected: bool = False) -> Expansion:
        lower, upper, below, above = self._parts(block, parameters)
        of_gap = 1 / np.expm1(upper - lower)
        hessian = gram_with(above - below, block.weigh(of_gap * (1 + of_gap)))
        for end, design in ((lower, below), (upper, above)):
            hessian += gram_with(design, block.weigh(_logistic(end) * _logistic(-end)))
        value = block.weigh(self.loss_at(parameters).value(block.y, block.eta(self.split(parameters)[0]))).sum()
        return Expansion(value, self.scores(block, parameters).sum(axis=0), hessian)

    def against_slopes_by_threshold(self, block: Block, parameters: Floats) -> tuple[Floats, Floats]:
        """Return the score and the expected information for adding a whole set of coefficients to each threshold.

        A threshold shares no level with any but its neighbours. So the information has a matrix for each threshold by
        itself, and then one for each with the next.
        """
        coefficients, extra = self.split(parameters)
        z = np.asarray(block.z @ np.eye(len(coefficients)))
        ends = np.append(0.0, extra)[:, None] - block.eta(coefficients)
        densities = _logistic(ends) * _logistic(-ends)
        chances = np.maximum(np.diff(_logistic(ends), axis=0, prepend=0.0, append=1.0), 1e-300)
        observed = (block.y == np.arange(self.levels)[:, None]) / chances
        score = block.weigh(densities * (observed[:-1] - observed[1:])) @ z
        alone = densities**2 * (1 / chances[:-1] + 1 / chances[1:])
        with_the_next = densities[:-1] * densities[1:] / chances[1:-1]
        information = [gram_with(z, block.weigh(each)) for each in alone]
        return score, np.array(information + [-gram_with(z, block.weigh(each)) for each in with_the_next])

    def scores(self, block: Block, parameters: Floats) -> Floats:
        lower, upper, below, above = self._parts(block, parameters)
        of_gap = 1 / np.expm1(upper - lower)
        of_lower = block.weigh(_logistic(lower) + of_gap)
        of_upper = block.weigh(_logistic(-upper) + of_gap)
        return np.asarray(below * of_lower[:, None] - above * of_upper[:, None])
