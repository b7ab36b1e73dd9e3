"""The exchanges of an exact fit whose loss is not quadratic. The loss's own properties choose the solver."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.job import Job
from silofit_common.losses.family import Family
from silofit_common.losses.loss import Loss
from silofit_common.losses.quantile import Quantile
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import symmetric
from silofit_common.protocol.request import Request
from silofit_common.protocol.training import Fold, Irls, Measure, Newton, Trials
from silofit_common.results.model import Validation
from silofit_server.exact.irls import Expansion, Reweighting
from silofit_server.exact.quasi_newton import Probe, QuasiNewton
from silofit_server.exact.smoothed_newton import TRIAL_STEPS, SmoothedNewton
from silofit_server.exact.validation import cross_validate, penalty_path, squared_error
from silofit_server.federation.totals import Ask
from silofit_server.survey.quantiles import quantiles
from silofit_server.survey.survey import Survey

PATH_POINTS = 12
MOST_SMOOTHING = 0.004


def iterated_requests(job: Job, loss: Loss, plan: Plan) -> list[Request]:
    fold, zeros = Fold(folds=job.cv, index=0) if job.cv else None, np.zeros(plan.width)
    measure = Measure(plan=plan, weights=zeros, loss=loss, fold=fold)
    if isinstance(loss, Family):
        return [Irls(plan=plan, weights=zeros, loss=loss, fold=fold), *([measure] if job.cv else [])]
    if loss.smooth:
        return [measure.but(gradient=True, curvature=True, thresholds=(1.0,) * _finds_scale(job, loss))]
    trials = Trials(plan=plan, weights=zeros, loss=loss, fold=fold, direction=zeros, steps=(1.0,))
    return [Newton(plan=plan, weights=zeros, loss=loss, fold=fold), trials, *([measure] if job.cv else [])]


def _finds_scale(job: Job, loss: Loss) -> bool:
    return loss.scale is not None and job.delta == "auto"


class IteratedFit:
    def __init__(self, job: Job, loss: Loss, *, ask: Ask, survey: Survey, plan: Plan, gram: Floats) -> None:
        self.job, self.ask, self.survey, self.plan, self.gram = job, ask, survey, plan, gram
        self.floor = 1e-13 * (survey.target_size if loss.of_residual else 1.0)
        self.loss = loss.rescaled(survey.target_size) if _finds_scale(job, loss) else loss
        self.usual = loss.usual_curvature(survey.flat_mean, survey.target_size)
        self.runaway: Floats | None = None  # see `Reweighting`
        self.gap: Floats | None = None  # of a quantile: the change in the weights for each unit of its share

    def fit(self, weights: Floats) -> tuple[Floats, Loss, Validation | None]:
        job, automatic, validation = self.job, _finds_scale(self.job, self.loss), None
        if job.cv:
            if automatic:  # held fixed from here on, so that the losses along the path compare
                weights = self._find_scale(weights, self._penalty(0.0, 1e-8))
            validation = self._validate(job.cv, weights)
        chosen = validation or job
        penalty = self._penalty(chosen.l1, chosen.l2)
        solve = self._find_scale if automatic and not job.cv else self._solver(None, rough=False)
        return solve(weights, penalty), self.loss, validation

    def _find_scale(self, weights: Floats, penalty: Penalty) -> Floats:
        if isinstance(self.loss, Quantile):
            return self._narrow(self.loss, weights, penalty)
        weights, self.loss = self._quasi_newton(None).solve_with_delta(weights, self.loss, penalty, self._median)
        return weights

    def _narrow(self, loss: Quantile, weights: Floats, penalty: Penalty) -> Floats:
        """From a wide bandwidth, where steps go far, to the last one."""
        solver = self._quasi_newton(None)
        for widening, tolerance in ((8, 0.02), (1, 1e-4)):
            size = max(self._median(weights, 0.02), 0.02 * squared_error(self.gram, weights) ** 0.5, 1e6 * self.floor)
            self.loss = loss = loss.rescaled(widening * loss.scale_per_median * size)
            weights = solver.solve(weights, loss, penalty, tolerance)
        # Smoothing adds about h²·π²/6 times the curvature to the loss. With few rows or many ties, that matters.
        there = solver.probe(weights, loss)
        if loss.bandwidth**2 * math.pi**2 / 6 * there.curvature > MOST_SMOOTHING * there.loss:
            self.loss = loss = loss.rescaled(loss.bandwidth / 3)
            weights = solver.solve(weights, loss, penalty, 1e-4)
        if not self.job.penalised:
            sides = loss.neighbours(self.survey.rows)
            below, above = (solver.solve(weights, each, penalty, 0.01) for each in sides)
            self.gap = (above - below) / (sides[1].share - sides[0].share)
        return weights

    def _reweighting(self, loss: Family, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        def expand(weights: Floats) -> Expansion | None:
            total = self.ask(Irls(plan=self.plan, weights=weights, loss=loss, fold=fold))
            if total["outside"]:
                return None
            rows = float(total["rows"])
            return Expansion(
                float(total["loss"]) / rows, total["gradient"] / rows, symmetric(total["hessian"]) / rows, rows
            )

        def solve(start: Floats, penalty: Penalty) -> Floats:
            solver = Reweighting(expand, loss, self.survey.flat_weights(loss, self.plan), self.survey.eta_size(loss))
            weights = solver.solve(start, penalty, 1e-4) if rough else solver.solve(start, penalty)
            self.runaway = solver.runaway
            return weights

        return solve

    def _penalty(self, l1: float, l2: float) -> Penalty:
        return self.survey.penalty(self.plan, l1, l2) if l1 or l2 else Penalty.none(self.plan.width)

    def _measure(self, weights: Floats, fold: Fold | None = None) -> Measure:
        return Measure(plan=self.plan, weights=weights, loss=self.loss, fold=fold)

    def _solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        if isinstance(self.loss, Family):
            return self._reweighting(self.loss, fold, rough)
        if self.loss.smooth:
            solver = self._quasi_newton(fold)
            return lambda start, penalty: solver.solve(start, self.loss, penalty, 1e-4 if rough else 1e-10)
        smoothed = self._smoothed_newton(fold)
        return lambda start, penalty: smoothed.solve(
            start, squared_error(self.gram, start) ** 0.5 / 4, penalty, 1e-2 if rough else 1e-8
        )

    def _quasi_newton(self, fold: Fold | None) -> QuasiNewton:
        def probe(weights: Floats, loss: Loss) -> Probe:
            total = self.ask(self._measure(weights, fold).but(loss=loss, gradient=True, curvature=True))
            rows = float(total["rows"])
            return Probe(float(total["loss"]) / rows, total["gradient"] / rows, float(total["curvature"][0]) / rows)

        return QuasiNewton(probe, self.gram[:-1, :-1], self.floor, 0.02 * (self.usual or 1.0))

    def _smoothed_newton(self, fold: Fold | None) -> SmoothedNewton:
        rows = float(self.survey.rows)

        def derivatives(weights: Floats, smoothing: float) -> tuple[Floats, Floats]:
            nonlocal rows
            total = self.ask(Newton(plan=self.plan, weights=weights, loss=self.loss.smoothed(smoothing), fold=fold))
            rows = float(total["rows"])
            return total["gradient"] / rows, symmetric(total["hessian"]) / rows

        def losses(weights: Floats, smoothing: float, direction: Floats) -> Floats:
            loss = self.loss.smoothed(smoothing)
            request = Trials(
                plan=self.plan, weights=weights, loss=loss, fold=fold, direction=direction, steps=TRIAL_STEPS
            )
            return self.ask(request)["losses"] / rows

        return SmoothedNewton(derivatives, losses, self.gram[:-1, :-1], self.floor)

    def _median(self, weights: Floats, precision: float = 1e-6) -> float:
        """The median size of a residual. It is below twice their root mean square."""

        def count_below(edges: Floats) -> Floats:
            return self.ask(self._measure(weights).but(thresholds=tuple(edges[0].tolist())))["below"][None]

        bounds = np.zeros(1), np.array([2 * squared_error(self.gram, weights) ** 0.5 + 1e6 * self.floor])
        found, _ = quantiles(
            count_below, self.survey.rows, [0.5], bounds, lambda m, doubt: doubt <= precision * m + self.floor, cuts=128
        )
        return float(found[0, 0])

    def _validate(self, folds: int, start: Floats) -> Validation:
        """From weak penalties to strong, and no further than is useful: residuals far beyond δ act as MAE's."""
        steepness = self.loss.steepness(self.survey.target_size)
        if isinstance(self.loss, Family):  # its Gram matrix was divided by the usual curvature
            steepness = float(self.usual or 1.0) / 2
        path = penalty_path(self.job, self.gram, partial(self.survey.penalty, self.plan), PATH_POINTS, steepness)[::-1]

        def fold_losses(index: int) -> list[float]:
            solve = self._solver(Fold(folds=folds, index=index), rough=True)
            weights, losses = start, []
            for point in path:
                weights = solve(weights, self._penalty(*point))
                losses.append(
                    float(self.ask(self._measure(weights, Fold(folds=folds, index=index, held_out=True)))["loss"])
                )
                if losses[-1] > 2 * min(losses):
                    break
            return losses

        return cross_validate(folds, path, fold_losses, self.survey.rows)
