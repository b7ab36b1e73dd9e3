"""FedProx (Li et al. 2020): FedAvg on F_k(w) + (μ/2)·‖w − w_t‖². A site that runs out of time sends what it has."""

from silofit_common.arrays import Floats
from silofit_common.protocol.training import Train
from silofit_server.strategies.fedavg import FedAvg

MU_STEP = 0.1
FALLS_BEFORE_LOWERING = 5
SHARE_OF_TIMEOUT = 0.7  # the rest is for the answer's way back


class FedProx(FedAvg):
    keeps_partial_work = True

    def request(self, server_round: int, weights: Floats) -> Train:
        budget = SHARE_OF_TIMEOUT * self.job.round_timeout
        return (
            super()
            .request(server_round, weights)
            .but(mu=self.mu, budget=budget, stragglers=self.stragglers(server_round))
        )

    @property
    def mu(self) -> float:
        """The proximal term is in the target's unit squared. MAE is not, so there μ is divided by the target's sd."""
        return self.state.mu / self.unit

    def safe_step(self) -> float:
        return 1 / (1 / super().safe_step() + self.mu)

    @property
    def adapts(self) -> bool:
        return self.job.mu == "adaptive"

    def observe(self, loss: float) -> None:
        state = self.state
        if not self.adapts or state.last_loss is None:
            return
        state.falls = state.falls + 1 if loss < state.last_loss else 0
        if loss > state.last_loss:
            state.mu = round(state.mu + MU_STEP, 6)
        elif state.falls == FALLS_BEFORE_LOWERING:
            state.mu, state.falls = max(round(state.mu - MU_STEP, 6), 0.0), 0
