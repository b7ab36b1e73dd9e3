"""SCAFFOLD (Karimireddy et al. 2020): local steps along g_B(w) − c_k + c, where c is the mean of the sites' c_k.

This is the paper's option I: c_k is the site's gradient at the weights where it last trained. The server keeps those
weights and the site works c_k out again, so a site keeps no state, and the server still sees only totals.
"""

from collections.abc import Sequence

import numpy as np
from flwr.app import ConfigRecord, Message

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Controls
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.strategy import updates_in


class Scaffold(FedAvg):
    has_controls = True

    def local_config(self, server_round: int, picked: list[str]) -> ConfigRecord:
        state = self.state
        config = super().local_config(server_round, picked)
        sites = self.sites.with_stand_ins(picked, server_round)
        config["controls"] = _controls(state.memory, state.coefficients.shape, sites).pack()
        self._point = np.append(state.coefficients, state.delta)
        return config

    def server_step(self, server_round: int, mean: Floats, replies: Sequence[Message]) -> Floats:
        state = self.state
        [change], [rows] = updates_in(replies, "control")
        state.memory["control"] = state.memory.get("control", 0.0) + change * rows / self.survey.rows
        assert self.sites.last_round
        state.memory |= {f"at {site}": self._point for site in self.sites.last_round.total.sites}
        rate = 1.0 if self.analysis.server_lr == "auto" else self.analysis.server_lr
        return state.coefficients + rate * (super().server_step(server_round, mean, replies) - state.coefficients)

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        *others, train = super().asks(analysis, plan)
        return [*others, train.but(controls=_controls({}, analysis.model.loss.shape_of(plan.width), []))]


def _controls(memory: dict[str, Floats], shape: tuple[int, ...], sites: list[str]) -> Controls:
    points = {site: memory[f"at {site}"].tobytes() for site in sites if f"at {site}" in memory}
    rows = {point: row for row, point in enumerate(dict.fromkeys(points.values()))}
    pooled = memory.get("control", np.zeros(shape))
    return Controls(
        pooled=pooled,
        points=np.frombuffer(b"".join(rows)).reshape(-1, pooled.size + 1),
        last={site: rows[points[site]] if site in points else None for site in sites},
    )
