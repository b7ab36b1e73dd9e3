"""FedSGD: w ← w − η·Σ (n_k/n)·g_k, then the penalty's proximal step. With every site it is pooled gradient descent."""

from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from silofit_common.design.plan import Plan
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Measure
from silofit_server.rounds.asking import GRADIENT, outline_of_measure
from silofit_server.rounds.strategy import RoundStrategy, mean_metrics, updates_in


class FedSGD(RoundStrategy):
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        [self.state.coefficients] = arrays.to_numpy_ndarrays()
        return self.messages_to(self.sites.sampler.pick(server_round), arrays, ConfigRecord(), GRADIENT)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        replies = list(replies)
        gradients, rows = updates_in(replies)
        gradient = np.tensordot(rows / rows.sum(), gradients, axes=1)
        if self.analysis.has_resistant_aggregate:
            gradient = self.resistant_mean(gradients)
        size = self.steps.common_step(self.state, server_round, shrinks=self.is_noisy)
        weights = self.state.penalty.proximal(self.state.coefficients - size * gradient, size)
        return ArrayRecord([weights]), mean_metrics(replies)

    @property
    def is_noisy(self) -> bool:
        """Whether only a shrinking step would let the coefficients settle."""
        some_sites = not self.analysis.sums_every_site(len(self.survey.sites))
        return some_sites or not self.loss.smooth or self.analysis.has_resistant_aggregate

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        gradient = Measure(**outline_of_measure(analysis, plan), gradient=True)
        return [*super().asks(analysis, plan), gradient]
