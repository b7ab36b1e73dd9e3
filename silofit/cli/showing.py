"""What a command prints when its run has ended."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from silofit_common.console import say

if TYPE_CHECKING:
    from silofit_common.results.result import Result
    from silofit_server.study.outcome import StudyOutcome


def show_result(result: "Result", out: Path | None) -> None:
    from silofit_server.report.summary import summary_text

    click.echo(summary_text(result))
    if out:
        shown = Path(result.shown_file)
        verb = "are in" if shown.stem.endswith("s") else "is"
        say(f"The {shown.stem} {verb} {out / shown}, and the report is {out / 'report.html'}.")


def show_study(outcome: "StudyOutcome", out: Path) -> None:
    from silofit_server.report.summary import study_text

    if outcome.study.only_job:
        [result] = outcome.results.values()
        show_result(result, out)
        return
    click.echo(study_text(outcome.results))
    say(f"The report is {out / 'report.html'}, and the tables for a paper are {out / 'tables.docx'}, .tex and .html.")
    if error := outcome.error():
        raise error
