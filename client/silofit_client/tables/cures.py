"""What a site changes in its table as it reads it, so that it agrees with the others without editing its file."""

import re
from dataclasses import replace
from fractions import Fraction

from silofit_client.tables.column import PADDED, Column
from silofit_client.tables.dates import Calendar, orders_shown
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.table import Table
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.fields import by_column, recodings
from silofit_common.names import counted, key, tidy


def cured(table: Table, options: ReadOptions) -> Table:
    """Apply the reading options to the table. Columns are renamed first, so the others use the new names."""
    if new_names := {key(table[old].name): tidy(new[-1]) for old, new in by_column(options.rename).items()}:
        columns = [replace(column, name=new_names.get(name, column.name)) for name, column in table.columns.items()]
        if len(renamed := {key(column.name): column for column in columns}) < len(columns) or "" in renamed:
            raise InputError(f"--rename would leave {table.origin} with two columns of one name, or one with none.")
        table = replace(table, columns=renamed)
    table = _with_calendars(table, options)
    notes = list(table.notes)
    for name, changes in recodings(options.recode).items():
        if is_padded_twice(table[name]):
            table = table.changed({name: table[name].as_codes()})
        for old, new in changes.items():
            cells = counted(int(table[name].holding(old).sum()), "cell")
            notes.append(f"--recode turns '{old}' into '{new}' in {cells} of column '{table[name].name}'.")
        table = table.changed({name: table[name].recoded(changes)})
    for name, factor in options.factors.items():
        if (column := table[name]).kind not in ("number", "mixed", "empty"):
            raise InputError(f"--multiply needs numbers, and column '{column.name}' of {table.origin} holds none.")
        table = table.changed({name: replace(column, factor=factor)})
        notes.append(f"--multiply takes column '{column.name}' times {factor}.")
    return replace(table, notes=tuple(notes))


def _with_calendars(table: Table, options: ReadOptions) -> Table:
    """Settle how to read dates such as 01/02/2020: by the option, by their own column, or else by their file."""
    given = Calendar(options.date_order, options.first_year)
    worded = {name: column for name, column in table.columns.items() if column.words is not None}
    shown = {name: set() if given.order else orders_shown(column.words) for name, column in worded.items()}
    in_the_file = set[str]().union(*shown.values())
    columns = {}
    for name, column in worded.items():
        orders = shown[name] or in_the_file
        calendar = replace(given, order=min(orders), is_from_cells=True) if len(orders) == 1 else given
        if calendar != column.calendar:
            columns[name] = replace(column, calendar=calendar)
    return table.changed(columns)


def is_padded_twice(column: Column) -> bool:
    """Return whether it has both 0389 and 389, and so holds codes. Measurements may well have both 1 and 1.0."""
    return any(re.match(PADDED, each) for each in column.twice_spelled)


def cleaned(table: Table, cleaning: Cleaning, na: tuple[str, ...] = ()) -> Table:
    """Return the table as a job sees it. A factor applies last, so that a missing code is the one in the file."""
    codes = by_column((*cleaning.na, *na))
    changes = recodings(cleaning.recode)
    cased = set(map(key, cleaning.keep_case))
    as_spelled = set(map(key, cleaning.codes))
    columns = {}
    for name, column in table.columns.items():
        column = replace(column, cased=True) if name in cased else column
        if name in as_spelled and not column.as_spelled:
            column = column.as_codes()
        column = column.without(codes.get(name, [])).recoded(changes.get(name, {}))
        if (factor := column.factor) != 1:
            numbers = column.as_typed * float(factor.numerator) / float(factor.denominator)
            column = replace(
                column, numbers=numbers, factor=Fraction(1), single=False, digits=None, spellings=None, spelled=None
            )
        columns[name] = column
    return replace(table, columns=columns)
