"""The round loop, for a built-in strategy or any of Flower's: history, evaluations, early stops and checkpoints."""

import math
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

from silofit_common.errors import DivergenceError, InputError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.wire.arrays import weights_in
from silofit_server.federation.federation import Stage
from silofit_server.rounds.asking import evaluates_each_round
from silofit_server.rounds.grid import SummingGrid, Turn
from silofit_server.rounds.start import doubts_about_start
from silofit_server.rounds.strategy import RoundStrategy
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session

# How far the loss may exceed that of the start, or of predicting the mean: on the way, and at the end.
WORST_ON_THE_WAY = 1e6
WORST_AT_THE_END = 10.0


class _EarlyStopError(Exception):
    """It ends the rounds, even those of a strategy that has its own loop."""


def train_by_rounds(strategy: RoundStrategy, session: Session) -> Fit:
    """Train by a built-in strategy. The checkpoint has all its state, but not that of the sites' own rules."""
    for doubt in [*strategy.doubts(), *doubts_about_start(strategy.survey, session.setup.start)]:
        session.note(doubt)
    if session.checkpoint.training is None or strategy.analysis.local:
        session.setup.store.forget_history()
        session.checkpoint.training = strategy.first_state(session.setup.start)
    strategy.sites.begin(session.checkpoint.training)
    return Loop(session, strategy.sites, strategy).run(ArrayRecord([strategy.state.coefficients]), ConfigRecord())


class Loop:
    def __init__(self, session: Session, grid: SummingGrid, strategy: Strategy) -> None:
        self.session = session
        self.grid = grid
        self.strategy = strategy
        self.state = grid.state
        self.analysis = analysis = grid.analysis
        self._ours = strategy if isinstance(strategy, RoundStrategy) else None
        self._loss = 0.0  # the latest over all the sites

        count = len(grid.federation.roster)
        picked = analysis.picked(count)
        if (analysis.min_sites or 0) > picked:
            raise InputError(f"--min-sites is {analysis.min_sites}, but a round picks only {picked} of the sites.")
        waits = analysis.target_loss is not None or analysis.patience or evaluates_each_round(analysis)
        self._every = analysis.evaluate_every or (1 if waits else math.ceil(count / picked))
        # When every site trains and nothing waits on the loss, one exchange gives a round and the last round's loss.
        needs_its_own = waits or analysis.model.test_fraction or analysis.evaluate_every or session.setup.stragglers
        self._is_merged = bool(self._ours) and analysis.sums_every_site(count) and not needs_its_own
        picks = f"{picked} of {count} sites in each round" if self._ours else "from round 1"
        session.say(f"{type(strategy).__name__} on {grid.survey.rows:,} rows: {picks}.")

    def run(self, arrays: ArrayRecord, config: ConfigRecord) -> Fit:
        analysis = self.analysis
        try:
            with np.errstate(all="ignore"):
                if type(self.strategy).start is Strategy.start:
                    self._rounds(arrays, config)
                else:
                    settings = analysis.rounds, analysis.round_timeout, config, config, self._after_round
                    take_weights(self.grid, self.strategy.start(self.grid, arrays, *settings).arrays)
        except _EarlyStopError:
            pass
        self._check_loss(self._loss, WORST_AT_THE_END)
        return fit_of(self.grid, self._loss)

    def _rounds(self, arrays: ArrayRecord, config: ConfigRecord) -> None:
        """Do as Flower's `Strategy.start` does, but from any round, and without keeping each round's metrics."""
        strategy = self.strategy
        grid = self.grid
        self._after_round(self.state.round, arrays)
        for number in range(self.state.round + 1, self.analysis.rounds + 1):
            replies = grid.send_and_receive(strategy.configure_train(number, arrays, config, grid))
            arrays = strategy.aggregate_train(number, replies)[0] or arrays
            replies = grid.send_and_receive(strategy.configure_evaluate(number, arrays, config, grid))
            strategy.aggregate_evaluate(number, replies)
            self._after_round(number, arrays)

    def _after_round(self, number: int, arrays: ArrayRecord) -> None:
        """A checkpoint holds a round's weights and its unfinished line of history. Its evaluation comes after."""
        state = self.state
        analysis = self.analysis
        if number > state.round:
            self._take_round(number, arrays)
        self.session.save(at_once=number == 0)
        self.grid.federation.stage = Stage(f"round {min(number + 1, analysis.rounds)}", trains=True)
        if number == analysis.rounds or not (self._is_merged or number % self._every):
            self._conclude(self.grid.evaluate(state.coefficients, bool(self._ours and self._ours.wants_gradient)))
        elif not self._is_merged and state.entry:
            self.session.setup.store.record(state.entry | {"loss": None} | self._scale(state.delta))
            self.session.setup.progress.round(
                number, analysis.rounds, state.entry.get("train_loss", math.nan), "train loss"
            )

    def _take_round(self, number: int, arrays: ArrayRecord) -> None:
        state = self.state
        turn = self.grid.last_round
        if turn is None:
            raise InputError("The strategy has trained no site. Its log says why.")
        if self._is_merged:  # its loss is that of the weights that the round began with
            self._conclude(turn)
        take_weights(self.grid, arrays)
        state.round = number
        if watch := self.session.setup.watch:
            watch(state, self.grid.federation.courier)
        total = turn.total
        extras: dict[str, Any] = {
            "left_out": total.left_out,
            "partial": [site for site, effort in total.clear.items() if effort and effort.partial],
        }
        if not math.isfinite(train_loss := self.grid.objective(turn)):
            raise DivergenceError(f"in round {number} the loss was no longer finite")
        state.entry = {"round": number, "sites": total.sites} | {name: value for name, value in extras.items() if value}
        state.entry |= (self._ours.remarks() if self._ours else {}) | {"train_loss": train_loss}

    def _scale(self, delta: float | None) -> dict[str, Any]:
        return {} if self.analysis.model.loss.scale is None else {"delta": delta}

    def _conclude(self, turn: Turn) -> None:
        """Record what all the sites say of the last round's weights, and stop if that is reason to."""
        state = self.state
        analysis = self.analysis
        self._loss = loss = self.grid.objective(turn)
        if state.first_loss is None:
            state.first_loss = loss
        self._check_loss(loss, WORST_ON_THE_WAY)
        state.rounds_since_best += self._every
        if state.best_loss is None or loss < state.best_loss * (1 - 1e-9):
            state.best_loss = loss
            state.rounds_since_best = 0
        if state.entry is None:
            return
        figures = {"loss": loss} | self._scale(turn.request.loss.scale) | _further_figures(turn)
        self.session.setup.store.record(state.entry | figures)
        self.session.setup.progress.round(state.round, analysis.rounds, loss)
        if analysis.target_loss is not None and loss <= analysis.target_loss:
            self.session.note(f"Stopped after round {state.round}: the loss reached {analysis.target_loss:g}.")
            raise _EarlyStopError
        if analysis.patience and state.rounds_since_best >= analysis.patience:
            self.session.note(f"Stopped after round {state.round}: no lower loss in {analysis.patience} rounds.")
            raise _EarlyStopError

    def _check_loss(self, value: float, factor: float) -> None:
        loss = self.analysis.model.loss
        size = self.grid.survey.target_size
        usual = self.state.first_loss or 0.0
        if loss.of_residual:
            flat = (
                float(loss.rescaled(1.345 * size).value(0.0, size))
                if self.analysis.model.finds_scale or not loss.scale
                else 0.0
            )
            usual = max(usual, flat, 1e-12 * size**2)
        if not math.isfinite(value) or value > factor * max(usual, 1e-300):
            raise DivergenceError(
                f"by round {self.state.round} the loss had risen from {self.state.first_loss:.3g} to {value:.3g}"
            )


