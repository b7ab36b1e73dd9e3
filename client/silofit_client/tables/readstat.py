"""Turns an SPSS, Stata or SAS file into an Arrow stream on standard output.

It runs as a process of its own, because a damaged file can crash the C library that reads it.
"""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from silofit_client.tables.options import catalogue_beside
from silofit_client.tables.sizes import check_cells
from silofit_client.tables.table import VALUE_LABELS
from silofit_common.arrays import Floats
from silofit_common.errors import InputError
from silofit_common.limits import MAX_LABEL_CHARS
from silofit_common.names import key, listing, tidy

READERS: dict[str, Callable[..., Any]] = {
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".por": pyreadstat.read_por,
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}

_XPORT_RECORD = 80  # bytes. A file has three records of its own, and then its datasets
_XPORT_DATASET = re.compile(rb"HEADER RECORD\*{7}MEMB(ER|V8)  HEADER RECORD!{7}")


# A date is stored as a number. Only the column's display format says what it counts, and from when.
_SAS_FORMATS = {
    "seconds": (
        "DATETIME|DATEAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|(E|B|IS)8601(DN|DT|DX|DZ|LX)|MDYAMPM|NLDATM[A-Z]*|EURDFDT"
    ),
    "days": (
        "DATE|DAY|DOWNAME|JUL(DAY|IAN)|PDJUL[GI]|MON(NAME|TH|YY)|QTRR?|YEAR|YYMON|WEEK(DATE|DATX|DAY|[UVW])|WORDDAT[EX]"
        "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYWEEK[UVW]|(E|B|IS)8601DA|NLDATE[A-Z]*"
        "|EURDF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|NENGO|MINGUO|HDATE|HEBDATE"
    ),
    "duration": "TIME|TIMEAMPM|HHMM|HOUR|MMSS|TOD|(E|B|IS)8601(TM|TX|TZ|LZ)|NLTIM(E|AP)",
}
_SPSS_FORMATS = {"seconds": "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS", "duration": "[DM]?TIME"}
_STATA_UNITS = {"d": "days", "c": "milliseconds", "w": "weeks", "m": "months", "q": "quarters", "h": "half-years"}
_SECONDS_IN = {"days": 86400, "seconds": 1, "milliseconds": 1e-3}
_MONTHS_IN = {"months": 1, "quarters": 3, "half-years": 6}
_FIRST = np.datetime64("0001-01-01", "s")
_LAST = np.datetime64("9999-12-31T23:59:59", "s")


