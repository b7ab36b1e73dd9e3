"""The commands for experiments: `compare`, and `partition`, which makes its sites."""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import say
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CLASSES, MAX_SITES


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
    --batch-size, --mu, --lr, --rounds, --delta, --l1, --l2, --scaling, --server-lr, --momentum, --aggregate,
    --sampling, --local, --availability and --stragglers. A strategy may be a Flower strategy of your own, as
    FILE.py:NAME or MODULE:NAME. In a list for --local, none is the usual mini-batch descent.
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


@click.command(short_help="Write non-IID shards, from a table or from a generator.")
@click.argument("file", required=False, type=shared.PATH)
@shared.out_option(text="The folder for the shards.")
@click.option("--target", metavar="COLUMN", help="The target column of FILE.")
@click.option(
    "--sites", type=click.IntRange(1, MAX_SITES), metavar="K", help="How many shards.  [default: 30 with --synthetic]"
)
@click.option(
    "--shift", "shifts", multiple=True, metavar="KIND[:STRENGTH]",
    help="none, covariate, prior, concept-drift, concept-shift or size. The strength defaults to 1. Repeatable.",
)  # fmt: skip
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="The same seed gives the same files."
)
@click.option("--rows", type=click.IntRange(1, 10**7), help="Generated rows in all.  [default: 500 for each site]")
@click.option(
    "--features", type=click.IntRange(1, 1000), help="Generated features.  [default: 5, or 60 with --synthetic]"
)
@click.option(
    "--noise", type=click.FloatRange(0, 1e9), default=1.0, show_default=True, help="The sd of the generated noise."
)
@click.option(
    "--outliers", type=click.FloatRange(0, 1), default=0.0, help="The share of generated targets that are gross errors."
)
@click.option("--synthetic", metavar="ALPHA,BETA", help="Generate the FedProx paper's synthetic(α, β).")
@click.option(
    "--classes",
    type=click.IntRange(2, MAX_CLASSES),
    metavar="N",
    help="With --synthetic, the target is one of N classes, as published. Default: a number.",
)
@shared.overwrite_option
@shared.read_options
def partition(
    file: Path | None,
    out: Path,
    target: str | None,
    sites: int | None,
    shifts: tuple[str, ...],
    seed: int,
    **options: Any,
) -> None:
    """Split FILE into one file for each site. With no FILE, generate the data, and write its true coefficients too."""
    from silofit.compare import generate, shards
    from silofit.compare.shifts import parse_shifts
    from silofit_client.tables.reading import Source

    strengths = parse_shifts(shifts)
    noise = options["noise"]
    outliers = options["outliers"]
    shards.check_folder(out, options["overwrite"], file)
    if options["classes"] and (outliers or not options["synthetic"]):
        raise InputError("--classes is for --synthetic, and takes no --outliers.")
    if options["synthetic"]:
        if file or strengths or options["rows"]:
            raise InputError("--synthetic has its own sizes and shifts, so it takes no FILE, --shift or --rows.")
        made = generate.synthetic(
            *generate.parse_alpha_beta(options["synthetic"]),
            seed,
            sites or 30,
            options["features"] or 60,
            noise,
            outliers,
            options["classes"],
        )
    elif sites is None:
        raise InputError("Give --sites K, the number of shards.")
    elif file is None:
        made = generate.linear(
            sites, strengths, seed, options["rows"] or 500 * sites, options["features"] or 5, noise, outliers
        )
    elif target is None or options["rows"] or options["features"] or outliers:
        raise InputError("With a FILE, give --target, and leave out --rows, --features and --outliers.")
    else:
        made = shards.split_table(Source(file, shared.reading_from(options)), target, sites, strengths, seed, say)
    click.echo(shards.write_shards(made, out))
