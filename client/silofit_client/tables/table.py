"""A table, and the rules that hold whatever file it came from."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from silofit_client.tables.column import PADDED, Column
from silofit_client.tables.dates import Calendar
from silofit_common.arrays import Flags, Ints
from silofit_common.errors import InputError
from silofit_common.names import key, spell, suggestion

GUESSED_ENCODING = "is not UTF-8 and is read as Windows-1252. If its names look wrong, give --encoding."
VALUE_LABELS = b"silofit value labels"  # in a field's metadata. Its cells are then the codes

LEVEL_ORDER = b"silofit level order"
_LARGE_ODD_NUMBER = np.uint64(0x9E3779B97F4A7C15)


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

    def checksum(self) -> int:
        """Return a sum over the rows, which a change alters and a new order does not. Its parts' add up to it."""
        rows = np.zeros(len(self), np.uint64)
        for name, column in sorted(self.columns.items()):
            rows += np.ascontiguousarray(column.numbers).view(np.uint64)
            rows += np.uint64(zlib.crc32(name.encode()))
            if column.words is not None:
                words = pc.dictionary_encode(pc.fill_null(column.words, ""))
                codes = np.array([zlib.crc32(each.encode()) for each in words.dictionary.to_pylist()], np.uint64)
                rows += codes[words.indices.to_numpy()]
            for _ in range(2):  # stir each row, so that cells that change places do not cancel
                rows ^= rows >> np.uint64(32)
                rows *= _LARGE_ODD_NUMBER
        return int(rows.sum())

    def changed(self, columns: Mapping[str, Column]) -> "Table":
        return replace(self, columns=self.columns | {key(name): column for name, column in columns.items()})

    def to_arrow(self) -> Any:
        arrays = [_to_arrow(column) for column in self.columns.values()]
        fields = [
            pa.field(column.name, array.type, metadata=_metadata(column))
            for column, array in zip(self.columns.values(), arrays, strict=True)
        ]
        return pa.table(arrays, pa.schema(fields))


def _metadata(column: Column) -> dict[bytes, str]:
    about = {b"label": column.label or ""}
    if column.coded is not None:  # the labels as they were read, since one may be a number with a decimal comma
        rows = np.flatnonzero(~column.is_missing)
        codes, firsts = np.unique(column.coded[rows], return_index=True)
        read = dict(zip(codes.tolist(), map(column.cell, rows[firsts]), strict=True))
        about[VALUE_LABELS] = json.dumps(list({**column.value_labels, **read}.items()))
    elif column.value_labels and column.kind == "number":
        about[VALUE_LABELS] = json.dumps(list(column.value_labels.items()))
    if column.order:
        about[LEVEL_ORDER] = json.dumps(column.order)
    return about


def _to_arrow(column: Column) -> Any:
    if column.problem:
        return pa.nulls(len(column.numbers), pa.list_(pa.null()))
    if column.coded is not None:
        return pa.array(column.coded, mask=column.is_missing)
    if column.calendar != Calendar() and column.kind == "date":
        column = replace(column, words=column.calendar.in_iso(column.words))
    if column.spelled is not None or any(re.match(PADDED, each) for each in column.spellings or ()):
        column = column.as_codes()
    if column.is_word.any() or column.digits is not None:
        spelled = (None if np.isnan(number) else spell(number) for number in column.numbers.tolist())
        texts = (each for each in (column.words, column.digits) if each is not None)
        array = pc.coalesce(*texts, pa.array(spelled, pa.string()))
    else:
        array = pa.array(column.numbers.astype(np.float32 if column.single else np.float64), mask=column.is_missing)
    return array.dictionary_encode() if column.typed_category else array


def assemble(origin: str, columns: Iterable[Column], places: Ints, notes: Iterable[str] = ()) -> Table:
    named = [column for column in columns if column.name]
    if not len(places):
        raise InputError(f"{origin} has a header but no rows.")
    repeats = Counter(key(column.name) for column in named)
    twice = "two columns have this name. Rename or remove one"
    by_key = {key(c.name): replace(c, problem=twice) if repeats[key(c.name)] > 1 else c for c in named}
    return Table(origin, by_key, places, tuple(notes))
