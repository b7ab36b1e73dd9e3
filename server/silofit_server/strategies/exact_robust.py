"""The exchanges of an exact Huber or MAE fit."""

from collections.abc import Callable
from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.job import Job
from silofit_common.maths.penalty import Penalty
from silofit_common.model import Validation
from silofit_common.protocol.plan import Plan
from silofit_common.protocol.request import symmetric
from silofit_common.protocol.training import Fold, Measure, Newton, Trials
from silofit_server.federation.totals import Ask
from silofit_server.solvers.huber import HuberSolver, Probe
from silofit_server.solvers.mae import TRIAL_STEPS, MaeSolver
from silofit_server.solvers.validation import cross_validate, penalty_path, squared_error
from silofit_server.survey.quantiles import quantiles
from silofit_server.survey.survey import Survey

PATH_POINTS = 12


class RobustFit:
    def __init__(self, job: Job, ask: Ask, survey: Survey, plan: Plan, gram: Floats) -> None:
        self.job, self.ask, self.survey, self.plan, self.gram = job, ask, survey, plan, gram
        self.floor = 1e-13 * survey.target_size
        self.delta = survey.target_size if job.delta == "auto" else job.delta

    def fit(self, weights: Floats) -> tuple[Floats, float | None, Validation | None]:
        """Starts from the least-squares weights."""
        job, automatic = self.job, self.job.loss == "huber" and self.job.delta == "auto"
        validation = None
        if job.cv:
            if automatic:  # held fixed from here on, so that the losses along the path compare
                weights, self.delta = self._huber(None).solve_with_delta(
                    weights, self._penalty(0.0, 1e-8), self._median
                )
            validation = self._validate(job.cv, weights)
        chosen = validation or job
        penalty = self._penalty(chosen.l1, chosen.l2)
        if automatic and not job.cv:
            weights, self.delta = self._huber(None).solve_with_delta(weights, penalty, self._median)
        else:
            weights = self._solver(None, rough=False)(weights, penalty)
        return weights, self.delta if job.loss == "huber" else None, validation

    def _penalty(self, l1: float, l2: float) -> Penalty:
        return self.survey.penalty(self.plan, l1, l2) if l1 or l2 else Penalty.none(self.plan.width)

    def _measure(self, weights: Floats, fold: Fold | None = None) -> Measure:
        return Measure(plan=self.plan, weights=weights, loss=self.job.loss, delta=self.delta, fold=fold)

    def _solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        if self.job.loss == "huber":
            huber = self._huber(fold)
            return lambda start, penalty: huber.solve(start, self.delta, penalty, 1e-4 if rough else 1e-10)
        mae = self._mae(fold)
        return lambda start, penalty: mae.solve(
            start, squared_error(self.gram, start) ** 0.5 / 4, penalty, 1e-2 if rough else 1e-8
        )

    def _huber(self, fold: Fold | None) -> HuberSolver:
        def probe(weights: Floats, delta: float) -> Probe:
            total = self.ask(self._measure(weights, fold).but(delta=delta, thresholds=(delta,), gradient=True))
            rows = float(total["rows"])
            return Probe(float(total["loss"]) / rows, total["gradient"] / rows, float(total["below"][0]) / rows)

        return HuberSolver(probe, self.gram[:-1, :-1], self.floor)

    def _mae(self, fold: Fold | None) -> MaeSolver:
        rows = float(self.survey.rows)

        def derivatives(weights: Floats, smoothing: float) -> tuple[Floats, Floats]:
            nonlocal rows
            total = self.ask(Newton(plan=self.plan, weights=weights, smoothing=smoothing, fold=fold))
            rows = float(total["rows"])
            return total["gradient"] / rows, symmetric(total["hessian"]) / rows

        def losses(weights: Floats, smoothing: float, direction: Floats) -> Floats:
            request = Trials(
                plan=self.plan, weights=weights, smoothing=smoothing, fold=fold, direction=direction, steps=TRIAL_STEPS
            )
            return self.ask(request)["losses"] / rows

        return MaeSolver(derivatives, losses, self.gram[:-1, :-1], self.floor)

    def _median(self, weights: Floats) -> float:
        """The median size of a residual. It is below twice their root mean square."""

        def count_below(edges: Floats) -> Floats:
            return self.ask(self._measure(weights).but(thresholds=tuple(edges[0].tolist())))["below"][None]

        bounds = np.zeros(1), np.array([2 * squared_error(self.gram, weights) ** 0.5 + 1e6 * self.floor])
        found, _ = quantiles(
            count_below, self.survey.rows, [0.5], bounds, lambda m, doubt: doubt <= 1e-6 * m + self.floor, cuts=128
        )
        return float(found[0, 0])

    def _validate(self, folds: int, start: Floats) -> Validation:
        """From weak penalties to strong, and no further than is useful: residuals far beyond δ act as MAE's."""
        size = self.survey.target_size
        steepness = 1 / size if self.job.loss == "mae" else min(0.5, self.delta / size)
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
