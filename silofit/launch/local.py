"""The part of a local run that is the same for every runtime."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from silofit.launch.start import starting_model
from silofit_client.policy import Policy
from silofit_client.tables.reading import Source
from silofit_common.errors import InputError, SilofitError
from silofit_common.job import Job
from silofit_common.model import ModelFile
from silofit_server.progress import Progress

if TYPE_CHECKING:
    from flwr.serverapp import Grid

    from silofit_server.store import Store

RUNTIMES = ("grpc", "inline", "superlink")
MOST_PROCESSES_BY_DEFAULT = 16


@dataclass(frozen=True)
class Launch:
    runtime: str | None = None
    out: Path | None = None
    policy: Path | None = None  # without one, the sites refuse nothing
    resume: bool = False
    overwrite: bool = False
    progress: Progress = field(default_factory=Progress)
    stragglers: float = 0.0


@dataclass(frozen=True)
class Outcome:
    model: ModelFile
    store: "Store"


def launch(sources: Mapping[str, Source], job: Job, how: Launch) -> Outcome:
    runtime = how.runtime or ("grpc" if len(sources) <= MOST_PROCESSES_BY_DEFAULT else "inline")
    if runtime not in RUNTIMES:
        raise InputError(f"The runtime is one of {', '.join(RUNTIMES)}, not '{runtime}'.")
    if job.mode == "transfer" and job.source is None:
        job = job.model_copy(update={"source": next(iter(sources))})
    policy = Policy.load(how.policy) if how.policy else Policy.unrestricted()
    # The clients start first, so that they import Flower while this process does.
    with nullcontext() if runtime == "superlink" else local_grid(runtime, sources, policy) as grid:
        from silofit_server.app import serve
        from silofit_server.session import Setup
        from silofit_server.store import Store

        store, start = Store(how.out, job, how.resume, how.overwrite), starting_model(job)
        if store.checkpoint.finished:
            how.progress.say(f"The run in {how.out} has already finished.")
            return Outcome(ModelFile.load(how.out or ""), store)
        if grid is None:
            from silofit.launch.superlink import run_on_superlink

            return Outcome(run_on_superlink(sources, job, policy, how), store)
        # A local site that has died will not come back, so the wait only has to cover start-up.
        setup = Setup(
            store, len(sources), tuple(sources), 20.0 + len(sources), start, None, how.stragglers, how.progress
        )
        return Outcome(serve(grid, setup), store)


@contextmanager
def local_grid(runtime: str, sources: Mapping[str, Source], policy: Policy) -> Iterator["Grid"]:
    """A Grid with a site for each source. One BLAS thread each suits a shared machine, and gives the same bits."""
    complaints: list[str] = []
    if runtime == "grpc":
        from silofit.launch.grpc import grpc_grid as make_grid
    else:
        from silofit.launch.inline import inline_grid as make_grid
    try:
        with threadpool_limits(1), make_grid(sources, policy, complaints) as grid:
            yield grid
    except SilofitError as error:
        add_complaints(error, complaints)
        raise


def add_complaints(error: SilofitError, complaints: list[str]) -> None:
    """The user of a local run owns every site, so one message can hold what the sites kept to themselves."""
    news = [line for line in dict.fromkeys(complaints) if not line.startswith("Refused, by")]
    error.args = ("\n  ".join([str(error), *news[:4]]),)