def as_dates(values: Any, ending: str, display: str) -> Any:
    """Return the column as dates in text, or as durations, if its format says so. A number that is no date stays."""
    is_spss = ending in (".sav", ".zsav", ".por")
    if not (unit := _stata_unit(display) if ending == ".dta" else _unit(display, is_spss)):
        return values
    numbers = np.asarray(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
    is_usable = np.abs(numbers) * _SECONDS_IN.get(unit, 1) < 1e12
    usable = np.where(is_usable, numbers, 0.0)
    if unit == "duration":
        return pa.array(np.round(usable * 1000).astype("timedelta64[ms]"), mask=~is_usable)
    moments = _moments(usable, unit, np.datetime64("1582-10-14" if is_spss else "1960-01-01", "s"))
    is_date = is_usable & (moments >= _FIRST) & (moments <= _LAST)
    texts = pc.replace_substring(pa.array(moments, mask=~is_date).cast(pa.string()), " 00:00:00", "")
    return pc.coalesce(texts, values.cast(pa.string()))


def _stata_unit(display: str) -> str | None:
    found = re.match(r"%-?(?:t([dcwmqh])|(d))", display, re.IGNORECASE)
    return _STATA_UNITS[(found[1] or found[2]).lower()] if found else None


def _unit(display: str, is_spss: bool) -> str | None:
    formats = _SPSS_FORMATS if is_spss else _SAS_FORMATS
    return next((unit for unit, names in formats.items() if re.fullmatch(rf"({names})[\d.]*", display.upper())), None)


def _moments(numbers: Floats, unit: str, epoch: np.datetime64) -> Any:
    """Return the moments that these counts stand for. A week, a month or a longer period is its first day."""
    if unit in _SECONDS_IN:
        return epoch + np.round(numbers * _SECONDS_IN[unit]).astype("timedelta64[s]")
    count = np.clip(np.floor(numbers), -1e7, 1e7).astype(np.int64)
    if unit == "weeks":  # Stata's year has 52, and the last is longer
        year = epoch.astype("datetime64[Y]") + count // 52
        return (year.astype("datetime64[D]") + 7 * (count % 52)).astype("datetime64[s]")
    return (epoch.astype("datetime64[M]") + count * _MONTHS_IN[unit]).astype("datetime64[s]")


def as_table(path: Path, encoding: str | None) -> Any:
    """Return the file as an Arrow table, with each column's labels in its metadata."""
    read = READERS[path.suffix.lower()]
    given = {"output_format": "dict", "disable_datetime_conversion": True}
    given |= {} if read is pyreadstat.read_por else {"encoding": encoding}
    _, about = read(path, metadataonly=True, **given)
    check_cells(path, (about.number_rows or 0) * about.number_columns)
    cells, about = read(path, **given)
    arrays = {name: pa.array(values, from_pandas=True) for name, values in cells.items()}
    for name, kind in about.readstat_variable_types.items():
        if kind == "float" and arrays[name].type == pa.float64():
            arrays[name] = arrays[name].cast(pa.float32())
        if pa.types.is_floating(arrays[name].type) or pa.types.is_integer(arrays[name].type):
            arrays[name] = as_dates(arrays[name], path.suffix.lower(), about.original_variable_types.get(name) or "")
    value_labels = about.variable_value_labels | _catalogued(path, about)
    fields = []
    for name, array in arrays.items():
        metadata = {b"label": tidy(about.column_names_to_labels.get(name) or "")[:MAX_LABEL_CHARS]}
        if value_labels.get(name):
            metadata[VALUE_LABELS] = json.dumps(list(value_labels[name].items()))
        fields.append(pa.field(name, array.type, metadata=metadata))
    return pa.table(arrays, pa.schema(fields))


def _catalogued(path: Path, about: Any) -> dict[str, dict[Any, str]]:
    if not (found := catalogue_beside(path)):
        return {}
    formats = pyreadstat.read_sas7bcat(found, output_format="dict")[1].value_labels
    return {name: formats[each] for name, each in about.variable_to_label.items() if each in formats}


@contextmanager
def _one_dataset(path: Path, wanted: str) -> Iterator[Path]:
    """Yield a SAS transport file with the wanted dataset alone. The library would read later ones as its rows."""
    content = path.read_bytes() if path.suffix.lower() == ".xpt" else b""
    headers = [each for each in _XPORT_DATASET.finditer(content) if each.start() % _XPORT_RECORD == 0]
    if len(headers) < 2:
        yield path
        return
    ends = [*(each.start() for each in headers[1:]), len(content)]
    datasets = {}
    for header, end in zip(headers, ends, strict=True):
        name_at = header.start() + 2 * _XPORT_RECORD + 8
        name = content[name_at : name_at + (8 if header[1] == b"ER" else 32)].decode("latin-1").strip()
        datasets[name] = slice(header.start(), end)
    if not (chosen := next((part for name, part in datasets.items() if key(name) == key(wanted)), None)):
        raise InputError(f"{path} holds the datasets {listing(datasets)}. Choose one with --sheet.")
    with tempfile.NamedTemporaryFile(suffix=".xpt") as copy:
        copy.write(content[: 3 * _XPORT_RECORD] + content[chosen])
        copy.flush()
        yield Path(copy.name)


def main(path: Path, encoding: str, dataset: str) -> int:
    try:
        with _one_dataset(path, dataset) as single:
            table = as_table(single, encoding or None)
    except (InputError, pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        cure = " Give --encoding, such as windows-1252." * ("cod" in str(error).lower())
        sys.stdout.buffer.write(
            (str(error) if isinstance(error, InputError) else f"Cannot read {path}: {error}.{cure}").encode()
        )
        return InputError.status
    with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as stream:
        stream.write_table(table)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3]))
