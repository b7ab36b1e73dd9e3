"""CSV and TSV, plain or gzipped. Arrow decodes and splits the text; this finds the table in it."""

import atexit
import csv
import io
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from silofit_client.tables.column import Column, flags, floats
from silofit_client.tables.header import filled, find_header, usual_width
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.spelling import (
    Spelled,
    blank_missing,
    read_spelled,
    reads_either_way,
    trimmed,
    verbatim_column,
)
from silofit_client.tables.table import TOTAL_LABEL, Table, assemble
from silofit_common.arrays import Floats, Ints
from silofit_common.errors import InputError

SAMPLE_BYTES = 2**20
SAMPLE_ROWS = 200
SEPARATORS = "\t;,|"

# Arrow's reading threads need the interpreter to let go of our callbacks, and abort the process if it is shutting down.
atexit.register(time.sleep, 0.02)


@dataclass(frozen=True)
class _Layout:
    path: Path
    encoding: str
    separator: str
    lines_above: int  # up to and including the header
    names: list[str]


@dataclass
class _Plain:
    """A column for as long as each of its cells is a plain number."""

    pieces: list[Floats] = field(default_factory=list)
    dotted: bool = False
    either_way: bool = True

    def add(self, cells: Any) -> None:
        self.pieces.append(floats(cells))
        if self.either_way and pc.match_substring(cells, ".").true_count:
            self.dotted, self.either_way = True, reads_either_way(cells)


def read_delimited(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    """Plain numbers are converted as they stream by. Only the other columns are read again and held as text."""
    layout = _find_layout(path, options)
    named = [index for index, name in enumerate(layout.names) if name]
    plain = {index: _Plain() for index in named if not is_verbatim(layout.names[index])}
    places, notes = [np.zeros(0, np.int64)], list[str]()
    for cells, numbers in _batches(layout, notes):
        places.append(numbers)
        for index in list(plain):
            try:
                plain[index].add(blank_missing(cells[index], options))
            except pa.ArrowInvalid:
                del plain[index]
    plain = {index: each for index, each in plain.items() if not (each.dotted and each.either_way)}
    seen_point = any(each.dotted for each in plain.values())
    columns = {i: Column(layout.names[i], np.concatenate([np.zeros(0), *plain.pop(i).pieces])) for i in list(plain)}

    pieces: dict[int, list[Any]] = {index: [] for index in named if index not in columns}
    for cells, _ in _batches(layout, []) if pieces else ():
        for index, gathered in pieces.items():
            gathered.append(cells[index] if is_verbatim(layout.names[index]) else blank_missing(cells[index], options))
    texts = {index: pa.chunked_array(pieces.pop(index), pa.string()).combine_chunks() for index in list(pieces)}
    columns |= {i: verbatim_column(layout.names[i], texts.pop(i)) for i in list(texts) if is_verbatim(layout.names[i])}
    spelled = [Spelled.of(layout.names[index], cells) for index, cells in texts.items()]
    read = read_spelled(spelled, options, seen_point=seen_point, plain_point=layout.separator != ";")
    columns |= dict(zip(texts, read, strict=True))
    if layout.encoding == "cp1252" and not options.encoding:
        notes.append(f"{path} is not UTF-8 and is read as Windows-1252. If its names look wrong, give --encoding.")
    return assemble(str(path), (columns[index] for index in named), np.concatenate(places), notes)


def _find_layout(path: Path, options: ReadOptions) -> _Layout:
    with pa.input_stream(str(path)) as stream:
        sample = stream.read(SAMPLE_BYTES)
    if len(sample) == SAMPLE_BYTES:
        sample = sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r"))]
    encoding = options.encoding
    if encoding is None:
        best = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=9).best()
        encoding = best.encoding if best else "utf_8"
    text = sample.decode(encoding).removeprefix("\ufeff")
    if "\0" in text:
        raise InputError(f"{path} is not a text table. Give --encoding, or save it as CSV, .xlsx or Parquet.")

    def sample_rows(separator: str) -> tuple[list[list[str]], list[int]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=separator != " ")
        numbered = [(row, reader.line_num) for row in islice(reader, SAMPLE_ROWS)]
        return [row for row, _ in numbered], [line for _, line in numbered]

    def tidiness(separator: str) -> tuple[bool, float]:
        width, share = usual_width(sample_rows(separator)[0])
        return width > 1, share + 0.25 * (separator in "\t;")  # commas also occur inside numbers and names

    separator = options.separator or max(SEPARATORS, key=tidiness)
    rows, lines = sample_rows(separator)
    header = find_header(rows, str(path), options.header_row)
    if not any(filled(row) for row in rows[header.position + 1 :]):
        raise InputError(f"{path} has a header but no rows.")
    return _Layout(path, encoding, separator, lines[header.position], header.names)


def _batches(layout: _Layout, notes: list[str]) -> Iterator[tuple[list[Any], Ints]]:
    """The trimmed cells of the rows that are not blank, with their row numbers."""
    skipped: list[int] = []
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        skipped.append(row.number)
        if row.text.replace(layout.separator, "").strip(' \t"\x1a'):
            ragged.append(row)
        return "skip"

    fields = [str(index) for index in range(len(layout.names))]
    reader = pyarrow.csv.open_csv(
        str(layout.path),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=2**21,
            skip_rows=layout.lines_above,
            column_names=fields,
            encoding=layout.encoding,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
    )
    following, last_filled = layout.lines_above + 1, 0
    for batch in reader:
        candidates = np.arange(following, following + len(batch) + len(skipped))
        numbers = np.setdiff1d(candidates, skipped, assume_unique=True)[: len(batch)]
        following = int(numbers.max(initial=following - 1)) + 1
        cells = [trimmed(column) for column in batch.columns]
        for column in cells:
            _refuse_swallowed_rows(layout, column, numbers)
        keep = np.logical_or.reduce([flags(pc.not_equal(column, "")) for column in cells])
        last_filled = int(numbers[keep].max(initial=last_filled))
        if ragged and ragged[0].number < last_filled:
            break
        yield (cells if keep.all() else [column.filter(keep) for column in cells]), numbers[keep]
    for row in ragged:
        first = row.text.split(layout.separator)[0].strip(' "')
        is_remark = row.actual_columns == 1 and any(character.isalpha() for character in first)
        if row.number < last_filled or not (is_remark or TOTAL_LABEL.fullmatch(first)):
            raise InputError(
                f"{layout.path}, row {row.number}: it has {row.actual_columns} fields where the table has "
                f"{row.expected_columns}. Mend or remove that row, or give --separator."
            )
        notes.append(f"{layout.path}, row {row.number} is below the table and is left out.")


def _refuse_swallowed_rows(layout: _Layout, cells: Any, numbers: Ints) -> None:
    """A quote that is never closed turns the rows after it into one cell."""
    others = len(layout.names) - 1
    if (pc.max(pc.binary_length(cells)).as_py() or 0) <= 2 * others:
        return
    separator = re.escape(layout.separator)
    swallowed = flags(pc.match_substring_regex(cells, rf"[\r\n]([^\r\n{separator}]*{separator}){{{min(others, 100)}}}"))
    if others and swallowed.any():
        raise InputError(
            f"{layout.path}, row {numbers[swallowed.argmax()]}: a quote opens here and runs into the next "
            "rows. Close or remove it."
        )
