"""Whether a column can be used. What is wrong with it is told in full here, and without values elsewhere."""

import shlex

import numpy as np

from silofit_client.tables.column import DOT, LONG, Column, flags
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags, Floats
from silofit_common.fields import protected
from silofit_common.formula.dates import HOW_TO_USE_DATES
from silofit_common.limits import LARGEST_MAGNITUDE, MAX_LABEL_CHARS, MAX_LEVELS, SMALLEST_MAGNITUDE
from silofit_common.statistics.request import FaultError


def usable_column(table: Table, name: str, categorical: bool) -> Column:
    column = present(table, name)
    if not column.dot_is_level and (dots := column.matching(DOT)).any():
        dot = column.cell(int(dots.argmax()))
        cure = f"Give --missing-marker {dot} if it means missing, or --not-missing . if it is a level"
        raise cell_fault(table, column, dots, "a bare dot", cure)
    if categorical:
        exact = False if column.digits is None else flags(column.digits.is_valid())
        if (rounded := (np.abs(column.numbers) >= LONG) > exact).any():
            trouble = "a number too long to tell from its neighbours"
            raise cell_fault(table, column, rounded, trouble, "Store such codes as text")
        return column
    if column.coded is not None:
        column = Column(column.name, column.coded, label=column.label, may_be_dates=False)
    if column.kind == "date":
        raise FaultError("input", f"column '{name}' holds dates. {HOW_TO_USE_DATES}")
    if column.is_word.any():
        cure = "Mend it, declare it missing with --na, or list the column under --categorical"
        if 0 < (extra := int(column.is_word.argmin())) <= 5 and extra == column.is_word.sum():
            cure = f"If the header takes more than one row, give --skip-rows {extra}. Otherwise: {cure.lower()}"
        raise cell_fault(table, column, column.is_word, "text where a number is expected", cure)
    largest = column.largest_magnitude
    if largest > LARGEST_MAGNITUDE:
        trouble = "an infinity" if np.isinf(largest) else f"a value beyond {LARGEST_MAGNITUDE:g}"
        raise cell_fault(
            table, column, np.abs(column.numbers) == largest, trouble, "Mend it, or declare it missing with --na"
        )
    if 0 < largest < SMALLEST_MAGNITUDE:
        raise FaultError("input", f"column '{name}' is below {SMALLEST_MAGNITUDE:g} throughout. Change its unit")
    return column


def usable_days(table: Table, name: str) -> Floats:
    column = present(table, name)
    if (unread := np.isnan(column.days) & ~column.is_missing).any():
        if cure := column.calendar.doubt(cell := column.cell(int(unread.argmax()))):
            raise cell_fault(table, column, unread, "a date that can be read in two ways", cure)
        cure = f"Mend it, or {as_missing(column, cell[:80])}. If the days and months are swapped, give --date-order"
        raise cell_fault(table, column, unread, "a value that is no date", cure)
    return column.days


def as_missing(column: Column, cell: str) -> str:
    """Return the options that make such cells missing. `predict` takes only the second."""
    pair = shlex.quote(f"{protected(column.name)}={cell}")
    return (
        f"declare it missing with --na {pair} in the job, or in every column with --missing-marker {shlex.quote(cell)}"
    )


def present(table: Table, name: str) -> Column:
    if name not in table:
        raise FaultError("input", f"its table has no column '{name}'")
    if problem := table[name].problem:
        text = f"column '{name}' cannot be read without doubt"
        raise FaultError("input", text, f"{table.origin}, column '{name}': {problem}")
    return table[name]


def cell_fault(table: Table, column: Column, where: Flags, trouble: str, cure: str) -> FaultError:
    row = int(where.argmax())
    local = f"{table.place(row)}, column '{column.name}': '{column.cell(row)[:80]}' is {trouble}. {cure}."
    return FaultError("input", f"column '{column.name}' holds {trouble}", local)


def refuse_ids(table: Table, column: Column, whole: bool = True) -> None:
    levels = column.distinct()
    if levels <= 10 * MAX_LEVELS:
        levels = len(column.categories.labels)
    if levels > MAX_LEVELS or (whole and levels > max(20, 0.8 * len(table))):
        raise FaultError(
            "input",
            f"column '{column.name}' has too many different values to be a category (the limit is {MAX_LEVELS}, and "
            "most rows must share theirs). If it is an id, name it with --id-column or leave it out of --features",
        )
    if any(len(label) > MAX_LABEL_CHARS for label in column.categories.labels):
        raise FaultError("input", f"column '{column.name}' holds text of over {MAX_LABEL_CHARS} characters")
