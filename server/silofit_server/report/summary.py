"""Tables for the terminal. They are padded text with no markup, so a name can never be taken for anything else."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import singledispatch

from rich.cells import cell_len

from silofit_common.console import printable
from silofit_common.names import counted
from silofit_common.results.flow import flow_table
from silofit_common.results.loading import results_of_kind
from silofit_common.results.model import ModelFile
from silofit_common.results.record import TextTable
from silofit_common.results.result import Result
from silofit_server.report.exhibit import each_once
from silofit_server.report.exhibits import exhibits_of, findings_of
from silofit_server.report.model_tables import models_table
from silofit_server.report.paper import PaperTable
from silofit_server.report.sentences import facts, headline
from silofit_server.report.shortfall import shortfall, shortfalls
from silofit_server.report.tables import coefficient_table, section_tables, site_table


def table_text(headings: Sequence[str], lines: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are text, and the others are set to the right."""
    widths = [max(cell_len(cell) for cell in column) for column in zip(headings, *lines, strict=True)]

    def padded(line: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        return "  ".join(
            cell + gap if i < left else gap + cell for i, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ).rstrip()

    return printable("\n".join(padded(line) for line in (headings, ["-" * width for width in widths], *lines)))


def paper_text(table: PaperTable) -> str:
    parts = [table.caption, table_text(table.headings, table.lines), textwrap.fill(table.footnote, 110)]
    return printable("\n".join(filter(None, parts)))


def study_text(results: Mapping[str, Result]) -> str:
    """The models' own tables are given side by side."""
    models = results_of_kind(ModelFile, results)
    found = ((findings_of if name in models else exhibits_of)(each, name) for name, each in results.items())
    tables = [each.table for each in each_once([exhibit for own in found for exhibit in own])]
    tables += models_table("The models side by side", models).in_parts(150) if models else []
    return "\n\n".join([*map(printable, shortfalls(results)), *map(paper_text, tables)])


@singledispatch
def summary_text(result: Result) -> str:
    return "\n\n".join(paper_text(each.table) for each in exhibits_of(result))


@summary_text.register
def _model_text(model: ModelFile) -> str:
    opening = [headline(model)]
    if model.rounds > 1:
        opening.append(counted(model.rounds, "round"))
    if model.exchanges:
        opening.append(counted(model.exchanges, "exchange"))
    tables = [*section_tables(model), site_table(model)]
    if model.flow or any(site.excluded or site.dropped or site.suppressed for site in model.sites.values()):
        tables.insert(-1, TextTable(*flow_table(model)))
    coefficients = coefficient_table(model)
    blocks = [
        shortfall(model),
        ", ".join(opening) + ".",
        table_text(coefficients.headings, coefficients.lines),
        "\n".join(facts(model)),
        *(table_text(table.headings, table.lines) for table in tables),
        *(paper_text(each.table) for each in findings_of(model)),
        model.masking_sentence(),
    ]
    return printable("\n\n".join(block for block in blocks if block))
