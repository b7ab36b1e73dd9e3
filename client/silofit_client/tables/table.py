"""A table, and the rules that hold whatever file it came from."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Ints
from silofit_common.errors import InputError
from silofit_common.names import key, spell, suggestion

TOTAL_LABEL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|tổng( cộng)?):?", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, Column]  # by the key of each name
    places: Ints  # each row's number in the file, for messages
    notes: tuple[str, ...] = ()
    unmatched: Flags | None = None  # in a join, the rows that another table lacks

    def __len__(self) -> int:
        return len(self.places)

    def __contains__(self, name: str) -> bool:
        return key(name) in self.columns

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise InputError(f"{self.origin} has no column '{name}'.{suggestion(name, self.names)}")
        return self.columns[key(name)]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns.values()]

    def take(self, rows: Ints) -> "Table":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[rows])

    def place(self, row: int) -> str:
        return f"{self.origin}, row {self.places[row]}"

    def to_arrow(self) -> Any:
        return pa.table({column.name: _to_arrow(column) for column in self.columns.values()})


def _to_arrow(column: Column) -> Any:
    if not column.is_word.any():
        return pa.array(column.numbers, mask=column.is_missing)
    cells = zip(column.words.to_pylist(), column.numbers.tolist(), column.is_missing.tolist(), strict=True)
    return pa.array([None if missing else word or spell(number) for word, number, missing in cells], pa.string())


def assemble(origin: str, columns: Iterable[Column], places: Ints, notes: Iterable[str] = ()) -> Table:
    named = [column for column in columns if column.name]
    if not len(places):
        raise InputError(f"{origin} has a header but no rows.")
    repeats = Counter(key(column.name) for column in named)
    twice = "two columns have this name. Rename or remove one"
    by_key = {key(c.name): replace(c, problem=twice) if repeats[key(c.name)] > 1 else c for c in named}
    return Table(origin, by_key, places, tuple(notes))


def without_totals(table: Table) -> Table:
    """Leave out a last row that is labelled as a total, or that holds the sums of the rows above."""
    last = len(table) - 1
    if last < 2:
        return table
    numeric = [c.numbers for c in table.columns.values() if not c.problem and abs(c.numbers[last]) > 0]
    summed = sum(_ends_in_its_sum(numbers) for numbers in numeric)
    labelled = any(_ends_in_a_total_label(column) for column in table.columns.values())
    if not labelled and (summed < 2 or 2 * summed < len(numeric)):
        return table
    note = f"{table.place(last)} is a totals row and is left out."
    return replace(table.take(np.arange(last)), notes=(*table.notes, note))


def _ends_in_its_sum(numbers: Any) -> bool:
    above = numbers[:-1]
    with np.errstate(invalid="ignore", over="ignore"):
        total = above.sum()
        total = np.nansum(above) if np.isnan(total) else total
        return bool(abs(total - numbers[-1]) <= 1e-5 * abs(total) < np.inf and np.count_nonzero(np.abs(above) > 0) >= 4)


def _ends_in_a_total_label(column: Column) -> bool:
    """'Total' may also be an honest level, as in a total hip replacement. Then it stands in other rows too."""
    if not column.is_word[-1] or not TOTAL_LABEL.fullmatch(label := column.cell(len(column.numbers) - 1)):
        return False
    return bool(column.without([label]).is_word.sum() == column.is_word.sum() - 1)
