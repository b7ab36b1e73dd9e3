"""Our sites under a Flower strategy of the user's own."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedXgbBagging, FedXgbCyclic, Strategy

from silofit.launch.local import local_grid, starting_model
from silofit.predict.model import Model
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.errors import DivergenceError, InputError
from silofit_common.likelihoods.likelihood import SumOfLosses
from silofit_common.names import joined_by_and
from silofit_common.spec.analyses import RegressionByRounds
from silofit_common.spec.job import Job
from silofit_common.spec.options import flag
from silofit_common.statistics.training import JOB_ENTRY, Measure
from silofit_common.wire.arrays import weights_in
from silofit_server.analyses.lookup import training_procedure
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.watched import WatchedGrid
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedprox import FedProx
from silofit_server.rounds.sampling import Sampler
from silofit_server.rounds.strategy import AlgorithmStrategy
from silofit_server.session.fit import Fit
from silofit_server.session.session import Setup
from silofit_server.session.store import Store
from silofit_server.study.run import convene, open_session

# What our own loop does with these, a Flower strategy does in its own way or not at all.
_OF_THE_LOOP = ("target_loss", "patience", "min_sites", "server_lr", "momentum", "aggregate", "trim")


class _LocalWork(FedProx):
    """What a site does for a Flower strategy, whose config has one step size for all the sites."""

    @classmethod
    def paces(cls, analysis: RegressionByRounds) -> bool:
        return False


def _as_local_work(job: Job) -> Job:
    """The job as FedProx, with a proximal term only if the user gave one, or chose a strategy that has one."""
    options = job.options
    has_mu = "mu" in options.model_fields_set or "mu" not in job.unused
    return job.but(strategy="fedprox", mu=options.mu if has_mu else 0.0)


class Sites:
    """Surveyed sites, ready for `run(strategy)`, or for `strategy.start(sites.grid, sites.arrays, ...)`."""

    def __init__(self, grid: NamedGrid, setup: Setup) -> None:
        self._session = session = open_session(grid, setup)
        convene(session)
        self._regression = training_procedure(_as_local_work(session.job))
        analysis = self._regression.analysis
        self._survey = self._regression.survey(session)
        self._work = _LocalWork(analysis, self._survey)
        self.state = self._work.start(session.federation.ask, setup.start)
        request = self._work.request(self.state, Round(number=1)).but(budget=None)
        sampler = Sampler(analysis, session.federation.roster, self.state.shuffled)
        self.grid = WatchedGrid(grid, (lambda number: sampler.draw(number).picked) if analysis.fraction < 1 else None)
        self.count = len(self._survey.sites)
        self.arrays = ArrayRecord([self.state.coefficients])
        self.config = ConfigRecord(
            {JOB_ENTRY: request.pack(), "lr": request.step, "lr-decay": analysis.lr_decay or 0.0}
        )
        courier = session.federation.courier
        self._ours = False
        self.spent = courier.exchanges, courier.bytes_up, courier.bytes_down  # on the survey

    def strategy(self) -> Strategy:
        """The job's own strategy as one of Flower's. Call this before reading `arrays`, whose basis it may change."""
        federation = self._session.federation
        if "rounds" in self._session.job.unused:
            raise InputError("The exact strategy has no rounds, so it is no Flower Strategy. Use silofit.fit.")
        analysis = training_procedure(self._session.job).analysis
        algorithm = ALGORITHMS[analysis.strategy](analysis, self._survey)
        self.state = algorithm.start(federation.ask, self._session.setup.start)
        self._ours = True
        self.arrays = ArrayRecord([self.state.coefficients])
        return AlgorithmStrategy(algorithm, self.state, federation)

    def run(self, strategy: Strategy, watch: Callable[[], None] | None = None) -> Model:
        """Run it for the job's rounds. `watch` is called after each, when `state` has the new weights."""
        if isinstance(strategy, FedXgbBagging | FedXgbCyclic):
            raise InputError(f"{type(strategy).__name__} combines XGBoost's trees, and these sites fit a linear model.")
        if (needed := getattr(strategy, "min_available_nodes", 0)) > self.count:
            raise InputError(
                f"The strategy would wait for {needed} sites, and there are {self.count}. Lower its minimums."
            )

        def after_round(number: int, arrays: ArrayRecord) -> None:
            if number and watch:
                self.state.coefficients = self._weights(arrays)
                self.state.round = number
                watch()

        config = self.config
        rounds = self._session.job.options.rounds
        result = strategy.start(
            self.grid, self.arrays, rounds, train_config=config, evaluate_config=config, evaluate_fn=after_round
        )
        return self.model(result.arrays)

    def loss(self) -> float:
        """The pooled objective at the weights in `state`."""
        state = self.state
        total = self._session.federation.ask(Measure(**self._work.measured(state)))
        return float(total["loss"] / total["rows"]) + state.penalty.value(state.coefficients)

    def _weights(self, arrays: ArrayRecord) -> Any:
        if not arrays:
            raise InputError("The strategy gave no weights: it aggregated no round. Its log says why.")
        try:
            coefficients = weights_in(arrays, self.state.plan.width)
        except ValueError as error:
            raise InputError(f"These weights cannot be used: {error}.") from None
        if not np.isfinite(coefficients).all():
            raise DivergenceError("the strategy's weights are no longer finite")
        return coefficients

    def model(self, arrays: ArrayRecord) -> Model:
        """The model that these weights stand for, evaluated at the sites."""
        session = self._session
        grid = self.grid
        fit = Fit(
            plan=self.state.plan,
            coefficients=self._weights(arrays),
            likelihood=SumOfLosses(loss=self._work.loss.rescaled(self.state.delta)),
            spread=self._survey.target_size,
            participation=grid.participation,
            rounds=grid.rounds,
            penalty=self.state.penalty,
        )
        given = session.job.options.model_fields_set
        if idle := [flag(name) for name in _OF_THE_LOOP if name in given and not self._ours]:
            session.note(f"Under a Flower strategy, {joined_by_and(idle)} can have no effect.")
        if "rounds" in given and grid.rounds != session.job.options.rounds:
            session.note(f"The strategy ran {grid.rounds} rounds, and not the job's {session.job.options.rounds}.")
        model = self._regression.evaluate(session, self._survey, fit)
        job = model.job | {"strategy": "custom", "rounds": grid.rounds}
        changes = {"job": job, "exchanges": model.exchanges + grid.exchanges, "notes": list(session.checkpoint.notes)}
        return Model(model.model_copy(update=changes))


@contextmanager
def hosted(
    runtime: str, sources: Mapping[str, Source], job: Job, policy: Policy, mods: Sequence[Any] = ()
) -> Iterator[Sites]:
    if job.analysis.secure == "on" or job.analysis.joined:
        raise InputError(
            'A Flower strategy sees each site\'s update, so it cannot go with secure="on" or another mode.'
        )
    job = job.but(secure="off")
    training_procedure(_as_local_work(job))  # it refuses what a Flower strategy cannot do, before any site starts
    setup = Setup(
        store=Store(None, job),
        sites=len(sources),
        names=tuple(sources),
        wait=20.0 + len(sources),
        start=starting_model(job),
    )
    # Flower's strategies sample from Python's global generator. NumPy's, which gives its DP noise, is left unseeded.
    before = random.getstate()
    random.seed(job.analysis.seed)
    try:
        with local_grid(runtime, sources, policy, mods) as grid:
            yield Sites(grid, setup)
    finally:
        random.setstate(before)
