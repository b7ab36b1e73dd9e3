"""What a command prints when its run has ended."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from silofit_common.console import say

if TYPE_CHECKING:
    from silofit_common.results.result import Result
    from silofit_server.study.folders import StudyOutcome


def show_results(results: Mapping[str, "Result"], out: Path | None) -> None:
    """Print a job's result or a study's results, and say where their files are."""
    from silofit_common.spec.study import UNNAMED
    from silofit_server.report.summary import study_text, summary_text

    only = results.get(UNNAMED)
    click.echo(summary_text(only) if only else study_text(results))
    if out and only:
        shown = Path(only.shown_file)
        verb = "are in" if shown.stem.endswith("s") else "is"
        say(f"The {shown.stem} {verb} {out / shown}, and the report is {out / 'report.html'}.")
    elif out:
        tables = f"{out / 'tables.docx'}, .tex and .html"
        say(f"The report is {out / 'report.html'}, and the tables for a paper are {tables}.")


def show_outcome(outcome: "StudyOutcome", out: Path | None) -> None:
    """Print the results, and then raise the error of any analyses that failed."""
    show_results(outcome.results, out)
    if error := outcome.error():
        raise error
