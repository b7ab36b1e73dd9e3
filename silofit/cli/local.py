"""Commands that run a whole federation on this machine."""

from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from silofit.cli import options as shared
from silofit.cli.showing import show_result, show_study
from silofit_common.errors import InputError
from silofit_common.job import DESCRIBING, Job

runtime_option = click.option(
    "--runtime", type=click.Choice(["grpc", "inline", "superlink"]), help="Default: grpc, or inline above 16 sites."
)
policy_option = click.option(
    "--policy",
    type=shared.PATH,
    metavar="TOML",
    help="Hold every site to this policy, and enter the run in its ledger.",
)


@click.command(short_help="Run the main job on built-in data, with real processes.")
@shared.out_option(required=False, text="The folder for the results. Default: a new temporary one.")
@click.option(
    "--mode", type=click.Choice(["horizontal", "vertical", "transfer"]), default="horizontal", show_default=True
)
@click.option("--study", is_flag=True, help="Run a whole study, from its Table 1 to the tables of a paper.")
@shared.overwrite_option
def demo(out: Path | None, mode: str, study: bool, overwrite: bool) -> None:
    """Predict the body mass of Palmer penguins across sites, beside the pooled fit and each site alone."""
    from silofit.demo import run_demo

    if study and click.get_current_context().get_parameter_source("mode") is not ParameterSource.DEFAULT:
        raise InputError("--study has its own sites, so it takes no --mode.")
    click.echo(run_demo("study" if study else mode, out, overwrite))


@click.command(short_help="Fit a model with one site for each file, all on this machine.")
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option()
@shared.site_column_option
@runtime_option
@policy_option
@shared.resume_option
@shared.overwrite_option
@shared.job_options
@shared.read_options
def fit(files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Run a whole federation on this machine. Each file is a site, named by its stem."""
    work = shared.work_from(options)
    from silofit.launch.local import launch, launch_study
    from silofit.launch.order import Launch
    from silofit.launch.sources import by_site_column, site_sources

    work = by_site_column(work, options["site_column"])
    sources = site_sources(files, work, options["site_column"], shared.reading_from(options))
    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "resume", "overwrite")})
    if isinstance(work, Job):
        show_result(launch(sources, work, how).result, out)
    else:
        show_study(launch_study(sources, work, how), out)


@click.command(short_help='Describe the pooled rows, as in the "Table 1" of a paper.')
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@click.option(
    "--columns", "describe", metavar="A,B", help="Default: all that the sites share, but for dates, ids and free text."
)
@shared.out_option(required=False, text="A folder for description.csv and the report.")
@shared.site_column_option
@runtime_option
@policy_option
@shared.overwrite_option
@partial(shared.job_options, only=DESCRIBING[1:])
@shared.read_options
def describe(files: tuple[Path, ...], out: Path | None, **options: Any) -> None:
    """Counts, means, sds and quartiles, overall or --by a column or by site. Each file is a site."""
    from silofit.api import run_description
    from silofit.launch.order import Launch

    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "overwrite")})
    given = shared.given_job_options(options)
    show_result(run_description(files, options["site_column"], shared.reading_from(options), how, **given), out)
