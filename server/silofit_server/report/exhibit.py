"""One finding as a reader meets it: a table for the paper, its figures, and its lines as a CSV file."""

from dataclasses import dataclass, field
from typing import Any

from silofit_common.files import csv_bytes
from silofit_server.report.paper import PaperTable
from silofit_server.report.svg import svg_file


@dataclass(frozen=True)
class Exhibit:
    table: PaperTable
    figures: dict[str, str] = field(default_factory=dict)  # SVG text, by file name
    sheets: dict[str, list[list[Any]]] = field(default_factory=dict)  # lines with their headings, by file name

    def files(self) -> dict[str, bytes]:
        figures = {name: svg_file(text) for name, text in self.figures.items()}
        return figures | {name: csv_bytes(lines) for name, lines in self.sheets.items()}


def each_once(exhibits: list[Exhibit]) -> list[Exhibit]:
    """Analyses with the same weights and rows have the same table of balance."""
    first: dict[str, Exhibit] = {}
    for each in exhibits:
        is_balance = "balance.csv" in each.sheets
        first.setdefault(repr((each.table.lines, each.table.footnote)) if is_balance else each.table.caption, each)
    return list(first.values())
