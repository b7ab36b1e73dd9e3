"""Finding the table in a text file: its encoding, its separator and its header."""

import csv
import gzip
import io
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from bs4.dammit import UnicodeDammit

from silofit_client.tables.header import Header, filled, find_header, usual_width
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.sizes import allowed_bytes, check_expansion
from silofit_common.errors import InputError
from silofit_common.limits import MAX_CELL_BYTES

SAMPLE_BYTES = 2**20
SAMPLE_ROWS = 200
SEPARATORS = "\t;,|"

csv.field_size_limit(max(csv.field_size_limit(), 16 * MAX_CELL_BYTES))  # our own limit has the plainer message


@dataclass(frozen=True, kw_only=True)
class Layout:
    path: Path
    encoding: str
    separator: str
    lines_above: int  # those above the first row of data
    header: Header


def open_bytes(path: Path) -> IO[bytes]:
    return io.BufferedReader(gzip.GzipFile(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def too_long(path: Path, row: int) -> InputError:
    return InputError(
        f"{path}, row {row}: it is over the limit of {MAX_CELL_BYTES:,} characters. Shorten or remove it."
    )


def find_layout(path: Path, options: ReadOptions) -> Layout:
    with open_bytes(path) as stream:
        sample = stream.read(SAMPLE_BYTES)
        if path.suffix.lower() == ".gz":
            check_expansion(path, stream.seek(allowed_bytes(path) + 1))
    if len(sample) - max(sample.rfind(b"\n"), sample.rfind(b"\r")) > MAX_CELL_BYTES:
        raise too_long(path, len(sample.splitlines()))
    if is_cut := len(sample) == SAMPLE_BYTES:  # cut at an ASCII byte in an even place, so that no character is split
        sample = sample[: 2 * max(len(sample[::2].rstrip(bytes(range(0x3A, 256)))) - 1, 0)]
    encoding = options.encoding or str(
        UnicodeDammit(sample, user_encodings=["utf-8", "cp1252", "latin-1"]).original_encoding
    )
    text = sample.decode(encoding).removeprefix("\ufeff")
    if "\0" in text:
        raise InputError(f"{path} is not a text table. Give --encoding, or save it as CSV, .xlsx or Parquet.")
    lines = io.StringIO(text, newline="").readlines()

    def sample_rows(separator: str) -> tuple[list[list[str]], list[int]]:
        reader = csv.reader(lines[: len(lines) - is_cut], delimiter=separator, skipinitialspace=separator != " ")
        numbered = [(row, reader.line_num) for row in islice(reader, SAMPLE_ROWS)]
        return [row for row, _ in numbered], [line for _, line in numbered]

    def tidiness(separator: str) -> tuple[bool, float]:
        width, share = usual_width(sample_rows(separator)[0])
        return width > 1, share + 0.25 * (separator in "\t;")  # commas also occur inside numbers and names

    separator = options.separator or max(SEPARATORS, key=tidiness)
    if not options.separator and not tidiness(separator)[0] and '" "' in "".join(lines[:1]):
        separator = " "  # R's write.table at its defaults
    rows, ends = sample_rows(separator)
    quoted = all(line.startswith('"') for line in lines[: min(SAMPLE_ROWS, len(lines) - is_cut)] if line.strip())
    header = find_header(rows, str(path), options, quoted)
    if not any(filled(row) for row in rows[header.first_row :]):
        raise InputError(f"{path} has a header but no rows.")
    return Layout(
        path=path, encoding=encoding, separator=separator, lines_above=ends[header.first_row - 1], header=header
    )
