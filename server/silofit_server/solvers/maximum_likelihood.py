"""Any likelihood by Newton's method. For a family, that is iteratively reweighted least squares."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from silofit_common.arrays import Flags, Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError, RunError
from silofit_common.likelihoods.likelihood import with_identity
from silofit_common.maths.newton import MOST_HALVINGS, Expansion, Newton, Unbounded
from silofit_common.maths.penalty import Penalty
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import find_basis
from silofit_common.names import listing
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.evaluation import Information
from silofit_common.statistics.fitting import Expand, FirstGuess
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold
from silofit_server.federation.totals import Total
from silofit_server.session.fit import Fit
from silofit_server.solvers.iterative import Iterative

FLAT = 1e-11  # a term's curvature below this is rounding


class MaximumLikelihood(Iterative):
    """The search. Its two subclasses differ only in where it starts."""

    first_step = math.inf  # the longest that it may be
    _free: Flags  # the parameters that are searched for. The others stay where they start
    _unbounded: Unbounded | None  # as the last search found
    _last_rough: Floats | None = None  # the last point that was asked about, if its Hessian was rough

    @classmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]:
        return [Expand(**fit.at_likelihood, fold=fold)]

    @property
    def usual_curvature(self) -> float:
        return self.model.loss.usual_curvature(self.survey.outcome_mean, 1.0) or 1.0

    @property
    def steepness(self) -> float:
        return self.usual_curvature / 2

    def null_parameters(self, plan: Plan) -> Floats:
        return np.append(self.survey.null_coefficients(self.model.loss, plan), self.model.likelihood.start())

    def expansion(self, parameters: Floats, fold: Fold | None) -> Expansion | None:
        """Return the pooled mean's expansion, or None where the model cannot be."""
        step = None if self._last_rough is None else parameters - self._last_rough
        request = Expand(plan=self.plan, likelihood=self.model.likelihood, parameters=parameters, fold=fold)
        total = self.ask(request.but(last_step=step))
        self._last_rough = parameters if total.is_rough else None
        return None if total["outside"] else mean_expansion(total)

    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        free = self._free
        null = self.null_parameters(self.plan)
        were_outside: list[bool] = []

        def whole(point: Floats) -> Floats:
            parameters = null.copy()
            parameters[free] = point
            return parameters

        def expand(point: Floats) -> Expansion | None:
            found = self.expansion(whole(point), fold)
            were_outside.append(found is None)
            return found if found is None or free.all() else found.only(free)

        def solve(start: Floats, penalty: Penalty) -> Floats:
            newton = Newton(
                expand=expand,
                penalty=penalty.only(free) if penalty.active else None,
                unit=self.survey.eta_size(self.loss),
                tolerance=1e-4 if rough else Newton.tolerance,
                exact_hessian=self.loss.convex,
                convex=self.model.likelihood.convex,
                log_likelihood=self.loss.known_dispersion,
                may_be_unbounded=True,
                first_step=self.first_step,
            )
            found = newton.minimise(start[free], null[free])
            if found is None:
                raise self.failure(any(were_outside[-MOST_HALVINGS:]))
            self._unbounded = found.unbounded
            return whole(found.point)

        return solve

    def failure(self, at_the_edge: bool) -> RunError:
        return RunError(f"The fit of {self.model.loss.title} did not converge. No model was saved. Try fewer terms.")

    def finished(self, fit: Fit) -> Fit:
        if (unbounded := self._unbounded) is None:
            return fit
        of_coefficients, of_extra = np.split(np.eye(len(self._free))[:, self._free], [self.plan.width])
        runs_off = unbounded.runs_off(self.plan.to_data_units() @ of_coefficients)
        separated = [name for name, found in zip(self.plan.coefficient_names, runs_off, strict=True) if found]
        return replace(fit, separated=separated, extra_is_unbounded=bool(unbounded.runs_off(of_extra).any()))


