"""FedSGD: w ← w − η·Σ (n_k/n)·g_k, then the penalty's proximal step. With every site it is pooled gradient descent."""

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.protocol.request import Request
from silofit_common.protocol.training import Measure
from silofit_server.federation.totals import Total
from silofit_server.rounds.algorithm import Algorithm, Round, outline_of_measure
from silofit_server.session.checkpoint import Training


class FedSGD(Algorithm):
    @classmethod
    def asks(cls, job: Job, loss: Loss, plan: Plan) -> list[Request]:
        gradient = Measure(**outline_of_measure(job, loss, plan), gradient=True)
        return [*super().asks(job, loss, plan), gradient]

    def request(self, state: Training, this: Round) -> Measure:
        return Measure(**self.measured(state), gradient=True)

    def step(self, state: Training, this: Round, total: Total) -> Floats:
        size = self.step_size(state, this)
        move = (
            size * self.combined(total, "gradient")
            if self.job.sees_updates
            else size * total["gradient"] / total["rows"]
        )
        return state.penalty.proximal(state.weights - move, size)

    @property
    def is_noisy(self) -> bool:
        return (
            self.job.picked(len(self.survey.sites)) < len(self.survey.sites)
            or not self.loss.smooth
            or self.job.sees_updates
        )
