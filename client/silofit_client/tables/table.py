"""A table, and the rules that hold whatever file it came from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints
from silofit_common.errors import InputError
from silofit_common.names import key, spell, suggestion

TOTAL_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|tổng( cộng)?|average|mean):?", re.IGNORECASE
)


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

    def changed(self, columns: Mapping[str, Column]) -> "Table":
        return replace(self, columns=self.columns | {key(name): column for name, column in columns.items()})

    def to_arrow(self) -> Any:
        arrays = [_to_arrow(column) for column in self.columns.values()]
        fields = [
            pa.field(column.name, array.type, metadata={"label": column.label or ""})
            for column, array in zip(self.columns.values(), arrays, strict=True)
        ]
        return pa.table(arrays, pa.schema(fields))


def _to_arrow(column: Column) -> Any:
    if column.problem:
        return pa.nulls(len(column.numbers), pa.list_(pa.null()))
    if column.is_word.any() or column.digits is not None:
        spelled = (None if np.isnan(number) else spell(number) for number in column.numbers.tolist())
        texts = (each for each in (column.words, column.digits) if each is not None)
        array = pc.coalesce(*texts, pa.array(spelled, pa.string()))
    else:
        array = pa.array(column.numbers.astype(np.float32 if column.single else np.float64), mask=column.is_missing)
    return array.dictionary_encode() if column.typed_category or column.coded is not None else array


def assemble(origin: str, columns: Iterable[Column], places: Ints, notes: Iterable[str] = ()) -> Table:
    named = [column for column in columns if column.name]
    if not len(places):
        raise InputError(f"{origin} has a header but no rows.")
    repeats = Counter(key(column.name) for column in named)
    twice = "two columns have this name. Rename or remove one"
    by_key = {key(c.name): replace(c, problem=twice) if repeats[key(c.name)] > 1 else c for c in named}
    return Table(origin, by_key, places, tuple(notes))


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


def without_totals(table: Table, whole: bool = True) -> Table:
    """Leave out a last row that sums up the others. A label alone may be an honest level, as in a total hip."""
    last = len(table) - 1
    if last < 2:
        return table
    numeric = [c.numbers for c in table.columns.values() if not c.problem and abs(c.numbers[last]) > 0]
    summed = sum(_ends_in(np.nansum, numbers, 1e-5) for numbers in numeric)
    labels = [column for column in table.columns.values() if _ends_in_a_total_label(column)]
    if labels and not whole:
        raise InputError(
            f"{table.place(last)} looks like a totals row, which a file this large must not have. Remove it."
        )
    if labels:
        averaged = sum(_ends_in(np.nanmean, numbers, 1e-3) for numbers in numeric)
        is_summary = summed or averaged or any(column.kind != "text" for column in labels)
    else:
        is_summary = summed >= max(2, len(numeric) / 2) and last >= 5
    if is_summary:
        note = f"{table.place(last)} is a totals row and is left out."
        return replace(table.take(np.arange(last)), notes=(*table.notes, note))
    doubts = [f"{table.place(last)} says '{c.cell(last)}' but sums nothing up, so it is kept as data." for c in labels]
    return replace(table, notes=(*table.notes, *doubts))


def _ends_in(statistic: Callable[[Floats], Any], numbers: Floats, tolerance: float) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        if np.count_nonzero(np.abs(numbers[:-1]) > 0) < 2:
            return False
        expected = statistic(numbers[:-1])
        return bool(abs(expected - numbers[-1]) <= tolerance * abs(expected) < np.inf)


def _ends_in_a_total_label(column: Column) -> bool:
    """Whether the last cell is such a word, and no other cell of the column is."""
    if not column.is_word[-1] or not TOTAL_LABEL.fullmatch(label := column.cell(len(column.numbers) - 1)):
        return False
    return bool(column.without([label]).is_word.sum() == column.is_word.sum() - 1)
