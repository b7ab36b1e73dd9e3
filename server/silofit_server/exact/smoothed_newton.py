"""A loss with a kink by proximal Newton steps on its smoothed form, as the smoothing ε shrinks to nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.maths.penalty import Penalty
from silofit_server.exact.quadratic import solve_quadratic

MOST_STEPS = 1000
TRIAL_STEPS = (0.0, *(2.0 ** -np.arange(0, 40, 0.5)).tolist())


@dataclass(frozen=True)
class SmoothedNewton:
    derivatives: Callable[[Floats, float], tuple[Floats, Floats]]  # weights, ε -> gradient, Hessian
    losses: Callable[[Floats, float, Floats], Floats]  # weights, ε, direction -> the loss at each trial step
    gram: Floats
    floor: float

    def solve(self, weights: Floats, spread: float, penalty: Penalty, tolerance: float = 1e-8) -> Floats:
        """The smoothed objective is within ε of the true one, so ε ends at `tolerance` times the objective."""
        smoothing = max(spread, self.floor)
        for _ in range(MOST_STEPS):
            gradient, hessian = self.derivatives(weights, smoothing)
            hessian = hessian + self.gram * (1e-8 / max(spread, self.floor))
            move = solve_quadratic(hessian, hessian @ weights - gradient, penalty, weights) - weights
            penalties = [penalty.value(weights + step * move) for step in TRIAL_STEPS]
            objectives = self.losses(weights, smoothing, move) + penalties
            promised = -(gradient @ move + penalties[1] - penalties[0])
            best = 1 if objectives[1] <= objectives.min() * (1 + 1e-14) else int(objectives.argmin())
            weights = weights + TRIAL_STEPS[best] * move
            if promised <= 0.01 * smoothing / len(weights) or best == 0:
                if smoothing <= max(tolerance * objectives[best], self.floor):
                    return weights
                smoothing /= 8
        raise RunError(f"The fit did not converge in {MOST_STEPS} steps. No model was saved. Try --loss huber.")
