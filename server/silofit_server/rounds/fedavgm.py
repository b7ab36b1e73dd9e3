"""FedAvgM (Hsu et al. 2019): with Δ the sites' mean update, v ← β·v + Δ and w ← w + η·v."""

from silofit_common.arrays import Floats
from silofit_server.federation.totals import Total
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.session.checkpoint import Training

AUTO_MOMENTUM = 0.5


class FedAvgM(FedAvg):
    def step(self, state: Training, this: Round, total: Total) -> Floats:
        momentum = AUTO_MOMENTUM if self.analysis.momentum == "auto" else self.analysis.momentum
        rate = (
            1 - momentum if self.analysis.server_lr == "auto" else self.analysis.server_lr
        )  # then v's steady gain is 1
        update = super().step(state, this, total) - state.coefficients
        state.memory["velocity"] = momentum * state.memory.get("velocity", 0.0) + update
        return state.coefficients + rate * state.memory["velocity"]
