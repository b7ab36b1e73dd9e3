"""`silofit fit`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from silofit.cli import options as shared
from silofit.cli.showing import show_outcome

if TYPE_CHECKING:
    from silofit_common.spec.study import Study


@click.command(short_help="Fit a model with one site for each file, all on this machine.")
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option()
@shared.site_column_option
@shared.runtime_option
@shared.local_policy_option
@shared.resume_option
@shared.overwrite_option
@shared.job_options
@shared.read_options
def fit(files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Run a whole federation on this machine. Each file is a site, named by its stem."""
    fit_on_this_machine(shared.study_from(options), files, out, options)


def fit_on_this_machine(study: "Study", files: tuple[Path, ...], out: Path, options: dict[str, Any]) -> None:
    from silofit.launch.local import launch_study
    from silofit.launch.order import Launch
    from silofit.launch.sources import by_site_column, site_sources

    study = study.changed(partial(by_site_column, site_column=options["site_column"]))
    sources = site_sources(files, study, options["site_column"], shared.reading_from(options))
    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "resume", "overwrite")})
    show_outcome(launch_study(sources, study, how), out)
