"""FedSVRG (Konečný et al. 2016): local steps along g_B(w) − g_B(w_t) + G, where G is the pooled gradient at w_t.

The pooled optimum is a fixed point at every site, so there is no drift. Whitening makes every direction converge alike.
"""

from silofit_common.design.plan import Plan
from silofit_common.maths.penalty import Penalty
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Train
from silofit_server.federation.totals import Ask
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.steps import whitened
from silofit_server.session.checkpoint import Training


class FedSVRG(FedAvg):
    keeps_partial_work = True
    wants_gradient = True
    can_be_paced = False

    def common_step(self, state: Training, this: Round) -> float:
        """The features are white, so one Newton step is all that a round needs."""
        return self.steps.common_step(state, this.number, shrinks=not self.loss.smooth, reach=1 / self.local_steps)

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        return [*([] if analysis.model.l1 else [Gram(plan=plan)]), *super().asks(analysis, plan)]

    def design(self, ask: Ask) -> tuple[Plan, Penalty]:
        return whitened(self.analysis, self.survey, ask)

    def doubts(self) -> list[str]:
        return []

    def request(self, state: Training, this: Round) -> Train:
        return super().request(state, this).but(pooled_gradient=this.gradient, thresholds=())
