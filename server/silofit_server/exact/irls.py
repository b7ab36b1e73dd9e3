"""A generalised linear model by iteratively reweighted least squares: Newton's method, halving steps that do harm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.losses.family import Family
from silofit_common.maths.penalty import Penalty
from silofit_server.exact.quadratic import solve_quadratic

MOST_STEPS, MOST_HALVINGS = 100, 30
# Under separation the likelihood settles while the steps stay long. This is its gain, in total, at which the fit stops.
SETTLED = 1e-6


@dataclass(frozen=True)
class Expansion:
    """Means over the rows."""

    loss: float
    gradient: Floats
    hessian: Floats
    rows: float


@dataclass
class Reweighting:
    expand: Callable[[Floats], Expansion | None]  # None where a fitted value is impossible
    loss: Family
    flat: Floats  # weights that predict the mean
    unit: float  # of η
    runaway: Floats | None = None  # under separation, the direction in which the weights would go on for ever

    def solve(self, weights: Floats, penalty: Penalty, tolerance: float = 5e-9) -> Floats:
        if (here := self.expand(weights)) is None and (here := self.expand(weights := self.flat)) is None:
            raise RunError(f"{self._failure} Its fitted values are impossible from the start.")
        last, before = 0.0, None
        for _ in range(MOST_STEPS):
            move = self._newton(here, weights, penalty)
            length, gain = float(np.abs(move).max()) / self.unit, -float(here.gradient @ move) * here.rows
            # Newton's error squares with each step, so the last two tell what this one leaves.
            if (length**3 / last**2 if self.loss.convex and length < min(1e-3, last) else length * 10) <= tolerance:
                return weights + move
            if self.loss.known_dispersion and not penalty.active and gain < SETTLED and length > last / 2 > 0:
                self.runaway = move
                return weights + move
            if before and self.loss.convex and not penalty.active:
                move = move * _stretch(move, here.hessian, *before)
            objective = here.loss + penalty.value(weights)
            for _ in range(MOST_HALVINGS):
                there = self.expand(weights + move)
                if there and there.loss + penalty.value(weights + move) <= objective * (1 + 1e-12) + 1e-15:
                    break
                move, length = move / 2, 0.0
            else:
                break
            weights, here, last, before = weights + move, there, length, (move, here.hessian)
        raise RunError(self._failure)

    @property
    def _failure(self) -> str:
        return f"The {self.loss.title} did not converge. No model was saved. Try another --link, or fewer terms."

    @staticmethod
    def _newton(here: Expansion, weights: Floats, penalty: Penalty) -> Floats:
        if penalty.active:
            return solve_quadratic(here.hessian, here.hessian @ weights - here.gradient, penalty, weights) - weights
        return np.asarray(-np.linalg.lstsq(here.hessian, here.gradient, rcond=1e-15)[0])


def _stretch(move: Floats, hessian: Floats, last_move: Floats, last_hessian: Floats) -> float:
    """While the curvature keeps falling along the path, Newton's steps fall short. This allows for that fall."""
    along = float(move @ hessian @ last_move) / float(last_move @ hessian @ last_move)
    fall = along * math.log(float(move @ last_hessian @ move) / float(move @ hessian @ move))
    return -math.log1p(-fall) / fall if 1e-9 < abs(fall) < 0.7 else 1.0 if fall < 0.7 else 1.7
