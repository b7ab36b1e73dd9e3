"""Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import time, timedelta
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from silofit_client.tables.cells import Stored, interpret
from silofit_client.tables.header import find_header
from silofit_client.tables.options import ReadOptions
from silofit_client.tables.sizes import check_expansion
from silofit_client.tables.table import Table, assemble
from silofit_client.tables.typed import IN_DAYS
from silofit_common.errors import InputError
from silofit_common.names import counted, key, listing, spell

# The reader holds every cell of the rectangle that a sheet uses, filled or not.
MOST_EMPTY_CELLS = 2_000_000
_FILLED = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>(?!</)')
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row [^>]*hidden="(?:1|true)"')
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


@dataclass
class Scan:
    """What the XML of an .xlsx sheet shows that its values do not."""

    hidden_rows: int = 0
    uncomputed: str | None = None  # the first formula that has no stored value


def sheet_parts(path: Path) -> dict[str, str]:
    """Return each sheet's place in the archive, or nothing for a workbook of another kind."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        check_expansion(path, sum(member.file_size for member in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{each}")) for each in ("workbook.xml", "_rels/workbook.xml.rels")
        )
    targets = {link.get("Id"): str(PurePosixPath("/xl", link.get("Target", "")))[1:] for link in links}
    return {
        sheet.get("name", ""): targets[value]
        for sheet in book.iterfind("{*}sheets/{*}sheet")
        for name, value in sheet.items()
        if name.endswith("}id")
    }


def scan_sheet(path: Path, part: str) -> Scan:
    """Scan the sheet before it is loaded. Raises InputError if a cell lies far outside its table."""
    scan = Scan()
    filled = 0
    lowest = (0, b"A")
    widest = (0, b"A", b"1")
    with zipfile.ZipFile(path) as archive, archive.open(part) as stream:
        rest = b""
        while text := rest + (fresh := stream.read(2**22)):
            cut = text.rfind(b"row>") + 1 if fresh else 0
            text, rest = (text[:cut], text[cut:]) if cut else (text, b"")
            if cells := _FILLED.findall(text):
                filled += len(cells)
                lowest = max(lowest, *((int(row), column) for column, row in cells))
                widest = max(widest, *((len(column), column, row) for column, row in cells))
            scan.hidden_rows += len(_HIDDEN_ROW.findall(text))
            if not scan.uncomputed and b"<f" in text and (found := _UNCOMPUTED.search(text)):
                scan.uncomputed = found[1].decode()
    width = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(widest[1])))
    if lowest[0] * width > 20 * filled + MOST_EMPTY_CELLS:
        far = f"{lowest[1].decode()}{lowest[0]}" if lowest[0] > 64 * width else (widest[1] + widest[2]).decode()
        raise InputError(f"{path}: the cell {far} lies far outside the table. Clear it, and save the workbook again.")
    return scan


def read_workbook(path: Path, options: ReadOptions, is_verbatim: Callable[[str], bool]) -> Table:
    sheet, scan = _chosen_sheet(path, options.sheet)
    if scan.uncomputed:
        raise InputError(
            f"{path}: formulas such as the one in {scan.uncomputed} have no stored values. Open the workbook in a "
            "spreadsheet program and save it, so that they are worked out."
        )
    rows = sheet.to_python(skip_empty_area=False)
    header = find_header([[_text(cell) for cell in row] for row in rows[:200]], str(path), options)
    places = [i for i in range(header.first_row, len(rows)) if any(_text(cell).strip() for cell in rows[i])]
    notes = list(header.notes)
    if filled := _fill_merged(rows, sheet.merged_cell_ranges or [], header.first_row):
        notes.append(f"{path}: merged cells give their value to {counted(filled, 'cell')} below them.")
    if scan.hidden_rows:
        notes.append(f"{path} has {counted(scan.hidden_rows, 'hidden row')}. They are read like the others.")
    columns = []
    for index, name in enumerate(header.names):
        columns += interpret([_stored(name, [rows[place][index] for place in places], is_verbatim(name))], options)
    return assemble(str(path), columns, np.array(places, dtype=np.int64) + 1, notes)


def _stored(name: str, cells: list[Any], verbatim: bool) -> Stored:
    if verbatim:
        return Stored(name=name, texts=pa.array([_text(cell) for cell in cells], pa.string()), verbatim=True)
    if elapsed := any(isinstance(cell, timedelta) for cell in cells):
        cells = [_days(cell) for cell in cells]
    return Stored(
        name=name,
        numbers=np.array([cell if isinstance(cell, int | float) else np.nan for cell in cells], dtype=np.float64),
        texts=pa.array([None if isinstance(cell, int | float) else str(cell) for cell in cells], pa.string()),
        traits={"remarks": (IN_DAYS,)} if elapsed else {},
    )


def _days(cell: Any) -> Any:
    if isinstance(cell, time):  # under a day, an elapsed time may come as a time of day
        cell = timedelta(hours=cell.hour, minutes=cell.minute, seconds=cell.second, microseconds=cell.microsecond)
    return cell / timedelta(days=1) if isinstance(cell, timedelta) else cell


def _text(cell: object) -> str:
    return spell(cell) if isinstance(cell, float) else str(cell)


def _fill_merged(rows: list[list[Any]], ranges: list[Any], first_row: int) -> int:
    filled = 0
    for (top, left), (bottom, _) in ranges:
        for row in rows[top + 1 : bottom + 1] if first_row <= top < len(rows) and left < len(rows[top]) else ():
            row[left] = rows[top][left]
            filled = filled + 1
    return filled


def _chosen_sheet(path: Path, wanted: str | None) -> tuple[Any, Scan]:
    parts = sheet_parts(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            every = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            shown = [each for each in every if each.visible == SheetVisibleEnum.Visible] or every
            names = [
                each.name for each in (shown if wanted is None else every) if key(wanted or each.name) == key(each.name)
            ]
            scans = {name: scan_sheet(path, parts[name]) if name in parts else Scan() for name in names}
            sheets = [book.get_sheet_by_name(name) for name in names]
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from None
    if not sheets:
        raise InputError(f"{path} has no sheet '{wanted}'. Its sheets are {listing(each.name for each in every)}.")
    tables = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets[:1]
    if len(tables) > 1:
        raise InputError(
            f"{path} has tables on several sheets: {listing(s.name for s in tables)}. Choose with --sheet."
        )
    return tables[0], scans[tables[0].name]