class FromAGuess(MaximumLikelihood):
    """For a family. Its first step is least squares on a working response, as in R's glm."""

    @classmethod
    def first_requests(cls, model: ModelSpec, fit: Fit) -> list[Request]:
        return [FirstGuess(**fit.at_loss, mean=0.5)]

    @classmethod
    def curvature_requests(cls, fit: Fit) -> list[Request]:
        return [Information(**fit.at_likelihood)]

    def grams(self, plan: Plan) -> tuple[Floats, Floats]:
        zeros = np.zeros(plan.width)
        total = self.ask(FirstGuess(plan=plan, coefficients=zeros, loss=self.model.loss, mean=self.survey.outcome_mean))
        gram = _as_a_gram(symmetric(total["hessian"]), total["gradient"])
        return gram[None] / self.usual_curvature, total["rows"][None]

    def start(self, fit: Fit) -> Floats:
        self._free = np.ones(len(fit.parameters), bool)  # its plan's rotation has left out any aliased term
        return fit.parameters

    def failure(self, at_the_edge: bool) -> RunError:
        loss = self.loss
        if at_the_edge:
            return RunError(f"The {loss.title} has no solution: {loss.at_the_edge}. No model was saved.")
        return RunError(f"The {loss.title} did not converge. No model was saved. Try another --link, or fewer terms.")


class FromTheNullModel(MaximumLikelihood):
    """For any other likelihood. Its Hessian at the start shows which terms it can tell apart."""

    first_step = 0.7  # one that overshoots puts all the weight on a few people, and the guards refuse to answer there
    _first: Expansion | None = None

    @classmethod
    def first_requests(cls, model: ModelSpec, fit: Fit) -> list[Request]:
        return []

    def first_fit(self, plan: Plan) -> tuple[Fit, Floats]:
        self.plan = plan
        null = self.null_parameters(plan)
        self._first = self.expansion(null, None)
        if self._first is None:
            raise self.failure(at_the_edge=True)
        width = plan.width
        curvature = self._first.hessian[:width, :width]
        is_flat = np.diag(curvature) < FLAT
        flat = [name for name, found in zip(plan.coefficient_names, is_flat, strict=True) if found]
        if is_flat.all():
            raise InputError(
                f"{listing(flat[1:])} is the same for all who are at risk together, and a Cox model compares people "
                "only within a site and a stratum. For a term that describes the sites, give --family flexible, with "
                "no strata()."
            )
        gram = _as_a_gram(curvature * np.outer(~is_flat, ~is_flat), self._first.gradient[:width] * ~is_flat)
        basis = None if self.model.penalised else find_basis(gram, np.sqrt(np.diag(gram)[:-1]), None, FLAT)
        extra = len(null) - width
        self._free = np.append(~(basis.aliased if basis else is_flat), np.ones(extra, bool))
        if basis and self.model.likelihood.has_baseline:  # its parameters get their errors with the coefficients
            basis = replace(basis, step=with_identity(basis.step, extra))
        return replace(self.fit_at(plan, null[:width]), basis=basis, flat=flat), gram / self.usual_curvature

    def start(self, fit: Fit) -> Floats:
        return fit.parameters

    def expansion(self, parameters: Floats, fold: Fold | None) -> Expansion | None:
        if self._first and fold is None and np.array_equal(parameters, self.null_parameters(self.plan)):
            return self._first
        return super().expansion(parameters, fold)


def _as_a_gram(hessian: Floats, gradient: Floats) -> Floats:
    """Return [Z y]'[Z y] of the least-squares problem that has this Hessian and gradient, but for y'y."""
    return np.block([[hessian, -gradient[:, None]], [-gradient, 0.0]])


def mean_expansion(total: Total) -> Expansion:
    rows = float(total["rows"])
    value, gradient, hessian = float(total["loss"]), total["gradient"], symmetric(total["hessian"])
    return Expansion(value / rows, gradient / rows, hessian / rows, rows, total.is_rough)
