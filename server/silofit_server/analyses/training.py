"""A regression by rounds of training."""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.errors import RunError
from silofit_common.maths.penalty import Penalty, solve_quadratic
from silofit_common.maths.triangles import symmetric
from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.evaluation import Gradient, Information
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.regression import Regression
from silofit_server.rounds import BUILT_IN
from silofit_server.rounds.grid import SummingGrid
from silofit_server.rounds.loop import train_by_rounds
from silofit_server.rounds.own import LocalWork, train_by_own_strategy
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

WIDEST_JUDGED = 1400  # a wider Gram matrix would not fit in the evaluation's message
APPROXIMATE = "these coefficients are approximate. --strategy exact gives the pooled ones, with standard errors"


class TrainByRounds(Regression[RegressionByRounds]):
    def fit_requests(self, outline: Fit) -> list[Request]:
        return BUILT_IN[self.analysis.strategy].asks(self.analysis, outline.plan)

    def fit(self, session: Session, survey: Survey) -> Fit:
        return train_by_rounds(BUILT_IN[self.analysis.strategy](SummingGrid(session, self.analysis, survey)), session)

    def closing_requests(self, fit: Fit) -> list[Request]:
        """Return the requests that show how far the rounds have come."""
        if not fit.loss.smooth or fit.plan.width > WIDEST_JUDGED:
            return []
        curvature = Information(**fit.at_likelihood) if fit.loss.family else Gram(plan=fit.plan)
        return [Gradient(**fit.at_loss), curvature]

    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        model.no_inference_reason = APPROXIMATE
        model.optimum_distance = _distance_from_optimum(survey, fit, sums)


class TrainByOwnStrategy(TrainByRounds):
    def fit_requests(self, outline: Fit) -> list[Request]:
        return LocalWork.asks(self.analysis, outline.plan)

    def fit(self, session: Session, survey: Survey) -> Fit:
        return train_by_own_strategy(session, self.analysis, survey)


def _standard_slopes(plan: Plan, coefficients: Floats, sd: Floats) -> Floats:
    """Return each slope times its term's sd."""
    return plan.unrotated(coefficients)[..., plan.intercepts :] / plan.scale * sd


def _distance_from_optimum(survey: Survey, fit: Fit, sums: Sums) -> float | None:
    """Return the length of a Newton step as a share of the slopes'. For squared error it ends at the optimum."""
    if (
        fit.penalty is None
        or "gradient" not in sums
        or sums["gradient_rows"] != survey.rows
        or not sums["total_curvature"]
    ):
        return None
    if "information" in sums:
        hessian = symmetric(sums["information"]) / survey.rows
    elif fit.hessian is not None and fit.loss.curvature_varies:
        hessian = symmetric(fit.hessian)
    else:
        hessian = symmetric(sums["gram"][0])[:-1, :-1] / survey.rows * (sums["total_curvature"] / survey.rows)
    return distance_of(survey, fit, hessian, sums["gradient"] / survey.rows, fit.penalty)


def distance_of(survey: Survey, fit: Fit, hessian: Floats, gradient: Floats, penalty: Penalty) -> float | None:
    """Return that length, given the derivatives of the mean loss."""
    hessian = hessian + np.diag(1e-10 * np.diag(hessian))  # along a dependence among the terms, the weights stay
    start = fit.coefficients.ravel()
    try:
        best = solve_quadratic(hessian, hessian @ start - gradient, penalty, start).reshape(fit.coefficients.shape)
    except RunError:
        return None
    ours, theirs = (_standard_slopes(fit.plan, each, survey.sd) for each in (fit.coefficients, best))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) if theirs.any() else None
