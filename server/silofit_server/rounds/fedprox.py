"""FedProx (Li et al. 2020): FedAvg on F_k(w) + (μ/2)·‖w − w_t‖². A site that runs out of time sends what it has."""

from typing import Any

from flwr.app import ConfigRecord

from silofit_server.rounds.fedavg import FedAvg

MU_STEP = 0.1
FALLS_BEFORE_LOWERING = 5
SHARE_OF_TIMEOUT = 0.7  # the rest is for the answer's way back


class FedProx(FedAvg):
    def local_config(self, server_round: int, picked: list[str]) -> ConfigRecord:
        """The proximal term: each step at a site adds μ·(w − w_t) to its gradient, in training/numpy_backend.py."""
        if self.analysis.mu == "adaptive":
            self._adapt_mu()
        config = super().local_config(server_round, picked)
        config["proximal-mu"] = self.mu
        config["time-budget"] = SHARE_OF_TIMEOUT * self.analysis.round_timeout
        return config

    @property
    def mu(self) -> float:
        """The proximal term is in the target's unit squared. MAE is not, so there μ is divided by the target's sd."""
        return self.state.mu / self.steps.unit

    def remarks(self) -> dict[str, Any]:
        return {"mu": self.state.mu}

    def _adapt_mu(self) -> None:
        """Raise μ when the pooled loss has risen, and lower it when that has fallen for some rounds."""
        state = self.state
        loss = self.sites.objective(self.sites.evaluate_for_a_round())
        before, state.last_loss = state.last_loss, loss
        if before is None:
            return
        state.falls = state.falls + 1 if loss < before else 0
        if loss > before:
            state.mu = round(state.mu + MU_STEP, 6)
        elif state.falls == FALLS_BEFORE_LOWERING:
            state.mu = max(round(state.mu - MU_STEP, 6), 0.0)
            state.falls = 0
