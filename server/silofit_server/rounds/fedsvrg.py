"""FedSVRG (Konečný et al. 2016): local steps along g_B(w) − g_B(w_t) + G, where G is the pooled gradient at w_t.

The pooled optimum is a fixed point at every site, so there is no drift. Whitening makes every direction converge alike.
"""

from flwr.app import ConfigRecord

from silofit_common.design.plan import Plan
from silofit_common.maths.penalty import Penalty
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_server.rounds.asking import local_steps
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.fedprox import SHARE_OF_TIMEOUT
from silofit_server.rounds.steps import whitened


class FedSVRG(FedAvg):
    wants_gradient = True
    can_be_paced = False

    def local_config(self, server_round: int, picked: list[str]) -> ConfigRecord:
        total = self.sites.evaluate_for_a_round(gradient=True).total
        config = super().local_config(server_round, picked)
        config["pooled-gradient"] = (total["gradient"] / total["rows"]).tobytes()
        config["time-budget"] = SHARE_OF_TIMEOUT * self.analysis.round_timeout
        return config

    def common_step(self, server_round: int) -> float:
        """The features are white, so one Newton step is all that a round needs."""
        reach = 1 / local_steps(self.analysis, self.survey)
        return self.steps.common_step(self.state, server_round, shrinks=not self.loss.smooth, reach=reach)

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        return [*([] if analysis.model.l1 else [Gram(plan=plan)]), *super().asks(analysis, plan)]

    def design(self) -> tuple[Plan, Penalty]:
        return whitened(self.analysis, self.survey, self.sites.federation.ask)

    def doubts(self) -> list[str]:
        return []
