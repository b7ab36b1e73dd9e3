"""What the XML of an .xlsx sheet shows that its values do not, and how far it reaches before it is loaded."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from silofit_client.tables.sizes import check_expansion
from silofit_common.errors import InputError

# The reader holds every cell of the rectangle that a sheet uses, filled or not.
MOST_EMPTY_CELLS = 2_000_000
_FILLED = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>(?!</)')
_HIDDEN_ROW = re.compile(rb'<(?:\w+:)?row [^>]*hidden="(?:1|true)"')
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


@dataclass
class Scan:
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
