"""The round loop that every iterative strategy shares: quorum, history, early stops, divergence and checkpoints."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord

from silofit_common.errors import DivergenceError, InputError
from silofit_common.maths.losses import LOSSES
from silofit_server.federation.summing_grid import SummingGrid
from silofit_server.session import Fit, Session
from silofit_server.strategies.base import SummingStrategy
from silofit_server.survey.survey import Survey

# How far the loss may exceed that of the start, or of predicting the mean: on the way, and at the end.
WORST_ON_THE_WAY, WORST_AT_THE_END = 1e6, 10.0


def in_rounds(kind: type[SummingStrategy]) -> Callable[[Session, Survey], Fit]:
    return lambda session, survey: _Loop(kind(session, survey, session.setup.store.checkpoint.training)).run()


class _Loop:
    def __init__(self, strategy: SummingStrategy) -> None:
        self.strategy, self.session, self.job, self.state = strategy, strategy.session, strategy.job, strategy.state
        self.session.setup.store.checkpoint.training = self.state
        picked = self.job.picked(len(strategy.roster))
        if (self.job.min_sites or 0) > picked:
            raise InputError(f"--min-sites is {self.job.min_sites}, but a round picks only {picked} of the sites.")
        self.quorum = self.job.min_sites or picked // 2 + 1
        self.grid = SummingGrid(self.session.federation, self.quorum)
        # When every site trains and nothing waits on the loss, one exchange gives a round and the last round's loss.
        waits = (
            self.job.target_loss is not None or self.job.patience or strategy.adapts or self.session.setup.stragglers
        )
        self.merged = picked == len(strategy.roster) and not waits

    def run(self) -> Fit:
        state, job = self.state, self.job
        self.strategy.summary()
        while True:
            self.session.save(at_once=state.round == 0)
            last = state.round == job.rounds
            self.session.federation.stage = f"round {min(state.round + 1, job.rounds)}"
            if last or not self.merged:
                metrics = self._evaluate()
                if self._conclude_round(metrics) or last:
                    break
                self._follow_delta(metrics)
            self._train()
        loss = float(state.last_loss or 0.0)
        self._check_loss(loss, WORST_AT_THE_END)
        spread = {"mse": loss**0.5, "mae": 1.25 * loss, "huber": max((2 * loss) ** 0.5, loss / state.delta)}[job.loss]
        delta = state.delta if job.loss == "huber" else None
        return Fit(state.plan, state.weights, spread, state.participation, state.round, delta, self.quorum)

    def _evaluate(self) -> MetricRecord:
        messages = self.strategy.configure_evaluate(
            self.state.round, ArrayRecord([self.state.weights]), ConfigRecord(), self.grid
        )
        return self.strategy.aggregate_evaluate(self.state.round, self.grid.send_and_receive(messages))

    def _train(self) -> None:
        state, strategy, number = self.state, self.strategy, self.state.round + 1
        self.grid.standby = () if self.merged else strategy.drawn(number)
        messages = strategy.configure_train(number, ArrayRecord([state.weights]), ConfigRecord(), self.grid)
        with np.errstate(all="ignore"):
            arrays, metrics = strategy.aggregate_train(number, self.grid.send_and_receive(messages))
        if self.merged:
            self._conclude_round(metrics)
            self._follow_delta(metrics)
        total = self.grid.total
        state.weights, state.round = arrays.to_numpy_ndarrays()[0], number
        if not np.isfinite(state.weights).all():
            raise DivergenceError(f"in round {number} the weights were no longer finite")
        extras: dict[str, Any] = {
            "left_out": total.left_out,
            "partial": [site for site, effort in total.clear.items() if effort and effort.partial],
        }
        state.entry = {"round": number, "sites": total.sites} | {name: value for name, value in extras.items() if value}
        if self.job.strategy == "fedprox":
            state.entry["mu"] = state.mu
        for site in total.sites:
            state.participation[site] = state.participation.get(site, 0) + 1

    def _follow_delta(self, metrics: MetricRecord) -> None:
        if isinstance(delta := metrics.get("delta"), float):
            self.state.delta = delta

    def _conclude_round(self, metrics: MetricRecord) -> bool:
        """Record the loss of the present weights. Returns whether to stop early."""
        state, job = self.state, self.job
        measured: Any = metrics["loss"]
        loss = float(measured) + self.strategy.penalty.value(state.weights)
        if state.first_loss is None:
            state.first_loss = loss
        self._check_loss(loss, WORST_ON_THE_WAY)
        self.strategy.observe(loss)
        state.last_loss, state.rounds_since_best = loss, state.rounds_since_best + 1
        if state.best_loss is None or loss < state.best_loss * (1 - 1e-9):
            state.best_loss, state.rounds_since_best = loss, 0
        if state.entry is None:
            return False
        self.session.setup.store.record(
            state.entry | {"loss": loss} | ({"delta": state.delta} if job.loss == "huber" else {})
        )
        self.session.setup.progress.round(state.round, job.rounds, loss)
        if job.target_loss is not None and loss <= job.target_loss:
            self.session.note(f"Stopped after round {state.round}: the loss reached {job.target_loss:g}.")
        elif job.patience and state.rounds_since_best >= job.patience:
            self.session.note(f"Stopped after round {state.round}: no lower loss in {job.patience} rounds.")
        else:
            return False
        return True

    def _check_loss(self, loss: float, factor: float) -> None:
        size = self.strategy.survey.target_size
        usual = max(
            self.state.first_loss or 0.0,
            float(LOSSES[self.job.loss].value(size, 1.345 * size)) * (self.job.delta == "auto"),
        )
        if not math.isfinite(loss) or loss > factor * max(usual, 1e-12 * size**2):
            raise DivergenceError(
                f"by round {self.state.round} the loss had risen from {self.state.first_loss:.3g} to {loss:.3g}"
            )
