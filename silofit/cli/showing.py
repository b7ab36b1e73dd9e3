"""What a command prints when its run has ended."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from silofit_common.console import say

if TYPE_CHECKING:
    from silofit_common.results.description import Finding
    from silofit_server.sitting import StudyRun


def show_result(result: "Finding", out: Path | None) -> None:
    from silofit_common.results.model import ModelFile
    from silofit_server.report.summary import summary_text

    click.echo(summary_text(result))
    if out:
        kind, name = ("model", "model.json") if isinstance(result, ModelFile) else ("description", "description.csv")
        say(f"The {kind} is {out / name}, and the report is {out / 'report.html'}.")


def show_study(outcome: "StudyRun", out: Path) -> None:
    from silofit_server.report.summary import study_text

    click.echo(study_text(outcome.results))
    say(f"The report is {out / 'report.html'}, and the tables for a paper are {out / 'tables.docx'}, .tex and .html.")
    if error := outcome.error():
        raise error
