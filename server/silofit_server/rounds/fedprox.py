"""FedProx (Li et al. 2020): FedAvg on F_k(w) + (μ/2)·‖w − w_t‖². A site that runs out of time sends what it has."""

from typing import Any

from silofit_common.statistics.training import Train
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.session.checkpoint import Training

MU_STEP = 0.1
FALLS_BEFORE_LOWERING = 5
SHARE_OF_TIMEOUT = 0.7  # the rest is for the answer's way back


class FedProx(FedAvg):
    keeps_partial_work = True

    def request(self, state: Training, this: Round) -> Train:
        return (
            super().request(state, this).but(mu=self.mu(state), budget=SHARE_OF_TIMEOUT * self.analysis.round_timeout)
        )

    def mu(self, state: Training) -> float:
        """The proximal term is in the target's unit squared. MAE is not, so there μ is divided by the target's sd."""
        return state.mu / self.steps.unit

    def remarks(self, state: Training) -> dict[str, Any]:
        return {"mu": state.mu}

    @property
    def adapts(self) -> bool:
        return self.analysis.mu == "adaptive"

    def observe(self, state: Training, loss: float) -> None:
        if not self.adapts or state.last_loss is None:
            return
        state.falls = state.falls + 1 if loss < state.last_loss else 0
        if loss > state.last_loss:
            state.mu = round(state.mu + MU_STEP, 6)
        elif state.falls == FALLS_BEFORE_LOWERING:
            state.mu = max(round(state.mu - MU_STEP, 6), 0.0)
            state.falls = 0
