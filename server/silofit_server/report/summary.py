"""Tables for the terminal. They are padded text with no markup, so a name can never be taken for anything else."""

from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from silofit_common.console import printable
from silofit_common.names import counted
from silofit_common.results.description import Description, Finding
from silofit_common.results.flow import flow_table
from silofit_common.results.model import ModelFile
from silofit_server.report import wording
from silofit_server.report.paper import PaperTable, description_table, models_table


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
    return printable(f"{table_text(table.headings, table.lines)}\n{table.footnote}").rstrip()


def study_text(results: Mapping[str, Finding]) -> str:
    blocks = [
        f"{printable(name)}\n{summary_text(each)}" for name, each in results.items() if isinstance(each, Description)
    ]
    models = {name: each for name, each in results.items() if isinstance(each, ModelFile)}
    return "\n\n".join([*blocks, *([paper_text(models_table("", models))] if models else [])])


def summary_text(model: Finding) -> str:
    if isinstance(model, Description):
        return paper_text(description_table("", model))
    effort = [counted(model.rounds, "round")] * (model.rounds > 1) + [counted(model.exchanges, "exchange")] * (
        model.exchanges > 0
    )
    blocks = [
        ", ".join([wording.method(model), *effort]) + ".",
        table_text(*wording.coefficient_table(model)),
        table_text(*wording.test_table(model)) if model.tests else "",
        "\n".join(wording.facts(model)),
        table_text(*wording.heterogeneity_table(model)) if model.heterogeneity else "",
        table_text(*flow_table(model)) if model.job.get("formula") or model.job.get("where") else "",
        table_text(*wording.site_table(model)),
        wording.masking(model),
    ]
    return printable("\n\n".join(block for block in blocks if block))
