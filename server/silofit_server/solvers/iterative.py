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
from silofit_common.statistics.evaluation import UnseenLoss
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Fold, Measure
from silofit_server.session.fit import Fit
from silofit_server.solvers.least_squares import LeastSquares, cross_validate, penalty_path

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
        held_out = [cls.fold_request(fit, fold.but(held_out=True))] if fold else []
        return [*cls.first_requests(model, fit), *cls.step_requests(model, fit, fold), *held_out]

    @classmethod
    def first_requests(cls, model: ModelSpec, fit: Fit) -> list[Request]:
        return super().asks(model, fit.plan)

    @classmethod
    @abstractmethod
    def step_requests(cls, model: ModelSpec, fit: Fit, fold: Fold | None) -> list[Request]: ...

    @classmethod
    def fold_request(cls, fit: Fit, fold: Fold) -> Request:
        """Return the request for the loss of a fold that the fit has not seen."""
        if fit.likelihood.needs_exact_fit:
            return UnseenLoss(**fit.at_likelihood, fold=fold)
        return Measure(**fit.at_loss, fold=fold)

    @abstractmethod
    def solver(self, fold: Fold | None, rough: bool) -> Callable[[Floats, Penalty], Floats]:
        """Return a function from a start and a penalty to the parameters that fit these rows."""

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
        """Return the parameters to search from. Least squares is a guide only to a loss of the residual."""
        return fit.coefficients if self.loss.of_residual else self.survey.null_coefficients(self.loss, self.plan)

    def at(self, fit: Fit, parameters: Floats) -> Fit:
        """Return the fit with these parameters, and with the loss at its present scale."""
        coefficients, extra = fit.likelihood.split(parameters)
        likelihood = fit.likelihood if fit.likelihood.needs_exact_fit else SumOfLosses(loss=self.loss)
        return replace(fit, coefficients=coefficients, extra=extra, likelihood=likelihood)

    def finished(self, fit: Fit) -> Fit:
        """Return the fit with what the search found besides the parameters."""
        return fit

    def refine(self, fit: Fit, gram: Floats) -> Fit:
        model = self.model
        self.plan = fit.plan
        self.gram = gram
        self.loss = model.loss.rescaled(self.survey.target_size) if model.finds_scale else model.loss
        parameters = self.start(fit)
        if model.folds:
            if model.finds_scale:  # it is held fixed from here on, so that the losses along the path compare
                parameters = self.solve_with_scale(parameters, self._penalty(0.0, 1e-8))
            fit = replace(fit, cross_validation=self._cross_validate(model.folds, self.at(fit, parameters)))
        chosen = fit.cross_validation or model
        solve = self.solve_with_scale if model.finds_scale and not model.folds else self.solver(None, rough=False)
        return self.finished(self.at(fit, solve(parameters, self._penalty(chosen.l1, chosen.l2))))

    def measure(self, coefficients: Floats, fold: Fold | None = None) -> Measure:
        return Measure(plan=self.plan, coefficients=coefficients, loss=self.loss, fold=fold)

    def _penalty(self, l1: float, l2: float) -> Penalty:
        penalty = self.survey.penalty(self.plan, l1, l2) if l1 or l2 else Penalty.none(self.plan.width)
        return penalty.extended(len(self.model.likelihood.extra))

    def _cross_validate(self, folds: int, start: Fit) -> CrossValidation:
        """Try the penalties from weak to strong."""
        penalty_of = partial(self.survey.penalty, self.plan)
        path = penalty_path(self.model, self.gram, penalty_of, PATH_POINTS, self.steepness)[::-1]

        def fold_losses(index: int) -> list[float]:
            fold = Fold(folds=folds, index=index)
            solve = self.solver(fold, rough=True)
            parameters = start.parameters
            losses = []
            for strengths in path:
                parameters = solve(parameters, self._penalty(*strengths))
                losses.append(self._unseen_loss(self.at(start, parameters), fold))
                # A loss of one row is never negative, and one that has doubled is of no use. Nor is it quick to find,
                # since residuals far beyond δ act as MAE's.
                if not start.likelihood.needs_exact_fit and losses[-1] > 2 * min(losses):
                    break
            return losses

        return cross_validate(folds, path, fold_losses, self.survey.rows)

    def _unseen_loss(self, fit: Fit, fold: Fold) -> float:
        sums = self.ask(self.fold_request(fit, fold.but(held_out=True))).sums
        if sums.get("outside"):
            raise RunError(
                "The fit to the other folds gives a row of one fold no chance at all, so --cv cannot judge it. Give "
                "the penalty with --l1 or --l2, and no --cv."
            )
        return float(sums["loss"])
