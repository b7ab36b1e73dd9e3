"""FedAvg (McMahan et al. 2017): E epochs of mini-batches at each picked site, then w ← Σ (n_k/n)·w_k."""

from collections.abc import Iterable, Sequence

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.maths.penalty import Penalty
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_server.rounds.asking import local_steps, outline_of_training
from silofit_server.rounds.steps import Heard, requests_of_pacing, whitened
from silofit_server.rounds.strategy import RoundStrategy, mean_metrics, updates_in


class FedAvg(RoundStrategy):
    can_be_paced = True

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Selection: pick a fraction C of the sites, and send each the weights."""
        picked = self.sites.sampler.pick(server_round)
        [self.state.coefficients] = arrays.to_numpy_ndarrays()
        return self.messages_to(picked, arrays, self.local_config(server_round, picked))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Averaging: weigh each reply by its rows. Under masks there is one reply, which is that mean already."""
        replies = list(replies)
        weights, rows = updates_in(replies)
        mean = np.tensordot(rows / rows.sum(), weights, axes=1)
        if self.analysis.has_resistant_aggregate:
            mean = self.resistant_mean(weights)
        return ArrayRecord([self.server_step(server_round, mean, replies)]), mean_metrics(replies)

    def local_config(self, server_round: int, picked: list[str]) -> ConfigRecord:
        """Return how a picked site is to train."""
        analysis = self.analysis
        config = ConfigRecord(
            {"server-round": server_round, "local-epochs": analysis.local_epochs, "batch-size": analysis.batch_size}
        )
        if not self.state.paced:
            config["lr"] = self.common_step(server_round)
            return config
        self.steps.measure(self.state, self.sites.passes, self.sites.federation)
        self._site_reach = self.steps.site_reach(self.state, self.sites.passes)
        config["lr"] = self.steps.newton_step
        config["reach"] = self._site_reach
        config["server-penalises"] = self.steps.server_stretches
        return config

    def server_step(self, server_round: int, mean: Floats, replies: Sequence[Message]) -> Floats:
        """Return the next weights. They are the mean itself, unless `--lr auto` stretches it, as steps.py explains."""
        if not (self.state.paced and self.steps.server_stretches):
            return mean
        [metrics] = (reply.content.metric_records["metrics"] for reply in replies)
        assert self.sites.last_round
        heard = Heard(
            sites=len(self.sites.last_round.total.sites),
            rows=float(metrics["num-examples"]),  # type: ignore[arg-type]
            curvature=float(metrics["curvature"]),  # type: ignore[arg-type]
            site_reach=self._site_reach,
        )
        return self.steps.server_step(self.state, server_round, mean, heard)

    def common_step(self, server_round: int) -> float:
        """At the largest site, an epoch adds up to 1.5 Newton steps at most. With more, it ends at its own optimum."""
        reach = 1.5 * self.analysis.local_epochs / local_steps(self.analysis, self.survey)
        return self.steps.common_step(self.state, server_round, reach=reach, mu=self.mu)

    @property
    def mu(self) -> float:
        """The strength of the proximal term."""
        return 0.0

    @property
    def batch_size(self) -> int:
        return self.analysis.batch_size

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        needs_gram = not (analysis.model.l1 and analysis.has_resistant_aggregate)
        pacing = [*[Gram(plan=plan)] * needs_gram, *requests_of_pacing(analysis, plan)] if cls.paces(analysis) else []
        return [*pacing, *super().asks(analysis, plan), outline_of_training(analysis, plan, cls.paces(analysis))]

    def design(self) -> tuple[Plan, Penalty]:
        if self.paces(self.analysis):
            return whitened(self.analysis, self.survey, self.sites.federation.ask)
        return super().design()

    def doubts(self) -> list[str]:
        zeros = "Averaged weights come near the lasso's zeros but do not reach them. --strategy exact does."
        is_averaged = not (self.paces(self.analysis) and self.steps.server_stretches)
        return [*super().doubts(), *([zeros] if self.analysis.model.l1 and is_averaged else [])]
