"""The elastic net, with a strength for each coefficient. An intercept has strength 0.

A fit minimises (1/n) Σ loss(y, z·w + b) + l1·‖w‖₁ + l2·‖w‖².
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.errors import RunError

MOST_SWEEPS = 2000


def shrink(weight: Any, threshold: Any, factor: Any) -> Any:
    """Soft-threshold, then scale. It takes arrays or single numbers, so that the compiled kernel shares it."""
    return (weight - np.minimum(np.maximum(weight, -threshold), threshold)) * factor


def proximal_terms(l1: Floats, l2: Floats, step: float) -> tuple[Floats, Floats]:
    """Return the threshold and the factor that make `shrink` the proximal step of this size."""
    return step * l1, 1.0 / (1.0 + 2.0 * step * l2)


@dataclass(frozen=True)
class Penalty:
    """Σ l1ⱼ·|wⱼ| + l2ⱼ·wⱼ²"""

    l1: Floats
    l2: Floats

    @staticmethod
    @lru_cache(maxsize=4)
    def none(width: int) -> "Penalty":
        return Penalty(np.zeros(width), np.zeros(width))

    @cached_property
    def active(self) -> bool:
        return bool(self.l1.any() or self.l2.any())

    def value(self, coefficients: Floats) -> float:
        return float(np.sum(np.abs(coefficients) @ self.l1 + (coefficients * coefficients) @ self.l2))

    def extended(self, count: int) -> "Penalty":
        """Return the penalty with that many more parameters, which are free."""
        return Penalty(np.pad(self.l1, (0, count)), np.pad(self.l2, (0, count)))

    def only(self, kept: Flags) -> "Penalty":
        return Penalty(self.l1[kept], self.l2[kept])

    def proximal_terms(self, step: float) -> tuple[Floats, Floats]:
        return proximal_terms(self.l1, self.l2, step)

    def proximal(self, coefficients: Floats, step: float) -> Floats:
        return np.asarray(shrink(coefficients, *self.proximal_terms(step)))


def solve_quadratic(hessian: Floats, linear: Floats, penalty: Penalty, start: Floats) -> Floats:
    """Minimise ½·w'Hw − c'w + penalty(w). Every exact fit ends in this problem, once or at each step.

    Coordinate descent finds which coefficients are zero, and Newton steps on the others finish the job.
    """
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
