"""Silofit for Flower users: the ServerApp that `flwr run` starts, and our sites under a strategy of your own."""

import inspect
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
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
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.options import check_no_rule_is_named
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.grids.flower_grid import FlowerGrid
from silofit_server.report.summary import summary_text
from silofit_server.session.progress import Lines
from silofit_server.study.folders import StudyFolder
from silofit_server.study.sites import ConnectedSites, model_to_score

app = ServerApp()
USUAL_JOB_FILE = "job.toml"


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

    def round(self, done: int, total: int, loss: float, name: str = "loss") -> None:
        super().round(done, total, loss, name)
        self.emit("round", done, total, loss, name)


def _job_on_shards(config: dict[str, Any]) -> Job:
    """Return the job that the run's config spells out, in the words of Flower's examples."""
    own = {"mu": config["proximal-mu"]} if config["strategy"] == "fedprox" else {}
    return make_job(
        target="y",
        family="multinomial" if config["classes"] else "gaussian",
        strategy=config["strategy"],
        rounds=config["num-server-rounds"],
        fraction=config["fraction-train"],
        local_epochs=config["local-epochs"],
        seed=config["seed"],
        **own,
    )


def _all_the_nodes(grid: Grid) -> int:
    """Return their number, once it has stopped growing."""
    count = 0
    while count != (count := len(list(grid.get_node_ids()))) or not count:
        time.sleep(1.0)
    return count


@app.main()
def _main(grid: Grid, context: Context) -> None:
    config: dict[str, Any] = dict(context.run_config)
    events = _Events(config["events"])
    is_generated = not config["score"] and config["job"] == USUAL_JOB_FILE and not Path(USUAL_JOB_FILE).exists()

    def sites_for(job: Job) -> ConnectedSites:
        named = FlowerGrid(grid, job.analysis.round_timeout)
        count = _all_the_nodes(grid) if is_generated else int(config["sites"])
        return ConnectedSites(named, count, wait=float(config["wait"]), progress=events)

    try:
        if config["score"]:
            model = model_to_score(load_model(config["score"]))
            with threadpool_limits(1):
                sites_for(Job.of(model.options)).score(model)
        else:
            job = _job_on_shards(config) if is_generated else make_job(Path(config["job"]))
            check_no_rule_is_named(job.options)
            folder = StudyFolder(Path(config["out"]), Study.of(job), config["resume"], config["overwrite"])
            with closing(folder), threadpool_limits(1):
                print(summary_text(folder.run(sites_for(job), starting_model).results[UNNAMED]))
            print(f"The model and its report are in {Path(config['out']).resolve()}.")
    except SilofitError as error:
        events.emit("end", error.status, str(error))
        raise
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
    """Start a site for each table, as `silofit.fit` does, and hand them over.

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
