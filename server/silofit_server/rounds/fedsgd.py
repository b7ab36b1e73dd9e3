"""FedSGD: w ← w − η·Σ (n_k/n)·g_k, then the penalty's proximal step. With every site it is pooled gradient descent."""

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Measure
from silofit_server.federation.totals import Total
from silofit_server.rounds.algorithm import Algorithm, Round, outline_of_measure
from silofit_server.session.checkpoint import Training


class FedSGD(Algorithm):
    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        gradient = Measure(**outline_of_measure(analysis, plan), gradient=True)
        return [*super().asks(analysis, plan), gradient]

    def request(self, state: Training, this: Round) -> Measure:
        return Measure(**self.measured(state), gradient=True)

    def step(self, state: Training, this: Round, total: Total) -> Floats:
        size = self.steps.common_step(state, this.number, shrinks=self.is_noisy)
        move = (
            size * self.combined(total, "gradient")
            if self.analysis.has_resistant_aggregate
            else size * total["gradient"] / total["rows"]
        )
        return state.penalty.proximal(state.coefficients - move, size)

    @property
    def is_noisy(self) -> bool:
        """Whether only a shrinking step would let the coefficients settle."""
        some_sites = self.analysis.picked(len(self.survey.sites)) < len(self.survey.sites)
        return some_sites or not self.loss.smooth or self.analysis.has_resistant_aggregate
