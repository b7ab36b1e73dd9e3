"""The round loop that every algorithm shares: quorum, history, early stops, divergence and checkpoints."""

import math
from typing import Any

import numpy as np

from silofit_common.arrays import Floats
from silofit_common.errors import DivergenceError, InputError, RunError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.names import listing
from silofit_common.statistics.training import Measure
from silofit_server.federation.federation import Stage
from silofit_server.federation.totals import Total
from silofit_server.rounds.algorithm import Algorithm, Round
from silofit_server.rounds.sampling import Sampler
from silofit_server.rounds.start import doubts_about_start
from silofit_server.session.fit import Fit
from silofit_server.session.session import Session

# How far the loss may exceed that of the start, or of predicting the mean: on the way, and at the end.
WORST_ON_THE_WAY = 1e6
WORST_AT_THE_END = 10.0


def train_by_rounds(algorithm: Algorithm, session: Session) -> Fit:
    for doubt in [*algorithm.doubts(), *doubts_about_start(algorithm.survey, session.setup.start)]:
        session.note(doubt)
    if session.checkpoint.training is None:
        session.checkpoint.training = algorithm.start(session.federation.ask, session.setup.start)
    return _Loop(session, algorithm).run()


class _Loop:
    def __init__(self, session: Session, algorithm: Algorithm) -> None:
        assert session.checkpoint.training is not None
        self.session = session
        self.algorithm = algorithm
        self.state = session.checkpoint.training
        self.analysis, self.federation = analysis, federation = algorithm.analysis, session.federation
        self.picked = analysis.picked(len(federation.roster))
        if (analysis.min_sites or 0) > self.picked:
            raise InputError(f"--min-sites is {analysis.min_sites}, but a round picks only {self.picked} of the sites.")
        self.sampler = Sampler(analysis, federation.roster, self.state.shuffled)
        self.quorum = analysis.quorum(len(federation.roster))
        # When every site trains and nothing waits on the loss, one exchange gives a round and the last round's loss.
        waits = analysis.target_loss is not None or analysis.patience or algorithm.adapts or session.setup.stragglers
        self.merged = self.picked == len(federation.roster) and not waits

    def run(self) -> Fit:
        state = self.state
        analysis = self.analysis
        algorithm = self.algorithm
        self.session.say(
            f"{type(algorithm).__name__} on {algorithm.survey.rows:,} rows: {self.picked} of "
            f"{len(self.federation.roster)} sites in each round."
        )
        while True:
            self.session.save(at_once=state.round == 0)
            last = state.round == analysis.rounds
            gradient = None
            self.federation.stage = Stage(f"round {min(state.round + 1, analysis.rounds)}", trains=True)
            if last or not self.merged:
                request = Measure(**algorithm.measured(state), gradient=algorithm.wants_gradient)
                total = self.federation.ask(request, need=self.quorum)
                if self._conclude_round(total) or last:
                    break
                algorithm.follow_scale(state, request, total.sums)
                gradient = total["gradient"] / total["rows"] if algorithm.wants_gradient else None
            self._train(gradient)
        value = float(state.last_loss or 0.0)
        loss = algorithm.loss.rescaled(state.delta)
        self._check_loss(value, WORST_AT_THE_END)
        return Fit(
            plan=state.plan,
            coefficients=state.coefficients,
            likelihood=SumOfLosses(loss=loss),
            spread=loss.residual_size(value),
            participation=state.participation,
            rounds=state.round,
            quorum=self.quorum,
            penalty=state.penalty,
            hessian=state.hessian,
        )

    def _train(self, gradient: Floats | None) -> None:
        state = self.state
        algorithm = self.algorithm
        number = self.state.round + 1
        drawn = self.sampler.draw(number, self.session.setup.stragglers, algorithm.keeps_partial_work)
        this = Round(number=number, gradient=gradient, stragglers=drawn.stragglers)
        algorithm.prepare(state, this, self.federation)
        request = algorithm.request(state, this)
        with np.errstate(all="ignore"):
            total = self.federation.ask(request, drawn.picked, min(self.quorum, len(drawn.picked)), drawn.standby)
            coefficients = algorithm.step(state, this, total)
        if self.merged:  # the total's loss is that of the coefficients that the round began with
            self._conclude_round(total)
            algorithm.follow_scale(state, request, total.sums)
        state.coefficients = coefficients
        state.round = number
        if total.diverged and algorithm.loss.family:  # the fit is at fault, and not that site
            raise RunError(
                f"In round {number} the fitted values at {listing(total.diverged)} were impossible for the family. No "
                "model was saved. Use the family's own link, or --strategy exact."
            )
        if not np.isfinite(coefficients).all():
            raise DivergenceError(f"in round {number} the weights were no longer finite")
        if watch := self.session.setup.watch:
            watch(state, self.federation.courier)
        extras: dict[str, Any] = {
            "left_out": total.left_out,
            "partial": [site for site, effort in total.clear.items() if effort and effort.partial],
        }
        state.entry = {"round": number, "sites": total.sites} | {name: value for name, value in extras.items() if value}
        state.entry |= algorithm.remarks(state)
        for site in total.sites:
            state.participation[site] = state.participation.get(site, 0) + 1

    def _conclude_round(self, total: Total) -> bool:
        """Record the loss of the present coefficients. Returns whether to stop early."""
        state = self.state
        analysis = self.analysis
        loss = float(total["loss"]) / max(float(total["rows"]), 1.0) + state.penalty.value(state.coefficients)
        if state.first_loss is None:
            state.first_loss = loss
        self._check_loss(loss, WORST_ON_THE_WAY)
        self.algorithm.observe(state, loss)
        state.last_loss = loss
        state.rounds_since_best = state.rounds_since_best + 1
        if state.best_loss is None or loss < state.best_loss * (1 - 1e-9):
            state.best_loss = loss
            state.rounds_since_best = 0
        if state.entry is None:
            return False
        scale = {} if self.algorithm.loss.scale is None else {"delta": state.delta}
        self.session.setup.store.record(state.entry | {"loss": loss} | scale)
        self.session.setup.progress.round(state.round, analysis.rounds, loss)
        if analysis.target_loss is not None and loss <= analysis.target_loss:
            self.session.note(f"Stopped after round {state.round}: the loss reached {analysis.target_loss:g}.")
        elif analysis.patience and state.rounds_since_best >= analysis.patience:
            self.session.note(f"Stopped after round {state.round}: no lower loss in {analysis.patience} rounds.")
        else:
            return False
        return True

    def _check_loss(self, value: float, factor: float) -> None:
        loss = self.algorithm.loss
        size = self.algorithm.survey.target_size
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
