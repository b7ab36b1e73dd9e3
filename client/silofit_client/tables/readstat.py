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

import pyarrow as pa
import pyreadstat

from silofit_client.tables.labels import catalogue_beside
from silofit_client.tables.sizes import check_cells
from silofit_client.tables.stored_dates import as_dates
from silofit_common.errors import InputError
from silofit_common.names import key, listing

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


def as_table(path: Path, encoding: str | None) -> Any:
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
    value_labels = {
        name: list(each.items()) for name, each in (about.variable_value_labels | _catalogued(path, about)).items()
    }
    return pa.table(
        arrays, metadata={"about": json.dumps({"labels": about.column_names_to_labels, "value_labels": value_labels})}
    )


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
