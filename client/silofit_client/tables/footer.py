"""What people type among and below a table's rows: remarks, totals and other figures.

A row with numbers is left out only if they prove that it sums up others. If it only looks like that, the user is asked.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from silofit_client.tables.column import flags
from silofit_client.tables.table import Table
from silofit_common.arrays import Floats, Ints
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LEVELS
from silofit_common.names import listing, spell

Figure = Callable[[Floats], Any]
TOTAL = r"((grand|sub)[- ]?)?(totals?|sum|summe|zwischensumme|gesamt|ergebnis|totale|totaal|tổng( cộng)?|average|mean)"
# By a row's label, what each of its cells may be. A totals row may have a sum in one column and a mean in the next.
_FIGURES: dict[str, tuple[Figure, ...]] = {
    TOTAL: (np.sum, np.mean, len),
    "n|count": (len,),
    "median": (np.median,),
    "min(imum)?": (np.min,),
    "max(imum)?": (np.max,),
    "range": (np.ptp,),
    "iqr": (lambda values: np.ptp(np.quantile(values, [0.25, 0.75])),),
    r"s\.?d\.?|st(an)?d[a-z. ]*|s\.?e\.?": (
        np.std,
        lambda values: np.std(values, ddof=1),
        lambda values: np.std(values, ddof=1) / np.sqrt(len(values)),
    ),
}
FIGURE_LABEL = rf"^({'|'.join(_FIGURES)}):?$"


def is_total_label(label: str) -> bool:
    return bool(re.fullmatch(rf"{TOTAL}:?", label, re.IGNORECASE))


def figures_of(label: str) -> tuple[Figure, ...]:
    """Return the figures that a row of this label may hold. An unknown label, such as `North Total`, is a total's."""
    fitting = (each for words, each in _FIGURES.items() if re.fullmatch(rf"({words}):?", label, re.IGNORECASE))
    return next(fitting, _FIGURES[TOTAL])


def cells_proving(table: Table, row: int, others: Ints, figures: Sequence[Figure]) -> int:
    """Count the row's cells that hold such a figure of the `others`. It is 0 unless half of its numbers do."""
    filled = [
        column.numbers for column in table.columns.values() if not column.problem and abs(column.numbers[row]) > 0
    ]
    agreeing = 0
    for numbers in filled:
        values = numbers[others][np.isfinite(numbers[others])]
        if len(values) >= 2:
            # A constant is its own mean, median and extreme, so it proves nothing but a sum or a count.
            fitting = figures if values.min() < values.max() else [each for each in figures if each in (np.sum, len)]
            with np.errstate(over="ignore", invalid="ignore"):
                agreeing += any(is_shown_as(float(figure(values)), float(numbers[row])) for figure in fitting)
    return agreeing if 2 * agreeing >= len(filled) else 0


def is_shown_as(figure: float, cell: float) -> bool:
    """Return whether the cell is the figure, rounded to its decimals. A whole number must be right to three digits."""
    decimals = len(spell(cell).partition(".")[2])
    rounding = 0.5 * 10.0**-decimals if decimals else min(0.5, 1e-3 * abs(figure))
    return bool(abs(figure - cell) <= max(1.001 * rounding, 1e-5 * abs(figure)) < np.inf)


MOST_FIGURE_ROWS = 12
_SUBTOTAL = r"^(sub[- ]?total|zwischensumme):?$"
_GROUP_AND_TOTAL = rf"^(?:{TOTAL}:? (?:for |of )?(?P<after>.+)|(?P<before>.+?) {TOTAL}):?$"


def without_footer(table: Table, skip: int | None) -> Table:
    """Leave out remarks and totals. With `skip`, the user has said how many last rows are no data, even 0."""
    if skip is None:
        return _without_figures(_without_subtotals(without_remarks(table), asks=True))
    if skip >= len(table):
        raise InputError(f"--skip-footer {skip} leaves no row of {table.origin}.")
    return _without_subtotals(table.take(np.arange(len(table) - skip)), asks=False) if skip else table


