"""SCAFFOLD (Karimireddy et al. 2020): local steps along g_B(w) − c_k + c, where c is the mean of the sites' c_k.

This is the paper's option I: c_k is the site's gradient at the weights where it last trained. The server keeps those
weights and the site works c_k out again, so a site keeps no state, and the server still sees only totals.
"""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Controls, Train
from silofit_server.federation.totals import Total
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.session.checkpoint import Training


class Scaffold(FedAvg):
    has_controls = True

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        *others, train = super().asks(analysis, plan)
        return [*others, train.but(controls=_controls({}, plan.width))]

    def request(self, state: Training, this: Round) -> Train:
        return super().request(state, this).but(controls=_controls(state.memory, state.plan.width))

    def step(self, state: Training, this: Round, total: Total) -> Floats:
        state.memory["control"] = state.memory.get("control", 0.0) + total["control"] / self.survey.rows
        state.memory |= dict.fromkeys(
            (f"at {site}" for site in total.sites), np.append(state.coefficients, state.delta)
        )
        rate = 1.0 if self.analysis.server_lr == "auto" else self.analysis.server_lr
        return state.coefficients + rate * (super().step(state, this, total) - state.coefficients)


def _controls(memory: dict[str, Floats], width: int) -> Controls:
    points = {name.removeprefix("at "): point.tobytes() for name, point in memory.items() if name != "control"}
    rows = {point: row for row, point in enumerate(dict.fromkeys(points.values()))}
    return Controls(
        pooled=memory.get("control", np.zeros(width)),
        points=np.frombuffer(b"".join(rows)).reshape(-1, width + 1),
        last={site: rows[point] for site, point in points.items()},
    )
