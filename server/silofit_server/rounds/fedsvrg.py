"""FedSVRG (Konečný et al. 2016): local steps along g_B(w) − g_B(w_t) + G, where G is the pooled gradient at w_t.

The pooled optimum is a fixed point at every site, so there is no drift. Whitening makes every direction converge alike.
"""

import numpy as np

from silofit_common.design.plan import Plan
from silofit_common.job import Job
from silofit_common.losses.loss import Loss
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.request import Request, symmetric
from silofit_common.protocol.training import Gram, Train
from silofit_server.federation.totals import Ask
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.session.checkpoint import Training


class FedSVRG(FedAvg):
    keeps_partial_work = True
    wants_gradient = True

    @property
    def reach(self) -> float:
        """The features are white, so one Newton step is all that a round needs."""
        return 1.0

    @classmethod
    def asks(cls, job: Job, loss: Loss, plan: Plan) -> list[Request]:
        return [*([] if job.l1 else [Gram(plan=plan)]), *super().asks(job, loss, plan)]

    def design(self, ask: Ask) -> tuple[Plan, Penalty]:
        plan = self.survey.standardised()
        penalty, first = self.survey.penalty(plan, self.job.l1, self.job.l2), plan.intercepts
        if self.job.l1 or not plan.terms:  # the lasso's zeros do not survive a rotation
            return plan, penalty
        gram = symmetric(ask(Gram(plan=plan))["gram"][0])[first:-1, first:-1] / self.survey.rows
        # Make covariance + ridge the identity, and then turn so that the ridge is still one strength for each weight.
        ridge = np.diag(penalty.l2[first:])
        values, vectors = np.linalg.eigh(gram + ridge)
        useful = values > 1e-12 * np.diag(gram).max()
        whitening = vectors[:, useful] / np.sqrt(values[useful])
        strengths, turn = np.linalg.eigh(whitening.T @ ridge @ whitening)
        rotation = np.eye(plan.width, first + len(strengths))
        rotation[first:, first:] = whitening @ turn
        l2 = np.concatenate([np.zeros(first), np.maximum(strengths, 0.0)])
        return plan.but(rotation=rotation), Penalty(np.zeros_like(l2), l2)

    def doubts(self) -> list[str]:
        return []

    def request(self, state: Training, this: Round) -> Train:
        return super().request(state, this).but(pooled_gradient=this.gradient, thresholds=())

    @property
    def is_noisy(self) -> bool:
        return not self.loss.smooth
