"""Excel workbooks."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from silofit_client.tables.header import find_header
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.spelling import Spelled, blank_missing, read_spelled, trimmed, verbatim_column
from silofit_client.tables.table import Table, assemble
from silofit_common.errors import InputError
from silofit_common.names import key, listing, spell


def read_workbook(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    rows = _sheet_rows(path, options.sheet)
    header = find_header([[_text(cell) for cell in row] for row in rows[:200]], str(path), options.header_row)
    places = [i for i in range(header.position + 1, len(rows)) if any(_text(cell).strip() for cell in rows[i])]
    columns = []
    for index, name in enumerate(header.names):
        cells = [rows[place][index] for place in places]
        if is_verbatim(name):
            columns.append(verbatim_column(name, trimmed(pa.array([_text(cell) for cell in cells], pa.string()))))
            continue
        numbers = np.array([cell if isinstance(cell, int | float) else np.nan for cell in cells], dtype=np.float64)
        texts = pa.array([None if isinstance(cell, int | float) else str(cell) for cell in cells], pa.string())
        [column] = read_spelled([Spelled.of(name, blank_missing(trimmed(texts), options))], options)
        columns.append(replace(column, numbers=np.where(np.isnan(numbers), column.numbers, numbers)))
    return assemble(str(path), columns, np.array(places, dtype=np.int64) + 1)


def _text(cell: object) -> str:
    return spell(cell) if isinstance(cell, float) else str(cell)


def _sheet_rows(path: Path, wanted: str | None) -> list[list[object]]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            sheets = [book.get_sheet_by_name(name) for name in names if wanted is None or key(name) == key(wanted)]
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from None
    if not sheets:
        raise InputError(f"{path} has no sheet '{wanted}'. Its sheets are {listing(names)}.")
    tables = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets[:1]
    if len(tables) > 1:
        raise InputError(
            f"{path} has tables on several sheets: {listing(s.name for s in tables)}. Choose with --sheet."
        )
    return [list(row) for row in tables[0].to_python(skip_empty_area=False)]
