"""A smooth loss by proximal BFGS, from losses and gradients alone.

Newton's method for Huber's loss needs a Gram matrix of the rows inside ±δ, and two of those can differ by one row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import DELTA_PER_MEDIAN
from silofit_common.maths.penalty import Penalty, solve_quadratic

MOST_STEPS = 1000
MOST_DELTAS = 200


@dataclass(frozen=True)
class Probe:
    loss: float
    gradient: Floats
    curvature: float  # the mean over the rows


@dataclass
class QuasiNewton:
    probe: Callable[[Floats, Loss], Probe]
    gram: Floats  # Z'Z/n
    floor: float  # changes in the fitted values below this are rounding error
    flattest: float = 0.02  # the least mean curvature to assume at the start
    _hessian: Floats | None = None  # learnt as it goes, and kept for the next, similar problem

    def _length(self, move: Floats) -> float:
        return math.sqrt(max(float(move @ self.gram @ move), 0.0))

    def solve(self, coefficients: Floats, loss: Loss, penalty: Penalty, tolerance: float = 1e-10) -> Floats:
        here = self.probe(coefficients, loss)
        reach = 1.0
        hessian = self.gram * max(here.curvature, self.flattest) if self._hessian is None else self._hessian
        for _ in range(MOST_STEPS):
            move = (
                solve_quadratic(hessian, hessian @ coefficients - here.gradient, penalty, coefficients) - coefficients
            )
            if self._length(move) <= tolerance * loss.resolution(here.loss) + self.floor:
                self._hessian = hessian
                return coefficients + move
            move *= reach
            there = self.probe(coefficients + move, loss)
            hessian = _bfgs(hessian, move, there.gradient - here.gradient)
            # By convexity the objective has fallen if it still slopes down at the new point. That test stays sharp
            # when the two losses agree to the last digit.
            penalty_change = penalty.value(coefficients + move) - penalty.value(coefficients)
            fell = there.loss + penalty_change <= here.loss * (1 + 1e-13) + 1e-13 * penalty.value(coefficients)
            if fell or there.gradient @ move + penalty_change <= 0:
                coefficients = coefficients + move
                here = there
                reach = 1.0
            else:
                reach /= 2
        cure = "Try a larger --delta." if "delta" in loss.options else "Try a penalty, such as --l2 0.001."
        raise RunError(f"The fit with {loss.title} did not converge in {MOST_STEPS} steps. No model was saved. {cure}")

    def solve_with_delta(
        self, coefficients: Floats, loss: Loss, penalty: Penalty, median: Callable[[Floats], float]
    ) -> tuple[Floats, Loss]:
        """Alternate between the fit and δ = 1.345·median(|r|)/0.6745 until δ settles."""
        delta = max(DELTA_PER_MEDIAN * median(coefficients), 1e3 * self.floor)
        for _ in range(MOST_DELTAS):
            coefficients = self.solve(coefficients, loss.rescaled(delta), penalty, tolerance=1e-7)
            following = max(DELTA_PER_MEDIAN * median(coefficients), 1e3 * self.floor)
            if abs(following - delta) <= 1e-5 * delta + self.floor:
                return self.solve(coefficients, loss.rescaled(following), penalty), loss.rescaled(following)
            delta = following
        raise RunError("Huber's automatic δ did not converge. No model was saved. Give a number with --delta.")


def _bfgs(hessian: Floats, move: Floats, change: Floats) -> Floats:
    """Return the update with Powell's damping, which keeps the matrix positive where the loss is flat."""
    expected = hessian @ move
    assumed = float(move @ expected)
    seen = float(move @ change)
    if assumed <= 0:
        return hessian
    if seen < 0.2 * assumed:
        blend = 0.8 * assumed / (assumed - seen)
        change = blend * change + (1 - blend) * expected
    return hessian + np.outer(change, change) / float(move @ change) - np.outer(expected, expected) / assumed
