"""What the solvers that iterate share: the choice of a penalty, and the search for a loss's scale."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import RunError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.likelihoods.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.results.sections import CrossValidation
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold, Measure
from silofit_server.session.fit import Fit
from silofit_server.solvers.cross_validation import cross_validate, penalty_path
from silofit_server.solvers.least_squares import LeastSquares

PATH_POINTS = 12


class Iterative(LeastSquares):
    # Set by `refine`
    plan: Plan
    gram: Floats
    loss: Loss

    @classmethod
    def asks(cls, model: ModelSpec, plan: Plan) -> list[Request]:
        fit = Fit.outline(plan, model.likelihood)
        fold = Fold(folds=model.folds, index=0) if model.folds else None
        held_out = [Measure(**fit.at_loss, fold=fold)] if fold else []
        return [*cls.first_requests(model, fit), *cls.step_requests(model, fit, fold), *held_out]

    @classmethod
    def first_requests(cls, model: ModelSpec, fit: Fit) -> list[Request]:
        return super().asks(model, fit.plan)

    @classmethod
    @abstractmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]: ...

    @abstractmethod
    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        """A function from a start and a penalty to the coefficients that fit these rows."""

    def solve_with_scale(self, start: Floats, penalty: Penalty) -> Floats:
        """Fit all the rows, and set the scale of `self.loss` from their residuals."""
        raise RunError(f"The scale of {self.loss.title} cannot be chosen from the data.")

    @property
    def rounding(self) -> float:
        """A change in the fitted values below this is rounding error."""
        return 1e-13 * (self.survey.target_size if self.loss.of_residual else 1.0)

    @property
    def steepness(self) -> float:
        """The size of the loss's gradient beside that of `self.gram`."""
        return self.loss.steepness(self.survey.target_size)

    def start(self, fit: Fit) -> Floats:
        """Least squares is no guide to a loss that does not depend on the residual alone."""
        return fit.coefficients if self.loss.of_residual else self.survey.null_coefficients(self.loss, self.plan)

    def finished(self, fit: Fit) -> Fit:
        """The fit, with what the search found besides the coefficients."""
        return replace(fit, likelihood=SumOfLosses(loss=self.loss))

    def refine(self, fit: Fit, gram: Floats) -> Fit:
        model = self.model
        self.plan = fit.plan
        self.gram = gram
        self.loss = model.loss.rescaled(self.survey.target_size) if model.finds_scale else model.loss
        coefficients = self.start(fit)
        validation = None
        if model.folds:
            if model.finds_scale:  # it is held fixed from here on, so that the losses along the path compare
                coefficients = self.solve_with_scale(coefficients, self._penalty(0.0, 1e-8))
            validation = self._validate(model.folds, coefficients)
        chosen = validation or model
        solve = self.solve_with_scale if model.finds_scale and not model.folds else self.solver(None, rough=False)
        coefficients = solve(coefficients, self._penalty(chosen.l1, chosen.l2))
        return self.finished(replace(fit, coefficients=coefficients, validation=validation))

    def measure(self, coefficients: Floats, fold: Fold | None = None) -> Measure:
        return Measure(plan=self.plan, coefficients=coefficients, loss=self.loss, fold=fold)

    def _penalty(self, l1: float, l2: float) -> Penalty:
        return self.survey.penalty(self.plan, l1, l2) if l1 or l2 else Penalty.none(self.plan.width)

    def _validate(self, folds: int, start: Floats) -> CrossValidation:
        """From weak penalties to strong, and no further than is useful: residuals far beyond δ act as MAE's."""
        penalty_of = partial(self.survey.penalty, self.plan)
        path = penalty_path(self.model, self.gram, penalty_of, PATH_POINTS, self.steepness)[::-1]

        def fold_losses(index: int) -> list[float]:
            solve = self.solver(Fold(folds=folds, index=index), rough=True)
            held_out = Fold(folds=folds, index=index, held_out=True)
            coefficients = start
            losses = []
            for strengths in path:
                coefficients = solve(coefficients, self._penalty(*strengths))
                losses.append(float(self.ask(self.measure(coefficients, held_out))["loss"]))
                if losses[-1] > 2 * min(losses):
                    break
            return losses

        return cross_validate(folds, path, fold_losses, self.survey.rows)
