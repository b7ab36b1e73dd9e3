"""CSV and TSV, plain or gzipped. Arrow splits the text, a chunk of whole rows at a time."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.column import LONG, flags, floats
from silofit_client.tables.footer import TOTAL_LABEL
from silofit_client.tables.layout import Layout, find_layout, open_bytes, too_long
from silofit_client.tables.options import MISSING_MARKERS, SPREADSHEET_ERRORS, ReadOptions
from silofit_client.tables.spelling import blank_missing, reads_either_way, trimmed
from silofit_client.tables.table import Table, assemble
from silofit_common.arrays import Floats, Ints
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CELL_BYTES

CHUNK_CHARACTERS = 2**21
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

    def add(self, cells: Any) -> None:
        """Raises ValueError if the cells need to be read as text."""
        self.pieces.append(floats(cells))
        self.empty &= cells.null_count == len(cells)
        if np.fmax.reduce(np.abs(self.pieces[-1]), initial=0.0) >= LONG:
            raise ValueError("a float would lose digits")
        if self.either_way and pc.match_substring(cells, ".").true_count:
            self.dotted = True
            self.either_way = reads_either_way(cells)


def read_delimited(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    """Plain numbers are converted as they stream by. Only the other columns are read again and held as text."""
    layout = find_layout(path, options)
    names = {index: name for index, name in enumerate(layout.header.names) if name}
    plain = {index: _Plain() for index, name in names.items() if not is_verbatim(name)}
    places = [np.zeros(0, np.int64)]
    notes = list(layout.header.notes)
    for cells, numbers in _batches(layout, notes):
        places.append(numbers)
        for index in list(plain):
            try:
                plain[index].add(blank_missing(cells[index], _SILENT_MARKERS))
            except ValueError:
                del plain[index]
    plain = {index: each for index, each in plain.items() if not (each.empty or (each.dotted and each.either_way))}
    seen_point = any(each.dotted for each in plain.values())
    stored = {i: Stored(name=names[i], numbers=np.concatenate(plain.pop(i).pieces)) for i in list(plain)}

    pieces: dict[int, list[Any]] = {index: [] for index in names if index not in stored}
    for cells, _ in _batches(layout, []) if pieces else ():
        for index, gathered in pieces.items():
            gathered.append(cells[index])
    for index in list(pieces):
        texts = pa.chunked_array(pieces.pop(index), pa.string()).combine_chunks()
        stored[index] = Stored(name=names[index], texts=texts, verbatim=is_verbatim(names[index]))
    if layout.encoding in ("cp1252", "latin-1") and not options.encoding:
        notes.append(f"{path} is not UTF-8 and is read as Windows-1252. If its names look wrong, give --encoding.")
    # Between commas, a point is a decimal mark. Between anything else, it may separate thousands.
    columns = interpret(
        [stored.pop(i) for i in names], options, seen_point=seen_point, plain_point=layout.separator == ","
    )
    return assemble(str(path), columns, np.concatenate(places), notes)


def _batches(layout: Layout, notes: list[str]) -> Iterator[tuple[list[Any], Ints]]:
    """The trimmed cells of the rows that are not blank, with their row numbers."""
    first = layout.lines_above + 1
    remarks = list[tuple[int, int]]()
    for chunk, is_whole in _chunks(layout):
        cells = [trimmed(column) for column in _split(layout, chunk, first, remarks)]
        numbers = np.arange(first, first + len(cells[0]))
        for column in cells:
            _refuse_runaway_cells(layout, column, numbers)
        if not is_whole:
            raise _open_quote(layout, int(numbers[-1]))
        keep = np.logical_or.reduce([flags(pc.not_equal(column, "")) for column in cells])
        first = first + len(numbers)
        if remarks and remarks[0][0] < numbers[keep].max(initial=0):
            raise _ragged(layout, *remarks[0])
        yield (cells if keep.all() else [column.filter(keep) for column in cells]), numbers[keep]
    notes += [f"{layout.path}, row {row} is below the table and is left out." for row, _ in remarks[:20]]


def _chunks(layout: Layout) -> Iterator[tuple[str, bool]]:
    """Pieces of the text that end with a row, unless the flag says that a quote is still open at the end."""
    closed = re.compile(rf'(?:[^"]++|(?<=[^{re.escape(layout.separator)}\r\n])"|"(?:[^"]++|"")*+")*+')
    with io.TextIOWrapper(open_bytes(layout.path), layout.encoding, newline="") as text:
        for _ in range(layout.lines_above):
            text.readline()
        while chunk := text.read(CHUNK_CHARACTERS) + text.readline(2 * MAX_CELL_BYTES):
            start = 0
            while '"' in chunk and (found := closed.match(chunk, start)) and (start := found.end()) < len(chunk):
                if len(chunk) - start > MAX_CELL_BYTES or not (
                    more := text.read(2**12) + text.readline(MAX_CELL_BYTES)
                ):
                    yield chunk, False
                    return
                chunk += more
            yield chunk, True


def _split(layout: Layout, chunk: str, first: int, remarks: list[tuple[int, int]]) -> list[Any]:
    """A row of another width is blank, or a remark that may yet prove to be below the table, or an error."""
    fields = [str(index) for index in range(len(layout.header.names))]
    held = pa.BufferOutputStream()
    held.write(chunk.encode())  # in Arrow's own memory, so that its threads never need the interpreter
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(held.getvalue()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=4 * len(chunk) + 16, column_names=fields),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
        )
        return [column.combine_chunks() for column in table.columns]
    except pa.ArrowInvalid:
        rows = list(csv.reader(io.StringIO(chunk, newline=""), delimiter=layout.separator))
    for index, row in enumerate(rows):
        if len(row) == len(fields):
            continue
        rows[index] = [""] * len(fields)
        if sum(map(len, row)) > MAX_CELL_BYTES:
            raise _open_quote(layout, first + index) if "\n" in row[-1] else too_long(layout.path, first + index)
        if "".join(row).strip(' \t"\x1a'):
            label = row[0].strip(' "')
            if not ((len(row) == 1 and any(map(str.isalpha, label))) or TOTAL_LABEL.fullmatch(label)):
                raise _ragged(layout, *(remarks[0] if remarks else (first + index, len(row))))
            remarks.append((first + index, len(row)))
    return [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]


def _ragged(layout: Layout, row: int, fields: int) -> InputError:
    return InputError(
        f"{layout.path}, row {row}: it has {fields} fields where the table has {len(layout.header.names)}. "
        "Mend or remove that row, or give --separator."
    )


def _open_quote(layout: Layout, row: int) -> InputError:
    return InputError(f"{layout.path}, row {row}: a quote opens here and runs into the next rows. Close or remove it.")


def _refuse_runaway_cells(layout: Layout, cells: Any, numbers: Ints) -> None:
    """A quote that is never closed turns the rows after it into one cell."""
    others = len(layout.header.names) - 1
    lengths = pc.binary_length(cells)
    if (longest := pc.max(lengths).as_py() or 0) <= 2 * others:
        return
    separator = re.escape(layout.separator)
    swallowed = flags(pc.match_substring_regex(cells, rf"[\r\n]([^\r\n{separator}]*{separator}){{{min(others, 100)}}}"))
    if others and swallowed.any():
        raise _open_quote(layout, int(numbers[swallowed.argmax()]))
    if longest > MAX_CELL_BYTES:
        raise too_long(layout.path, int(numbers[lengths.to_numpy().argmax()]))


def delimited_batches(
    path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]
) -> Iterator[tuple[Table, list[Any]]]:
    """Each chunk as a table, with its cells as they are spelled."""
    layout = find_layout(path, options)
    notes = list[str]()
    seen_point = False
    names = {index: name for index, name in enumerate(layout.header.names) if name}
    marks: dict[str, str] = {}
    for cells, places in _batches(layout, notes):
        stored = []
        for index, name in names.items():
            plain = _Plain()
            with suppress(ValueError):
                plain.add(blank_missing(cells[index], _SILENT_MARKERS))
                if not (is_verbatim(name) or plain.empty or (plain.dotted and plain.either_way)):
                    traits = {"mark": "." if plain.dotted else None}
                    stored.append(Stored(name=name, numbers=plain.pieces[0], traits=traits))
                    seen_point |= plain.dotted
                    continue
            stored.append(Stored(name=name, texts=cells[index], verbatim=is_verbatim(name)))
        if len(places):
            columns = interpret(stored, options, seen_point=seen_point, plain_point=layout.separator == ",")
            columns = [
                replace(c, problem=_TWO_MARKS) if c.mark and marks.setdefault(c.name, c.mark) != c.mark else c
                for c in columns
            ]
            yield assemble(str(path), columns, places, layout.header.notes), [cells[index] for index in names]
