"""CSV and TSV, plain or gzipped. A whole file and a batch of one become a table in the same way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.column import LONG, Column, distinct_spellings, floats, spelled_twice
from silofit_client.tables.layout import Layout, find_layout
from silofit_client.tables.options import MISSING_MARKERS, SPREADSHEET_ERRORS, ReadOptions
from silofit_client.tables.spelling import blank_missing, reads_either_way
from silofit_client.tables.splitting import Chunk, chunks_of
from silofit_client.tables.table import GUESSED_ENCODING, Table, assemble
from silofit_common.arrays import Floats, Ints

_SILENT_MARKERS = [marker for marker in MISSING_MARKERS if marker not in SPREADSHEET_ERRORS]
_TWO_MARKS = (
    "its decimal mark seems to be a point in one part of the file and a comma in another. Give --decimal, or mend it"
)


@dataclass
class _Plain:
    """A column for as long as each of its cells is a plain number."""

    pieces: list[Floats] = field(default_factory=list)
    dotted: bool = False
    either_way: bool = True
    empty: bool = True
    spellings: frozenset[str] | None = frozenset()

    def add(self, cells: Any) -> None:
        """Take in a chunk of the column. Raises ValueError if the cells need to be read as text."""
        self.pieces.append(floats(cells))
        self.empty &= cells.null_count == len(cells)
        if np.fmax.reduce(np.abs(self.pieces[-1]), initial=0.0) >= LONG:
            raise ValueError("a float would lose digits")
        if self.spellings is not None:
            found = distinct_spellings(cells)
            self.spellings = None if found is None else self.spellings | found
        if self.either_way and pc.match_substring(cells, ".").true_count:
            self.dotted = True
            self.either_way = reads_either_way(cells)


def read_delimited(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    reader = _Reader(find_layout(path, options), options, is_verbatim)
    return reader.table(chunks_of(reader.layout, reader.notes), again=chunks_of(reader.layout, []))


def delimited_batches(
    path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]
) -> Iterator[tuple[Table, list[Any]]]:
    """Yield each chunk as a table, with its cells as they are spelled."""
    reader = _Reader(find_layout(path, options), options, is_verbatim)
    for chunk in chunks_of(reader.layout, []):
        if len(chunk.places):
            yield reader.table([chunk], again=[chunk]), [chunk.columns[index] for index in reader.names]


class _Reader:
    """It remembers the decimal marks that it has met, for the later parts of the file."""

    def __init__(self, layout: Layout, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> None:
        self.layout = layout
        self.options = options
        self.is_verbatim = is_verbatim
        self.names = {index: name for index, name in enumerate(layout.header.names) if name}
        self.notes = list(layout.header.notes)
        if layout.encoding in ("cp1252", "latin-1") and not options.encoding:
            self.notes.append(f"{layout.path} {GUESSED_ENCODING}")
        self._seen_point = False
        self._marks: dict[str, str] = {}

    def table(self, chunks: Iterable[Chunk], again: Iterable[Chunk]) -> Table:
        """Build the table. Plain numbers are converted as they stream by, and only the others are read `again`."""
        stored, places = self._numbers(chunks)
        stored |= self._texts([index for index in self.names if index not in stored], again)
        columns = interpret(
            [stored.pop(index) for index in self.names],
            self.options,
            seen_point=self._seen_point,
            plain_point=self.layout.separator == ",",  # between anything else, a point may separate thousands
        )
        return assemble(str(self.layout.path), list(map(self._held_to_its_mark, columns)), places, self.notes)

    def _numbers(self, chunks: Iterable[Chunk]) -> tuple[dict[int, Stored], Ints]:
        plain = {index: _Plain() for index, name in self.names.items() if not self.is_verbatim(name)}
        places = [np.zeros(0, np.int64)]
        for chunk in chunks:
            places.append(chunk.places)
            for index in list(plain):
                try:
                    plain[index].add(blank_missing(chunk.columns[index], _SILENT_MARKERS))
                except ValueError:
                    del plain[index]
        stored = {}
        while plain:
            index, column = plain.popitem()
            if column.empty or (column.dotted and column.either_way) or spelled_twice(column.spellings or ()):
                continue
            self._seen_point |= column.dotted
            traits = {"mark": "." if column.dotted else None, "spellings": column.spellings}
            stored[index] = Stored(name=self.names[index], numbers=np.concatenate(column.pieces), traits=traits)
        return stored, np.concatenate(places)

    def _texts(self, wanted: list[int], chunks: Iterable[Chunk]) -> dict[int, Stored]:
        if not wanted:
            return {}
        pieces: dict[int, list[Any]] = {index: [] for index in wanted}
        for chunk in chunks:
            for index in wanted:
                pieces[index].append(chunk.columns[index])
        stored = {}
        for index in wanted:
            name = self.names[index]
            texts = pa.chunked_array(pieces.pop(index), pa.string()).combine_chunks()
            stored[index] = Stored(name=name, texts=texts, verbatim=self.is_verbatim(name))
        return stored

    def _held_to_its_mark(self, column: Column) -> Column:
        if column.mark and self._marks.setdefault(column.name, column.mark) != column.mark:
            return replace(column, problem=_TWO_MARKS)
        return column
