"""Cells that would pass through an expression without an error, and give it a meaning that nobody stated.

`is.na(died)` takes a dash for a date, `dose != 0` takes `n.d.` for a dose, and 9999-12-31 is a day like any other.
"""

import shlex
from collections.abc import Iterator

from silofit_client.rows.usable import as_missing, cell_fault, present, usable_column, usable_days
from silofit_client.tables.column import Column
from silofit_client.tables.placeholders import Values, placeholder_dates, strays, values_in
from silofit_client.tables.table import Table
from silofit_common.arrays import Flags
from silofit_common.design.selection import Selection
from silofit_common.formula.roles import Reading

_TROUBLES = {
    "date": "a value that is no date",
    "number": "text where a number is expected",
    None: "a bare dash",
}


def refuse_doubtful_cells(table: Table, selection: Selection) -> None:
    for name, role, *_ in _readings_of_values(selection):
        if name not in table:
            continue
        column = present(table, name)
        settled = _settled_values(selection, name)
        if role == "compared" and column.kind == "mixed":
            usable_column(table, name, categorical=False)
        elif role == "gaps":
            _refuse_placeholders(table, column, values_in(column, settled))
        elif role == "number" and "date" in (settled, column.kind):
            usable_days(table, name)
            _refuse_placeholders(table, column, "date")


class FirstParts:
    """One part of a large table may hold only a placeholder, and a later one the values that show it to be one."""

    def __init__(self, selection: Selection) -> None:
        self._names = {each.column for each in _readings_of_values(selection) if each.role == "gaps"}
        self._first: dict[str, Table] = {}
        self._tried = set[tuple[str, Values]]()

    def check(self, table: Table) -> None:
        for name in self._names:
            if name not in table or table[name].kind == "empty":
                continue
            first = self._first.setdefault(name, table)
            if (values := values_in(table[name])) and (name, values) not in self._tried:
                self._tried.add((name, values))
                _refuse_placeholders(first, first[name], values_in(first[name], values))


def _readings_of_values(selection: Selection) -> Iterator[Reading]:
    """Return what is done with each column. In one that is known to hold levels, any cell may be compared."""
    levels = {name for name, kind in selection.types if kind == "levels"}
    levels |= {each.column for each in selection.readings if each.role == "category" or each.is_quoted}
    # The model that needs a whole column judges its cells itself.
    own = selection.but(needed=tuple((name, tree) for name, tree in selection.needed if tree.op != "column"))
    return (each for each in own.readings if each.column not in levels or each.role == "number")


def _settled_values(selection: Selection, name: str) -> Values | None:
    kind = dict(selection.types).get(name)
    return None if kind == "levels" else kind


def _refuse_placeholders(table: Table, column: Column, values: Values | None) -> None:
    if (cells := strays(column, values)).any():
        or_list_it = ", or list the column under --categorical" * (values != "date")
        raise cell_fault(table, column, cells, _TROUBLES[values], _either_way(column, cells) + or_list_it)
    if values == "date" and (cells := placeholder_dates(column)).any():
        raise cell_fault(table, column, cells, "a date that looks like a placeholder", _either_way(column, cells))


def _either_way(column: Column, cells: Flags) -> str:
    cell = column.cell(int(cells.argmax()))[:80]
    return (
        f"If it stands for no value, {as_missing(column, cell)}. If it is one, give --not-missing {shlex.quote(cell)}"
    )
