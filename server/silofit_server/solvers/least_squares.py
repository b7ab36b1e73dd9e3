"""Least squares from Gram matrices, and cross-validation along a path of penalties. Other solvers build on both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import InputError
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.maths.triangles import symmetric
from silofit_common.maths.whitening import find_basis
from silofit_common.names import counted
from silofit_common.results.sections import CrossValidation
from silofit_common.spec.analyses import ModelSpec
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import NARROW_FROM
from silofit_server.federation.totals import Ask
from silofit_server.session.fit import Fit
from silofit_server.survey.survey import Survey

PenaltyOf = Callable[[float, float], Penalty]


@dataclass
class LeastSquares:
    model: ModelSpec
    ask: Ask
    survey: Survey

    @classmethod
    def asks(cls, model: ModelSpec, plan: Plan) -> list[Request]:
        """Return one request of each kind that `fit` makes."""
        return [Gram(plan=plan, folds=cls._folds_of_gram(model))]

    @classmethod
    def curvature_requests(cls, fit: Fit) -> list[Request]:
        """Return what standard errors need besides, where the Gram matrix cannot stand for the curvature at the fit."""
        return []

    @staticmethod
    def _folds_of_gram(model: ModelSpec) -> int:
        return model.folds if model.folds and model.loss.quadratic else 1

    def grams(self, plan: Plan) -> tuple[Floats, Floats]:
        """Return [Z y]'[Z y] for each fold, and each fold's rows."""
        narrow = plan.width > NARROW_FROM and plan.rotation is None and 1e-4 < self.survey.target_size < 1e7
        total = self.ask(Gram(plan=plan, folds=self._folds_of_gram(self.model), narrow=narrow))
        return np.array([symmetric(each) for each in total["gram"]]), total["rows"]

    def refine(self, fit: Fit, gram: Floats) -> Fit:
        """Go on from the first fit to the model's own. `gram` is the first's, over the row count."""
        return fit

    def fit(self) -> Fit:
        plan = self.survey.standardised()
        check_enough_rows(self.model, plan, self.survey.rows)
        return self.refine(*self.first_fit(plan))

    def first_fit(self, plan: Plan) -> tuple[Fit, Floats]:
        """Return the fit from which `refine` goes on, and its Gram matrix over the row count."""
        model = self.model
        survey = self.survey
        rows = survey.rows
        grams, counts = self.grams(plan)
        basis = chosen = None
        if model.penalised:
            gram = grams.sum(axis=0) / rows
            coefficients, chosen = penalised_least_squares(model, survey, plan, grams, counts)
        else:
            basis = find_basis(
                grams[0] / rows,
                column_sizes(survey, plan),
                lambda rotation: self.grams(plan.but(rotation=rotation))[0][0] / rows,
            )
            plan = plan.but(rotation=basis.rotation)
            gram = basis.gram
            coefficients = basis.least_squares()
        spread = squared_error(gram, coefficients) ** 0.5 if model.loss.of_residual else survey.target_sd
        return replace(self.fit_at(plan, coefficients), spread=spread, basis=basis, cross_validation=chosen), gram

    def fit_at(self, plan: Plan, coefficients: Floats) -> Fit:
        start = Fit.outline(plan, self.model.likelihood)
        participation = dict.fromkeys(self.survey.sites, 1)
        return replace(start, coefficients=coefficients, rows=self.survey.rows, participation=participation)


def check_enough_rows(model: ModelSpec, plan: Plan, rows: int) -> None:
    if plan.width > rows and not model.penalised:
        raise InputError(
            f"There are more terms ({plan.width}) than rows ({rows}), so no single fit is best. Add a penalty with "
            "--l2, --l1 or --cv, or use fewer --features."
        )
    if model.folds and (rows < 2 * model.folds or not plan.terms):
        raise InputError(
            f"--cv {model.folds} needs a feature and {2 * model.folds} rows. There are {counted(rows, 'row')}."
        )


def column_sizes(survey: Survey, plan: Plan) -> Floats:
    return np.concatenate([np.ones(plan.intercepts), np.hypot(survey.sd, plan.fill) / plan.scale])


def penalised_least_squares(
    model: ModelSpec, survey: Survey, plan: Plan, grams: Floats, counts: Floats
) -> tuple[Floats, CrossValidation | None]:
    penalty_of = partial(survey.penalty, plan)
    tried = _cross_validate_grams(model, grams, counts, penalty_of) if len(grams) > 1 else None
    chosen = tried or model
    return least_squares(grams.sum(axis=0) / counts.sum(), penalty_of(chosen.l1, chosen.l2)), tried


def penalty_path(
    model: ModelSpec, gram: Floats, penalty_of: PenaltyOf, points: int, steepness: float = 1.0
) -> list[tuple[float, float]]:
    """Return (l1, l2) from strong to weak, in the job's own ratio, or the lasso's if it gives neither.

    `steepness` is the size of the loss's derivative beside that of MSE.
    """
    l1, l2 = (model.l1, model.l2) if model.l1 or model.l2 else (1.0, 0.0)
    factors = penalty_of(1.0, 1.0).l1
    slopes = factors > 0
    if l1:  # start where every slope is zero
        strongest = float((2 * np.abs(gram[:-1, -1][slopes]) / factors[slopes]).max(initial=0.0)) / l1 or 1.0
    else:
        strongest = 1e2 / l2 / float(np.exp(2 * np.log(factors[slopes]).mean()))
    multiples = strongest * steepness * np.logspace(0, -4 if l1 else -7, points)
    return [(float(l1 * each), float(l2 * each)) for each in multiples]


def cross_validate(
    folds: int, path: Sequence[tuple[float, float]], fold_losses: Callable[[int], Sequence[float]], rows: int
) -> CrossValidation:
    """Choose the penalty. `fold_losses` gives a fold's total loss at each point of the path, as far as it goes."""
    losses = np.sum(list(zip(*map(fold_losses, range(folds)), strict=False)), axis=1) / rows
    l1, l2 = path[int(losses.argmin())]
    return CrossValidation(
        folds=folds, l1=l1, l2=l2, path=[(*point, loss) for point, loss in zip(path, losses.tolist(), strict=False)]
    )


def least_squares(gram: Floats, penalty: Penalty, start: Floats | None = None) -> Floats:
    """Solve penalised least squares, from [Z y]'[Z y] over the row count."""
    return solve_quadratic(
        2 * gram[:-1, :-1], 2 * gram[:-1, -1], penalty, np.zeros(len(gram) - 1) if start is None else start
    )


def squared_error(gram: Floats, coefficients: Floats) -> float:
    extended = np.append(coefficients, -1.0)
    return max(float(extended @ gram @ extended), 0.0)


def _cross_validate_grams(model: ModelSpec, grams: Floats, counts: Floats, penalty_of: PenaltyOf) -> CrossValidation:
    """Choose the penalty from one Gram matrix for each fold, with no further exchange."""
    whole = grams.sum(axis=0)
    rows = int(counts.sum())
    path = penalty_path(model, whole / rows, penalty_of, points=60)

    def fold_losses(fold: int) -> list[float]:
        rest = (whole - grams[fold]) / max(rows - counts[fold], 1)
        coefficients = None
        losses = []
        for point in path:
            coefficients = least_squares(rest, penalty_of(*point), coefficients)
            losses.append(squared_error(grams[fold], coefficients))
        return losses

    return cross_validate(len(grams), path, fold_losses, rows)
