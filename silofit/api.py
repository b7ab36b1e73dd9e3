"""The Python API."""

import warnings
from collections.abc import Sequence
from functools import partial, singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silofit.launch.local import launch_study
from silofit.launch.order import Launch
from silofit.launch.sources import by_site_column, describable, site_sources
from silofit.predict.frames import data_frame
from silofit.predict.model import Model
from silofit.study_files import read_study
from silofit_client.tables.options import ReadOptions
from silofit_common.errors import InputError
from silofit_common.names import key, tidy
from silofit_common.results import validation
from silofit_common.results.curves import Curves
from silofit_common.results.description import HEADINGS, Description
from silofit_common.results.model import ModelFile
from silofit_common.results.rates import RateTable
from silofit_common.results.result import Result
from silofit_common.spec.job import make_job
from silofit_common.spec.study import UNNAMED, Study
from silofit_server.report.table_one import description_table
from silofit_server.session.store import whole_history

if TYPE_CHECKING:
    from silofit_server.study.folders import StudyOutcome


def fit(
    data: Any,
    target: str | None = None,
    *,
    site_column: str | None = None,
    runtime: str = "inline",
    out: Path | str | None = None,
    config: Path | str | None = None,
    policy: Path | str | None = None,
    read: dict[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    **job: Any,
) -> Any:
    """Run a whole federation on this machine. Returns a Model, or for `curves` a data frame.

    `data` is a list of paths or data frames, one for each site; a dict of them by site name; or one table with
    `site_column`. Other keywords are the job's options, with underscores for hyphens. `read` takes the options
    for reading files, such as `decimal`, `sheet` and `missing_markers`. Raises InputError for bad input, and RunError
    for a run that failed.
    """
    study = _study_of(config, site_column, target=target, **job)
    if not study.only_job or study.only_job.options.describe:
        raise InputError(
            "fit returns one model. Use silofit.run_study for a study, and silofit.describe for a description."
        )
    sources = site_sources(data, study, site_column, ReadOptions.of(read))
    how = Launch.of(runtime=runtime, out=out, policy=policy, resume=resume, overwrite=overwrite, verbose=verbose)
    return _met_with_its_history(launch_study(sources, study, how), UNNAMED, how.out)


def _met_with_its_history(outcome: "StudyOutcome", name: str, out: Path | None) -> Any:
    result = outcome.results[name]
    if not isinstance(result, ModelFile):
        return as_users_meet(result)
    if out:
        return Model(result, whole_history(out / name))
    return Model(result, list(outcome.stores[name].history()) if name in outcome.stores else None)


def _study_of(config: Path | str | None, site_column: str | None, **options: Any) -> Study:
    study = read_study(Path(config) if config else None, **options)
    return study.changed(partial(by_site_column, site_column=site_column))


def describe(
    data: Any,
    columns: Sequence[str] | str | None = None,
    *,
    by: str | None = None,
    site_column: str | None = None,
    runtime: str = "inline",
    out: Path | str | None = None,
    policy: Path | str | None = None,
    read: dict[str, Any] | None = None,
    overwrite: bool = False,
    layout: str = "tidy",
    **job: Any,
) -> Any:
    """Return a "Table 1" as a data frame: the lines of description.csv, or with `layout="paper"` the table itself."""
    how = Launch.of(runtime=runtime, out=out, policy=policy, overwrite=overwrite)
    outcome = run_description(data, site_column, ReadOptions.of(read), how, describe=columns, by=by, **job)
    return as_users_meet(outcome.results[UNNAMED], layout)


def run_description(
    data: Any, site_column: str | None, reading: ReadOptions, how: Launch, **options: Any
) -> "StudyOutcome":
    """Describe the named columns, or else all that can be described."""
    job = by_site_column(make_job(None, **options | {"describe": options.get("describe") or ["(all)"]}), site_column)
    sources = site_sources(data, Study.of(job), site_column, reading)
    if not options.get("describe"):
        given = job.options
        declared = (tidy(each.partition("=")[0]) for each in (*given.bounds, *given.levels))
        names = [name for name in declared if key(name) != key(given.by or "")]
        names = names or describable(sources, given.by, given.id_column)
        job = job.but(describe=tuple(names), target=names[0])
    return launch_study(sources, Study.of(job), how)


def run_study(
    data: Any,
    config: Path | str,
    *,
    site_column: str | None = None,
    runtime: str = "inline",
    out: Path | str | None = None,
    policy: Path | str | None = None,
    read: dict[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    **defaults: Any,
) -> dict[str, Any]:
    """Run a study file. Returns each analysis by name: a Model, a data frame, or the error that ended it."""
    study = _study_of(config, site_column, **defaults)
    if study.only_job:
        raise InputError(f"{config} has no [[analysis]], so it is one job. Use silofit.fit.")
    how = Launch.of(runtime=runtime, out=out, policy=policy, resume=resume, overwrite=overwrite, verbose=verbose)
    outcome = launch_study(site_sources(data, study, site_column, ReadOptions.of(read)), study, how)
    for name, error in outcome.failures.items():
        warnings.warn(f"Analysis '{name}' did not finish. {error}", stacklevel=2)
    return {
        name: outcome.failures.get(name) or _met_with_its_history(outcome, name, how.out) for name in study.analyses
    }


@singledispatch
def as_users_meet(result: Result, layout: str = "tidy") -> Any:
    """Return the result as the Python API gives it. Each kind of result registers its own form."""
    raise NotImplementedError


@as_users_meet.register
def _as_model(result: ModelFile, layout: str = "tidy") -> Model:
    return Model(result)


@as_users_meet.register
def _as_data_frame(result: Description, layout: str = "tidy") -> Any:
    if layout not in ("tidy", "paper"):
        raise InputError('The layout is "tidy" or "paper".')
    table = description_table("", result)
    frame = (
        data_frame(table.lines, columns=table.headings).set_index("")
        if layout == "paper"
        else data_frame(result.lines, columns=HEADINGS)
    )
    frame.attrs["notes"] = [*result.notes, *result.caveats]
    frame.attrs["balance"] = result.balance
    return frame


@as_users_meet.register
def _curves_as_data_frame(result: Curves, layout: str = "tidy") -> Any:
    """Return the lines of curves.csv. Its `attrs` have the rest."""
    headings, lines = result.table
    frame = data_frame(lines, columns=headings)
    frame.attrs = result.model_dump(
        include={"notes", "approximate", "causes", "log_rank", "fine_gray", "median_follow_up", "events", "person_time"}
    )
    frame.attrs["balance"] = result.balance
    frame.attrs["restricted_means"] = {
        each.group: each.restricted_means for each in result.curves if each.cause is None
    }
    frame.attrs["medians"] = {each.group: each.median for each in result.curves if each.cause is None}
    return frame


@as_users_meet.register
def _rates_as_data_frame(result: RateTable, layout: str = "tidy") -> Any:
    """Return the lines of rates.csv."""
    headings, lines = result.table
    frame = data_frame(lines, columns=headings)
    frame.attrs = {"notes": result.notes}
    return frame


@as_users_meet.register
def _validation_as_data_frame(result: validation.ValidationResult, layout: str = "tidy") -> Any:
    """Return the lines of validation.csv."""
    frame = data_frame(result.performance.lines, columns=validation.HEADINGS)
    frame.attrs = {"notes": result.notes} | result.performance.model_dump(include={"calibration", "decision_curve"})
    return frame


def validate(model: Path | str, data: Any, **options: Any) -> Any:
    """Return a stored model's performance on these sites, as validation.csv has it. The keywords are `fit`'s."""
    return fit(data, validate=str(model), **options)


def load(path: Path | str) -> Model:
    """Read a model.json, or the one in a run's folder."""
    return Model.load(path)
