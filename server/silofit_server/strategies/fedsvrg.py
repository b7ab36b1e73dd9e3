"""FedSVRG (Konečný et al. 2016): local steps along g_B(w) − g_B(w_t) + G, where G is the pooled gradient at w_t.

The pooled optimum is a fixed point at every site, so there is no drift. Whitening makes every direction converge alike.
"""

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.maths.losses import LOSSES
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.plan import Plan
from silofit_common.protocol.request import symmetric
from silofit_common.protocol.training import Gram, Train
from silofit_server.strategies.fedavg import FedAvg


class FedSVRG(FedAvg):
    keeps_partial_work = True
    wants_gradient = True

    @property
    def reach(self) -> float:
        """The features are white, so one Newton step is all that a round needs."""
        return 1.0

    def design(self) -> tuple[Plan, Penalty]:
        plan = self.survey.standardised()
        penalty, first = self.survey.penalty(plan, self.job.l1, self.job.l2), plan.intercepts
        if self.job.l1 or not plan.terms:  # the lasso's zeros do not survive a rotation
            return plan, penalty
        gram = symmetric(self.session.federation.ask(Gram(plan=plan))["gram"][0])[first:-1, first:-1] / self.survey.rows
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

    def request(self, server_round: int, weights: Floats) -> Train:
        gradient = self.measured["gradient"] / self.measured["rows"]
        request = super().request(server_round, weights)
        return request.but(pooled_gradient=gradient, thresholds=(), stragglers=self.stragglers(server_round))

    @property
    def is_noisy(self) -> bool:
        return not LOSSES[self.job.loss].smooth
