"""The Python API."""

from pathlib import Path
from typing import Any

from silofit.launch.local import launch
from silofit.launch.order import Launch
from silofit.launch.sources import site_sources
from silofit.models.model import Model
from silofit_client.tables.options import ReadOptions
from silofit_common.job import make_job
from silofit_server.session.progress import Progress, on_standard_error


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
) -> Model:
    """Run a whole federation on this machine.

    `data` is a list of paths or data frames, one for each site; a dict of them by site name; or one table with
    `site_column`. Other keywords are the job's options, with underscores for hyphens. `read` takes the options
    for reading files, such as `decimal`, `sheet` and `missing_markers`. Raises InputError for bad input, and RunError
    for a run that failed.
    """
    made = make_job(Path(config) if config else None, target=target, **job)
    sources = site_sources(data, made, site_column, ReadOptions.of(read))
    progress = on_standard_error() if verbose else Progress()
    where = Launch(
        runtime=runtime,
        out=Path(out) if out else None,
        policy=Path(policy) if policy else None,
        resume=resume,
        overwrite=overwrite,
        progress=progress,
    )
    return Model.of(launch(sources, made, where).model)


def load(path: Path | str) -> Model:
    """Read a model.json, or the one in a run's folder."""
    return Model.load(path)
