"""What a site changes in its table as it reads it, so that it agrees with the others without editing its file."""

from dataclasses import replace
from fractions import Fraction

from silofit_client.tables.options import ReadOptions
from silofit_client.tables.table import Table
from silofit_common.design.selection import Cleaning
from silofit_common.errors import InputError
from silofit_common.fields import by_column, recodings
from silofit_common.names import counted, key, tidy


def cured(table: Table, options: ReadOptions) -> Table:
    """Columns are renamed first, so the other options use the new names."""
    if new_names := {key(table[old].name): tidy(new[-1]) for old, new in by_column(options.rename).items()}:
        columns = [replace(column, name=new_names.get(name, column.name)) for name, column in table.columns.items()]
        if len(renamed := {key(column.name): column for column in columns}) < len(columns) or "" in renamed:
            raise InputError(f"--rename would leave {table.origin} with two columns of one name, or one with none.")
        table = replace(table, columns=renamed)
    notes = list(table.notes)
    for name, changes in recodings(options.recode).items():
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


def cleaned(table: Table, cleaning: Cleaning, na: tuple[str, ...] = ()) -> Table:
    """The table as a job sees it. A factor applies last, so that a missing code is the one in the file."""
    codes = by_column((*cleaning.na, *na))
    changes = recodings(cleaning.recode)
    cased = set(map(key, cleaning.keep_case))
    columns = {}
    for name, column in table.columns.items():
        column = replace(column, cased=True) if name in cased else column
        column = column.without(codes.get(name, [])).recoded(changes.get(name, {}))
        if (factor := column.factor) != 1:
            numbers = column.numbers * float(factor.numerator) / float(factor.denominator)
            column = replace(column, numbers=numbers, factor=Fraction(1), single=False, digits=None)
        columns[name] = column
    return replace(table, columns=columns)
