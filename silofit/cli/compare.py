"""`silofit compare`"""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import say
from silofit_common.errors import InputError


@click.command(short_help="Run strategies side by side, with the pooled fit and each site alone.")
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option(text="The folder for the table, the CSV file and the plots.")
@shared.site_column_option
@click.option("--seeds", type=click.IntRange(1, 1000), default=3, show_default=True, help="Runs of each setting.")
@click.option(
    "--stragglers",
    default="0",
    metavar="F",
    help="The share of the picked sites that finish only part of their epochs.",
)
@click.option("--policy", type=shared.PATH, metavar="TOML", help="Apply this policy at every site.")
@click.option(
    "--truth", type=shared.PATH, metavar="JSON", help="The true slopes. Default: a truth.json beside the files."
)
@shared.overwrite_option
@shared.job_options
@shared.read_options
def compare(files: tuple[Path, ...], out: Path, seeds: int, stragglers: str, **options: Any) -> None:
    """Compare settings on the same sites, in this process.

    These take lists, such as --strategy fedavg,fedprox --mu 0.01,1: --strategy, --loss, --fraction, --local-epochs,
    --batch-size, --mu, --lr, --rounds, --delta, --l1, --l2, --scaling, --server-lr, --momentum, --aggregate, --sampling
    and --stragglers. A strategy may be a Flower strategy of your own, as FILE.py:NAME or MODULE:NAME.
    """
    from silofit.compare import comparison, generate, results
    from silofit.compare.settings import settings_from
    from silofit.launch.sources import site_sources
    from silofit_common.spec.study import Study

    settings = settings_from(options["config"], shared.given_job_options(options), stragglers)
    if (out / results.CSV_NAME).exists() and not options["overwrite"]:
        raise InputError(f"{out} holds a comparison. Choose another --out, or replace it with --overwrite.")
    sources = site_sources(files, Study.of(settings[0].job), options["site_column"], shared.reading_from(options))
    beside = files[0].with_name("truth.json")
    truth = generate.read_truth(options["truth"] or beside) if options["truth"] or beside.is_file() else None
    click.echo(
        results.write_results(
            comparison.compare(sources, settings, seeds, say, policy=options["policy"], truth=truth), out
        )
    )
    say(f"The table, {results.CSV_NAME}, rounds.csv and the figures are in {out}.")
