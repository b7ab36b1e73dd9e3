"""The solvers of Huber's loss, quantiles, MAE, and any other loss that is no likelihood."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.errors import RunError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.loss import Loss
from silofit_common.likelihoods.residuals import Quantile
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.evaluation import Densities
from silofit_common.statistics.fitting import Expand, Trials
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold, Measure
from silofit_server.session.fit import Fit
from silofit_server.solvers.bfgs import Probe, QuasiNewton
from silofit_server.solvers.iterative import Iterative
from silofit_server.solvers.least_squares import squared_error
from silofit_server.solvers.maximum_likelihood import mean_expansion
from silofit_server.survey.moments import quantiles

MOST_SMOOTHING = 0.004  # of the loss, that a quantile's bandwidth may add
MOST_STEPS = 1000
TRIAL_STEPS = (0.0, *(2.0 ** -np.arange(0, 40, 0.5)).tolist())


class ByGradients(Iterative):
    """For a smooth loss, from losses and gradients alone."""

    @classmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]:
        thresholds = (1.0,) if model.finds_scale else ()
        return [Measure(**fit.at_loss, fold=fold, gradient=True, curvature=True, thresholds=thresholds)]

    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        search = self.quasi_newton(fold)
        return lambda start, penalty: search.solve(start, self.loss, penalty, 1e-4 if rough else 1e-10)

    def solve_with_scale(self, start: Floats, penalty: Penalty) -> Floats:
        coefficients, self.loss = self.quasi_newton(None).solve_with_delta(
            start, self.loss, penalty, self.median_residual
        )
        return coefficients

    def quasi_newton(self, fold: Fold | None) -> QuasiNewton:
        def probe(coefficients: Floats, loss: Loss) -> Probe:
            total = self.ask(self.measure(coefficients, fold).but(loss=loss, gradient=True, curvature=True))
            rows = float(total["rows"])
            return Probe(float(total["loss"]) / rows, total["gradient"] / rows, float(total["curvature"][0]) / rows)

        usual = self.loss.usual_curvature(self.survey.outcome_mean, self.survey.target_size)
        return QuasiNewton(probe, self.gram[:-1, :-1], self.rounding, 0.02 * (usual or 1.0))

    def median_residual(self, coefficients: Floats, precision: float = 1e-6) -> float:
        """Return the median size of a residual. It is below twice their root mean square."""

        def count_below(edges: Floats) -> Floats:
            return self.ask(self.measure(coefficients).but(thresholds=tuple(edges[0].tolist())))["below"][None]

        def settled(median: Floats, doubt: Floats) -> Flags:
            return doubt <= precision * median + self.rounding

        highest = 2 * squared_error(self.gram, coefficients) ** 0.5 + 1e6 * self.rounding
        found, _ = quantiles(
            count_below, self.survey.rows, [0.5], (np.zeros(1), np.array([highest])), settled, cuts=128
        )
        return float(found[0, 0])


class QuantileSolver(ByGradients):
    loss: Quantile
    _slopes: Floats | None = None

    @classmethod
    def curvature_requests(cls, fit: Fit) -> list[Request]:
        slopes = fit.coefficients if fit.quantile_slopes is None else fit.quantile_slopes  # a manifest has none yet
        usual = math.sqrt(max(float(slopes @ fit.basis.gram[:-1, :-1] @ slopes), 0.0)) if fit.basis else 0.0
        return [Densities(plan=fit.plan, gap=slopes, smallest=max(usual / 4, fit.loss.scale or 0.0))]

    def solve_with_scale(self, start: Floats, penalty: Penalty) -> Floats:
        """Fit with ever narrower bandwidths, starting from a wide one, where steps go far."""
        search = self.quasi_newton(None)
        coefficients = start
        for widening, tolerance in ((8, 0.02), (1, 1e-4)):
            spread = squared_error(self.gram, coefficients) ** 0.5
            size = max(self.median_residual(coefficients, 0.02), 0.02 * spread, 1e6 * self.rounding)
            self.loss = self.loss.rescaled(widening * self.loss.scale_per_median * size)
            coefficients = search.solve(coefficients, self.loss, penalty, tolerance)
        # Smoothing adds about h²·π²/6 times the curvature to the loss. With few rows or many ties, that matters.
        there = search.probe(coefficients, self.loss)
        if self.loss.bandwidth**2 * math.pi**2 / 6 * there.curvature > MOST_SMOOTHING * there.loss:
            self.loss = self.loss.rescaled(self.loss.bandwidth / 3)
            coefficients = search.solve(coefficients, self.loss, penalty, 1e-4)
        if not self.model.penalised:
            lower, higher = self.loss.neighbours(self.survey.rows)
            below = search.solve(coefficients, lower, penalty, 0.01)
            above = search.solve(coefficients, higher, penalty, 0.01)
            self._slopes = (above - below) / (higher.share - lower.share)
        return coefficients

    def finished(self, fit: Fit) -> Fit:
        return replace(fit, quantile_slopes=self._slopes)


class BySmoothing(Iterative):
    """For a loss with a kink, such as MAE: steps on its smoothed form, while the smoothing ε shrinks to nothing.

    The curvature changes too fast for Newton's full step. So the sites measure many step lengths in one exchange.
    """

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
