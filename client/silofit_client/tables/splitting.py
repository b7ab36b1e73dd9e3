"""Splitting a text file into cells. Arrow does it, a chunk of whole rows at a time."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from silofit_client.tables.column import flags
from silofit_client.tables.footer import is_total_label
from silofit_client.tables.layout import Layout, open_bytes, too_long
from silofit_client.tables.spelling import trimmed
from silofit_common.arrays import Ints
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CELL_BYTES

CHUNK_CHARACTERS = 2**21


class Chunk(NamedTuple):
    columns: list[Any]  # of trimmed cells
    places: Ints  # the number of each row in the file


def chunks_of(layout: Layout, notes: list[str]) -> Iterator[Chunk]:
    """Yield the rows that are not blank. A remark below the table is left out, with a note."""
    first = layout.lines_above + 1
    remarks: list[tuple[int, int]] = []  # the place of each, and its count of fields
    for text, is_whole in _whole_rows(layout):
        columns, misfits = _split(layout, text)
        every_place = np.arange(first, first + len(columns[0]) + len(misfits))
        places = np.delete(every_place, [row.number - 1 for row in misfits])
        for row in misfits:
            _note_misfit(layout, row, int(every_place[row.number - 1]), remarks)
        for column in columns:
            _refuse_runaway_cells(layout, column, places)
        if not is_whole:
            raise _open_quote(layout, int(every_place[-1]))
        filled = np.logical_or.reduce([flags(pc.not_equal(column, "")) for column in columns])
        if remarks and remarks[0][0] < places[filled].max(initial=0):
            raise _ragged(layout, *remarks[0])
        first += len(every_place)
        yield Chunk(columns if filled.all() else [column.filter(filled) for column in columns], places[filled])
    notes += [f"{layout.path}, row {row} is below the table and is left out." for row, _ in remarks[:20]]


def _whole_rows(layout: Layout) -> Iterator[tuple[str, bool]]:
    """Yield pieces of the text that end with a row, unless the flag says that a quote is still open at the end."""
    with io.TextIOWrapper(open_bytes(layout.path), layout.encoding, newline="") as text:
        for _ in range(layout.lines_above):
            text.readline()
        while chunk := text.read(CHUNK_CHARACTERS) + text.readline(2 * MAX_CELL_BYTES):
            yield _to_the_end_of_its_row(chunk, text, layout.separator) if '"' in chunk else (chunk, True)


def _to_the_end_of_its_row(chunk: str, rest: IO[str], separator: str) -> tuple[str, bool]:
    """Return the chunk with the further lines of a quoted cell that it ends in, and whether that cell is closed."""
    lines = io.StringIO(chunk, newline="").readlines()
    is_closed = True

    def lines_on_demand() -> Iterator[str]:
        nonlocal is_closed
        yield from lines
        room = MAX_CELL_BYTES
        while line := rest.readline(room):
            room -= len(line)
            lines.append(line)
            yield line
        is_closed = False

    rows = csv.reader(lines_on_demand(), delimiter=separator)
    while rows.line_num < len(lines):
        next(rows)
    return "".join(lines), is_closed


def _split(layout: Layout, text: str) -> tuple[list[Any], list[Any]]:
    """Return the trimmed columns, and the rows that are not as wide as the header."""
    fields = [str(index) for index in range(len(layout.header.names))]
    misfits = []

    def set_aside(row: Any) -> str:
        misfits.append(row)
        return "skip"

    held = pa.BufferOutputStream()
    held.write(text.encode())  # in Arrow's own memory, so that its threads never need the interpreter
    table = pyarrow.csv.read_csv(
        pa.BufferReader(held.getvalue()),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=4 * len(text) + 16, column_names=fields),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
    )
    return [trimmed(column.combine_chunks()) for column in table.columns], misfits


def _note_misfit(layout: Layout, row: Any, place: int, remarks: list[tuple[int, int]]) -> None:
    """Judge a row of another width: it is blank, or a remark that may yet prove to be below the table, or an error."""
    if len(row.text) > MAX_CELL_BYTES:
        raise _open_quote(layout, place) if "\n" in row.text else too_long(layout.path, place)
    if not row.text.strip(f' \t"\x1a{layout.separator}'):
        return
    remarks.append((place, row.actual_columns))
    is_remark = row.actual_columns == 1 and any(map(str.isalpha, row.text))
    is_total = is_total_label(row.text.partition(layout.separator)[0].strip(' "'))
    if not (is_remark or is_total):
        raise _ragged(layout, *remarks[0])


def _ragged(layout: Layout, row: int, fields: int) -> InputError:
    return InputError(
        f"{layout.path}, row {row}: it has {fields} fields where the table has {len(layout.header.names)}. "
        "Mend or remove that row, or give --separator."
    )


def _open_quote(layout: Layout, row: int) -> InputError:
    return InputError(f"{layout.path}, row {row}: a quote opens here and runs into the next rows. Close or remove it.")


def _refuse_runaway_cells(layout: Layout, cells: Any, numbers: Ints) -> None:
    # A quote that is never closed turns the rows after it into one cell.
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
