"""A loss with a kink, such as MAE, by steps on its smoothed form while the smoothing ε shrinks to nothing.

The curvature changes too fast for Newton's full step. So the sites measure many step lengths in one exchange.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import RunError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.fitting import Expand, Trials
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold
from silofit_server.session.fit import Fit
from silofit_server.solvers.iterative import Iterative
from silofit_server.solvers.least_squares import squared_error
from silofit_server.solvers.maximum_likelihood import mean_expansion

MOST_STEPS = 1000
TRIAL_STEPS = (0.0, *(2.0 ** -np.arange(0, 40, 0.5)).tolist())


class BySmoothing(Iterative):
    @classmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]:
        trials = Trials(**fit.at_loss, fold=fold, direction=fit.coefficients, steps=(1.0,))
        return [Expand(**fit.at_likelihood, fold=fold), trials]

    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        return partial(self._solve, fold=fold, tolerance=1e-2 if rough else 1e-8)

    def _solve(self, coefficients: Floats, penalty: Penalty, fold: Fold | None, tolerance: float) -> Floats:
        """Return the fit. The smoothed objective is within ε of the true one, so ε ends at `tolerance` times it."""
        first_smoothing = smoothing = max(squared_error(self.gram, coefficients) ** 0.5 / 4, self.rounding)
        for _ in range(MOST_STEPS):
            loss = self.loss.smoothed(smoothing)
            request = Expand(plan=self.plan, likelihood=SumOfLosses(loss=loss), parameters=coefficients, fold=fold)
            here = mean_expansion(self.ask(request))
            hessian = here.hessian + self.gram[:-1, :-1] * (1e-8 / first_smoothing)
            move = (
                solve_quadratic(hessian, hessian @ coefficients - here.gradient, penalty, coefficients) - coefficients
            )

            trials = Trials(
                plan=self.plan, coefficients=coefficients, loss=loss, fold=fold, direction=move, steps=TRIAL_STEPS
            )
            penalties = [penalty.value(coefficients + step * move) for step in TRIAL_STEPS]
            objectives = self.ask(trials)["losses"] / here.rows + penalties
            best = 1 if objectives[1] <= objectives.min() * (1 + 1e-14) else int(objectives.argmin())
            coefficients = coefficients + TRIAL_STEPS[best] * move

            promised = -(here.gradient @ move + penalties[1] - penalties[0])
            if promised <= 0.01 * smoothing / len(coefficients) or best == 0:
                if smoothing <= max(tolerance * objectives[best], self.rounding):
                    return coefficients
                smoothing /= 8
        raise RunError(f"The fit did not converge in {MOST_STEPS} steps. No model was saved. Try --loss huber.")
