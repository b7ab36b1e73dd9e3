"""Minimise ½·w'Hw − c'w + penalty(w). Every exact fit ends in this problem, once or at each step."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.maths.penalty import Penalty, shrink

MOST_SWEEPS = 2000


def solve_quadratic(hessian: Floats, linear: Floats, penalty: Penalty, start: Floats) -> Floats:
    """Coordinate descent finds which coefficients are zero, and Newton steps on the others finish the job."""
    hessian = hessian + np.diag(2 * penalty.l2)
    l1 = penalty.l1
    coefficients = start.copy()
    diagonal = np.diag(hessian)
    for _ in range(MOST_SWEEPS):
        slope = hessian @ coefficients - linear
        for j in np.flatnonzero((l1 > 0) & (diagonal > 0)):
            moved = shrink(coefficients[j] * diagonal[j] - slope[j], l1[j], 1 / diagonal[j])
            slope += hessian[j] * (moved - coefficients[j])
            coefficients[j] = moved
        _newton_on_support(hessian, linear, l1, coefficients)
        slope = hessian @ coefficients - linear
        violation = np.where(coefficients == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(coefficients)))
        bulk = np.abs(hessian) @ np.abs(coefficients) + np.abs(linear)
        if (violation <= 1e-13 * (bulk + bulk.max(initial=0.0))).all():
            return coefficients + 0.0  # no negative zeros
    raise RunError("The penalised fit did not converge. No model was saved. Try a larger --l2.")


def _newton_on_support(hessian: Floats, linear: Floats, l1: Floats, coefficients: Floats) -> None:
    """Move toward the optimum with the present signs, and stop each weight that reaches zero."""
    while len(free := np.flatnonzero(((coefficients != 0) | (l1 == 0)) & (np.diag(hessian) > 0))):
        block = hessian[np.ix_(free, free)]
        slope = hessian[free] @ coefficients - linear[free] + l1[free] * np.sign(coefficients[free])
        move = -np.linalg.solve(block + np.diag(1e-13 * np.diag(block)), slope)
        crossing = np.flatnonzero((l1[free] > 0) & (np.sign(coefficients[free] + move) != np.sign(coefficients[free])))
        if not len(crossing):
            coefficients[free] += move
            return
        reach = -coefficients[free[crossing]] / move[crossing]
        coefficients[free] += reach.min() * move
        coefficients[free[crossing[reach.argmin()]]] = 0.0
