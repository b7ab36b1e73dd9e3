"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from silofit_common.errors import InputError
from silofit_common.limits import MAX_COLUMNS, MAX_LABEL_CHARS
from silofit_common.names import as_number, tidy

Row = Sequence[str]
_INDEX_NAMES = re.compile(r"Unnamed: \d+|__index_level_\d+__|\.\.\.\d+")


@dataclass(frozen=True)
class Header:
    position: int
    names: list[str]  # one for each field of a data row; empty where a column has no name


def filled(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    widths = [len(row) for row in rows if filled(row)]
    counts = Counter(widths)
    width = max(counts, key=lambda each: (counts[each], each), default=0)
    return width, counts[width] / max(len(widths), 1)


def column_name(cell: str) -> str:
    name = re.sub("^'(?=[-=+@])", "", tidy(cell).strip('"').strip())
    return "" if _INDEX_NAMES.fullmatch(name) else name


def find_header(rows: Sequence[Row], origin: str) -> Header:
    """The first row that names the columns in use. Titles above it are narrower."""
    width, _ = usual_width(rows)
    if not width:
        raise InputError(f"{origin} is empty.")
    if width > MAX_COLUMNS:
        raise InputError(f"{origin} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    used = {index for row in rows if len(row) == width for index in filled(row)}
    sizes = [len(filled(row)) for row in rows]
    position = next((i for i, size in enumerate(sizes) if 2 * size > len(used)), sizes.index(max(sizes)))
    # A title or a row of group headings can be wide too. The header is the last of the word-only rows that widen.
    for below in range(position + 1, min(position + 6, len(rows))):
        if any(_is_number(cell) for cell in rows[below]) or sizes[position] >= len(used) - (
            not rows[position][0].strip()
        ):
            break
        if sizes[below] > sizes[position] and len(rows[position]) != width - 1:
            position = below
    names = [column_name(cell) for cell in rows[position]]
    if 2 * sum(_is_number(name) for name in names) > sizes[position] and not _counts_up(names):
        raise InputError(f"{origin}, row {position + 1}: this holds numbers, not column names. Add a header row.")
    if (
        len(names) == width - 1
        and width - 1 in used
        and _are_row_names([r[0] for r in rows[position + 1 :] if len(r) == width])
    ):
        names.insert(0, "")  # R writes no heading over its row names
    if any(names[width:]):
        raise InputError(
            f"{origin}, row {position + 1}: the header has {len(names)} fields, but most rows have {width}. "
            "Check the header, or give --separator."
        )
    if max(map(len, names)) > MAX_LABEL_CHARS:
        raise InputError(f"{origin}, row {position + 1}: a column's name is over {MAX_LABEL_CHARS} characters.")
    if len(names) < width and any(index >= len(names) for index in used):
        raise InputError(
            f"{origin}, row {position + 1}: the header has {len(names)} fields, but most rows have {width}. "
            "If numbers hold the separator, as in 1,234, save the file with quotes or with semicolons."
        )
    return Header(position, (names + [""] * width)[:width])


def _is_number(cell: str) -> bool:
    return as_number(cell.replace(",", ".")) is not None


def _counts_up(names: Row) -> bool:
    """pandas names the columns of a bare matrix 0, 1, 2 and so on."""
    numbers = [name for name in names if _is_number(name)]
    return numbers == [str(index) for index in range(len(numbers))]


def _are_row_names(cells: Row) -> bool:
    if all(cell.isdecimal() for cell in cells):
        return all(int(a) < int(b) for a, b in pairwise(cells)) and int(cells[0]) < 10
    return len(set(cells)) == len(cells) and not any(map(_is_number, cells))
