"""Silofit for Flower users: the ServerApp that `flwr run` starts, and our sites under a strategy of your own."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import silofit_common  # noqa: F401  (switches off Flower's telemetry before Flower is imported)

# isort: split
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy
from threadpoolctl import threadpool_limits

from silofit.launch.local import local_grid, starting_model
from silofit.launch.sources import site_sources
from silofit.models.model import Model
from silofit_client.release.policy import Policy
from silofit_client.tables.options import ReadOptions
from silofit_common.errors import InputError, SilofitError
from silofit_common.job import make_job
from silofit_common.protocol.training import JOB_ENTRY
from silofit_common.results.model import ModelFile
from silofit_server.compile import compile_regression
from silofit_server.grids.base import NamedGrid
from silofit_server.grids.flower_grid import FlowerGrid
from silofit_server.report.summary import summary_text
from silofit_server.rounds import ALGORITHMS
from silofit_server.rounds.algorithm import Round
from silofit_server.rounds.fedavg import FedAvg
from silofit_server.rounds.strategy import AlgorithmStrategy
from silofit_server.run import convene, open_session, run, scoring_setup
from silofit_server.session.method import Fit
from silofit_server.session.progress import Lines
from silofit_server.session.session import Setup
from silofit_server.session.store import Store

app = ServerApp()


class _Events(Lines):
    """Progress in Flower's log, and in a file for whoever started the run."""

    def __init__(self, path: str) -> None:
        self._path = path

    def emit(self, *event: object) -> None:
        if self._path:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(json.dumps(event) + "\n")

    def say(self, message: str) -> None:
        super().say(message)
        self.emit("say", message)

    def round(self, done: int, total: int, loss: float) -> None:
        super().round(done, total, loss)
        self.emit("round", done, total, loss)


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config: dict[str, Any] = dict(context.run_config)
    events, sites, wait = _Events(config["events"]), int(config["sites"]), float(config["wait"])
    try:
        if config["score"]:
            setup = scoring_setup(ModelFile.load(config["score"]), sites, (), wait, events)
        else:
            job = make_job(Path(config["job"]))
            store = Store(Path(config["out"]), job, config["resume"], config["overwrite"])
            setup = Setup(store=store, sites=sites, wait=wait, start=starting_model(job), progress=events)
        with threadpool_limits(1):
            model = run(FlowerGrid(grid, setup.store.checkpoint.job.round_timeout), setup)
    except SilofitError as error:
        events.emit("end", error.status, str(error))
        raise
    if not config["score"]:
        print(summary_text(model))
    events.emit("end", 0, "")


class Sites:
    """Surveyed sites, ready for `strategy.start(sites.grid, sites.arrays, train_config=sites.config, ...)`."""

    def __init__(self, grid: NamedGrid, setup: Setup) -> None:
        self._session = open_session(grid, setup)
        convene(self._session)
        self._regression = compile_regression(self._session.job)
        self._survey = self._regression.survey(self._session)
        ours = FedAvg(self._session.job, self._regression.loss, self._survey)
        self._state = ours.start(self._session.federation.ask)
        request = ours.request(self._state, Round(number=1))
        self.grid, self.count, self.arrays = grid, len(self._survey.sites), ArrayRecord([self._state.weights])
        self.config = ConfigRecord({JOB_ENTRY: request.pack(), "lr": request.step})

    def strategy(self) -> Strategy:
        """The job's own strategy as one of Flower's. Call this before reading `arrays`, whose basis it may change."""
        job, federation = self._session.job, self._session.federation
        if job.exact:
            raise InputError("The exact strategy has no rounds, so it is no Flower Strategy. Use silofit.fit.")
        algorithm = ALGORITHMS[job.strategy](job, self._regression.loss, self._survey)
        self._state = algorithm.start(federation.ask)
        self.arrays = ArrayRecord([self._state.weights])
        return AlgorithmStrategy(algorithm, self._state, federation)

    def model(self, arrays: ArrayRecord) -> Model:
        """The model that these weights stand for, evaluated at the sites."""
        fit = Fit(
            plan=self._state.plan,
            weights=arrays.to_numpy_ndarrays()[0],
            loss=self._regression.loss.rescaled(self._state.delta),
            spread=self._survey.target_size,
            participation={},
            rounds=0,
        )
        model = self._regression.evaluate(self._session, self._survey, fit)
        return Model.of(model.model_copy(update={"job": model.job | {"strategy": "custom"}}))


@contextmanager
def federation(
    data: Any, target: str, *, site_column: str | None = None, runtime: str = "grpc", **job: Any
) -> Iterator[Sites]:
    """Start a site for each table, as `silofit.fit` does, and hand them over. Flower's strategies do not mask sums."""
    made = make_job(None, target=target, **job | {"secure": "off"})
    sources = site_sources(data, made, site_column, ReadOptions())
    with local_grid(runtime, sources, Policy.unrestricted()) as grid:
        yield Sites(
            grid, Setup(store=Store(None, made), sites=len(sources), names=tuple(sources), wait=20.0 + len(sources))
        )
