"""A likelihood by Newton's method. For a generalised linear model, that is iteratively reweighted least squares."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import RunError
from silofit_common.maths.newton import MOST_HALVINGS, Expansion, Minimum, Newton
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import symmetric
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.evaluation import Information
from silofit_common.statistics.fitting import Expand, FirstGuess
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold
from silofit_server.federation.totals import Total
from silofit_server.session.fit import Fit
from silofit_server.solvers.iterative import Iterative


class MaximumLikelihood(Iterative):
    _minimum: Minimum  # of the last search

    @classmethod
    def first_requests(cls, model: ModelSpec, fit: Fit) -> list[Request]:
        return [FirstGuess(**fit.at_loss, mean=0.5)]

    @classmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]:
        return [Expand(**fit.at_likelihood, fold=fold)]

    @classmethod
    def curvature_requests(cls, fit: Fit) -> list[Request]:
        return [Information(**fit.at_likelihood)]

    @property
    def _usual_curvature(self) -> float:
        return self.model.loss.usual_curvature(self.survey.outcome_mean, 1.0) or 1.0

    @property
    def steepness(self) -> float:
        return self._usual_curvature / 2

    def grams(self, plan: Plan) -> tuple[Floats, Floats]:
        """A family's first step is least squares too, on its working response."""
        zeros = np.zeros(plan.width)
        total = self.ask(FirstGuess(plan=plan, coefficients=zeros, loss=self.model.loss, mean=self.survey.outcome_mean))
        pull = -total["gradient"]
        gram = np.block([[symmetric(total["hessian"]), pull[:, None]], [pull, 0.0]])
        return gram[None] / self._usual_curvature, total["rows"][None]

    def start(self, fit: Fit) -> Floats:
        return fit.coefficients

    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        likelihood = self.model.likelihood
        extra = likelihood.start()

        were_outside: list[bool] = []

        def expand(parameters: Floats) -> Expansion | None:
            total = self.ask(Expand(plan=self.plan, likelihood=likelihood, parameters=parameters, fold=fold))
            were_outside.append(bool(total["outside"]))
            return None if total["outside"] else mean_expansion(total)

        def solve(start: Floats, penalty: Penalty) -> Floats:
            newton = Newton(
                expand=expand,
                penalty=penalty.extended(len(extra)) if penalty.active else None,
                unit=self.survey.eta_size(self.loss),
                tolerance=1e-4 if rough else Newton.tolerance,
                exact_hessian=self.loss.convex,
                convex=likelihood.convex,
                log_likelihood=self.loss.known_dispersion,
                may_be_unbounded=True,
            )
            null = self.survey.null_coefficients(self.loss, self.plan)
            found = newton.minimise(np.append(start, extra), np.append(null, extra))
            if found is None and any(were_outside[-MOST_HALVINGS:]):
                raise RunError(f"The {self.loss.title} has no solution: {self.loss.at_the_edge}. No model was saved.")
            if found is None:
                raise RunError(
                    f"The {self.loss.title} did not converge. No model was saved. Try another --link, or fewer terms."
                )
            self._minimum = found
            return likelihood.split(found.point)[0]

        return solve

    def finished(self, fit: Fit) -> Fit:
        split = fit.likelihood.split
        fit = replace(fit, extra=split(self._minimum.point)[1])
        if (unbounded := self._minimum.unbounded) is None:
            return fit
        of_coefficients, of_extra = np.split(np.eye(len(self._minimum.point)), [self.plan.width])
        runs_off = unbounded.runs_off(self.plan.to_data_units() @ of_coefficients)
        separated = [name for name, found in zip(self.plan.coefficient_names, runs_off, strict=True) if found]
        return replace(fit, separated=separated, extra_is_unbounded=bool(unbounded.runs_off(of_extra).any()))


def mean_expansion(total: Total) -> Expansion:
    rows = float(total["rows"])
    return Expansion(float(total["loss"]) / rows, total["gradient"] / rows, symmetric(total["hessian"]) / rows, rows)
