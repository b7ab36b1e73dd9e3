"""FedAvg with an optimiser at the server, which takes the sites' mean update Δ for its gradient."""

from collections.abc import Sequence

import numpy as np
from flwr.app import Message

from silofit_common.arrays import Floats
from silofit_server.rounds.fedavg import FedAvg

AUTO_MOMENTUM = 0.5
SECOND_MOMENTUM = 0.99
TAU = 1e-3  # the paper's, for a given η
AUTO_RATE, AUTO_TAU = 0.3, 0.1  # in sds of the target, which is the unit of the coefficients


class FedAvgM(FedAvg):
    """Hsu et al. 2019: v ← β·v + Δ and w ← w + η·v. Under auto, η = 1 − β, so that v's steady gain is 1."""

    def server_step(self, server_round: int, mean: Floats, replies: Sequence[Message]) -> Floats:
        state = self.state
        momentum = AUTO_MOMENTUM if self.analysis.momentum == "auto" else self.analysis.momentum
        rate = 1 - momentum if self.analysis.server_lr == "auto" else self.analysis.server_lr
        update = super().server_step(server_round, mean, replies) - state.coefficients
        state.memory["velocity"] = momentum * state.memory.get("velocity", 0.0) + update
        return state.coefficients + rate * state.memory["velocity"]


class FedAdam(FedAvg):
    """Reddi et al. 2021: m ← β·m + (1 − β)·Δ, v ← β₂·v + (1 − β₂)·Δ² and w ← w + η·m / (√v + τ)."""

    def second_moment(self, last: Floats, squares: Floats) -> Floats:
        return SECOND_MOMENTUM * last + (1 - SECOND_MOMENTUM) * squares

    def server_step(self, server_round: int, mean: Floats, replies: Sequence[Message]) -> Floats:
        state = self.state
        analysis = self.analysis
        memory = state.memory
        size = self.survey.eta_size(self.loss)
        momentum = AUTO_MOMENTUM if analysis.momentum == "auto" else analysis.momentum
        rate, tau = (AUTO_RATE * size, AUTO_TAU * size) if analysis.server_lr == "auto" else (analysis.server_lr, TAU)
        update = super().server_step(server_round, mean, replies) - state.coefficients
        memory["first"] = momentum * memory.get("first", 0.0) + (1 - momentum) * update
        memory["second"] = self.second_moment(memory.get("second", np.full_like(update, tau**2)), update**2)
        return np.asarray(state.coefficients + rate * memory["first"] / (np.sqrt(memory["second"]) + tau))


class FedYogi(FedAdam):
    """Reddi et al. 2021: FedAdam with v ← v − (1 − β₂)·Δ²·sign(v − Δ²), which forgets more slowly."""

    def second_moment(self, last: Floats, squares: Floats) -> Floats:
        return np.asarray(last - (1 - SECOND_MOMENTUM) * squares * np.sign(last - squares))
