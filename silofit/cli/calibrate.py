"""`silofit calibrate`"""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import say
from silofit_common.errors import InputError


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
    from silofit.predict.writing import write_scores
    from silofit_client.tables.reading import Source

    if out.resolve() in (path.resolve() for path in (model_path, scores, labels, new) if path):
        raise InputError(f"--out would replace {out}, which is an input. Choose another file.")
    line, rows = calibration.calibrate(model_path, scores, Source(labels, shared.reading_from(options)), new)
    write_scores(out, rows)
    slope = line.coefficients[calibration.SCORE]
    say(f"From {line.rows:,} people with a known outcome, the log odds are {line.intercept:.5g} + {slope:.5g} × score.")
    say(f"The probabilities are in {out}. Nothing left this machine.")