def _left_out(table: Table, rows: Sequence[int]) -> Table:
    notes = [
        f"{table.place(row)} is {'below the table' if _is_remark(table, row) else 'a totals row'} and is left out."
        for row in rows
    ]
    if len(rows) > MOST_FIGURE_ROWS:
        notes = [
            f"{table.origin} has totals in the rows {listing(map(str, table.places[list(rows)]))}. They are left out."
        ]
    return (
        replace(table.take(np.delete(np.arange(len(table)), list(rows))), notes=(*table.notes, *notes))
        if rows
        else table
    )


def _question(table: Table, rows: Sequence[int], at_the_end: bool) -> InputError:
    places = listing(map(str, table.places[list(rows)]))
    cure = f"give --skip-footer {len(table) - rows[0]}" if at_the_end else "remove them from the file"
    return InputError(
        f"{table.origin}, row {places}: the label is that of a total, but the figures do not prove it. "
        f"If these are no data, {cure}. If they are, give --skip-footer 0."
    )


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


def _is_remark(table: Table, row: int) -> bool:
    filled = [column for column in table.columns.values() if not column.is_missing[row]]
    return len(filled) == 1 < len(table.columns) and bool(filled[0].is_word[row])


def _subtotal_rows(table: Table) -> list[int]:
    """Return the rows labelled `Subtotal`, or `North Total` where North is a value there. `Total hip` is a level."""
    found = np.zeros(len(table), bool)
    for column in table.columns.values():
        if (labelled := column.matching(f"{_SUBTOTAL}|{_GROUP_AND_TOTAL}")).any():
            labels = pc.unique(column.words.filter(labelled)).to_pylist()
            for label in labels if len(labels) <= MAX_LEVELS else ():
                parts = re.fullmatch(_GROUP_AND_TOTAL, label, re.IGNORECASE)
                is_plain = parts is None or re.fullmatch(_SUBTOTAL, label, re.IGNORECASE)
                rows = flags(pc.equal(column.words, label))
                if is_plain or (parts and rows.sum() == 1 and column.holding(parts["after"] or parts["before"]).any()):
                    found |= rows
    return list(np.flatnonzero(found).tolist())


def _without_subtotals(table: Table, asks: bool) -> Table:
    """Leave out rows that sum up those since the last one. A label on many rows that proves nothing is a level."""
    labelled = _subtotal_rows(table)
    proved = _proved_subtotals(table, labelled)
    doubtful = sorted(set(labelled) - set(proved))
    if doubtful and (2 * len(proved) >= len(labelled) or _are_all_different(table, doubtful)) and asks:
        raise _question(table, doubtful, at_the_end=doubtful == [len(table) - 1])
    if not labelled:  # each group may end in a row that says just Total
        for column in table.columns.values():
            rows = np.flatnonzero(column.matching(rf"^{TOTAL}:?$")).tolist()
            groups = rows[:-1] if rows[-2:] == [len(table) - 2, len(table) - 1] else rows
            if len(groups) > 1 and 2 * len(groups) < len(table) and _proved_subtotals(table, groups, 1) == groups:
                return _left_out(table, groups)
    return _left_out(table, proved if 2 * len(proved) >= len(labelled) else [])


def _are_all_different(table: Table, rows: Sequence[int]) -> bool:
    """Return whether each row names its group, as `North Total` does. Subtotal alone may be an operation's level."""
    return any(column.matching(_GROUP_AND_TOTAL)[list(rows)].all() for column in table.columns.values())


def _proved_subtotals(table: Table, rows: Sequence[int], most_failures: int = 20) -> list[int]:
    proved = []
    for tried, (previous, row) in enumerate(pairwise([-1, *rows])):
        group = np.arange(previous + 1, row)
        if cells_proving(table, row, group, figures_of("total")) or (len(group) == 1 and _repeats(table, row)):
            proved.append(row)
        elif tried + 1 - len(proved) >= most_failures:
            break
    return proved


