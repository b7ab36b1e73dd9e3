"""Finding the header among the first rows of a sheet or a text file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from silofit_client.tables.options import MISSING_MARKERS, ReadOptions
from silofit_common.errors import InputError
from silofit_common.limits import MAX_COLUMNS, MAX_LABEL_CHARS
from silofit_common.names import as_number, tidy

Row = Sequence[str]
_INDEX_NAMES = re.compile(r"Unnamed: \d+|__index_level_\d+__|\.\.\.\d+")


@dataclass(frozen=True)
class Header:
    first_row: int  # the index of the first row of data
    names: list[str]  # one for each field of a data row; empty where a column has no name
    notes: tuple[str, ...] = ()


def filled(row: Row) -> list[int]:
    return [index for index, cell in enumerate(row) if cell.strip()]


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """Return the commonest number of fields, and the share of rows that have it."""
    widths = [len(row) for row in rows if filled(row)]
    counts = Counter(widths)
    width = max(counts, key=lambda each: (counts[each], each), default=0)
    return width, counts[width] / max(len(widths), 1)


def column_name(cell: str) -> str:
    name = re.sub("^'(?=[-=+@])", "", tidy(cell).strip('"').strip())
    return "" if _INDEX_NAMES.fullmatch(name) else name


def find_header(rows: Sequence[Row], origin: str, options: ReadOptions, quoted: bool = False) -> Header:
    # `quoted` says that every line starts with a quote.
    given = options.header_row
    notes = []
    if given is not None and not (given <= len(rows) and filled(rows[given - 1])):
        raise InputError(f"--header-row {given}: that row of {origin} is empty.")
    width, _ = usual_width(rows[(given or 1) - 1 :])
    if not width:
        raise InputError(f"{origin} is empty.")
    if width > MAX_COLUMNS:
        raise InputError(f"{origin} has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")
    used = {index for row in rows[(given or 1) - 1 :] if len(row) == width for index in filled(row)}
    position = given - 1 if given else _below_titles(rows, width, len(used))
    names = [column_name(cell) for cell in rows[position]]
    if not given and 2 * sum(map(_is_number, names)) > len(filled(rows[position])) and not _counts_up(names):
        raise InputError(
            f"{origin}, row {position + 1}: this holds numbers, not column names. Add a header row, or if this is "
            f"the header, say so with --header-row {position + 1}."
        )
    first_row = position + 1 + (options.skip_rows or 0)
    if len(names) == width - 1 and width - 1 in used:  # R writes no heading over its row names
        if options.row_names or _are_row_names([row[0] for row in rows[first_row:] if len(row) == width], quoted):
            names.insert(0, "")
            notes.append(f"{origin}: the header is one name short, so the first field is taken for R's row names.")
    elif options.row_names:
        names[0] = ""
    if any(names[width:]):
        raise InputError(
            f"{origin}, row {position + 1}: the header has {len(names)} fields, but most rows have {width}. "
            "Check the header, or give --separator or --header-row."
        )
    if max(map(len, names)) > MAX_LABEL_CHARS:
        raise InputError(f"{origin}, row {position + 1}: a column's name is over {MAX_LABEL_CHARS} characters.")
    if len(names) < width and any(index >= len(names) for index in used):
        raise InputError(
            f"{origin}, row {position + 1}: the header has {len(names)} fields, but most rows have {width}. "
            "Add the missing name. If the first field holds row names, give --row-names. If numbers hold the "
            "separator, as in 1,234, save the file with quotes or with semicolons."
        )
    return Header(first_row, (names + [""] * width)[:width], tuple(notes))


def _below_titles(rows: Sequence[Row], width: int, columns: int) -> int:
    """Return the first row that names most of the columns, unless it looks like a title and words follow it."""
    sizes = {index: len(filled(row)) for index, row in enumerate(rows) if filled(row)}
    wide = [index for index, size in sizes.items() if 2 * size > columns] or [max(sizes, key=lambda i: sizes[i])]
    has_numbers = any(_is_number(cell) for cell in rows[wide[-1]])
    for position, below in pairwise(wide[:6]):
        row = rows[position]
        incomplete = sizes[position] < columns - (not row[0].strip()) and len(row) != width - 1
        set_apart = has_numbers and (below > position + 1 or row[0].startswith("#") or sizes[position] > width)
        is_words = not any(_is_number(cell) or cell.strip().lower() in MISSING_MARKERS[1:] for cell in rows[below])
        if not (is_words and (set_apart or (incomplete and sizes[below] > sizes[position]))):
            return position
    return wide[:6][-1]


def _is_number(cell: str) -> bool:
    return as_number(cell.replace(",", ".")) is not None


def _counts_up(names: Row) -> bool:
    """Return whether the numbers among the names are 0, 1, 2 and so on, as pandas names a bare matrix's columns."""
    numbers = [name for name in names if _is_number(name)]
    return numbers == [str(index) for index in range(len(numbers))]


def _are_row_names(cells: Row, quoted: bool) -> bool:
    """Return whether the cells are quoted as R's are, or count the rows. Others could be a column with no name."""
    if quoted:
        return len(set(cells)) == len(cells)
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
    return len(numbers) == len(cells) > 0 and numbers[0] < 10 and all(a < b for a, b in pairwise(numbers))
