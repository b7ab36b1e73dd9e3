"""What people type below a table: remarks, totals and other figures about its rows."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from silofit_client.tables.column import Column
from silofit_client.tables.table import Table
from silofit_common.errors import InputError

TOTAL_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|tổng( cộng)?|average|mean):?", re.IGNORECASE
)
_FIGURE_LABEL = re.compile(
    rf"{TOTAL_LABEL.pattern}|(n|count|median|min(imum)?|max(imum)?|range|iqr|s\.?[de]\.?|st(an)?d[a-z. ]*):?",
    re.IGNORECASE,
)
MOST_FIGURE_ROWS = 12


def without_remarks(table: Table) -> Table:
    """Leave out last rows that hold one text alone, if they follow a blank row or end a column of numbers."""
    columns = list(table.columns.values())
    end = len(table)
    while end > 1 and len(table) - end < 20 and _is_remark(table, end - 1):
        end -= 1
    among_words = any(column.is_word[end:].any() and column.is_word[:end].any() for column in columns)
    if end == len(table) or (among_words and table.places[end] == table.places[end - 1] + 1):
        return table
    notes = (f"{table.place(row)} is below the table and is left out." for row in range(end, len(table)))
    return replace(table.take(np.arange(end)), notes=(*table.notes, *notes))


@dataclass
class Earlier:
    """What the other parts of a large file show about its last one."""

    sums: dict[str, float] = field(default_factory=dict)
    before: Table | None = None

    def add(self, part: Table) -> None:
        with np.errstate(invalid="ignore", over="ignore"):
            self.sums = {name: self.sums.get(name, 0) + np.nansum(c.numbers) for name, c in part.columns.items()}
        self.before = part

    def has(self, column: Column, row: int) -> bool:
        return self.before is not None and bool(self.before[column.name].holding(column.cell(row)).any())


def without_totals(table: Table, earlier: Earlier | None = None) -> Table:
    """Leave out a row that sums up those above it, with the rows of figures and remarks around it.

    A label alone may be an honest level, as in a total hip.
    """
    last = len(table) - 1
    rows = range(max(len(table) - MOST_FIGURE_ROWS, 0), len(table))
    labelled = {
        row: [c for c in table.columns.values() if _is_label(c, row) and not (earlier and earlier.has(c, row))]
        for row in rows
    }
    support: dict[int, int] = {}  # for each row at which the data may end, the cells below that bear it out
    for end in rows:
        below = [row for row in range(end + 1, len(table)) if not _is_remark(table, row)]
        totals = [row for row in (end, *below) if labelled[row]]
        if not totals:
            support[end] = 0 if below else _agreeing(table, end, end, earlier, labelled=False)
        elif any(all(_is_label(c, row, _FIGURE_LABEL) for row in (end, *below)) for c in labelled[totals[0]]):
            if earlier:
                place = table.place(totals[0])
                raise InputError(f"{place} looks like a totals row, which a file this large must not have. Remove it.")
            among_numbers = 2 <= end == last and any(column.kind != "text" for column in labelled[last])
            support[end] = among_numbers + sum(_agreeing(table, end, row, None, labelled=True) for row in totals)
    if any(support.values()):
        end = max(support, key=support.__getitem__)
        notes = (
            f"{table.place(row)} is {'a totals row' if labelled[row] or row == last == end else 'below the table'} "
            "and is left out."
            for row in range(end, len(table))
        )
        return replace(table.take(np.arange(end)), notes=(*table.notes, *notes))
    labels = labelled[last] if last >= 2 else []
    doubts = [f"{table.place(last)} says '{c.cell(last)}' but sums nothing up, so it is kept as data." for c in labels]
    return replace(table, notes=(*table.notes, *doubts))


def _is_remark(table: Table, row: int) -> bool:
    filled = [column for column in table.columns.values() if not column.is_missing[row]]
    return len(filled) == 1 < len(table.columns) and bool(filled[0].is_word[row])


def _is_label(column: Column, row: int, words: re.Pattern[str] = TOTAL_LABEL) -> bool:
    """Whether the cell is such a word, and no other cell of the column is."""
    is_such = column.is_word[row] and words.fullmatch(column.cell(row))
    return bool(is_such and np.count_nonzero(column.holding(column.cell(row))) == 1)


def _agreeing(table: Table, end: int, row: int, earlier: Earlier | None, labelled: bool) -> int:
    """The row's cells that hold the sum of the rows before `end` or, with a label, their mean. 0 if too few do."""
    sums = earlier.sums if earlier else {}
    numeric = {name: c.numbers for name, c in table.columns.items() if not c.problem and abs(c.numbers[row]) > 0}
    found = 0
    with np.errstate(invalid="ignore", over="ignore"):
        for name, numbers in numeric.items():
            above = numbers[:end]
            value = numbers[row]
            if sums or np.count_nonzero(np.abs(above) > 0) >= 2:
                varies = labelled and np.nanmin(above) < np.nanmax(above)
                is_mean = varies and _is_near(value, float(np.nanmean(above)), 1e-3)
                found += bool(is_mean or _is_near(value, np.nansum(above) + sums.get(name, 0.0), 1e-5))
    return found if labelled or (found >= max(2, len(numeric) / 2) and (end >= 5 or sums)) else 0


def _is_near(value: float, expected: float, tolerance: float) -> bool:
    return bool(abs(expected - value) <= tolerance * abs(expected) < np.inf)
