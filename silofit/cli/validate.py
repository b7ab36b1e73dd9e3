"""`silofit validate`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.cli.fit import fit_on_this_machine


@click.command(short_help="Measure how well a stored model predicts other rows.")
@click.argument("model_path", metavar="MODEL", type=shared.PATH)
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@shared.out_option(text="A folder for validation.csv and the report.")
@shared.site_column_option
@shared.runtime_option
@shared.local_policy_option
@shared.overwrite_option
@partial(shared.job_options, only={"where", "na", "recode", "event", "censored", "secure"})
@shared.read_options
def validate(model_path: Path, files: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Discrimination, calibration and errors, pooled and by site. Each file is a site."""
    from silofit_common.results.studies import read_study

    study = read_study(None, validate=str(model_path), **shared.given_job_options(options))
    fit_on_this_machine(study, files, out, options | {"resume": False})
