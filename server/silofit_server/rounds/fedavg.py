"""FedAvg (McMahan et al. 2017): E epochs of mini-batches at each picked site, then w ← Σ (n_k/n)·w_k."""

import math
from typing import ClassVar

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.job import Backend, Job
from silofit_common.losses.loss import Loss
from silofit_common.protocol.request import Request, Sums
from silofit_common.protocol.training import Train
from silofit_server.rounds.algorithm import Algorithm, Round, outline_of_measure
from silofit_server.session.checkpoint import Training

# The compiled kernel costs a site about a second to load, and saves about 10 µs on each step.
STEPS_THAT_REPAY_NUMBA = 150_000


class FedAvg(Algorithm):
    options: ClassVar[tuple[str, ...]] = ("local_epochs", "batch_size", "backend")
    keeps_partial_work: ClassVar[bool] = False

    @classmethod
    def asks(cls, job: Job, loss: Loss, plan: Plan) -> list[Request]:
        train = Train(
            **outline_of_measure(job, loss, plan), round=1, epochs=job.local_epochs, batch_size=job.batch_size, step=1.0
        )
        return [*super().asks(job, loss, plan), train]

    def request(self, state: Training, this: Round) -> Train:
        return Train(
            **self.measured(state),
            round=this.number,
            epochs=self.job.local_epochs,
            batch_size=self.batch_size,
            step=self.step_size(state, this),
            penalty=np.array([state.l1, state.l2]) if state.penalty.active else None,
            backend=self.backend,
            stragglers=this.stragglers,
        )

    def step(self, state: Training, this: Round, sums: Sums) -> Floats:
        return sums["weights"] / sums["rows"]

    def safe_step(self, state: Training) -> float:
        return min(super().safe_step(state), self.reach * self.newton_step / self.local_steps)

    @property
    def reach(self) -> float:
        """How many Newton steps a round's local steps may add up to at the largest site.

        With more, a large site only reaches its own optimum, and the average of those is not the pooled one.
        """
        return 1.5 * self.job.local_epochs

    @property
    def batch_size(self) -> int:
        return self.job.batch_size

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