def _further_figures(turn: Turn) -> dict[str, float]:
    """Return the accuracy, and the figures of the held-out rows, where the sites were asked for them."""
    sums = turn.total.sums
    figures = {"accuracy": float(sums["hits"][0] / sums["rows"])} if sums["hits"].size else {}
    if rows := float(sums.get("test_rows", 0)):
        figures["test_loss"] = float(sums["test_loss"]) / rows
        if sums["test_hits"].size:
            figures["test_accuracy"] = float(sums["test_hits"][0]) / rows
        else:
            figures["test_rmse"] = math.sqrt(sums["test_squares"][0] / rows)
    return figures


def take_weights(grid: SummingGrid, arrays: ArrayRecord) -> None:
    """Put a strategy's weights into the grid's state."""
    state = grid.state
    if not arrays:
        raise InputError("The strategy gave no weights: it aggregated no round. Its log says why.")
    try:
        state.coefficients = weights_in(arrays, state.coefficients.shape)
    except ValueError as error:
        raise InputError(f"These weights cannot be used: {error}.") from None
    if not np.isfinite(state.coefficients).all():
        raise DivergenceError(f"in round {grid.rounds} the weights were no longer finite")


def fit_of(grid: SummingGrid, mean_loss: float | None = None) -> Fit:
    """Return the fit that the grid's state stands for."""
    state = grid.state
    loss = grid.analysis.model.loss.rescaled(state.delta)
    return Fit(
        plan=state.plan,
        coefficients=state.coefficients,
        likelihood=SumOfLosses(loss=loss),
        spread=loss.residual_size(mean_loss) if mean_loss is not None else grid.survey.target_size,
        participation=state.participation,
        rounds=grid.rounds,
        quorum=grid.quorum,
        penalty=state.penalty,
        hessian=state.hessian,
    )
