"""The part of a local run that is the same for every runtime."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from silofit.launch.order import Launch, SiteCode, add_complaints
from silofit.launch.process import end_imports
from silofit_client.gate.policy import Policy
from silofit_client.tables.reading import Source, require_file
from silofit_common.errors import InputError, SilofitError
from silofit_common.results.loading import as_kind, load_model
from silofit_common.results.model import ModelFile
from silofit_common.spec.job import Job, make_job
from silofit_common.spec.strategies import EXACT
from silofit_common.spec.study import UNNAMED, Study

if TYPE_CHECKING:
    from silofit_server.grids.base import NamedGrid
    from silofit_server.study.folders import StudyOutcome
    from silofit_server.study.screening import Participants
    from silofit_server.study.sites import ConnectedSites

RUNTIMES = ("grpc", "inline", "superlink")
MOST_PROCESSES_BY_DEFAULT = 16
TINY_RIDGE = 1e-6  # enough to fit a table with fewer rows than terms

_OF_THE_MODEL = {
    "target", "features", "formula", "where", "weights", "family", "link", "categorical", "na", "recode", "keep_case",
    "codes",
    "missing", "no_intercept", "id_column",
}  # fmt: skip


def _runtime(sources: Mapping[str, Source], how: Launch) -> str:
    runtime = how.runtime or ("grpc" if len(sources) <= MOST_PROCESSES_BY_DEFAULT else "inline")
    if runtime not in RUNTIMES:
        raise InputError(f"The runtime is one of {', '.join(RUNTIMES)}, not '{runtime}'.")
    return runtime


@contextmanager
def local_sites(sources: Mapping[str, Source], how: Launch, complaints: list[str]) -> Iterator["ConnectedSites"]:
    runtime = _runtime(sources, how)
    if runtime == "superlink":
        raise InputError("A study or a live connection runs on the grpc or the inline runtime, and not on a SuperLink.")
    # The clients start first, so that they import their code while this process imports the server's.
    with local_grid(runtime, sources, how.site_policy(), how.code, complaints) as grid:
        from silofit_server.study.sites import ConnectedSites

        if runtime == "grpc":  # these come at the end of a run, and the clients are still starting
            import_module("scipy.special")
            if how.out:
                from silofit_server.report.page import template

                template("report")
                template("fit")
        end_imports()
        wait = 20.0 + len(sources)  # a local site that has died will not come back, so this only covers start-up
        yield ConnectedSites(
            grid, len(sources), tuple(sources), wait, how.progress, how.stragglers, how.watch, may_restart=False
        )


def launch_study(sources: Mapping[str, Source], study: Study, how: Launch) -> "StudyOutcome":
    study = study.changed(lambda job: job.but(source=next(iter(sources))) if job.analysis.lacks_source else job)
    how = replace(how, code=SiteCode.of(study.analyses.values()))
    if study.only_job and _runtime(sources, how) == "superlink":
        from silofit.launch.superlink import run_on_superlink

        end_imports()
        return run_on_superlink(sources, study, how)
    complaints: list[str] = []
    with local_sites(sources, how, complaints) as connected:
        from silofit_server.study.folders import StudyFolder

        with closing(StudyFolder(how.out, study, how.resume, how.overwrite)) as folder:
            outcome = folder.earlier_outcome(how.progress.say) or folder.run(connected, starting_model)
    if outcome.failures:
        add_complaints(list(outcome.failures.values())[-1], complaints)
    return outcome


def screen_study(sources: Mapping[str, Source], study: Study, how: Launch) -> "Participants":
    with local_sites(sources, how, []) as connected, connected.ending_on_error():
        return connected.screen(study)


def launch_model(sources: Mapping[str, Source], job: Job, how: Launch) -> ModelFile:
    result = launch_study(sources, Study.of(job), how).results[UNNAMED]
    return as_kind(ModelFile, result, "This takes a model, and the job is a description.")


@contextmanager
def local_grid(
    runtime: str,
    sources: Mapping[str, Source],
    policy: Policy,
    code: SiteCode,
    complaints: list[str] | None = None,
) -> Iterator["NamedGrid"]:
    """Yield a Grid with a site for each source. One BLAS thread each suits a shared machine and gives the same bits."""
    complaints = [] if complaints is None else complaints
    if runtime == "grpc":
        from silofit.launch.grpc import grpc_grid as make_grid
    else:
        from silofit.launch.inline import inline_grid as make_grid
    try:
        with threadpool_limits(1), make_grid(sources, policy, complaints, code) as grid:
            yield grid
    except SilofitError as error:
        add_complaints(error, complaints)
        raise


def starting_model(job: Job) -> ModelFile | None:
    """Return what --init FILE stands for: a stored model, or a fit to a table."""
    options = job.options
    if options.init in (None, "random") or "init" in job.unused:
        return None
    path = Path(str(options.init))
    if path.is_dir() or path.suffix.lower() == ".json":
        return load_model(path)
    require_file(path)
    ridge = make_job(**options.model_dump(include=_OF_THE_MODEL), strategy=EXACT, l2=TINY_RIDGE)
    return launch_model({"--init": Source(path)}, ridge, Launch(runtime="inline"))
