"""The commands that use a stored model on this machine alone: `predict`, `adapt` and `calibrate`."""

import sys
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.launch.process import settle_arrow
from silofit_common.console import printable, say
from silofit_common.errors import InputError
from silofit_common.fields import by_column
from silofit_common.files import csv_text, refuse_finished_model, write_atomically


@click.command(short_help="Score the rows of one or more files.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@click.option("--site", metavar="NAME", help="Use this site's intercept, for a model with site effects.")
@click.option(
    "--interval", type=float, is_flag=False, flag_value=0.95, metavar="[LEVEL]", help="Add prediction intervals (0.95)."
)
@click.option(
    "--confidence",
    type=float,
    is_flag=False,
    flag_value=0.95,
    metavar="[LEVEL]",
    help="Add a confidence interval for each fitted value.",
)
@click.option(
    "--at", type=float, metavar="TIME", help="For a flexible model: predict survival, or incidence, by this time."
)
@click.option("--restricted-mean", is_flag=True, help="With --at: the mean time without the event, up to then.")
@click.option(
    "--where", metavar="CONDITION", help="Score only the rows that meet this. The job's filter does not apply."
)
@click.option(
    "--out",
    type=shared.PATH,
    metavar="FILE",
    help="CSV, or by its ending TSV, .gz or Parquet. Default: standard output.",
)
@click.option(
    "--na", multiple=True, metavar="COLUMN=VALUE", help="A code that means missing, besides the job's. Repeatable."
)
@click.option(
    "--match-ids", type=click.Choice(["strict", "loose"]), help="For a vertical model. Default: as it was fitted."
)
@shared.recode_option
@shared.read_options
def predict(
    model_path: Path,
    files: tuple[Path, ...],
    site: str | None,
    interval: float | None,
    out: Path | None,
    **options: Any,
) -> None:
    """Write each input row with a `prediction` column. Files are stacked, or joined by id for a vertical model."""
    from silofit.predict.columns import Asked
    from silofit.predict.prediction import Scorer, scored_rows
    from silofit.predict.streaming import scored_batches, streams, write_batches, write_scores, write_text
    from silofit_client.tables.reading import Source
    from silofit_common.results.loading import load_model

    settle_arrow()
    if out and out.resolve() in (path.resolve() for path in (model_path, *files)):
        raise InputError(f"--out would replace {out}, which is an input. Choose another file.")
    model = load_model(model_path)
    by_column(options["na"])  # refuses a code that is not COLUMN=VALUE
    model.job |= {
        "na": [*model.options.na, *options["na"]],
        "match_ids": options["match_ids"] or model.options.match_ids,
    }
    if interval is not None and options["confidence"] is not None:
        raise InputError("Give --interval or --confidence, not both.")
    level, kind = (interval, "prediction") if interval is not None else (options["confidence"], "confidence")
    sources = [Source(file, shared.reading_from(options)) for file in files]
    scorer = Scorer(model, Asked(site, level, kind, options["at"], options["restricted_mean"]), options["where"])
    for doubt in scorer.doubts():
        say(doubt)
    if streams(model, sources) and (out or not sys.stdout.isatty()):
        batches = scored_batches(model, sources, scorer, say)
        return write_batches(out, batches) if out else write_text(sys.stdout.buffer, batches)
    rows = scored_rows(model, sources, scorer, say)
    if out:
        write_scores(out, rows)
    else:
        text = csv_text(rows)
        print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    return None


@click.command(short_help="Tune a shared model to one site, locally.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.argument("file", type=shared.PATH)
@shared.out_option(text="The folder for the adapted model and its report.")
@click.option("--site", metavar="NAME", help="Start from this site's intercept, for a model with site effects.")
@shared.overwrite_option
@shared.recode_option
@shared.read_options
def adapt(model_path: Path, file: Path, out: Path, site: str | None, overwrite: bool, **options: Any) -> None:
    """Fit FILE while shrinking toward MODEL, as far as cross-validation advises. Nothing leaves this machine."""
    from silofit.predict import adaptation
    from silofit_client.tables.reading import Source
    from silofit_server.report.page import Page, Run

    if not overwrite:
        refuse_finished_model(out)
    model = adaptation.adapt(model_path, Source(file, shared.reading_from(options)), site, say)
    write_atomically(out / "report.html", Page.of(model.file, Run()).html())
    model.save(out / "model.json")
    click.echo(model.summary())
    say(f"The model is {out / 'model.json'}, and the report is {out / 'report.html'}.")


@click.command(short_help="Turn a vertical model's scores into probabilities, locally.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.argument("scores", type=shared.PATH)
@click.argument("labels", type=shared.PATH)
@click.option("--apply", "new", type=shared.PATH, metavar="FILE", help="Other scores to convert. Default: SCORES.")
@click.option("--out", type=shared.PATH, metavar="FILE", required=True, help="For the scores and their probabilities.")
@shared.read_options
def calibrate(model_path: Path, scores: Path, labels: Path, new: Path | None, out: Path, **options: Any) -> None:
    """SCORES is what joint scoring wrote for people whose outcome is known, and LABELS is the table that has it."""
    from silofit import calibration
    from silofit.predict.streaming import write_scores
    from silofit_client.tables.reading import Source

    if out.resolve() in (path.resolve() for path in (model_path, scores, labels, new) if path):
        raise InputError(f"--out would replace {out}, which is an input. Choose another file.")
    line, rows = calibration.calibrate(model_path, scores, Source(labels, shared.reading_from(options)), new)
    write_scores(out, rows)
    slope = line.coefficients[calibration.SCORE]
    say(f"From {line.rows:,} people with a known outcome, the log odds are {line.intercept:.5g} + {slope:.5g} × score.")
    say(f"The probabilities are in {out}. Nothing left this machine.")
