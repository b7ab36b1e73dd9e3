"""The part of a local run that is the same for every runtime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from threadpoolctl import threadpool_limits

from silofit.launch.order import Launch, add_complaints
from silofit_client.release.policy import Policy
from silofit_client.tables.reading import Source, require_file
from silofit_common.errors import InputError, SilofitError
from silofit_common.job import Job, make_job
from silofit_common.results.description import Finding, load_result
from silofit_common.results.model import ModelFile
from silofit_common.study import Study

if TYPE_CHECKING:
    from silofit_server.grids.base import NamedGrid
    from silofit_server.session.store import Store
    from silofit_server.sitting import Sitting, StudyRun

RUNTIMES = ("grpc", "inline", "superlink")
MOST_PROCESSES_BY_DEFAULT = 16
TINY_RIDGE = 1e-6  # enough to fit a table with fewer rows than terms


@dataclass(frozen=True)
class Outcome:
    result: Finding
    store: "Store"

    @property
    def model(self) -> ModelFile:
        if not isinstance(self.result, ModelFile):
            raise InputError("This takes a model, and the job is a description.")
        return self.result


def _runtime(sources: Mapping[str, Source], how: Launch) -> str:
    runtime = how.runtime or ("grpc" if len(sources) <= MOST_PROCESSES_BY_DEFAULT else "inline")
    if runtime not in RUNTIMES:
        raise InputError(f"The runtime is one of {', '.join(RUNTIMES)}, not '{runtime}'.")
    return runtime


@contextmanager
def local_sitting(sources: Mapping[str, Source], how: Launch, complaints: list[str]) -> Iterator["Sitting"]:
    if (runtime := _runtime(sources, how)) == "superlink":
        raise InputError("A study or a live connection runs on the grpc or the inline runtime, and not on a SuperLink.")
    with local_grid(
        runtime, sources, Policy.load(how.policy) if how.policy else Policy.unrestricted(), (), complaints
    ) as grid:
        from silofit_server.sitting import Sitting

        yield Sitting(grid, len(sources), tuple(sources), 20.0 + len(sources), how.progress)


def launch_study(sources: Mapping[str, Source], study: Study, how: Launch) -> "StudyRun":
    complaints: list[str] = []
    with local_sitting(sources, how, complaints) as sitting:
        from silofit_server.sitting import StudyFolder, run_study

        with closing(StudyFolder(how.out, study, how.resume, how.overwrite)) as folder:
            outcome = folder.finished_run() or run_study(sitting, folder, starting_model)
    for error in list(outcome.failures.values())[-1:]:
        add_complaints(error, complaints)
    return outcome


def launch(sources: Mapping[str, Source], job: Job, how: Launch) -> Outcome:
    runtime = _runtime(sources, how)
    if job.lacks_source:
        job = job.model_copy(update={"source": next(iter(sources))})
    policy = Policy.load(how.policy) if how.policy else Policy.unrestricted()
    # The clients start first, so that they import Flower while this process does.
    with nullcontext() if runtime == "superlink" else local_grid(runtime, sources, policy) as grid:
        from silofit_server.run import run
        from silofit_server.session.session import Setup
        from silofit_server.session.store import Store

        start = starting_model(job)
        store = Store(how.out, job, how.resume, how.overwrite)
        if store.checkpoint.finished or grid is None:  # a SuperLink's ServerApp opens the folder for itself
            store.close()
        if store.checkpoint.finished:
            how.progress.say(f"The run in {how.out} has already finished.")
            return Outcome(load_result(how.out or Path(), job), store)
        if grid is None:
            from silofit.launch.superlink import run_on_superlink

            return Outcome(run_on_superlink(sources, job, policy, how), store)
        # A local site that has died will not come back, so the wait only has to cover start-up.
        setup = Setup(
            store=store,
            sites=len(sources),
            names=tuple(sources),
            wait=20.0 + len(sources),
            start=start,
            stragglers=how.stragglers,
            watch=how.watch,
            progress=how.progress,
        )
        return Outcome(run(grid, setup), store)


@contextmanager
def local_grid(
    runtime: str,
    sources: Mapping[str, Source],
    policy: Policy,
    mods: Sequence[Any] = (),
    complaints: list[str] | None = None,
) -> Iterator["NamedGrid"]:
    """A Grid with a site for each source. One BLAS thread each suits a shared machine, and gives the same bits."""
    complaints = [] if complaints is None else complaints
    if runtime == "grpc":
        from silofit.launch.grpc import grpc_grid as make_grid
    else:
        from silofit.launch.inline import inline_grid as make_grid
    try:
        with threadpool_limits(1), make_grid(sources, policy, complaints, mods) as grid:
            yield grid
    except SilofitError as error:
        add_complaints(error, complaints)
        raise


def starting_model(job: Job) -> ModelFile | None:
    """What --init FILE stands for."""
    if job.init is None or job.init == "random" or job.exact:
        return None
    path = Path(job.init)
    if path.is_dir() or path.suffix.lower() == ".json":
        return ModelFile.load(path)
    require_file(path)
    shared = job.model_dump(
        include={
            "target",
            "features",
            "formula",
            "where",
            "weights",
            "family",
            "link",
            "categorical",
            "na",
            "recode",
            "keep_case",
            "missing",
            "no_intercept",
            "id_column",
        }
    )
    ridge = make_job(**shared, strategy="exact", l2=TINY_RIDGE)
    return launch({"--init": Source(path)}, ridge, Launch(runtime="inline")).model
