"""A regression by rounds of training."""

from silofit_common.results.model import ModelFile
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.evaluation import Gradient, Information
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request, Sums
from silofit_server.analyses.regression import Regression
from silofit_server.analyses.shortfall import distance_from_optimum
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.loop import train_by_rounds
from silofit_server.rounds.own import LocalWork, train_by_own_strategy
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session
from silofit_server.survey.survey import Survey

WIDEST_JUDGED = 1400  # a wider Gram matrix would not fit in the evaluation's message
APPROXIMATE = "these coefficients are approximate. --strategy exact gives the pooled ones, with standard errors"


class TrainByRounds(Regression[RegressionByRounds]):
    def fit_requests(self, outline: Fit) -> list[Request]:
        return ALGORITHMS[self.analysis.strategy].asks(self.analysis, outline.plan)

    def fit(self, session: Session, survey: Survey) -> Fit:
        return train_by_rounds(ALGORITHMS[self.analysis.strategy](self.analysis, survey), session)

    def closing_requests(self, fit: Fit) -> list[Request]:
        """They show how far the rounds have come."""
        if not fit.loss.smooth or fit.plan.width > WIDEST_JUDGED:
            return []
        curvature = Information(**fit.at_likelihood) if fit.loss.family else Gram(plan=fit.plan)
        return [Gradient(**fit.at_loss), curvature]

    def conclude(self, session: Session, survey: Survey, fit: Fit, model: ModelFile, sums: Sums) -> None:
        model.no_inference_reason = APPROXIMATE
        model.optimum_distance = distance_from_optimum(survey, fit, sums)


class TrainByOwnStrategy(TrainByRounds):
    def fit_requests(self, outline: Fit) -> list[Request]:
        return LocalWork.asks(self.analysis, outline.plan)

    def fit(self, session: Session, survey: Survey) -> Fit:
        return train_by_own_strategy(session, self.analysis, survey)
