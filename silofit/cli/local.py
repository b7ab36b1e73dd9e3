"""Commands that run a whole federation on this machine."""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import say


@click.command(short_help="Run the main job on built-in data, with real processes.")
@shared.out_option(required=False, text="The folder for the results. Default: a new temporary one.")
@click.option(
    "--mode", type=click.Choice(["horizontal", "vertical", "transfer"]), default="horizontal", show_default=True
)
@shared.overwrite_option
def demo(out: Path | None, mode: str, overwrite: bool) -> None:
    """Predict the body mass of Palmer penguins across sites, beside the pooled fit and each site alone."""
    from silofit.demo import run_demo

    click.echo(run_demo(mode, out, overwrite))


@click.command(short_help="Fit a model with one site for each file, all on this machine.")
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option()
@shared.site_column_option
@click.option(
    "--runtime", type=click.Choice(["grpc", "inline", "superlink"]), help="Default: grpc, or inline above 16 sites."
)
@click.option(
    "--policy",
    type=shared.PATH,
    metavar="TOML",
    help="Hold every site to this policy, and enter the run in its ledger.",
)
@shared.resume_option
@shared.overwrite_option
@shared.job_options
@shared.read_options
def fit(files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Run a whole federation on this machine. Each file is a site, named by its stem."""
    job = shared.job_from(options)

    from silofit.launch.local import launch
    from silofit.launch.order import Launch
    from silofit.launch.sources import site_sources
    from silofit_server.report.summary import summary_text
    from silofit_server.session.progress import on_standard_error

    sources = site_sources(files, job, options["site_column"], shared.reading_from(options))
    chosen = {name: options[name] for name in ("runtime", "policy", "resume", "overwrite")}
    how = Launch(out=out, progress=on_standard_error(), **chosen)
    click.echo(summary_text(launch(sources, job, how).model))
    say(f"The model is {out / 'model.json'}, and the report is {out / 'report.html'}.")
