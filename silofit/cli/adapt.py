"""`silofit adapt`"""

from pathlib import Path
from typing import Any

import click

from silofit.cli import options as shared
from silofit_common.console import say
from silofit_common.files import refuse_finished_model, write_atomically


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
