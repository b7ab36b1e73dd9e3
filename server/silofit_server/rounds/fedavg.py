"""FedAvg (McMahan et al. 2017): E epochs of mini-batches at each picked site, then w ← Σ (n_k/n)·w_k.

Under `--lr auto` a smooth loss is paced. The features are whitened, and each round has a reach, in Newton steps, that
every site divides among its own local steps. So large sites travel no further than small ones, and as the reach
shrinks, the mean of their paths turns toward the pooled gradient.
"""

import math
from dataclasses import replace
from typing import ClassVar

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
from silofit_server.rounds.algorithm import AUTO_DECAY, Algorithm, Round, outline_of_measure
from silofit_server.rounds.whitening import whitened
from silofit_server.session.checkpoint import Training

# The compiled kernel costs a site about a second to load, and saves about 10 µs on each step.
STEPS_THAT_REPAY_NUMBA = 150_000
FIRST_REACH = 1.5
REACH_DECAY = 0.5
STEEP = 0.6


class FedAvg(Algorithm):
    keeps_partial_work: ClassVar[bool] = False

    @classmethod
    def paces(cls, analysis: RegressionByRounds) -> bool:
        return analysis.lr == "auto" and analysis.model.loss.smooth

    @classmethod
    def asks(cls, analysis: RegressionByRounds, plan: Plan) -> list[Request]:
        train = Train(
            **outline_of_measure(analysis, plan),
            round=1,
            epochs=analysis.local_epochs,
            batch_size=analysis.batch_size,
            step=1.0,
        )
        whitening = [Gram(plan=plan)] if cls.paces(analysis) and not analysis.model.l1 else []
        return [*whitening, *super().asks(analysis, plan), train]

    def design(self, ask: Ask) -> tuple[Plan, Penalty]:
        return whitened(self.analysis, self.survey, ask) if self.paces(self.analysis) else super().design(ask)

    def round_reach(self, this: Round) -> float:
        """With a share of the rows, a round goes that share of the way, so that a whole deck makes one step."""
        analysis = self.analysis
        # Features that cannot be whitened need more steps.
        first, decay = (self.reach, AUTO_DECAY) if analysis.model.l1 else (FIRST_REACH, REACH_DECAY)
        share = 1.0 if analysis.needs_each_update else this.share
        return share * first / (1 + (decay if analysis.lr_decay is None else analysis.lr_decay) * self.passes(this))

    def passes(self, this: Round) -> float:
        """Over all the sites, before this round."""
        return (this.number - 1) * self.analysis.picked(len(self.survey.sites)) / len(self.survey.sites)

    def doubts(self) -> list[str]:
        zeros = "Averaged weights come near the lasso's zeros but do not reach them. --strategy exact does."
        return [*super().doubts(), *([zeros] if self.analysis.model.l1 else [])]

    def request(self, state: Training, this: Round) -> Train:
        return Train(
            **self.measured(state),
            round=this.number,
            epochs=self.analysis.local_epochs,
            batch_size=self.batch_size,
            step=self.newton_step if state.paced else self.step_size(state, this),
            reach=self.round_reach(replace(this, number=this.number - state.steep_rounds)) if state.paced else None,
            penalty=np.array([state.l1, state.l2]) if state.penalty.active else None,
            backend=self.backend,
            any_backend=self.analysis.backend == "auto",
            stragglers=this.stragglers,
        )

    def step(self, state: Training, this: Round, total: Total) -> Floats:
        """The reach need not shrink while the loss still plunges, as it does when the sites agree almost exactly."""
        loss = float(total["loss"]) * (total["rows"] == self.survey.rows)
        state.steep_rounds += bool(this.number > 3 and 0 < loss < STEEP * state.trained_loss)
        state.trained_loss = float(loss)
        return self.combined(total, "coefficients")

    def safe_step(self, state: Training) -> float:
        return min(super().safe_step(state), self.reach * self.newton_step / self.local_steps)

    @property
    def reach(self) -> float:
        """How many Newton steps a round's local steps may add up to at the largest site.

        With more, a large site only reaches its own optimum, and the average of those is not the pooled one.
        """
        return 1.5 * self.analysis.local_epochs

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
