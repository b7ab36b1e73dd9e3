"""The commands that run a whole federation on this machine: `fit`, `describe`, `validate` and `demo`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from silofit.cli import options as shared
from silofit.cli.showing import show_outcome
from silofit.launch.process import begin_imports, settle_arrow
from silofit_common.console import printable
from silofit_common.errors import InputError
from silofit_common.spec.options import DESCRIBING, OF_PROPENSITY

if TYPE_CHECKING:
    from silofit_common.spec.study import Study


@click.command(short_help="Fit a model with one site for each file, all on this machine.")
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option(required=False)
@shared.screen_option
@shared.local_run_options
@shared.resume_option
@shared.overwrite_option
@shared.job_options
@shared.read_options
def fit(files: tuple[Path, ...], out: Path | None, **options: Any) -> None:
    """Run a whole federation on this machine. Each file is a site, named by its stem."""
    if out is None and not options["screen"]:
        raise click.MissingParameter(param_hint="'--out'", param_type="option")
    begin_imports()
    _fit_on_this_machine(shared.study_from(options), files, out, options)


def _fit_on_this_machine(study: "Study", files: tuple[Path, ...], out: Path | None, options: dict[str, Any]) -> None:
    from silofit.launch.local import launch_study, screen_study
    from silofit.launch.order import Launch
    from silofit.launch.sources import by_site_column, site_sources

    study = study.changed(partial(by_site_column, site_column=options["site_column"]))
    sources = site_sources(files, study, options["site_column"], shared.reading_from(options))
    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "resume", "overwrite")})
    if options.get("screen"):
        click.echo(printable(screen_study(sources, study, how).in_words()))
    else:
        show_outcome(launch_study(sources, study, how), out)


@click.command(short_help='Describe the pooled rows, as in the "Table 1" of a paper.')
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@click.option(
    "--columns", "describe", metavar="A,B", help="Default: all that the sites share, but for dates, ids and free text."
)
@shared.out_option(required=False, text="A folder for description.csv and the report.")
@shared.local_run_options
@shared.overwrite_option
@partial(shared.job_options, only=set(DESCRIBING[1:]) - set(OF_PROPENSITY))
@shared.read_options
def describe(files: tuple[Path, ...], out: Path | None, **options: Any) -> None:
    """Counts, means, sds and quartiles, overall or --by a column or by site. Each file is a site."""
    begin_imports()
    from silofit.api import run_description
    from silofit.launch.order import Launch

    settle_arrow()
    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "overwrite")})
    given = shared.given_job_options(options)
    show_outcome(run_description(files, options["site_column"], shared.reading_from(options), how, **given), out)


@click.command(short_help="Measure how well a stored model predicts other rows.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option(text="A folder for validation.csv and the report.")
@shared.local_run_options
@shared.overwrite_option
@partial(shared.job_options, only={"at", "where", "na", "recode", "event", "censored", "secure"})
@shared.read_options
def validate(model_path: Path, files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Discrimination, calibration and errors, pooled and by site. Each file is a site."""
    begin_imports()
    from silofit.study_files import read_study

    study = read_study(None, validate=str(model_path), **shared.given_job_options(options))
    _fit_on_this_machine(study, files, out, options | {"resume": False})


@click.command(short_help="Run the main job on built-in data, with real processes.")
@shared.out_option(required=False, text="The folder for the results. Default: a new temporary one.")
@click.option(
    "--mode",
    type=click.Choice(["horizontal", "vertical", "transfer"]),
    default="horizontal",
    show_default=True,
    help="How the sites divide the penguins: by rows, by columns, or with few in common.",
)
@click.option("--study", is_flag=True, help="Run a whole study, from its Table 1 to the tables of a paper.")
@shared.overwrite_option
def demo(out: Path | None, mode: str, study: bool, overwrite: bool) -> None:
    """Predict the body mass of Palmer penguins across sites, beside the pooled fit and each site alone."""
    from silofit.demo import run_demo

    if study and click.get_current_context().get_parameter_source("mode") is not ParameterSource.DEFAULT:
        raise InputError("--study has its own sites, so it takes no --mode.")
    click.echo(run_demo("study" if study else mode, out, overwrite))
