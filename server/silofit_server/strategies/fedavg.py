"""FedAvg (McMahan et al. 2017): E epochs of mini-batches at each picked site, then w ← Σ (n_k/n)·w_k."""

import math
from typing import ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.job import Backend
from silofit_common.protocol.request import Sums
from silofit_common.protocol.training import Train
from silofit_common.seeds import generator
from silofit_server.strategies.base import SummingStrategy

# The compiled kernel costs a site about a second to load, and saves about 10 µs on each step.
STEPS_THAT_REPAY_NUMBA = 150_000


class FedAvg(SummingStrategy):
    keeps_partial_work: ClassVar[bool] = False

    def safe_step(self) -> float:
        return min(super().safe_step(), self.reach * self.newton_step / self.local_steps)

    @property
    def reach(self) -> float:
        """How many Newton steps a round's local steps may add up to at the largest site.

        With more, a large site only reaches its own optimum, and the average of those is not the pooled one.
        """
        return 1.5 * self.job.local_epochs

    def request(self, server_round: int, weights: Floats) -> Train:
        return Train(
            plan=self.state.plan,
            weights=weights,
            loss=self.job.loss,
            delta=self.state.delta,
            thresholds=self.thresholds,
            round=server_round,
            epochs=self.job.local_epochs,
            batch_size=self.job.batch_size,
            step=self.step(server_round),
            penalty=np.array([self.penalty.l1, self.penalty.l2]) if self.penalty.active else None,
            backend=self.backend,
        )

    def update(self, server_round: int, sums: Sums) -> Floats:
        return sums["weights"] / sums["rows"]

    def participants(self, server_round: int) -> list[str]:
        """A strategy with no use for partial work goes on without the stragglers. One site always remains."""
        picked = super().participants(server_round)
        slow = {} if self.keeps_partial_work else self.stragglers(server_round)
        return [site for site in picked if site not in slow] or picked[:1]

    def stragglers(self, server_round: int) -> dict[str, int]:
        """The picked sites that are simulated as slow, with the epochs that each would finish."""
        if not (share := self.session.setup.stragglers):
            return {}
        picked, random = super().participants(server_round), generator(self.job.seed, "stragglers", server_round)
        return {
            site: int(random.integers(1, max(self.job.local_epochs, 2)))
            for site in picked[: round(share * len(picked))]
        }

    @property
    def local_steps(self) -> int:
        """The steps in one round at the largest site."""
        rows = max(site.rows for site in self.survey.declared.values())
        return self.job.local_epochs * math.ceil(rows / (self.job.batch_size or rows))

    @property
    def backend(self) -> Backend:
        """`auto` goes by the job and the row counts alone, so a job makes the same choice every time."""
        if self.job.backend != "auto":
            return self.job.backend
        return "numba" if self.local_steps * self.job.rounds * self.job.fraction >= STEPS_THAT_REPAY_NUMBA else "numpy"
