"""Minimise ½·w'Hw − c'w + penalty(w). Every exact fit ends in this problem, once or at each step."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.maths.penalty import Penalty, shrink

MOST_SWEEPS = 2000


def solve_quadratic(hessian: Floats, linear: Floats, penalty: Penalty, start: Floats) -> Floats:
    """Coordinate descent finds which weights are zero, and Newton steps on the others finish the job."""
    hessian, l1 = hessian + np.diag(2 * penalty.l2), penalty.l1
    weights, diagonal = start.copy(), np.diag(hessian)
    for _ in range(MOST_SWEEPS):
        slope = hessian @ weights - linear
        for j in np.flatnonzero((l1 > 0) & (diagonal > 0)):
            moved = shrink(weights[j] * diagonal[j] - slope[j], l1[j], 1 / diagonal[j])
            slope += hessian[j] * (moved - weights[j])
            weights[j] = moved
        _newton_on_support(hessian, linear, l1, weights)
        slope = hessian @ weights - linear
        violation = np.where(weights == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(weights)))
        bulk = np.abs(hessian) @ np.abs(weights) + np.abs(linear)
        if (violation <= 1e-13 * (bulk + bulk.max(initial=0.0))).all():
            return weights + 0.0  # no negative zeros
    raise RunError("The penalised fit did not converge. No model was saved. Try a larger --l2.")


def _newton_on_support(hessian: Floats, linear: Floats, l1: Floats, weights: Floats) -> None:
    """Move toward the optimum with the present signs, and stop each weight that reaches zero."""
    while len(free := np.flatnonzero(((weights != 0) | (l1 == 0)) & (np.diag(hessian) > 0))):
        block = hessian[np.ix_(free, free)]
        slope = hessian[free] @ weights - linear[free] + l1[free] * np.sign(weights[free])
        move = -np.linalg.solve(block + np.diag(1e-13 * np.diag(block)), slope)
        crossing = np.flatnonzero((l1[free] > 0) & (np.sign(weights[free] + move) != np.sign(weights[free])))
        if not len(crossing):
            weights[free] += move
            return
        reach = -weights[free[crossing]] / move[crossing]
        weights[free] += reach.min() * move
        weights[free[crossing[reach.argmin()]]] = 0.0
