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
from threadpoolctl import threadpool_limits

from silofit.launch.local import local_grid
from silofit.launch.sources import site_sources
from silofit.launch.start import starting_model
from silofit.model import Model
from silofit.summary import summary_text
from silofit_client.policy import Policy
from silofit_client.tables.options import ReadOptions
from silofit_common.errors import SilofitError
from silofit_common.job import make_job
from silofit_common.model import ModelFile
from silofit_common.protocol.training import JOB_ENTRY
from silofit_server.app import serve
from silofit_server.horizontal import take_survey
from silofit_server.outcome import evaluated_model
from silofit_server.progress import Lines
from silofit_server.run import convene, open_session, scoring_setup
from silofit_server.session import Fit, Setup
from silofit_server.store import Store
from silofit_server.strategies.fedavg import FedAvg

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
            setup = Setup(store, sites, (), wait, starting_model(job), progress=events)
        with threadpool_limits(1):
            model = serve(grid, setup)
    except SilofitError as error:
        events.emit("end", error.status, str(error))
        raise
    if not config["score"]:
        print(summary_text(model))
    events.emit("end", 0, "")


class Sites:
    """Surveyed sites, ready for `strategy.start(sites.grid, sites.arrays, train_config=sites.config, ...)`."""

    def __init__(self, grid: Grid, setup: Setup) -> None:
        self._session = open_session(grid, setup)
        convene(self._session)
        self._survey = take_survey(self._session)
        self._ours = FedAvg(self._session, self._survey, None)
        weights = self._ours.state.weights
        self.grid, self.count, self.arrays = grid, len(self._session.federation.roster), ArrayRecord([weights])
        self.config = ConfigRecord({JOB_ENTRY: self._ours.request(1, weights).pack(), "lr": self._ours.step(1)})

    def model(self, arrays: ArrayRecord) -> Model:
        """The model that these weights stand for, evaluated at the sites."""
        state, job = self._ours.state, self._session.job
        fit = Fit(
            state.plan,
            arrays.to_numpy_ndarrays()[0],
            self._survey.target_size,
            {},
            0,
            state.delta if job.loss == "huber" else None,
        )
        model = evaluated_model(self._session, self._survey, fit)
        return Model.of(model.model_copy(update={"job": model.job | {"strategy": "custom"}}))


@contextmanager
def federation(
    data: Any, target: str, *, site_column: str | None = None, runtime: str = "grpc", **job: Any
) -> Iterator[Sites]:
    """Start a site for each table, as `silofit.fit` does, and hand them over. Flower's strategies do not mask sums."""
    made = make_job(None, target=target, **job | {"secure": "off"})
    sources = site_sources(data, made, site_column, ReadOptions())
    with local_grid(runtime, sources, Policy.unrestricted()) as grid:
        yield Sites(grid, Setup(Store(None, made), len(sources), tuple(sources), 20.0 + len(sources)))
