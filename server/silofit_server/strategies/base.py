"""A Flower Strategy whose sites answer with sums. A subclass says what to ask and what to do with the total."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from silofit_common.arrays import Floats
from silofit_common.maths.losses import DELTA_PER_MEDIAN, LOSSES
from silofit_common.maths.penalty import Penalty
from silofit_common.protocol.plan import Plan
from silofit_common.protocol.request import Sums
from silofit_common.protocol.training import CURVATURE_GRID, Curvature, LossRequest, Measure
from silofit_common.seeds import generator
from silofit_server.federation.summing_grid import messages_for, sums_in
from silofit_server.session import Session
from silofit_server.store import Training
from silofit_server.strategies.start import starting_weights
from silofit_server.survey.survey import Survey

AUTO_DECAY = 0.2
MEDIAN_GRID = 2.0 ** np.linspace(-3, 3, 25)  # times the last median, for Huber's automatic δ


class SummingStrategy(Strategy):
    wants_gradient: ClassVar[bool] = False  # evaluate at every site before each round, with the gradient

    def __init__(self, session: Session, survey: Survey, state: Training | None) -> None:
        self.session, self.survey, self.job = session, survey, session.job
        self.roster = session.federation.roster
        self.state = state or self._begin()
        self.penalty = Penalty(self.state.l1, self.state.l2)
        self.measured: Sums = {}
        self._asked: LossRequest

    @abstractmethod
    def request(self, server_round: int, weights: Floats) -> LossRequest:
        """What a picked site is asked."""

    @abstractmethod
    def update(self, server_round: int, sums: Sums) -> Floats:
        """The next weights."""

    def design(self) -> tuple[Plan, Penalty]:
        return self.survey.plan, self.survey.penalty(self.survey.plan, self.job.l1, self.job.l2)

    def participants(self, server_round: int) -> list[str]:
        return self.drawn(server_round)[: self.job.picked(len(self.roster))]

    def observe(self, loss: float) -> None:
        """Told each round's pooled loss, before the state's `last_loss` moves on."""

    @property
    def adapts(self) -> bool:
        """Whether the next request depends on the last loss."""
        return self.wants_gradient

    def drawn(self, server_round: int) -> list[str]:
        """All the sites, in an order that depends only on their names, the seed and the round."""
        return [self.roster[i] for i in generator(self.job.seed, "pick", server_round).permutation(len(self.roster))]

    def step(self, server_round: int) -> float:
        job = self.job
        decay = job.lr_decay if job.lr_decay is not None else AUTO_DECAY * (job.lr == "auto" and self.is_noisy)
        return max((self.safe_step() if job.lr == "auto" else job.lr) / (1 + decay * (server_round - 1)), 1e-300)

    @property
    def is_noisy(self) -> bool:
        """Whether only a shrinking step would let the weights settle."""
        return True

    @property
    def unit(self) -> float:
        """MAE's gradient has no unit, so its step takes the target's."""
        return 1.0 if LOSSES[self.job.loss].smooth else self.survey.target_size

    @property
    def newton_step(self) -> float:
        """The step that would reach the optimum at once if the features were white."""
        return self.unit / LOSSES[self.job.loss].curvature

    def safe_step(self) -> float:
        """1/L"""
        return self.newton_step / self.state.curvature

    def measure(self, weights: Floats, gradient: bool = False) -> Measure:
        state = self.state
        return Measure(
            plan=state.plan,
            weights=weights,
            loss=self.job.loss,
            delta=state.delta,
            thresholds=self.thresholds,
            gradient=gradient,
        )

    @property
    def thresholds(self) -> tuple[float, ...]:
        automatic = self.job.loss == "huber" and self.job.delta == "auto"
        return tuple((self.state.delta / DELTA_PER_MEDIAN * MEDIAN_GRID).tolist()) if automatic else ()

    def _begin(self) -> Training:
        job, (plan, penalty) = self.job, self.design()
        curvature = 1.0
        if job.lr == "auto":
            marks = self.session.federation.ask(Curvature(plan=plan, batch_size=self.local_batch_size))["marks"]
            curvature = float(CURVATURE_GRID[marks > 0.5].max(initial=CURVATURE_GRID[0]))
        return Training(
            plan=plan,
            l1=penalty.l1,
            l2=penalty.l2,
            curvature=curvature,
            weights=starting_weights(self.session, self.survey, plan),
            delta=1.345 * self.survey.target_size if job.delta == "auto" else job.delta,
            mu=0.1 if job.mu == "adaptive" else job.mu,
        )

    @property
    def local_batch_size(self) -> int:
        return self.job.batch_size

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._asked = self.request(server_round, arrays.to_numpy_ndarrays()[0])
        return messages_for(self._asked, self.participants(server_round))

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """The metrics are those of the weights that the round began with."""
        sums = sums_in(self._asked, replies)
        return ArrayRecord([self.update(server_round, sums)]), self._metrics(sums)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._asked = self.measure(arrays.to_numpy_ndarrays()[0], self.wants_gradient)
        return messages_for(self._asked, self.roster)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        self.measured = sums_in(self._asked, replies)
        return self._metrics(self.measured)

    def summary(self) -> None:
        job, sites = self.job, len(self.roster)
        self.session.setup.progress.say(
            f"{type(self).__name__} on {self.survey.rows:,} rows: {job.picked(sites)} of {sites} sites in each round."
        )

    def _metrics(self, sums: Sums) -> MetricRecord:
        rows = max(float(sums["rows"]), 1.0)
        metrics = MetricRecord({"loss": float(sums["loss"]) / rows})
        if self._asked.thresholds:
            ties = 1e-12 * np.arange(len(MEDIAN_GRID))
            median = float(np.interp(0.5, sums["below"] / rows + ties, self._asked.thresholds))
            metrics["delta"] = max(DELTA_PER_MEDIAN * median, 1e-12 * self.survey.target_size)
        return metrics
