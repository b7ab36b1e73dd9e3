"""A table's columns as the cells that a plan's terms read."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from silofit_client.tables.column import Column
from silofit_common.arrays import Flags, Floats, Ints


class RowCells:
    """Some rows of some columns."""

    def __init__(self, columns: Mapping[str, Column], rows: Ints) -> None:
        self._columns = columns
        self.rows = rows
        self._count = len(rows)
        unbroken = len(rows) and bool((np.diff(rows) == 1).all())
        self._rows = slice(rows[0], rows[-1] + 1) if unbroken else rows

    def __len__(self) -> int:
        return self._count

    def numbers(self, column: str) -> Floats:
        return self._columns[column].numbers[self._rows]

    def is_level(self, column: str, level: str) -> Floats:
        categories = self._columns[column].categories
        codes = categories.codes[self._rows]
        return np.where(codes == -1, np.nan, codes == categories.code_of(level))

    def places_among(self, column: str, levels: Sequence[str]) -> Ints:
        """Return each row's place among the levels. The next is for any other level, and the last for a gap."""
        categories = self._columns[column].categories
        places = np.append(np.full(len(categories.labels), len(levels)), len(levels) + 1)
        for place, level in enumerate(levels):
            if (code := categories.code_of(level)) >= 0:
                places[code] = place
        return np.asarray(places[categories.codes[self._rows]])


def in_blocks(columns: Mapping[str, Column], rows: Ints, size: int) -> Iterator[RowCells]:
    """Yield the rows in blocks of this size. There is always one, if only an empty one."""
    return (RowCells(columns, rows[start : start + size]) for start in range(0, len(rows) or 1, size))


def unknown_levels(column: Column, known: Sequence[str]) -> Flags:
    """Return the rows whose level is not among the known ones."""
    return ~np.isin(column.categories.codes, [-1, *map(column.categories.code_of, known)])


class CellsAsIf(RowCells):
    """As if every row had one level of a category, or one value of a number."""

    def __init__(self, columns: Mapping[str, Column], rows: Ints, column: str, level: str) -> None:
        super().__init__(columns, rows)
        self._column = column
        self._level = level

    def numbers(self, column: str) -> Floats:
        return np.full(len(self), float(self._level)) if column == self._column else super().numbers(column)

    def is_level(self, column: str, level: str) -> Floats:
        if column == self._column:
            return np.full(len(self), float(level == self._level))
        return super().is_level(column, level)
