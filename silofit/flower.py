"""Silofit for Flower users: the ServerApp that `flwr run` starts, and our sites under a strategy of your own."""

import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import silofit_common  # noqa: F401  (switches off Flower's telemetry before Flower is imported)

# isort: split
from flwr.app import Context
from flwr.clientapp.typing import Mod
from flwr.serverapp import Grid, ServerApp
from threadpoolctl import threadpool_limits

from silofit.launch.hosting import Sites as Sites
from silofit.launch.hosting import hosted
from silofit.launch.local import starting_model
from silofit.launch.order import Launch
from silofit.launch.sources import site_sources
from silofit_client.tables.options import ReadOptions
from silofit_common.errors import InputError, SilofitError
from silofit_common.results.loading import load_model
from silofit_common.spec.job import make_job
from silofit_common.spec.study import Study
from silofit_server.grids.flower_grid import FlowerGrid
from silofit_server.report.summary import summary_text
from silofit_server.session.progress import Lines
from silofit_server.session.session import Setup
from silofit_server.session.store import Store
from silofit_server.study.run import run, scoring_setup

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
    events = _Events(config["events"])
    sites = int(config["sites"])
    wait = float(config["wait"])
    try:
        if config["score"]:
            setup = scoring_setup(load_model(config["score"]), sites, (), wait, events)
        else:
            job = make_job(Path(config["job"]))
            store = Store(Path(config["out"]), job, config["resume"], config["overwrite"])
            setup = Setup(store=store, sites=sites, wait=wait, start=starting_model(job), progress=events)
        with threadpool_limits(1):
            model = run(FlowerGrid(grid, setup.store.job.analysis.round_timeout), setup)
    except SilofitError as error:
        events.emit("end", error.status, str(error))
        raise
    if not config["score"]:
        print(summary_text(model))
    events.emit("end", 0, "")


@contextmanager
def federation(
    data: Any,
    target: str | None = None,
    *,
    site_column: str | None = None,
    runtime: str | None = None,
    mods: Sequence[Mod] = (),
    policy: Path | str | None = None,
    read: dict[str, Any] | None = None,
    **job: Any,
) -> Iterator[Sites]:
    """Start a site for each table, as `silofit.fit` does, and hand them over. Flower's strategies do not mask sums.

    `mods` are Flower client mods. The runtime is "grpc", or "inline" if a mod is not one of Flower's own functions.
    """
    made = make_job(None, target=target, **job)
    portable = all(inspect.isfunction(mod) and mod.__module__.startswith("flwr.") for mod in mods)
    if runtime not in (None, "inline") and not (runtime == "grpc" and portable):
        raise InputError('federation takes runtime="inline", or "grpc" if all its mods are Flower\'s own functions.')
    sources = site_sources(data, Study.of(made), site_column, ReadOptions.of(read))
    rules = Launch.of(policy=policy).site_policy()
    with hosted(runtime or ("grpc" if portable else "inline"), sources, made, rules, mods) as sites:
        yield sites
