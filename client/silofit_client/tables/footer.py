"""What people type below a table: remarks, totals and other figures about its rows."""

import re
from collections.abc import Mapping
from dataclasses import replace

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
    columns, end = list(table.columns.values()), len(table)
    while end > 1 and len(columns) > 1 and len(table) - end < 20:
        filled = [column for column in columns if not column.is_missing[end - 1]]
        if len(filled) != 1 or not filled[0].is_word[end - 1]:
            break
        end -= 1
    among_words = any(column.is_word[end:].any() and column.is_word[:end].any() for column in columns)
    if end == len(table) or (among_words and table.places[end] == table.places[end - 1] + 1):
        return table
    notes = (f"{table.place(row)} is below the table and is left out." for row in range(end, len(table)))
    return replace(table.take(np.arange(end)), notes=(*table.notes, *notes))


def without_totals(table: Table, earlier: Mapping[str, float] | None = None) -> Table:
    """Leave out a row that sums up those above it, with the rows of figures and remarks around it.

    A label alone may be an honest level, as in a total hip. For the last part of a large file, `earlier` has each
    column's sum over the other parts.
    """
    last, start = len(table) - 1, len(table)
    while start > 0 and len(table) - start < MOST_FIGURE_ROWS and _may_be_below(table, start - 1):
        start -= 1
    for row in range(start, len(table)) if earlier is not None else ():
        if _labels(table, row):
            raise InputError(
                f"{table.place(row)} looks like a totals row, which a file this large must not have. Remove it."
            )
    for end in range(max(start - 1, 0), len(table)):
        rows = range(end, len(table)) if end >= start else [end]
        if totals := [row for row in rows if _sums_up(table, end, row, earlier or {})]:
            notes = (
                f"{table.place(row)} is {'a totals row' if row in totals else 'below the table'} and is left out."
                for row in range(end, len(table))
            )
            return replace(table.take(np.arange(end)), notes=(*table.notes, *notes))
    labels = _labels(table, last) if last >= 2 else []
    doubts = [f"{table.place(last)} says '{c.cell(last)}' but sums nothing up, so it is kept as data." for c in labels]
    return replace(table, notes=(*table.notes, *doubts))


def _may_be_below(table: Table, row: int) -> bool:
    filled = [column for column in table.columns.values() if not column.is_missing[row]]
    is_remark = len(filled) == 1 < len(table.columns) and bool(filled[0].is_word[row])
    return is_remark or bool(_labels(table, row, _FIGURE_LABEL))


def _labels(table: Table, row: int, words: re.Pattern[str] = TOTAL_LABEL) -> list[Column]:
    """The columns whose cell in this row is such a word, where no other cell is."""
    found = (c for c in table.columns.values() if c.is_word[row] and words.fullmatch(c.cell(row)))
    return [column for column in found if np.count_nonzero(column.holding(column.cell(row))) == 1]


def _sums_up(table: Table, end: int, row: int, earlier: Mapping[str, float]) -> bool:
    """Whether the row holds the sums of the rows before `end` or, if it has a label, their means."""
    if end < 2 and not earlier:
        return False
    numeric = {name: c.numbers for name, c in table.columns.items() if not c.problem and abs(c.numbers[row]) > 0}
    summed = averaged = 0
    with np.errstate(invalid="ignore", over="ignore"):
        for name, numbers in numeric.items():
            if earlier or np.count_nonzero(np.abs(numbers[:end]) > 0) >= 2:
                total = np.nansum(numbers[:end]) + earlier.get(name, 0.0)
                summed += _is_near(numbers[row], total, 1e-5)
                averaged += not earlier and _is_near(numbers[row], float(np.nanmean(numbers[:end])), 1e-3)
    if labels := _labels(table, row):
        among_numbers = end == len(table) - 1 and any(column.kind != "text" for column in labels)
        return bool(summed or averaged or among_numbers)
    return row == end and summed >= max(2, len(numeric) / 2) and (end >= 5 or bool(earlier))


def _is_near(value: float, expected: float, tolerance: float) -> bool:
    return bool(abs(expected - value) <= tolerance * abs(expected) < np.inf)