def _repeats(table: Table, row: int) -> bool:
    """Return whether the row has the numbers of the one above, as the total of a group of one row does."""
    pairs = np.array([column.numbers[row - 1 : row + 1] for column in table.columns.values()])
    filled = pairs[~np.isnan(pairs[:, 1])]
    return bool(len(filled) and (filled[:, 0] == filled[:, 1]).all())


def _label_of(table: Table, row: int) -> str | None:
    """Return a word such as Total, Mean or N, if no other cell of its column is that word."""
    for column in table.columns.values():
        is_such = column.is_word[row] and re.match(FIGURE_LABEL, column.cell(row), re.IGNORECASE)
        if is_such and np.count_nonzero(column.holding(column.cell(row))) == 1:
            return column.cell(row)
    return None


def _labelled_at_the_end(table: Table) -> dict[int, str]:
    found = {}
    for row in range(len(table) - 1, max(len(table) - 1 - MOST_FIGURE_ROWS, 1), -1):
        if label := _label_of(table, row):
            found[row] = label
        elif not _is_remark(table, row):
            break
    return dict(sorted(found.items()))


def _without_figures(table: Table) -> Table:
    """Leave out last rows that hold totals or other figures of the rest.

    A real row may be labelled N or Max. If it stands above a row of means, the means show that they include it.
    """
    labels = _labelled_at_the_end(table)
    for end in labels:
        proofs = [cells_proving(table, row, np.arange(end), figures_of(labels[row])) for row in labels if row >= end]
        if all(proofs) and (sum(proofs) > 1 or is_total_label(labels[end])):
            return _left_out(table, range(end, len(table)))
    if len(labels) > 1 or any(map(is_total_label, labels.values())):
        raise _question(table, list(labels), at_the_end=True)
    ending = range(len(table) - 1, max(len(table) - 1 - MOST_FIGURE_ROWS, 4), -1)
    last = next((row for row in ending if not _is_remark(table, row)), None)
    if not labels and last and cells_proving(table, last, np.arange(last), [np.sum]) >= 2:
        return _left_out(table, range(last, len(table)))
    return table


@dataclass
class Earlier:
    """What the earlier parts of a large file show about the next one. Only a last row of plain sums can be proved."""

    sums: dict[str, float] = field(default_factory=dict)
    before: Table | None = None

    def without_footer(self, part: Table, following: Table | None, skip: int | None) -> Table:
        if skip is not None:
            beyond = len(following) if following else 0
            return part.take(np.arange(max(len(part) - max(skip - beyond, 0), 0))) if skip > beyond else part
        labelled = _subtotal_rows(part)
        if labelled and (
            _are_all_different(part, labelled) or 2 * len(_proved_subtotals(part, labelled)) >= len(labelled)
        ):
            raise _question(part, labelled, at_the_end=False)
        part = part if following else self._without_totals(without_remarks(part))
        with np.errstate(invalid="ignore", over="ignore"):
            self.sums = {name: self.sums.get(name, 0) + np.nansum(c.numbers) for name, c in part.columns.items()}
        self.before = part
        return part

    def _without_totals(self, part: Table) -> Table:
        if self.before is None:
            return _without_figures(part)
        last = len(part) - 1
        rows = range(max(last - MOST_FIGURE_ROWS, 0), last + 1)
        labels = {row: label for row in rows if (label := _label_of(part, row)) and is_total_label(label)}
        new = [
            row
            for row, label in labels.items()
            if not any(c.holding(label).any() for c in self.before.columns.values())
        ]
        filled = {name: c.numbers for name, c in part.columns.items() if not c.problem and abs(c.numbers[last]) > 0}
        sums = sum(
            is_shown_as(self.sums.get(name, 0) + np.nansum(each[:last]), each[last]) for name, each in filled.items()
        )
        if sums >= max(2 - (new == [last]), len(filled) / 2) and new in ([], [last]):
            return _left_out(part, [last])
        if new:
            raise _question(part, new, at_the_end=True)
        return part
