"""`silofit demo`"""

from pathlib import Path

import click
from click.core import ParameterSource

from silofit.cli import options as shared
from silofit_common.errors import InputError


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
