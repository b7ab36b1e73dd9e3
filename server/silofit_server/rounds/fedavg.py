"""FedAvg (McMahan et al. 2017): E epochs of mini-batches at each picked site, then w ← Σ (n_k/n)·w_k.

Under `--lr auto` a smooth loss is paced, as steps.py explains.
"""

import math

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.design.plan import Plan
from silofit_common.maths.penalty import Penalty
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.spec.options import Backend
from silofit_common.statistics.fitting import Gram
from silofit_common.statistics.request import Request
from silofit_common.statistics.training import Train
from silofit_server.federation.totals import Ask, Total
from silofit_server.rounds.algorithm import Algorithm, Round, outline_of_measure
from silofit_server.rounds.steps import requests_of_pacing, whitened
from silofit_server.session.checkpoint import Training

# The compiled kernel costs a site about a second to load, and saves about 10 µs on each step.
STEPS_THAT_REPAY_NUMBA = 150_000


class FedAvg(Algorithm):
    keeps_partial_work = False
    can_be_paced = True

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        train = Train(
            **outline_of_measure(analysis, plan),
            round=1,
            epochs=analysis.local_epochs,
            batch_size=analysis.batch_size,
            step=1.0,
        )
        needs_gram = not (analysis.model.l1 and analysis.has_resistant_aggregate)
        pacing = [*[Gram(plan=plan)] * needs_gram, *requests_of_pacing(analysis, plan)] if cls.paces(analysis) else []
        return [*pacing, *super().asks(analysis, plan), train]

    def design(self, ask: Ask) -> tuple[Plan, Penalty]:
        return whitened(self.analysis, self.survey, ask) if self.paces(self.analysis) else super().design(ask)

    def doubts(self) -> list[str]:
        zeros = "Averaged weights come near the lasso's zeros but do not reach them. --strategy exact does."
        is_averaged = not (self.paces(self.analysis) and self.steps.server_stretches)
        return [*super().doubts(), *([zeros] if self.analysis.model.l1 and is_averaged else [])]

    def request(self, state: Training, this: Round) -> Train:
        server_penalises = state.paced and self.steps.server_stretches
        return Train(
            **self.measured(state),
            round=this.number,
            epochs=self.analysis.local_epochs,
            batch_size=self.batch_size,
            step=self.steps.newton_step if state.paced else self.common_step(state, this),
            reach=self.steps.site_reach(state, this.number) if state.paced else None,
            penalty=np.array([state.l1, state.l2]) if state.penalty.active and not server_penalises else None,
            backend=self.backend,
            any_backend=self.analysis.backend == "auto",
            stragglers=this.stragglers,
        )

    def step(self, state: Training, this: Round, total: Total) -> Floats:
        mean = self.combined(total, "coefficients")
        return self.steps.server_step(state, this.number, mean, float(total["rows"])) if state.paced else mean

    def common_step(self, state: Training, this: Round) -> float:
        """At the largest site, an epoch adds up to 1.5 Newton steps at most. With more, it ends at its own optimum."""
        reach = 1.5 * self.analysis.local_epochs / self.local_steps
        return self.steps.common_step(state, this.number, reach=reach, mu=self.mu(state))

    def mu(self, state: Training) -> float:
        """The strength of the proximal term."""
        return 0.0

    @property
    def batch_size(self) -> int:
        return self.analysis.batch_size

    @property
    def local_steps(self) -> int:
        """The steps in one round at the largest site."""
        rows = max(site.rows for site in self.survey.declared.values())
        return self.analysis.local_epochs * math.ceil(rows / (self.analysis.batch_size or rows))

    @property
    def backend(self) -> Backend:
        """`auto` goes by the job and the row counts alone, so a job makes the same choice every time."""
        if self.analysis.backend != "auto":
            return self.analysis.backend
        return (
            "numba"
            if self.local_steps * self.analysis.rounds * self.analysis.fraction >= STEPS_THAT_REPAY_NUMBA
            else "numpy"
        )
