"""`silofit describe`"""

from functools import partial
from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit.cli.showing import show_outcome
from silofit_common.spec.options import DESCRIBING, OF_PROPENSITY


@click.command(short_help='Describe the pooled rows, as in the "Table 1" of a paper.')
@click.argument("files", nargs=-1, required=True, type=shared.PATH)
@click.option(
    "--columns", "describe", metavar="A,B", help="Default: all that the sites share, but for dates, ids and free text."
)
@shared.out_option(required=False, text="A folder for description.csv and the report.")
@shared.site_column_option
@shared.runtime_option
@shared.local_policy_option
@shared.overwrite_option
@partial(shared.job_options, only=set(DESCRIBING[1:]) - set(OF_PROPENSITY))
@shared.read_options
def describe(files: tuple[Path, ...], out: Path | None, **options: Any) -> None:
    """Counts, means, sds and quartiles, overall or --by a column or by site. Each file is a site."""
    from silofit.api import run_description
    from silofit.launch.order import Launch

    how = Launch.of(out, verbose=True, **{name: options[name] for name in ("runtime", "policy", "overwrite")})
    given = shared.given_job_options(options)
    show_outcome(run_description(files, options["site_column"], shared.reading_from(options), how, **given), out)
